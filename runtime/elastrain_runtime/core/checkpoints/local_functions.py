"""Pickles a function that a library has made inside another, such as a hook that it adds to a model."""

import dis
import importlib
import types
from collections.abc import Iterator
from typing import Any

from elastrain_runtime.core.checkpoints.holders import is_scripts_own


def reduced(function: types.FunctionType) -> Any:
    """NotImplemented if it rebinds a variable that it may share with other functions."""
    code = function.__code__
    if "<locals>" not in function.__qualname__:  # a decorator's wrapper is found by the name that it took
        return NotImplemented
    operations = (each.opname for inner in _codes_in(code) for each in dis.get_instructions(inner))
    if is_scripts_own(code.co_filename) or "STORE_DEREF" in operations:
        return NotImplemented
    place = function.__globals__["__name__"], code.co_qualname, code.co_firstlineno
    values = [cell.cell_contents for cell in function.__closure__ or ()]
    attributes = {"__defaults__": function.__defaults__, "__kwdefaults__": function.__kwdefaults__}
    return _function, (*place, values, attributes | vars(function))


def _function(module_name: str, name: str, line: int, values: list[Any], attributes: dict[str, Any]) -> Any:
    module: Any = importlib.import_module(module_name)
    every = _codes_in(module.__loader__.get_code(module_name))
    (code,) = (each for each in every if (each.co_qualname, each.co_firstlineno) == (name, line))
    function = types.FunctionType(code, vars(module), closure=tuple(map(types.CellType, values)))
    for key, value in attributes.items():
        setattr(function, key, value)
    return function


def _codes_in(code: types.CodeType) -> Iterator[types.CodeType]:
    yield code
    for constant in code.co_consts:
        if isinstance(constant, types.CodeType):
            yield from _codes_in(constant)
