"""A batch, and what training needs from wherever batches come from."""

import hashlib
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol, Self

import keras
import numpy as np
import tensorflow as tf
from numpy.typing import NDArray
from tensorflow.core.framework.tensor_pb2 import TensorProto

from elastrain.training.tree_sum import share_of

Leaves = list[NDArray[Any]]


class Place(NamedTuple):
    """Of a batch. A round is one pass over the data, which under `steps_per_epoch` is not an epoch."""

    epoch: int
    """How many this input has been through in this call."""
    batch: int
    """Within the epoch."""
    round: int
    index: int  # type: ignore[assignment]
    """Within the round."""


class Share(NamedTuple):
    """A worker's parts of a batch: from `first` up to `end`."""

    first: int
    end: int
    parts: int

    @classmethod
    def of(cls, parts: int, workers: int, rank: int) -> "Share":
        return WHOLE if workers == 1 else cls(*share_of(parts, workers, rank), parts)

    @property
    def fraction(self) -> float:
        return (self.end - self.first) / self.parts

    def span(self, rows: int) -> tuple[int, int]:
        return share_of(rows, self.parts, self.first)[0], share_of(rows, self.parts, self.end - 1)[1]


WHOLE = Share(0, 1, 1)


@dataclass(frozen=True)
class Layout:
    """How a batch's arrays nest, and their types."""

    structure: Any
    specs: list[Any]

    @classmethod
    def of(cls, nested_specs: Any) -> Self:
        """The number of rows is left open, so that one trace serves every part of every batch."""
        specs = [
            tf.TensorSpec((None, *s.shape[1:]) if s.shape.rank else s.shape, s.dtype)
            for s in leaves_of(nested_specs)
        ]
        return cls(nested_specs, specs)

    def pack(self, leaves: Any) -> Any:
        remaining = iter(leaves)
        return keras.tree.map_structure(
            lambda leaf: None if leaf is None else next(remaining), self.structure
        )

    def fingerprint(self) -> str:
        return repr([(spec.shape, spec.dtype) for spec in self.specs])


def leaves_of(nested: Any) -> list[Any]:
    return [leaf for leaf in keras.tree.flatten(nested) if leaf is not None]


@dataclass(frozen=True)
class Batch:
    arrays: Leaves
    order: NDArray[np.int64] | None = None
    """The rows of `arrays` that make up the batch. None: the arrays are the batch."""

    def __len__(self) -> int:
        return len(self.arrays[0] if self.order is None else self.order)

    @property
    def has_rows(self) -> bool:
        """Whether all of its arrays can be cut along the same first axis."""
        return all(array.ndim and len(array) == len(self.arrays[0]) for array in self.arrays)

    def rows(self, start: int = 0, stop: int | None = None) -> Leaves:
        if self.order is not None:
            return [array.take(self.order[start:stop], axis=0) for array in self.arrays]
        return self.arrays if stop is None else [array[start:stop] for array in self.arrays]

    def tensors(self, start: int = 0, stop: int | None = None) -> list[Any]:
        return [tf.constant(array) for array in self.rows(start, stop)]

    def every(self, stride: int, at_most: int) -> "Batch":
        order = np.arange(len(self)) if self.order is None else self.order
        return Batch(self.arrays, order[::stride][:at_most])


class Batches(Protocol):
    layout: Layout
    count: int | None
    """Batches in a round, if that is known."""
    is_addressable: bool
    """Whether any worker can make its own rows of any batch. If not, the chief sends them."""

    def batch(self, seed: int, place: Place, share: Share = WHOLE) -> Batch | None:
        """None past the end of the round. Rows outside the share may be missing."""

    def begin_epoch(self, seed: int) -> None: ...

    def end_epoch(self, seed: int, epoch: int) -> None: ...

    def sample(self) -> Batch:
        """A batch to try the step on."""

    def fingerprint(self) -> str: ...


def digest_of_arrays(arrays: Sequence[NDArray[Any]]) -> str:
    hasher = hashlib.sha256()
    for array in map(np.atleast_1d, arrays):
        hasher.update(repr((array.shape, array.dtype.name)).encode())
        for start in range(0, len(array), 1024):
            rows = array[start : start + 1024]
            hasher.update(repr(rows.tolist()).encode() if rows.dtype == object else rows.tobytes())
    return hasher.hexdigest()


def serialize(arrays: Leaves) -> tuple[bytes, list[int]]:
    pieces = [tf.make_tensor_proto(array).SerializeToString() for array in arrays]
    return b"".join(pieces), [len(piece) for piece in pieces]


def deserialize(payload: bytearray, sizes: Sequence[int]) -> Leaves:
    ends = np.cumsum(sizes)
    pieces = (memoryview(payload)[end - size : end] for size, end in zip(sizes, ends, strict=True))
    return [tf.make_ndarray(TensorProto.FromString(bytes(piece))) for piece in pieces]
