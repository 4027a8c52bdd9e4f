"""What a callback's code reaches outside the callback: closures, globals, defaults and its class."""

import contextlib
import dis
import functools
import os
import site
import sysconfig
import types
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

UNSET = object()

_LIBRARIES = tuple(
    os.path.join(folder, "")
    for folder in (sysconfig.get_path("stdlib"), *site.getsitepackages(), site.getusersitepackages())
)


class OuterName(NamedTuple):
    get: Callable[[], Any]
    """UNSET until the name is first assigned."""
    set: Callable[[Any], None]


def outer_names(callback: Any) -> dict[str, OuterName]:
    """By a path such as `on_epoch_end.losses`, which is the same in every run of the script."""
    found: dict[str, OuterName] = {}
    seen: set[object] = set()

    def follow(path: str, code: Any) -> None:
        for name, identity, outer in _names_in(code):
            if identity not in seen:
                seen.add(identity)
                found[f"{path}.{name}"] = outer
                follow(f"{path}.{name}", outer.get())

    for name, value in vars(callback).items():
        follow(name, value)
    for owner in type(callback).__mro__:
        for name, value in vars(owner).items():
            if isinstance(value, types.FunctionType):
                if name != "__init__":
                    follow(name if owner is type(callback) else f"{owner.__name__}.{name}", value)
            elif not (
                hasattr(value, "__get__")
                or name.startswith(("__", "_abc"))
                or owner.__module__.startswith("keras.")
            ):
                accessors = (functools.partial(access, owner, name) for access in (getattr, setattr))
                found[f"{owner.__name__}.{name}"] = OuterName(*accessors)
    return found


def _names_in(code: Any) -> Iterator[tuple[str, object, OuterName]]:
    """Each with what tells it from another of the same name. Libraries' functions are not looked into."""
    fixed: dict[str, Any] = {}
    if isinstance(code, functools.partial):
        fixed = {"func": code.func, **{str(at): each for at, each in enumerate(code.args)}, **code.keywords}
    elif isinstance(code, types.MethodType | types.BuiltinMethodType):
        fixed = {"self": code.__self__, "func": getattr(code, "__func__", None)}
    elif isinstance(code, types.FunctionType) and not code.__code__.co_filename.startswith(_LIBRARIES):
        parameters = code.__code__.co_varnames[: code.__code__.co_argcount]
        fixed = dict(zip(parameters[::-1], (code.__defaults__ or ())[::-1], strict=False))
        fixed |= code.__kwdefaults__ or {}
        for name, cell in zip(code.__code__.co_freevars, code.__closure__ or (), strict=True):
            yield name, id(cell), _in_cell(cell)
        for name in _globals_of(code.__code__):
            yield name, (id(code.__globals__), name), _in_dictionary(code.__globals__, name)
    for name in fixed:  # these cannot be assigned, only changed in place
        yield name, (id(code), name), _in_dictionary(fixed, name)


def _globals_of(code: types.CodeType) -> Iterator[str]:
    for instruction in dis.get_instructions(code):
        if instruction.opname in ("LOAD_GLOBAL", "STORE_GLOBAL"):
            yield instruction.argval
    for constant in code.co_consts:
        if isinstance(constant, types.CodeType):
            yield from _globals_of(constant)


def _in_cell(cell: types.CellType) -> OuterName:
    def get() -> Any:
        with contextlib.suppress(ValueError):
            return cell.cell_contents
        return UNSET

    return OuterName(get, functools.partial(setattr, cell, "cell_contents"))


def _in_dictionary(names: dict[str, Any], name: str) -> OuterName:
    return OuterName(functools.partial(names.get, name, UNSET), functools.partial(names.__setitem__, name))
