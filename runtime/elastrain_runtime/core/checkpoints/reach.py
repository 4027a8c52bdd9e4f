"""Everything that some objects lead to: by attributes, items, closures, and the globals that their code
names.

Each object gets the path by which it was first met. A script that does the same again yields the same paths.
"""

import sys
import types
from collections import deque
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any

from elastrain_runtime.core.checkpoints import holders
from elastrain_runtime.core.checkpoints.holders import Holder, Rule, Slots, is_atom

MAX_OBJECTS = 1_000_000
_MAX_PATH = 2000


@dataclass(slots=True)
class Reached:
    path: str
    thing: Any
    holder: Holder
    slots: Slots
    """As they were when it was met."""
    mark: Any = None


class Reach:
    def __init__(self, rule: Rule) -> None:
        self._rule = rule
        self._names: set[str] = set()
        self._globals = holders.attributes(self._is_named, goes_by_names=True)
        self.by_id: dict[int, Reached] = {}
        self.by_path: dict[str, Reached] = {}
        self.is_complete = True
        self.has_iterators = False
        """Which change while they stay the same objects."""

    def add(self, roots: Iterable[tuple[str, Any]]) -> None:
        for identity, each in self.beyond(roots).items():
            while each.path in self.by_path:  # two classes may have one name
                each.path += "'"
            self.by_id[identity] = self.by_path[each.path] = each

    def beyond(self, roots: Iterable[tuple[str, Any]]) -> dict[int, Reached]:
        """What these lead to that is not known yet."""
        found: dict[int, Reached] = {}
        pending = deque(roots)
        while pending:
            while pending:
                path, thing = pending.popleft()
                if isinstance(thing, tuple):
                    pending += _children(path, enumerate(thing))
                elif not (is_atom(thing) or id(thing) in found or id(thing) in self.by_id):
                    pending += self._visit(path, thing, found)
            for each in [each for each in found.values() if each.holder.goes_by_names]:
                newly_named = {k: v for k, v in each.holder.read(each.thing).items() if k not in each.slots}
                each.slots |= newly_named
                pending += _children(each.path, newly_named.items())
            for name in sorted(self._names & sys.modules.keys()):  # a function may import one itself
                namespace = _namespace_of(sys.modules[name])
                if namespace and id(namespace) not in found and id(namespace) not in self.by_id:
                    pending.append((name, sys.modules[name]))
        return found

    def _visit(self, path: str, thing: Any, found: dict[int, Reached]) -> list[tuple[str, Any]]:
        if len(found) + len(self.by_id) > MAX_OBJECTS or len(path) > _MAX_PATH:
            self.is_complete = False
            return []
        if isinstance(thing, types.ModuleType) and (namespace := _namespace_of(thing)):
            return self._visit_globals(namespace, found)
        holder = self._rule(thing, self._names) or holders.holder_of(thing)
        if holder is None:
            self.has_iterators = True
            return []
        further = []
        if isinstance(thing, types.FunctionType) and holders.is_scripts_own(thing.__code__.co_filename):
            self._names.update(_names_in(thing.__code__))
            further = self._visit_globals(thing.__globals__, found)
        elif holders.is_scripts_class(type(thing)):
            further = [(f"class {type(thing).__qualname__}", type(thing))]
        slots = {} if holder.mark else holder.read(thing)
        found[id(thing)] = Reached(path, thing, holder, slots, holder.mark and holder.mark(thing))
        return further + _children(path, slots.items()) + _children(path, holder.leads_to(thing).items())

    def _visit_globals(self, namespace: Slots, found: dict[int, Reached]) -> list[tuple[str, Any]]:
        if id(namespace) not in found and id(namespace) not in self.by_id:
            found[id(namespace)] = Reached(str(namespace.get("__name__")), namespace, self._globals, {})
        return []

    def _is_named(self, name: str) -> bool:
        return not name.startswith("__") and (name in self._names or "globals" in self._names)


def _namespace_of(module: Any) -> Slots | None:
    """Of one of the script's own modules."""
    namespace = vars(module) if type(module) is types.ModuleType else {}
    is_own = namespace.get("__name__") == "__main__" or holders.is_scripts_own(namespace.get("__file__"))
    return namespace if is_own else None


def _children(path: str, slots: Iterable[tuple[Any, Any]]) -> list[tuple[str, Any]]:
    return [
        (path_of(path, key if is_atom(key) or isinstance(key, tuple) else number), value)
        for number, (key, value) in enumerate(slots)
        if not is_atom(value)
    ]


def path_of(path: str, key: Any) -> str:
    return f"{path}.{key}" if isinstance(key, str) else f"{path}[{key!r}]"


def _names_in(code: types.CodeType) -> Iterator[str]:
    yield from code.co_names
    for constant in code.co_consts:
        if isinstance(constant, types.CodeType):
            yield from _names_in(constant)
        elif isinstance(constant, str) and constant.isidentifier():  # as in `getattr(layer, "_rate")`
            yield constant
