"""`usage`."""

import csv
import dataclasses
import sys
from datetime import datetime
from typing import Annotated

import typer

from elastrain import InvalidInputError, UsageRow
from elastrain.base.periods import Period, parse_moment
from elastrain.cli.output import JsonFlag, print_json, print_table, say
from elastrain.cli.targets import connect

_FORMULA_STARTS = ("=", "+", "-", "@", "\t", "\r")


def usage(
    since: Annotated[str, typer.Option(metavar="WHEN", help="A date, a month, or a time ago.")] = "30d",
    until: Annotated[
        str | None, typer.Option(metavar="WHEN", help="The first moment left out. Default: now.")
    ] = None,
    by: Annotated[Period, typer.Option(help="A row for each user and each such period.")] = Period.TOTAL,
    user: Annotated[str, typer.Option(metavar="NAME", help="Only this user's.")] = "",
    as_json: JsonFlag = False,
    as_csv: Annotated[bool, typer.Option("--csv", help="Print CSV.")] = False,
) -> None:
    """Show GPU-hours by user and period. A CPU slot counts as a GPU, and a share as its fraction."""
    if as_json and as_csv:
        raise InvalidInputError("Give --json or --csv, not both.")
    now = datetime.now().astimezone()
    start, end = parse_moment(since, now), parse_moment(until, now) if until else now
    with connect() as client:
        rows = client.usage(start, end, by=by, user=user)
    if as_json:
        return print_json(rows)
    if as_csv:
        return _print_csv(rows)
    say(f"From {start:%F %R} to {end:%F %R %Z}{':' if rows else ', nothing was held.'}")
    return _print_table(rows, by) if rows else None


def _print_table(rows: list[UsageRow], by: Period) -> None:
    header = [by.upper(), "USER", "GPU-HOURS", "DATA-WORKER-HOURS", "JOBS"]
    label_length = len("2026-03" if by is Period.MONTH else "2026-03-01")
    cells = [
        [row.start[:label_length], row.user, _hours(row.gpu_hours), _hours(row.data_worker_hours), row.jobs]
        for row in rows
    ]
    first = 1 if by is Period.TOTAL else 0
    print_table(header[first:], [row[first:] for row in cells])


def _hours(hours: float) -> str:
    return "<0.01" if 0 < hours < 0.01 else f"{hours:.2f}"


def _print_csv(rows: list[UsageRow]) -> None:
    writer = csv.writer(sys.stdout, lineterminator="\n")
    writer.writerow(field.name for field in dataclasses.fields(UsageRow))
    writer.writerows(map(_cell, dataclasses.astuple(row)) for row in rows)


def _cell(value: object) -> object:
    """What a spreadsheet will not run as a formula."""
    if isinstance(value, str) and value.startswith(_FORMULA_STARTS):
        return f"'{value}"
    return f"{value:.6f}" if isinstance(value, float) else value
