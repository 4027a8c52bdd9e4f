"""Batches as a function of a seed and a position, so that any worker can make any part of any batch."""

import hashlib
import math
from dataclasses import dataclass
from typing import Any

import keras
import numpy as np
import tensorflow as tf
from numpy.typing import NDArray

from elastrain.training import internals
from elastrain.training.fit_call import FitCall, NotElastic
from elastrain.training.seeds import derive

Leaves = list[NDArray[Any]]


@dataclass(frozen=True)
class Layout:
    """How a batch's arrays nest, and their types."""

    structure: Any
    specs: list[Any]

    def pack(self, leaves: Any) -> Any:
        remaining = iter(leaves)
        return keras.tree.map_structure(
            lambda leaf: None if leaf is None else next(remaining), self.structure
        )


@dataclass(frozen=True)
class Batch:
    arrays: Leaves
    order: NDArray[np.int64]
    """The rows of `arrays` that make up the batch."""

    def __len__(self) -> int:
        return len(self.order)

    def tensors(self, start: int, stop: int) -> list[Any]:
        return [tf.constant(array.take(self.order[start:stop], axis=0)) for array in self.arrays]


class ArrayBatches:
    """A round is one pass over the data."""

    def __init__(self, call: FitCall) -> None:
        if not internals.can_convert_arrays((call.x, call.y, call.sample_weight)):
            raise NotElastic(f"its input is a {type(call.x).__name__.lstrip('_')}, not arrays")
        structure = internals.checked_arrays(call.x, call.y, call.sample_weight, call.class_weight)
        leaves = [leaf for leaf in keras.tree.flatten(structure) if leaf is not None]
        if not all(isinstance(leaf, np.ndarray | tf.Tensor) for leaf in leaves):
            raise NotElastic("its input is ragged or sparse")
        self._arrays = [np.asarray(leaf) if isinstance(leaf, np.ndarray) else leaf.numpy() for leaf in leaves]
        self._rows = len(self._arrays[0])
        if not self._rows:
            raise NotElastic("its input is empty")
        steps = call.steps_per_epoch
        self.batch_size = int(call.batch_size or (math.ceil(self._rows / steps) if steps else 32))
        self.count = math.ceil(self._rows / self.batch_size)
        self._shuffle = call.shuffle
        self._order: tuple[tuple[int, int], NDArray[np.int64]] | None = None
        specs = [tf.TensorSpec((None, *a.shape[1:]), tf.constant(a[:1]).dtype) for a in self._arrays]
        self.layout = Layout(
            keras.tree.map_structure(lambda leaf: None if leaf is None else 0, structure), specs
        )

    def batch(self, seed: int, round_number: int, index: int) -> Batch:
        if self._order is None or self._order[0] != (seed, round_number):
            self._order = (seed, round_number), self._order_of(derive(seed, "order", round_number))
        return Batch(self._arrays, self._order[1][index * self.batch_size : (index + 1) * self.batch_size])

    def sample(self) -> Batch:
        """A batch's worth of rows from all over the data, which may be sorted by class."""
        return Batch(
            self._arrays, np.linspace(0, self._rows - 1, min(self.batch_size, self._rows), dtype=np.int64)
        )

    def fingerprint(self) -> str:
        hasher = hashlib.sha256(repr((self.batch_size, self._shuffle)).encode())
        for array in self._arrays:
            hasher.update(repr((array.shape, array.dtype.name)).encode())
            for start in range(0, self._rows, 1024):
                rows = array[start : start + 1024]
                hasher.update(repr(rows.tolist()).encode() if rows.dtype == object else rows.tobytes())
        return hasher.hexdigest()

    def _order_of(self, key: int) -> NDArray[np.int64]:
        rows = np.arange(self._rows, dtype=np.int64)
        if not self._shuffle:
            return rows
        # NumPy promises a fixed stream for a bit generator, but not for `permutation`.
        draws = np.random.PCG64(key).random_raw(self._rows)
        if self._shuffle == "batch":
            return np.lexsort((draws, rows // self.batch_size))
        return np.argsort(draws, kind="stable")
