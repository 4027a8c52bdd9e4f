"""Reads a pipeline's head at any position. Forward is cheap; backward starts the round again."""

import threading
from collections import OrderedDict
from dataclasses import dataclass, field
from typing import Any

import tensorflow as tf

from elastrain.data import internals
from elastrain.data.head import Head

# Beyond this many elements, skipping inside TensorFlow is worth a new iterator.
_FAR = 256
_OPEN_ROUNDS = 2


@dataclass
class _Round:
    iterator: Any
    index: int
    """Of the element that the iterator gives next."""
    has_ended: bool = False
    recent: OrderedDict[int, list[Any]] = field(default_factory=OrderedDict)


class Cursor:
    def __init__(self, head: Head, must_finish_a_round: bool) -> None:
        """A cache keeps its content only once a reader has seen its end."""
        self._head, self._must_finish = head, must_finish_a_round
        self._lock = threading.Lock()
        self._rounds: dict[int, _Round] = {}
        self._kept = 4
        """How many elements stay at hand. It grows when orders come further out of sequence."""
        self.spec = head(0).element_spec

    def element(self, round_number: int, index: int) -> list[Any] | None:
        """As flat tensors. None past the end."""
        with self._lock:
            try:
                return self._read(self._round_for(round_number, index), index)
            except tf.errors.OpError:
                self._rounds.pop(round_number, None)  # it would go on after the element that failed
                raise

    def keep_up(self, round_number: int, index: int) -> None:
        known = self._rounds.get(round_number)
        if index - (known.index if known else 0) > _FAR and not (known and known.has_ended):
            self.element(round_number, index)

    def _round_for(self, round_number: int, index: int) -> _Round:
        known = self._rounds.get(round_number)
        if known and index < known.index and index not in known.recent:
            if known.index - index < _FAR:
                self._kept = max(self._kept, min(2 * (known.index - index), _FAR))
        elif known and (known.has_ended or index < 8 * known.index + _FAR):
            return known
        if self._must_finish and self._rounds and not known:
            self._must_finish = False
            for each in self._rounds.values():
                while not each.has_ended:
                    self._read(each, each.index)
        options = tf.data.Options()
        options.deterministic = True
        options.autotune.enabled = False
        options.experimental_optimization.apply_default_optimizations = False
        start = max(index - self._kept, 0)
        with tf.device("CPU"):
            opened = _Round(iter(self._head(round_number).skip(start).with_options(options)), start)
        self._rounds.pop(round_number, None)
        self._rounds = dict([*self._rounds.items(), (round_number, opened)][-_OPEN_ROUNDS:])
        return opened

    def _read(self, reading: _Round, index: int) -> list[Any] | None:
        while reading.index <= index and not reading.has_ended:
            if (element := internals.next_flat(reading.iterator)) is None:
                reading.has_ended = True
                break
            reading.recent[reading.index] = element
            reading.index += 1
            if len(reading.recent) > self._kept:
                reading.recent.popitem(last=False)
        return reading.recent.get(index)
