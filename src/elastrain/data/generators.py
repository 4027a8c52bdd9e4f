"""Keys the draws of the user's Python code, which come from generators that all threads share."""

import contextlib
import gc
import random
import threading
from collections.abc import Callable, Iterable, Iterator
from typing import Any, TypeVar

import numpy as np

from elastrain.data import internals
from elastrain.training.seeds import derive

T = TypeVar("T")

_KINDS = (random.Random, np.random.RandomState, np.random.Generator)


class Generators:
    """Calls run side by side until one is seen to draw. From then on they take turns, each freshly seeded."""

    def __init__(self) -> None:
        self._generators = internals.global_generators()
        self._numbers = list(range(len(self._generators)))
        """What each one's seed is derived from."""
        self._draws = False
        self._unseeded_calls = 0
        self._changed = threading.Condition()
        self._turn = threading.RLock()
        self._queue = threading.Lock()  # without it, a thread that calls in a loop would starve the others
        self._holder: int | None = None

    def call(self, key: int, function: Callable[..., T], *arguments: Any) -> T:
        with self._changed:
            is_trusted = not self._draws
            self._unseeded_calls += is_trusted
        if is_trusted:
            before, failure = self._marks(), None
            try:
                result = function(*arguments)
            except Exception as error:
                failure = error
            finally:
                has_drawn = self._marks() != before
                with self._changed:
                    self._draws |= has_drawn
                    self._unseeded_calls -= 1
                    self._changed.notify_all()
            if not has_drawn:
                if failure:
                    raise failure
                return result
        with self.seeded(key):
            return function(*arguments)

    @contextlib.contextmanager
    def seeded(self, key: int) -> Iterator[None]:
        """The generators are put back afterwards."""
        with self.reserved():
            with self._changed:
                self._changed.wait_for(lambda: not (self._draws and self._unseeded_calls))
            states = [_state_of(each) for each in self._generators]
            for number, generator in zip(self._numbers, self._generators, strict=True):
                _seed(generator, derive(key, number))
            try:
                yield
            finally:
                for generator, state in zip(self._generators, states, strict=True):
                    _restore(generator, state)

    @contextlib.contextmanager
    def reserved(self) -> Iterator[None]:
        """For code outside the input that uses the global generators, such as callbacks."""
        if self._holder == threading.get_ident():
            yield
            return
        self._take_turn()
        try:
            yield
        finally:
            self._end_turn()

    @contextlib.contextmanager
    def released(self) -> Iterator[None]:
        """For code that waits for a batch, whose maker may need the turn that this thread has."""
        had_turn = self._holder == threading.get_ident()
        if had_turn:
            self._end_turn()
        try:
            yield
        finally:
            if had_turn:
                self._take_turn()

    def _take_turn(self) -> None:
        with self._queue:
            self._turn.acquire()
        self._holder = threading.get_ident()

    def _end_turn(self) -> None:
        self._holder = None
        self._turn.release()

    def adopt(self, objects: Iterable[Any]) -> None:
        """Key the generators among these too. Those seeded alike, for an image and its mask, stay so."""
        for new in objects:
            is_generator = isinstance(new, _KINDS) and not isinstance(new, random.SystemRandom)
            if is_generator and not any(new is known for known in self._generators):
                marks, mark = self._marks(), _mark_of(_state_of(new))
                self._numbers = [
                    *self._numbers,
                    self._numbers[marks.index(mark)] if mark in marks else len(marks),
                ]
                self._generators = [*self._generators, new]

    @contextlib.contextmanager
    def discovering(self) -> Iterator[None]:
        """Any generator that is drawn from meanwhile, such as a dataset's own, is put back and keyed too."""
        everything = gc.get_objects()
        kinds = {kind for kind in set(map(type, everything)) if issubclass(kind, _KINDS)}
        found = [
            each for each in everything if type(each) in kinds and not isinstance(each, random.SystemRandom)
        ]
        states = [(each, _state_of(each)) for each in found]
        try:
            yield
        finally:
            moved = [(each, state) for each, state in states if _mark_of(_state_of(each)) != _mark_of(state)]
            # Sorted, so that each has the same number in every process.
            for generator, state in sorted(moved, key=lambda pair: (type(pair[0]).__name__, repr(pair[1]))):
                _restore(generator, state)
                self.adopt([generator])
                self._draws = True

    def _marks(self) -> list[Any]:
        return [_mark_of(_state_of(each)) for each in self._generators]


def _state_of(generator: Any) -> Any:
    if isinstance(generator, random.Random):
        return generator.getstate()
    if isinstance(generator, np.random.RandomState):
        return generator.get_state(legacy=False)
    return generator.bit_generator.state


def _mark_of(state: Any) -> Any:
    """A form that can be compared."""
    if isinstance(state, dict):
        return [_mark_of(each) for each in state.values()]
    return state.tobytes() if isinstance(state, np.ndarray) else state


def _restore(generator: Any, state: Any) -> None:
    if isinstance(generator, random.Random):
        generator.setstate(state)
    elif isinstance(generator, np.random.RandomState):
        generator.set_state(state)
    else:
        generator.bit_generator.state = state


def _seed(generator: Any, key: int) -> None:
    if isinstance(generator, random.Random):
        generator.seed(key)
    elif isinstance(generator, np.random.RandomState):
        generator.seed([key >> 31, key % 2**31])
    else:
        generator.bit_generator.state = type(generator.bit_generator)(key).state
