"""Keys the draws of the script's Python code, which come from generators that all threads share."""

import contextlib
import random
import threading
from collections.abc import Callable, Iterator, Sequence
from typing import Any, TypeVar

import numpy as np

from elastrain_runtime.core.seeds import derive

T = TypeVar("T")
Numbered = Sequence[tuple[int, Any]]
"""Generators, each with the number that its seed is derived from."""

KINDS = (random.Random, np.random.RandomState, np.random.Generator)

_NO_ENTROPY = random.Random(0)


def global_generators() -> list[Any]:
    """What is behind the functions of `random` and `numpy.random`, and in a job behind `default_rng()`."""
    entropy = getattr(vars(np.random.bit_generator)["randbits"], "__self__", None)
    keyed_entropy = entropy if type(entropy) is random.Random else _NO_ENTROPY
    return [random._inst, np.random.mtrand._rand, keyed_entropy]


def key_entropy() -> None:
    """In a process that a job's seed has not reached, lets `default_rng()` be keyed as it is in the chief."""
    if global_generators()[-1] is _NO_ENTROPY:
        vars(np.random.bit_generator)["randbits"] = random.Random().getrandbits


class Generators:
    """Calls run side by side until one is seen to draw. From then on they take turns, each freshly seeded."""

    def __init__(self) -> None:
        self.draws = False
        self.holds = 0
        """How often the script's other code has had its turn."""
        self._globals = global_generators()
        self._left = states_of(self._globals)
        """As the script's other code left them."""
        self._has_strayed = False
        self._unseeded_calls = 0
        self._changed = threading.Condition()
        self._turn = threading.RLock()
        self._queue = threading.Lock()  # without it, a thread that calls in a loop would starve the others
        self._holder: int | None = None

    def call(self, key: int, own: Numbered, function: Callable[[], T]) -> T:
        """`function` may be called twice, so it must work on a copy of the script's objects."""
        with self._changed:
            is_trusted = not self.draws
            self._unseeded_calls += is_trusted
        if is_trusted:
            watched = [*self._globals, *(generator for _, generator in own)]
            before, failure = states_of(watched), None
            try:
                result = function()
            except Exception as error:
                failure = error
            finally:
                has_drawn = states_of(watched) != before
                with self._changed:
                    self.draws |= has_drawn
                    self._has_strayed |= has_drawn
                    self._unseeded_calls -= 1
                    self._changed.notify_all()
            if not has_drawn:
                if failure:
                    raise failure
                return result
        with self._in_turn(), seeded(key, own):
            return function()

    @contextlib.contextmanager
    def held(self) -> Iterator[None]:
        """For the script's other code, such as callbacks, which finds the generators as it left them."""
        with self._in_turn():
            try:
                yield
            finally:
                self.holds += 1
                self._left = states_of(self._globals)

    @contextlib.contextmanager
    def _in_turn(self) -> Iterator[None]:
        if self._holder == threading.get_ident():
            yield
            return
        with self._queue:
            self._turn.acquire()
        try:
            self._holder = threading.get_ident()
            with self._changed:
                self._changed.wait_for(lambda: not (self.draws and self._unseeded_calls))
                if self._has_strayed:  # else they would depend on which process made which batch
                    restore(self._globals, self._left)
                    self._has_strayed = False
            yield
        finally:
            self._holder = None
            self._turn.release()


@contextlib.contextmanager
def seeded(key: int, own: Numbered) -> Iterator[None]:
    """These generators and the global ones, which are put back afterwards. No other thread may draw."""
    everything = [*enumerate(global_generators()), *own]
    generators = [generator for _, generator in everything]
    states = states_of(generators)
    for number, generator in everything:
        _seed(generator, derive(key, number))
    try:
        yield
    finally:
        restore(generators, states)


def numbered(own: Sequence[Any]) -> Numbered:
    """Those that the script seeded alike, for an image and its mask, stay so."""
    states = states_of([*global_generators(), *own])
    first = len(states) - len(own)
    return [(states.index(state), generator) for state, generator in zip(states[first:], own, strict=True)]


def states_of(generators: Sequence[Any]) -> list[Any]:
    """In a form that can be compared, and written as JSON."""

    def plain(state: Any) -> Any:
        if isinstance(state, dict):
            return {name: plain(value) for name, value in state.items()}
        return state.tolist() if isinstance(state, np.ndarray) else state

    def state_of(generator: Any) -> Any:
        if isinstance(generator, random.Random):
            return generator.getstate()
        if isinstance(generator, np.random.RandomState):
            return plain(generator.get_state(legacy=False))
        return plain(generator.bit_generator.state)

    return list(map(state_of, generators))


def restore(generators: Sequence[Any], states: Sequence[Any]) -> None:
    for generator, state in zip(generators, states, strict=True):
        if isinstance(generator, random.Random):
            generator.setstate((state[0], tuple(state[1]), state[2]))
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
