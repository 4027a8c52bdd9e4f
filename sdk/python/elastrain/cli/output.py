"""How commands print: results on stdout, progress on stderr, and users' text as text."""

import dataclasses
import json
import math
import shutil
import sys
import textwrap
from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING, Annotated

import typer

from elastrain.base.printable import plain as plain
from elastrain.base.printable import say as say

if TYPE_CHECKING:
    from rich.console import Console

JsonFlag = Annotated[bool, typer.Option("--json", help="Print JSON.")]

CsvFlag = Annotated[bool, typer.Option("--csv", help="Print CSV.")]
_NARROWEST = 5
_FORMULA_STARTS = ("=", "+", "-", "@", "\t", "\r")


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


def print_csv(header: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    """No text in it is one that a spreadsheet would run as a formula."""
    import csv

    def cell(value: object) -> object:
        return f"'{value}" if isinstance(value, str) and value.startswith(_FORMULA_STARTS) else value

    csv.writer(sys.stdout, lineterminator="\n").writerows(map(cell, row) for row in (header, *rows))


def console(*, stderr: bool = False) -> "Console":
    from rich.console import Console

    return Console(stderr=stderr, markup=False, emoji=False, highlight=False)


def print_table(header: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    """Aligned columns. In a terminal that is too narrow, the last one wraps and the widest are cut."""
    cells = [[_one_line(cell) for cell in row] for row in [header, *rows]]
    widths = [max(_width(row[column]) for row in cells) for column in range(len(header))]
    if sys.stdout.isatty():
        widths = fitted(widths, shutil.get_terminal_size().columns)
    indent = " " * sum(width + 2 for width in widths[:-1])
    for *first, last in cells:
        start = "".join(_padded(cell, width) + "  " for cell, width in zip(first, widths, strict=False))
        print((start + f"\n{indent}".join(_wrapped(last, widths[-1]))).rstrip())


def fitted(widths: Sequence[int], columns: int) -> list[int]:
    *first, last = widths
    least_last = min(last, max(columns // 4, _NARROWEST))
    while first and sum(first) + 2 * len(first) + least_last > columns and max(first) > _NARROWEST:
        first[first.index(max(first))] -= 1
    return [*first, min(last, max(columns - sum(first) - 2 * len(first), _NARROWEST))]


def _one_line(cell: object) -> str:
    return plain(str(cell)).replace("\n", " ").replace("\t", " ")


def _padded(text: str, width: int) -> str:
    if _width(text) > width:
        while _width(text) >= width:
            text = text[:-1]
        text += "\N{HORIZONTAL ELLIPSIS}"
    return text + " " * (width - _width(text))


def _wrapped(text: str, width: int) -> list[str]:
    if _width(text) <= width:
        return [text]
    return textwrap.wrap(text, width if _width(text) == len(text) else max(width // 2, 1))


def _width(text: str) -> int:
    if text.isascii():
        return len(text)
    from rich.cells import cell_len

    return cell_len(text)
