"""How commands print: results on stdout, progress on stderr, and users' text as text."""

import dataclasses
import json
import math
import re
import shutil
import sys
import textwrap
from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING, Annotated

import typer

if TYPE_CHECKING:
    from rich.console import Console

JsonFlag = Annotated[bool, typer.Option("--json", help="Print JSON.")]

_CONTROL_CHARACTERS = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")


def plain(text: str) -> str:
    """Text that cannot steer a terminal."""
    return _CONTROL_CHARACTERS.sub("\ufffd", text)


def say(message: str) -> None:
    print(plain(message), file=sys.stderr, flush=True)


def print_json(value: object) -> None:
    print(json.dumps(_as_json(value), indent=2))


def _as_json(value: object) -> object:
    if dataclasses.is_dataclass(value):
        value = vars(value)
    if isinstance(value, dict):
        return {key: _as_json(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_as_json(item) for item in value]
    return None if isinstance(value, float) and not math.isfinite(value) else value  # JSON has no NaN


def console(*, stderr: bool = False) -> "Console":
    from rich.console import Console

    return Console(stderr=stderr, markup=False, emoji=False, highlight=False)


def print_table(header: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    """Aligned columns. In a terminal that is too narrow, the last column wraps."""
    cells = [list(header), *([plain(str(cell)).replace("\n", " ") for cell in row] for row in rows)]
    widths = [max(_width(row[column]) for row in cells) + 2 for column in range(len(header) - 1)]
    room = shutil.get_terminal_size().columns - sum(widths) if sys.stdout.isatty() else 0
    for *first, last in cells:
        start = "".join(
            cell + " " * (width - _width(cell)) for cell, width in zip(first, widths, strict=True)
        )
        lines = textwrap.wrap(last, room) if room >= 20 else [last]
        print((start + ("\n" + " " * sum(widths)).join(lines)).rstrip())


def _width(text: str) -> int:
    if text.isascii():
        return len(text)
    from rich.cells import cell_len

    return cell_len(text)
