"""Lets several commands take one group of flags. Typer itself reads flags only from a command's signature."""

import functools
import inspect
from collections.abc import Callable, Sequence
from typing import Any

Command = Callable[..., None]


def with_group(
    command: Command, name: str, flags: Sequence[inspect.Parameter], gather: Callable[..., object]
) -> Command:
    """The `flags` stand for the command's parameter `name`, which gets what `gather` makes of them.

    The command may declare one of them itself, for another default or help, and then gets it too.
    """
    own = inspect.signature(command).parameters

    @functools.wraps(command)
    def with_flags(**options: Any) -> None:
        options[name] = gather(**{flag.name: options[flag.name] for flag in flags})
        command(**{each: options[each] for each in own})

    added = [flag for flag in flags if flag.name not in own]
    parameters = [
        each.replace(kind=inspect.Parameter.KEYWORD_ONLY)
        for parameter in own.values()
        for each in (added if parameter.name == name else [parameter])
    ]
    with_flags.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
    with_flags.__annotations__ = {each.name: each.annotation for each in parameters}
    return with_flags
