"""Finds the closures, globals, defaults and class attributes that a checkpoint of format 2 names."""

import functools
import types
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple


class Place(NamedTuple):
    value: Any
    assign: Callable[[Any], None]


def place_of(callback: Any, path: str) -> Place:
    """`path` is such as `on_epoch_end.losses`, or `Mine.count`. Raises LookupError."""
    first, *rest = path.split(".")
    owners = {owner.__name__: owner for owner in type(callback).__mro__}
    if first in owners:
        owner, name = owners[first], rest.pop(0)
        place = Place(vars(owner)[name], functools.partial(setattr, owner, name))
    else:
        place = _item({**vars(type(callback)), **vars(callback)}, first)
    for name in rest:
        if (inner := next(_places_in(place.value, name), None)) is None:
            raise LookupError(path)
        place = inner
    return place


def _places_in(code: Any, name: str) -> Iterator[Place]:
    fixed: dict[str, Any] = {}
    if isinstance(code, functools.partial):
        fixed = {"func": code.func, **{str(at): each for at, each in enumerate(code.args)}, **code.keywords}
    elif isinstance(code, types.MethodType | types.BuiltinMethodType):
        fixed = {"self": code.__self__, "func": getattr(code, "__func__", None)}
    elif isinstance(code, types.FunctionType):
        parameters = code.__code__.co_varnames[: code.__code__.co_argcount]
        fixed = dict(zip(parameters[::-1], (code.__defaults__ or ())[::-1], strict=False))
        fixed |= code.__kwdefaults__ or {}
        if name in code.__code__.co_freevars and code.__closure__:
            cell = code.__closure__[code.__code__.co_freevars.index(name)]
            yield Place(_content_of(cell), functools.partial(setattr, cell, "cell_contents"))
        elif name not in fixed:
            yield _item(code.__globals__, name)
    if name in fixed:
        yield _item(fixed, name)


def _item(names: dict[str, Any], name: str) -> Place:
    return Place(names.get(name), functools.partial(names.__setitem__, name))


def _content_of(cell: types.CellType) -> Any:
    try:
        return cell.cell_contents
    except ValueError:  # it has not been assigned yet
        return None
