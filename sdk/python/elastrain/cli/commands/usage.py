"""`usage`."""

from datetime import datetime
from typing import Annotated

import typer

from elastrain import InvalidInputError, UsageRow
from elastrain.base.periods import Period, parse_moment, period_and_split
from elastrain.cli.output import CsvFlag, JsonFlag, print_csv, print_json, print_table, say
from elastrain.cli.targets import connect

_LABELS = {"user": ["user"], "job": ["job", "name", "user"]}
_BY_HELP = "A period (day, week, month, total), a split (user, job, tag, node, gpu-type), or one of each."


def usage(
    since: Annotated[str, typer.Option(metavar="WHEN", help="A date, a month, or a time ago.")] = "30d",
    until: Annotated[
        str | None, typer.Option(metavar="WHEN", help="The first moment left out. Default: now.")
    ] = None,
    by: Annotated[list[str] | None, typer.Option(metavar="PERIOD|SPLIT", help=_BY_HELP)] = None,
    user: Annotated[str, typer.Option(metavar="NAME", help="Only this user's.")] = "",
    as_json: JsonFlag = False,
    as_csv: CsvFlag = False,
) -> None:
    """Show GPU-hours, and how many were idle. A CPU slot counts as a GPU, and a share as its fraction."""
    if as_json and as_csv:
        raise InvalidInputError("Give --json or --csv, not both.")
    now = datetime.now().astimezone()
    start, end = parse_moment(since, now), parse_moment(until, now) if until else now
    period, split = period_and_split([word for text in by or [] for word in text.split(",")])
    labels = _LABELS.get(split, [split.replace("-", "_")])
    with connect() as client:
        rows = client.usage(start, end, by=[period, split], user=user)
    if as_json:
        return print_json(rows)
    if as_csv:
        return _print_csv(rows, labels)
    say(f"From {start:%F %R} to {end:%F %R %Z}{':' if rows else ', nothing was held.'}")
    return _print_table(rows, period, labels) if rows else None


def _print_table(rows: list[UsageRow], period: Period, labels: list[str]) -> None:
    header = [period, *labels, "GPU-HOURS", "IDLE", "DATA-WORKER-HOURS", "JOBS"]
    label_length = len("2026-03" if period is Period.MONTH else "2026-03-01")
    cells = [
        [
            row.start[:label_length],
            *(getattr(row, label) or "-" for label in labels),
            *map(_hours, (row.gpu_hours, row.idle_gpu_hours, row.data_worker_hours)),
            row.jobs,
        ]
        for row in rows
    ]
    first = 1 if period is Period.TOTAL else 0
    print_table([word.upper().replace("_", "-") for word in header[first:]], [row[first:] for row in cells])


def _hours(hours: float) -> str:
    return "<0.01" if 0 < hours < 0.01 else f"{hours:.2f}"


def _print_csv(rows: list[UsageRow], labels: list[str]) -> None:
    header = ["start", "end", *labels, "gpu_hours", "data_worker_hours", "jobs", "idle_gpu_hours"]
    values = ([getattr(row, name) for name in header] for row in rows)
    print_csv(
        header, ([f"{each:.6f}" if isinstance(each, float) else each for each in row] for row in values)
    )
