"""How a part's gradients leave its graph, and their sum enters the update's, with no copy of a large one."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import tensorflow as tf

from elastrain.training import sparse_gradients
from elastrain.training.engine import ALIGNMENT_BYTES, Vector
from elastrain.training.sparse_gradients import Slices
from elastrain.training.tree_sum import Sum

_LARGE = 2**15  # numbers: to copy fewer costs less than to handle them apart in Python


class GradientLayout:
    """Each large tensor is a piece of the sum, the small ones together are the last. Tables stay sparse."""

    def __init__(self, specs: Sequence[Any], tables: Sequence[int]) -> None:
        """`specs` are of the gradients, as if dense, and of the changes of state. `tables` are indexes."""
        self._specs = list(specs)
        self._dtype = tf.float64 if any(spec.dtype == tf.float64 for spec in specs) else tf.float32
        self.tables = list(tables)
        sizes = {at: math.prod(spec.shape) for at, spec in enumerate(specs) if at not in tables}
        self._groups = [[at] for at, size in sizes.items() if size >= _LARGE]
        self._groups.append([at for at, size in sizes.items() if size < _LARGE])
        piece_specs = [tf.TensorSpec([sum(sizes[at] for at in group)], self._dtype) for group in self._groups]
        slice_specs = [
            spec
            for at in self.tables
            for spec in (
                tf.TensorSpec([None], tf.int64),
                tf.TensorSpec([None, *specs[at].shape[1:]], self._dtype),
            )
        ]
        self.specs = piece_specs + slice_specs
        """Of what `pack` and `tensors_of` return, and `unpack` takes."""
        self.combine: dict[int, Callable[[Sequence[Slices]], Slices]] = dict.fromkeys(
            self.tables, sparse_gradients.joined
        )
        """How the parts' slices make up the batch's, for each table. The probe settles it."""

    # In graphs

    def pack(self, tensors: Sequence[Any], share: Any) -> list[Any]:
        share = tf.cast(share, self._dtype)
        packed = [flatten([tensors[at] for at in group], self._dtype) * share for group in self._groups]
        for at in self.tables:
            packed += [
                tf.cast(tensors[at].indices, tf.int64),
                tf.cast(tensors[at].values, self._dtype) * share,
            ]
        return packed

    def unpack(self, packed: Sequence[Any]) -> list[Any]:
        tensors: dict[int, Any] = {}
        remaining = iter(packed)
        for group in self._groups:
            tensors.update(
                zip(group, unflatten(next(remaining), [self._specs[at] for at in group]), strict=True)
            )
        for at in self.tables:
            indices, values = next(remaining), tf.cast(next(remaining), self._specs[at].dtype)
            tensors[at] = tf.IndexedSlices(
                values, indices, tf.constant(self._specs[at].shape.as_list(), tf.int64)
            )
        return [tensors[at] for at in range(len(self._specs))]

    # Between them

    def sum_of(self, packed: Sequence[Any]) -> Sum:
        """On a CPU its arrays are the tensors' own memory."""
        arrays = [np.asarray(tensor) for tensor in packed]
        pieces, rest = arrays[: len(self._groups)], arrays[len(self._groups) :]
        return Sum(pieces, [[Slices(*pair) for pair in zip(rest[::2], rest[1::2], strict=True)]])

    def of_empty_part(self) -> Sum:
        return self.sum_of(
            [np.zeros([size or 0 for size in spec.shape], spec.dtype.as_numpy_dtype) for spec in self.specs]
        )

    def tensors_of(self, total: Sum) -> list[Any]:
        """They may share its memory, so it must not be written afterwards."""
        by_table = zip(self.tables, zip(*total.slices, strict=True), strict=True)
        slices = [array for at, parts in by_table for array in self.combine[at](parts)]
        return [_as_tensor(array) for array in [*total.pieces, *slices]]


def flatten(tensors: Sequence[Any], dtype: Any) -> Any:
    flat = [tf.reshape(tf.cast(each, dtype), [-1]) for each in tensors] or [tf.zeros(0, dtype)]
    return tf.concat(flat, 0)


def unflatten(vector: Any, like: Sequence[Any]) -> list[Any]:
    pieces = tf.split(vector, [math.prod(each.shape) for each in like]) if like else []
    return [
        tf.cast(tf.reshape(piece if each.dtype.is_floating else tf.round(piece), each.shape), each.dtype)
        for piece, each in zip(pieces, like, strict=True)
    ]


def _as_tensor(array: Vector) -> Any:
    if array.size >= _LARGE and array.flags.writeable and array.ctypes.data % ALIGNMENT_BYTES == 0:
        return tf.experimental.dlpack.from_dlpack(array.__dlpack__())
    return tf.constant(array)
