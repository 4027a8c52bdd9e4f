"""Reads a pipeline's head at any position. Forward is cheap; backward starts the round again."""

from typing import Any

import tensorflow as tf

from elastrain_runtime.frameworks.keras.inputs import internals
from elastrain_runtime.frameworks.keras.inputs.head import Head

# Beyond this many elements, skipping inside TensorFlow is worth a new iterator.
_FAR = 256


class Cursor:
    def __init__(self, head: Head, must_finish_a_round: bool) -> None:
        """A cache keeps its content only once a reader has seen its end."""
        self._head, self._must_finish = head, must_finish_a_round
        self._iterator: Any = None
        self._round = self._index = 0
        """Of the element that the iterator gives next."""

    def element(self, round_number: int, index: int) -> list[Any] | None:
        """As flat tensors. None past the end."""
        iterator, self._iterator = self._iterator, None  # after an error it would go on with the next element
        if iterator is not None and round_number != self._round and self._must_finish:
            self._must_finish = False
            while internals.next_flat(iterator) is not None:
                pass
        if iterator is None or round_number != self._round or not 0 <= index - self._index < _FAR:
            iterator, self._round, self._index = self._open(round_number, index), round_number, index
        for _ in range(index - self._index + 1):
            element = internals.next_flat(iterator)
        self._iterator, self._index = iterator, index + 1
        return element

    def close(self) -> None:
        self._iterator = None

    def _open(self, round_number: int, index: int) -> Any:
        options = tf.data.Options()
        options.deterministic = True
        options.autotune.enabled = False
        options.experimental_optimization.apply_default_optimizations = False
        with tf.device("CPU"):
            return iter(self._head(round_number).skip(index).with_options(options))
