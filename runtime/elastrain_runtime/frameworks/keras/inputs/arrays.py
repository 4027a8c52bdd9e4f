"""Batches of arrays, in an order that is a function of a seed and the round."""

import base64
import io
import math
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from elastrain_runtime.core.errors import NotElastic
from elastrain_runtime.core.link import Array
from elastrain_runtime.core.seeds import derive
from elastrain_runtime.data.recipe import digest_of
from elastrain_runtime.frameworks.keras.inputs import internals
from elastrain_runtime.frameworks.keras.inputs.batches import Batch, Input, Layout, Place, leaves_of
from elastrain_runtime.frameworks.keras.inputs.reader import Reader, Setting, Snapshot

_PARTS = ("x", "y", "sample_weight")


class Arrays(Reader):
    """Keras copies arrays before it first reads them, so it misses what a callback writes to them later.

    For validation that is at the end of the first epoch. What has changed by then goes into checkpoints.
    """

    def __init__(self, given: Input, name: str, setting: Setting) -> None:
        super().__init__(name, setting)
        self._given = given
        structure, self.arrays = self._copied()
        self._rows = len(self.arrays[0])
        if not self._rows:
            raise NotElastic("its input is empty")
        self.size = int(given.batch_size or (math.ceil(self._rows / given.steps) if given.steps else 32))
        self.count = math.ceil(self._rows / self.size)
        self.layout = Layout.of(keras.tree.map_structure(_spec_of, structure))
        self._order: tuple[int, Array] | None = None
        self._digests = [digest_of([array]) for array in self.arrays]
        self._changed: dict[str, str] | None = None if name == "validation" else {}
        """By number, the arrays that differ from those at the call. None until they are copied for good."""
        self.marks = {"number of rows": self._rows, "batch size": self.size, "shuffle": str(given.shuffle)}
        self.marks |= dict(zip(_names_of(structure), self._digests, strict=True))

    def batch(self, place: Place) -> Batch | None:
        if self._order is None or self._order[0] != place.round:
            self._order = place.round, self._order_of(derive(self.setting.seed, "order", place.round))
        rows = self._order[1][place.index * self.size : (place.index + 1) * self.size]
        return Batch([array.take(rows, axis=0) for array in self.arrays]) if len(rows) else None

    def begin_epoch(self) -> None:
        if self._changed is None:
            self.arrays = self._copied()[1]
            pairs = enumerate(zip(self.arrays, self._digests, strict=True))
            self._changed = {str(n): _encoded(a) for n, (a, before) in pairs if digest_of([a]) != before}

    def snapshot(self) -> Snapshot:
        return {"changed": self._changed}

    def restore(self, snapshot: Snapshot) -> None:
        self._changed = snapshot.get("changed", self._changed)
        for number, text in (self._changed or {}).items():
            array = np.load(io.BytesIO(base64.b64decode(text)))
            if array.shape == self.arrays[int(number)].shape:  # else the resume is not exact anyway
                self.arrays[int(number)] = array.astype(self.arrays[int(number)].dtype)

    def _copied(self) -> tuple[Any, list[Array]]:
        given = self._given
        structure = internals.checked_arrays(given.x, given.y, given.sample_weight, given.class_weight)
        if not all(isinstance(leaf, np.ndarray | tf.Tensor) for leaf in leaves_of(structure)):
            raise NotElastic("its input is ragged or sparse")
        return structure, list(map(_copy_of, leaves_of(structure)))

    def _order_of(self, key: int) -> Array:
        rows = np.arange(self._rows, dtype=np.int64)
        if not self._given.shuffle:
            return rows
        # NumPy promises a fixed stream for a bit generator, but not for `permutation`.
        draws = np.random.PCG64(key).random_raw(self._rows)
        if self._given.shuffle == "batch":
            return np.lexsort((draws, rows // self.size))
        return np.argsort(draws, kind="stable")


def _copy_of(leaf: Any) -> Array:
    is_numeric = isinstance(leaf, np.ndarray) and leaf.dtype.kind not in "OSU"
    return np.array(leaf, order="C") if is_numeric else np.asarray(tf.convert_to_tensor(leaf).numpy())


def _encoded(array: Array) -> str:
    file = io.BytesIO()
    np.save(file, array.astype({"O": "S", "V": "float32"}.get(array.dtype.kind, array.dtype)))
    return base64.b64encode(file.getvalue()).decode()


def _names_of(structure: Any) -> list[str]:
    """Such as `array x['image']`."""
    parts = structure if isinstance(structure, tuple) else (structure,)
    return [
        f"array {name}{''.join(f'[{step!r}]' for step in path)}"
        for name, part in zip(_PARTS, parts, strict=False)
        for path, leaf in keras.tree.flatten_with_path(part)
        if leaf is not None
    ]


def _spec_of(array: Any) -> Any:
    if array is None:
        return None
    first = tf.convert_to_tensor(array[:1])
    return tf.TensorSpec((None, *first.shape[1:]), first.dtype)
