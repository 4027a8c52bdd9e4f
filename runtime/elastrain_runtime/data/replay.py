"""A log of all that has moved the inputs' own state on: reads in order, and hooks at the ends of epochs.

The state of a running generator cannot be saved, so a resumed job repeats the log. Callbacks do not run
then, but they draw from the same global generators. So the log also notes the state of a generator wherever
an input draws from it after other code has.
"""

import contextlib
import random
from collections.abc import Callable, Iterator
from typing import Any

from elastrain_runtime.core.seeds import derive
from elastrain_runtime.data import opened_files
from elastrain_runtime.data.data_files import DataFiles
from elastrain_runtime.data.generators import Generators, restore, states_of

Entry = list[Any]
"""An input's name, an action, a round, the first index and a count. Without a name: a note on generators."""

APART: Entry = ["", "apart", None]
"""From here on each input has global generators of its own."""

_NOTES_AT_FIRST = 32
_NOTES_A_HOOK = 2


class ReplayLog:
    """One for training and validation together, since they may share state."""

    def __init__(self, seed: int, generators: Generators, watched: Callable[[], list[Any]]) -> None:
        """`watched` gives the global generators, each a `random.Random` or a `RandomState`."""
        self._seed, self._generators, self._watched = seed, generators, watched
        self.entries: list[Entry] = []
        self.files = DataFiles()
        """Those that the inputs have opened meanwhile."""
        self._left: dict[int, Any] = {}
        """The state of each generator after an input last drew from it."""
        self._notes_left = _NOTES_AT_FIRST
        self._apart: dict[str, list[Any]] | None = None
        self._is_repeating = False

    @contextlib.contextmanager
    def noting(self, name: str, action: str, round_number: int = 0, index: int = 0) -> Iterator[None]:
        watched = self._watched()
        if self._apart is None and self._notes_left <= 0 and not self._is_repeating:
            # Other code draws between all reads, in plain Keras at no fixed point. The log must stay small.
            self._apart = {}
            self.entries.append(APART)
        drawing = self._shared(watched) if self._apart is None else self._own(name, watched)
        opened_files.take()
        try:
            with self._generators.held(), drawing:
                yield
        finally:
            self.files.add(opened_files.take())
        last = self.entries[-1] if self.entries else []
        if action == "read" and last[:3] == [name, action, round_number] and last[3] + last[4] == index:
            self.entries[-1] = [*last[:4], last[4] + 1]
        else:
            self.entries.append([name, action, round_number, index, 1])
        self._notes_left += _NOTES_A_HOOK * (action != "read")

    def repeat(self, entries: list[Entry], act: Callable[[str, str, int, int], None]) -> None:
        """`act` does one action of one input again, inside `noting`. The generators are put back after."""
        watched = self._watched()
        before, self._is_repeating = states_of(watched), True
        noted: dict[int, Any] = {}
        try:
            for name, action, *details in entries:
                if name:
                    round_number, first, count = details
                    for index in range(first, first + count):
                        states = self._left | noted
                        restore([watched[number] for number in states], list(states.values()))
                        noted = {}
                        act(name, action, round_number, index)
                elif action == "apart":
                    self._apart = {}
                else:
                    noted = dict(details[0])
        finally:
            with self._generators.held():
                restore(watched, before)
            self._is_repeating, self.entries = False, list(entries)
            hooks = sum(bool(name) and action != "read" for name, action, *_ in entries)
            notes = sum(not name for name, *_ in entries)
            self._notes_left = _NOTES_AT_FIRST + _NOTES_A_HOOK * hooks - notes

    @contextlib.contextmanager
    def _shared(self, watched: list[Any]) -> Iterator[None]:
        before = states_of(watched)
        yield
        drawn = {number: state for number, state in enumerate(states_of(watched)) if state != before[number]}
        if news := [[number, before[number]] for number in drawn if before[number] != self._left.get(number)]:
            self.entries.append(["", "generators", news])
            self._notes_left -= 1
        self._left |= drawn

    @contextlib.contextmanager
    def _own(self, name: str, watched: list[Any]) -> Iterator[None]:
        assert self._apart is not None
        outer, key = states_of(watched), derive(self._seed, name)
        if name in self._apart:
            restore(watched, self._apart[name])
        else:
            for generator in watched:
                generator.seed(key if isinstance(generator, random.Random) else key % 2**32)
        try:
            yield
        finally:
            self._apart[name] = states_of(watched)
            restore(watched, outer)
