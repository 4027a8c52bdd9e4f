"""Gradients of tables, such as embeddings, of which a batch touches only some rows.

They stay sparse, for their meaning as much as for their cost: Keras's optimizers square and clip each
lookup's slice by itself, so they have to get the slices that the whole batch would have given.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from elastrain.training.engine import Engine, Vector


class Slices(NamedTuple):
    indices: Vector
    """Rows of the table, as int64. One can occur several times."""
    values: Vector


def joined(parts: Sequence[Slices]) -> Slices:
    """For lookups that belong to rows of the batch, such as those of words."""
    return Slices(*map(np.concatenate, zip(*parts, strict=True)))


def merged(parts: Sequence[Slices]) -> Slices:
    """For lookups that a batch makes once for all of its rows, such as those of positions.

    The n-th slices for one row of the table are added up, in the order of the parts.
    """
    most = max(1, *(len(part.indices) for part in parts))
    keys = [part.indices * most + _earlier_occurrences(part.indices) for part in parts]
    distinct = np.unique(np.concatenate(keys))
    values = np.zeros((len(distinct), *parts[0].values.shape[1:]), parts[0].values.dtype)
    with np.errstate(all="ignore"):
        for part, own_keys in zip(parts, keys, strict=True):
            values[np.searchsorted(distinct, own_keys)] += part.values
    return Slices(distinct // most, values)


def gather(own: list[list[Slices]], parts_by_rank: Sequence[int], engine: Engine) -> list[list[Slices]]:
    """Every worker calls this with its own parts' slices, by part and table, and gets those of all parts."""
    like = [array for table in own[0] for array in table]
    if not like:
        return [[] for _ in range(sum(parts_by_rank))]
    arrays = [array for part in own for table in part for array in table]
    lengths = np.zeros(max(parts_by_rank) * len(like), np.int64)
    lengths[: len(arrays)] = [len(array) for array in arrays]
    all_lengths = engine.all_gather(lengths).reshape(engine.size, -1, len(like))
    all_sizes = all_lengths * [array.itemsize * np.prod(array.shape[1:], dtype=int) for array in like]

    payload = np.zeros(all_sizes.sum(axis=(1, 2)).max(), np.uint8)
    as_bytes = [array.reshape(-1).view(np.uint8) for array in arrays]
    np.concatenate(as_bytes, out=payload[: all_sizes[engine.rank].sum()])
    parts = []
    for rank, received in enumerate(engine.all_gather(payload)):
        pieces = iter(np.split(received, all_sizes[rank].cumsum()))
        for part_lengths in all_lengths[rank, : parts_by_rank[rank]]:
            found = [
                next(pieces).view(array.dtype).reshape(length, *array.shape[1:])
                for array, length in zip(like, part_lengths, strict=True)
            ]
            parts.append([Slices(*pair) for pair in zip(found[::2], found[1::2], strict=True)])
    return parts


def _earlier_occurrences(indices: Vector) -> Vector:
    order = np.argsort(indices, kind="stable")
    counts = np.empty_like(indices)
    counts[order] = np.arange(len(indices)) - np.searchsorted(indices[order], indices[order])
    return counts
