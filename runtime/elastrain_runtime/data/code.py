"""The script's Python code in an input, such as a PyDataset, with all the state that it can reach.

Batches are made on copies, in the chief too. A copy is pickled again after a batch, to see that making it
has changed nothing. The script's own objects are pickled again after callbacks, to see whether the copies
still stand for them. So every batch is what the script's own objects would have given at that step.
"""

import functools
import pickle
import time
import zlib
from collections.abc import Callable, Sequence
from types import ModuleType
from typing import Any, TypeVar

import numpy as np

from elastrain_runtime.core.link import Array, Header, bytes_of
from elastrain_runtime.data.generators import Generators, key_entropy, numbered, seeded
from elastrain_runtime.data.pickling import Pickled, Rule, modules_of_the_script, unpickled
from elastrain_runtime.data.recipe import StateChanged

T = TypeVar("T")

LARGE_BYTES = 2**20
"""A larger array of the script's is read for changes only when an epoch begins."""

_CHEAP_SECONDS = 0.005
_PAUSE_FACTOR = 5


class _Pace:
    """Keeps a check that is dear, as for a million file names, to a small share of the time."""

    def __init__(self) -> None:
        self._due_at = 0.0

    def run(self, check: Callable[[], bool], is_needed: bool) -> bool | None:
        if not is_needed and time.monotonic() < self._due_at:
            return None
        began = time.thread_time()
        result = check()
        cost = time.thread_time() - began
        self._due_at = time.monotonic() + _PAUSE_FACTOR * cost if cost > _CHEAP_SECONDS else 0.0
        return result


class Original:
    """The script's own objects, as they are at one moment. Raises if they cannot be pickled."""

    def __init__(self, root: Any, rule: Rule) -> None:
        self.root, self._rule = root, rule
        self._modules = modules_of_the_script()
        Pickled(root, rule, self._modules)  # the first time leaves notes in classes
        self.pickled = Pickled(root, rule, self._modules)
        self.checksums = list(map(checksum_of, self.pickled.arrays))
        self._own = numbered(self.pickled.generators)
        self._pace = _Pace()

    def call(self, key: int, function: Callable[..., T], *arguments: Any) -> T:
        """Only while the generators are held."""
        with seeded(key, self._own):
            return function(*arguments)

    def find_generators(self) -> None:
        """For calls to objects that have changed since."""
        self._own = numbered(Pickled(self.root, self._rule, self._modules, whole=False).generators)

    def has_changed(self, *, thoroughly: bool) -> bool:
        def check() -> bool:
            now = Pickled(self.root, self._rule, self._modules)
            if (now.stream, now.generators) != (self.pickled.stream, self.pickled.generators):
                return True
            pairs = zip(now.arrays, self.checksums, strict=True)
            return any(
                checksum_of(a) != before for a, before in pairs if thoroughly or a.nbytes <= LARGE_BYTES
            )

        return bool(self._pace.run(check, thoroughly))

    def export(self) -> tuple[Header, dict[str, Array]]:
        """The settings and parts of a recipe, from which a `Copy` is made."""
        arrays = {
            f"array {number} {checksum}": array
            for number, (array, checksum) in enumerate(zip(self.pickled.arrays, self.checksums, strict=True))
        }
        content = np.frombuffer(pickle.dumps((self.pickled.stream, self._own)), np.uint8)
        name = f"code {checksum_of(content)}"
        return {"code": name, "arrays": list(arrays)}, {name: content} | arrays


class Copy:
    """Its arrays are read-only, since in the chief they are the script's own."""

    def __init__(
        self, settings: Header, parts: dict[str, Array], rule: Rule, generators: Generators | None = None
    ) -> None:
        stream, self._own = pickle.loads(parts[settings["code"]].data)
        arrays = [parts[name].view() for name in settings["arrays"]]
        for array in arrays:
            array.flags.writeable = False
        self.root = unpickled(stream, arrays, [generator for _, generator in self._own])
        self._rule, self._generators = rule, generators or _generators_of_a_maker()
        self._modules: Sequence[ModuleType] = modules_of_the_script()
        self._marks()  # the first time leaves notes in classes
        self._at_first = self._marks()
        self._pace = _Pace()

    def call(self, key: int, function: Callable[..., T], *arguments: Any) -> T:
        return self._generators.call(key, self._own, lambda: function(*arguments))

    def require_unchanged(self, *, surely: bool) -> None:
        """Unless `surely`, a dear check is made only now and then."""
        try:
            has_changed = self._pace.run(lambda: self._marks() != self._at_first, surely)
        except Exception:  # it holds something new, or another thread is changing it
            has_changed = True
        if has_changed:
            raise StateChanged

    def _marks(self) -> list[Any]:
        now = Pickled(self.root, self._rule, self._modules)
        arrays = [checksum_of(each) if each.flags.writeable else each.ctypes.data for each in now.arrays]
        return [now.stream, now.generators, arrays]


def checksum_of(array: Array) -> str:
    return f"{array.dtype.str} {array.shape} {zlib.crc32(bytes_of(array))}"


@functools.cache
def _generators_of_a_maker() -> Generators:
    """One for the process, since all of its inputs share the global generators."""
    key_entropy()
    return Generators()
