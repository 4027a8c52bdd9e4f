"""Batches of arrays: a function of a seed and a position, so any worker can make any part of any batch."""

import math
from typing import Any

import keras
import numpy as np
import tensorflow as tf
from numpy.typing import NDArray

from elastrain.training import internals
from elastrain.training.batches import WHOLE, Batch, Layout, Place, Share, digest_of_arrays, leaves_of
from elastrain.training.fit_call import Input, NotElastic
from elastrain.training.seeds import derive


class ArrayBatches:
    is_addressable = True

    def __init__(self, given: Input) -> None:
        structure = internals.checked_arrays(given.x, given.y, given.sample_weight, given.class_weight)
        if not all(isinstance(leaf, np.ndarray | tf.Tensor) for leaf in leaves_of(structure)):
            raise NotElastic("its input is ragged or sparse")
        self._arrays = [
            np.asarray(a) if isinstance(a, np.ndarray) else a.numpy() for a in leaves_of(structure)
        ]
        self._rows = len(self._arrays[0])
        if not self._rows:
            raise NotElastic("its input is empty")
        self._size = int(given.batch_size or (math.ceil(self._rows / given.steps) if given.steps else 32))
        self._shuffle = given.shuffle
        self._order: tuple[tuple[int, int], NDArray[np.int64]] | None = None
        self.count: int | None = math.ceil(self._rows / self._size)
        self.layout = Layout.of(keras.tree.map_structure(_spec_of, structure))

    def batch(self, seed: int, place: Place, share: Share = WHOLE) -> Batch | None:
        round_number, index = place.round, place.index
        if self._order is None or self._order[0] != (seed, round_number):
            self._order = (seed, round_number), self._order_of(derive(seed, "order", round_number))
        rows = self._order[1][index * self._size : (index + 1) * self._size]
        return Batch(self._arrays, rows) if len(rows) else None

    def begin_epoch(self, seed: int) -> None:
        pass

    def end_epoch(self, seed: int, epoch: int) -> None:
        pass

    def sample(self) -> Batch:
        """From all over the data, which may be sorted by class."""
        return Batch(
            self._arrays, np.linspace(0, self._rows - 1, min(self._size, self._rows), dtype=np.int64)
        )

    def fingerprint(self) -> str:
        return f"{self._size} {self._shuffle} {digest_of_arrays(self._arrays)}"

    def _order_of(self, key: int) -> NDArray[np.int64]:
        rows = np.arange(self._rows, dtype=np.int64)
        if not self._shuffle:
            return rows
        # NumPy promises a fixed stream for a bit generator, but not for `permutation`.
        draws = np.random.PCG64(key).random_raw(self._rows)
        if self._shuffle == "batch":
            return np.lexsort((draws, rows // self._size))
        return np.argsort(draws, kind="stable")


def _spec_of(array: Any) -> Any:
    return None if array is None else tf.TensorSpec.from_tensor(tf.convert_to_tensor(array[:1]))
