"""Looks for state that an input's Python code shares with training, which only the chief would see change.

It reads the code's names and closures, and does not follow calls into other modules. So it can miss some.
"""

import dis
import functools
import inspect
import sys
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from types import CodeType, FunctionType, MethodType
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from elastrain.data.source import Uncuttable

_CHANGING_METHODS = {
    "append",
    "extend",
    "insert",
    "pop",
    "remove",
    "clear",
    "update",
    "add",
    "sort",
    "assign",
    "fill",
}
_MAX_ITEMS = 64  # a longer container holds data, not settings


@dataclass
class _Reach:
    """What some code can get at, and what it assigns."""

    objects: dict[int, Any] = field(default_factory=dict)
    read: set[object] = field(default_factory=set)
    """Globals as `(module, name)`, and closures' cells by id."""
    assigned: set[object] = field(default_factory=set)
    assigned_attributes: set[str] = field(default_factory=set)
    changes_containers: bool = False


def require_apart(code: list[Any], model: Any, callbacks: Iterable[Any]) -> None:
    """`code` is a PyDataset, or the Python functions of a pipeline."""
    ours = _reach_of(code)
    if id(model) in ours.objects:
        raise Uncuttable("its Python code refers to the model")
    for callback in callbacks:
        theirs, name = _reach_of([callback]), type(callback).__name__
        if any(isinstance(each, keras.utils.PyDataset) and id(each) in theirs.objects for each in code):
            raise Uncuttable(f"the callback {name} refers to it, and may change it")
        shared = [each for key, each in theirs.objects.items() if key in ours.objects]
        if ours.read & theirs.assigned or any(_may_change(theirs, each) for each in shared):
            raise Uncuttable(f"the callback {name} may change something that its Python code reads")


def objects_within_reach(code: list[Any]) -> list[Any]:
    """In an order that is the same in every process."""
    return list(_reach_of(code).objects.values())


def _may_change(reach: _Reach, shared: Any) -> bool:
    if isinstance(shared, dict | list | set | np.ndarray | tf.Variable | keras.Variable):
        return reach.changes_containers
    return not inspect.ismodule(shared) and not reach.assigned_attributes.isdisjoint(
        getattr(shared, "__dict__", ())
    )


def _reach_of(roots: list[Any]) -> _Reach:
    reach = _Reach()
    pending = [*roots, *(part for root in roots if not inspect.isroutine(root) for part in _parts_of(root))]
    while pending:
        each = pending.pop()
        if id(each) in reach.objects:
            continue
        reach.objects[id(each)] = each
        if isinstance(each, FunctionType):
            pending += _read_function(each, reach)
        elif isinstance(each, MethodType):
            pending += [each.__self__, each.__func__]
        elif isinstance(each, list | tuple | dict) and len(each) <= _MAX_ITEMS:
            pending += each.values() if isinstance(each, dict) else each
        elif isinstance(each, functools.partial):
            pending += [each.func, *each.args, *each.keywords.values()]
        elif _is_the_scripts_own(type(each)):
            pending += _parts_of(each)
    return reach


def _parts_of(thing: Any) -> list[Any]:
    methods = (
        each for kind in type(thing).__mro__ for name, each in vars(kind).items() if name != "__init__"
    )
    return [*getattr(thing, "__dict__", {}).values(), *methods]


def _is_the_scripts_own(kind: type) -> bool:
    if kind.__module__ == "__main__":
        return True
    path = getattr(sys.modules.get(kind.__module__), "__file__", None) or "site-packages"
    return "site-packages" not in path and kind.__module__.partition(".")[0] not in sys.stdlib_module_names


def _read_function(function: FunctionType, reach: _Reach) -> list[Any]:
    """The objects that it names. Of a library's function, only the one that it wraps."""
    if "site-packages" in function.__code__.co_filename:
        return [getattr(function, "__wrapped__", None)]
    cells = dict(zip(function.__code__.co_freevars, function.__closure__ or (), strict=True))
    found = [*(function.__defaults__ or ()), *map(_content_of, cells.values())]
    reach.read |= set(map(id, cells.values()))
    for step in _instructions_of(function.__code__):
        if step.opname == "LOAD_GLOBAL":
            reach.read.add((function.__module__, step.argval))
            found.append(function.__globals__.get(step.argval))
        elif step.opname == "STORE_GLOBAL":
            reach.assigned.add((function.__module__, step.argval))
        elif step.opname == "STORE_DEREF" and step.argval in cells:
            reach.assigned.add(id(cells[step.argval]))
        elif step.opname == "STORE_ATTR":
            reach.assigned_attributes.add(step.argval)
        elif step.opname == "STORE_SUBSCR" or (
            step.opname in ("LOAD_METHOD", "LOAD_ATTR") and step.argval in _CHANGING_METHODS
        ):
            reach.changes_containers = True
    return found


def _instructions_of(code: CodeType) -> Iterator[dis.Instruction]:
    yield from dis.get_instructions(code)
    for inner in code.co_consts:
        if isinstance(inner, CodeType):
            yield from _instructions_of(inner)


def _content_of(cell: Any) -> Any:
    try:
        return cell.cell_contents
    except ValueError:  # not assigned yet
        return None
