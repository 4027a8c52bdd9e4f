"""Pickles the script's objects whole, with their functions, classes and the globals that those use.

Arrays and random generators stay outside the stream. So it is quick to make again and compare, and a copy
in the same process shares the arrays' memory.
"""

import contextlib
import io
import mmap
import pickle
import sys
import sysconfig
import threading
from collections.abc import Callable, Sequence
from pathlib import PurePath
from types import ModuleType
from typing import Any

import cloudpickle
import numpy as np

from elastrain_runtime.core.link import Array
from elastrain_runtime.data.generators import KINDS, global_generators

Rule = Callable[[Any], Any]
"""A framework's way with its own objects: what `__reduce__` would return, or NotImplemented. It may raise."""

_registering = threading.Lock()


class Pickled:
    def __init__(self, root: Any, rule: Rule, modules: Sequence[ModuleType], *, whole: bool = True) -> None:
        """`modules` go by value. Unless it has to be `whole`, this is what was met before any failure."""
        file = io.BytesIO()
        self._pickler = pickler = _Pickler(file, rule)
        with _registering, contextlib.ExitStack() as stack:
            registered = cloudpickle.list_registry_pickle_by_value()
            for module in (each for each in modules if each.__name__ not in registered):
                cloudpickle.register_pickle_by_value(module)
                stack.callback(cloudpickle.unregister_pickle_by_value, module)
            if not whole:
                stack.enter_context(contextlib.suppress(Exception))
            pickler.dump(root)
        self.stream, self.arrays, self.generators = file.getvalue(), pickler.arrays, pickler.generators

    def texts(self) -> list[str]:
        """Every string and path in it."""
        met = [thing for _, thing in sorted(self._pickler.memo.copy().values(), key=lambda pair: pair[0])]
        texts = [str(thing) for thing in met if isinstance(thing, str | PurePath)]
        return texts + [text for each in self.arrays if each.dtype.kind == "U" for text in each.flat]


def unpickled(stream: bytes, arrays: Sequence[Array], generators: Sequence[Any]) -> Any:
    outside = {"array": arrays, "generator": generators, "global": global_generators()}

    class Unpickler(pickle.Unpickler):
        def find_class(self, module: str, name: str) -> Any:
            if (module, name) == (__name__, _outside.__name__):
                return lambda kind, number: outside[kind][number]
            return super().find_class(module, name)

    return Unpickler(io.BytesIO(stream)).load()


_OURS = ("elastrain", "elastrain_runtime")


def modules_of_the_script() -> list[ModuleType]:
    """Importing them would run the script's code on another worker, and miss what has been set since."""
    installed = (sysconfig.get_path("stdlib"), sysconfig.get_path("platstdlib"))

    def is_own(name: str, module: Any) -> bool:
        if type(module) is not ModuleType or name != module.__name__ or name.partition(".")[0] in _OURS:
            return False
        path = vars(module).get("__file__") or ""
        return path.endswith(".py") and "-packages/" not in path and not path.startswith(installed)

    return [module for name, module in sys.modules.copy().items() if is_own(name, module)]


class _Pickler(cloudpickle.Pickler):  # type: ignore[misc]
    def __init__(self, file: io.BytesIO, rule: Rule) -> None:
        super().__init__(file)
        self._rule, self._globals = rule, global_generators()
        self.arrays: list[Array] = []
        self.generators: list[Any] = []

    def reducer_override(self, thing: Any) -> Any:
        if isinstance(thing, np.memmap) and isinstance(thing.base, mmap.mmap):
            order = "F" if np.isfortran(thing) else "C"
            return np.memmap, (str(thing.filename), thing.dtype, "r", thing.offset, thing.shape, order)
        if type(thing) in (np.ndarray, np.memmap) and not thing.dtype.hasobject:
            self.arrays.append(np.asarray(thing))
            return _outside, ("array", len(self.arrays) - 1)
        if isinstance(thing, KINDS):
            if thing in self._globals:
                return _outside, ("global", self._globals.index(thing))
            self.generators.append(thing)
            return _outside, ("generator", len(self.generators) - 1)
        if (reduced := self._rule(thing)) is not NotImplemented:
            return reduced
        reduced = super().reducer_override(thing)
        if isinstance(thing, type) and reduced is not NotImplemented and len(reduced) == 6:
            # With its tracking id, a class that is loaded here would overwrite the script's own.
            make, (*arguments, _, extra), *rest = reduced
            return make, (*arguments, None, extra), *rest
        return reduced


def _outside(kind: str, number: int) -> Any:
    raise pickle.UnpicklingError(f"The stream refers to {kind} {number}, which only `unpickled` can supply.")
