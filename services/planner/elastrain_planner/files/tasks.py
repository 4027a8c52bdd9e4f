"""Task files: YAML with the tasks and the terms, or a CSV of tasks alone."""

import datetime
import difflib
import math
import re
import time
from collections.abc import Callable, Collection
from dataclasses import replace
from pathlib import Path
from typing import Any

from elastrain.base.errors import InvalidInputError
from elastrain.base.readers.text_file import read_text
from elastrain.base.readers.yaml_file import MAX_BYTES, Value, read_yaml
from elastrain.base.units import parse_duration, parse_size
from elastrain_kit.sheet import AmbiguousNumberError, Row, Sheet, parse_number, parse_sheet
from elastrain_planner.files.dates import END_OF_DAY, START_OF_DAY, parse_date
from elastrain_planner.model import (
    CPU,
    DEFAULT_MARGIN,
    MAX_GPUS_PER_VM,
    MAX_OWN_MACHINES,
    MAX_SECONDS,
    Billing,
    Order,
    OwnMachine,
    Quota,
    SpotRisk,
    Task,
    TransferPrices,
    own_machine,
)

_TASK_KEYS = ("name", "gpus", "runtime", "after", "command")
_INSTALL_SECONDS = 180
# For one task, or at the top for all.
_JOB_KEYS = ("requirements", "install_time", "env", "retries", "output_size")
_QUOTA_NAMES = ("cloud", "region", "instance_type", "gpu_type")
_RUNTIME_COLUMN = re.compile(r"(runtime|seconds|minutes|hours)[\s_:-]+(.+)", re.IGNORECASE)
_SLIPS = {
    "gpus": "gpus",
    "after": "after",
    "outputsize": "output_size",
}  # as a sheet knows them, and as written
_NULLS = ("~", "null")
_TOTALS = re.compile(r"((grand |sub-?)?totals?|sum):?", re.IGNORECASE)
_UNIT_SECONDS = {"seconds": 1, "minutes": 60, "hours": 3600}


def read_tasks(path: Path, now: float | None = None, overridden: Collection[str] = ()) -> Order:
    """An order that has no VM types yet. Its times count from `now`.

    The `overridden` keys are not read, so that last week's deadline does no harm where a flag replaces it.
    """
    start = time.time() if now is None else now
    if path.suffix.lower() in (".csv", ".tsv"):
        return Order(_tasks_in_sheet(read_text(path, MAX_BYTES), str(path)), (), margin=DEFAULT_MARGIN)
    readers: dict[str, Callable[[Value], Any]] = {
        "deadline": lambda value: value.parse(lambda text: parse_deadline(text, start)),
        "margin": lambda value: value.parse(parse_margin),
        "own": lambda value: _own_machines(value, start),
        "transfer": _transfer_prices,
        "budget": lambda value: value.parse(parse_budget),
        "billing": lambda value: value.parse(parse_billing),
        "boot_time": lambda value: value.parse(_parse_seconds),
        "regions": lambda value: tuple(item.text().strip() for item in value.items()),
        "quotas": lambda value: tuple(map(_quota, value.items())),
        "spot": _spot_risk,
        "workdir": Value.text,
        "tasks": lambda value: tuple(_task(item, for_all) for item in value.items()),
    }
    # A key left empty is more likely a slip than a wish for the default, so only `null` is passed over.
    values = read_yaml(path).mapping([*readers, *_JOB_KEYS])
    for_all = _given({key: values.pop(key) for key in _JOB_KEYS if key in values})
    terms = {
        key: readers[key](value)
        for key, value in values.items()
        if value.content not in _NULLS and key not in overridden
    }
    if not terms.get("tasks"):
        raise InvalidInputError(
            f"{path} has no tasks. List them under `tasks:`, each with a name and a runtime."
        )
    terms.setdefault("margin", DEFAULT_MARGIN)
    return Order(vm_types=(), spot_risk=terms.pop("spot", None), **terms)


def parse_deadline(text: str, now: float) -> int:
    """Seconds from now, for a duration or a date."""
    seconds = _seconds_until(text, now, math.floor, END_OF_DAY)
    if seconds < 0:
        raise InvalidInputError(f'"{text}" has passed. Write a later date.')
    return _above_zero(text, seconds)


def parse_margin(text: str) -> float:
    if not (found := re.fullmatch(r"(\d{1,3}(?:\.\d+)?)\s*%|0", text.strip())):
        raise InvalidInputError(f'"{text}" is not a percentage. Write, say, 10% or 0.')
    return float(found[1] or 0) / 100


def _seconds_until(text: str, now: float, rounding: Callable[[float], int], usual_time: datetime.time) -> int:
    if (moment := parse_date(text, now, usual_time)) is None:
        try:
            return _parse_seconds(text, rounding)
        except InvalidInputError as error:
            if "is not a duration" not in str(error):
                raise
            raise InvalidInputError(
                f'"{text}" is not a duration or a date. Write, say, 8h, Friday or 2027-01-01 17:00.'
            ) from None
    if moment - now > MAX_SECONDS:
        raise InvalidInputError(f'"{text}" is further off than the limit of {MAX_SECONDS // 86400} days.')
    return rounding(moment - now)


def parse_budget(text: str) -> float:
    try:
        dollars = parse_number(text, decimal_mark="" if "," in text else ".")
    except AmbiguousNumberError:
        raise
    except InvalidInputError:
        dollars = 0
    if not dollars:
        raise InvalidInputError(f'"{text}" is not an amount of dollars above zero. Write, say, 200.')
    return dollars


def parse_billing(text: str) -> Billing:
    try:
        return Billing(re.sub(r"[\s_]", "-", text.strip().lower()))
    except ValueError:
        raise InvalidInputError(f'"{text}" is no way of billing. Write per-second or hourly.') from None


def _parse_seconds(text: str, rounding: Callable[[float], int] = math.ceil) -> int:
    """Also `1,5h`, and `1:30:00` as spreadsheets write it."""
    text = re.sub(r"^(\d+):(\d\d):(\d\d)$", r"\1h\2m\3s", text.strip())
    seconds = parse_duration(re.sub(r"(\d),(\d{1,2})(?!\d)", r"\1.\2", text))
    if seconds > MAX_SECONDS:
        raise InvalidInputError(f'"{text}" is above the limit of {MAX_SECONDS // 86400} days.')
    return rounding(round(seconds, 6))


def parse_interval(text: str) -> int:
    return _above_zero(text, _parse_seconds(text))


def _above_zero(text: str, seconds: int) -> int:
    if seconds <= 0:
        raise InvalidInputError(f'"{text}" is too short. Write 1s or more.')
    return seconds


def _parse_count(text: str) -> int:
    if not (whole := re.fullmatch(r"\+?(\d{1,9})([.,]0{1,2})?", text.strip())):
        raise InvalidInputError(f'"{text}" is not a whole number. Write, say, 1 or 8.')
    return int(whole[1])


def _given(values: dict[str, Value]) -> dict[str, Value]:
    return {key: value for key, value in values.items() if value.content not in ("", *_NULLS)}


def _task(value: Value, for_all: dict[str, Value]) -> Task:
    fields = for_all | _given(value.mapping(_TASK_KEYS + _JOB_KEYS))
    if "name" not in fields:
        raise value.error("this task has no name. Add `name:`.")
    runtime, command = fields.get("runtime", Value("", "")), fields.get("command", Value([], ""))
    gpus = fields["gpus"].parse(_parse_count) if "gpus" in fields else 1
    if not (isinstance(runtime.content, str) and runtime.content):
        runtimes = runtime.mapping()
    elif gpus:
        raise runtime.error(f"name the GPU type too, as in `runtime: {{V100: {runtime.content}}}`.")
    else:
        runtimes = {CPU: runtime}
    install = _INSTALL_SECONDS * ("requirements" in fields)
    if "install_time" in fields:
        install = fields["install_time"].parse(_parse_seconds)
    return Task(
        name=fields["name"].text().strip(),
        runtimes={gpu.strip(): install + each.parse(parse_interval) for gpu, each in runtimes.items()},
        gpus=gpus,
        output_gb=fields["output_size"].parse(_parse_gb) if "output_size" in fields else Task.output_gb,
        after=tuple(item.text().strip() for item in fields["after"].items()) if "after" in fields else (),
        command=_for_shell(command.content)
        if isinstance(command.content, str)
        else tuple(item.text() for item in command.items()),
        place=value.place,
        requirements=fields["requirements"].text() if "requirements" in fields else "",
        retries=fields["retries"].parse(_parse_count) if "retries" in fields else 0,
        env={
            name: text.text()
            for source in (for_all, fields)
            if "env" in source
            for name, text in source["env"].mapping().items()
        },
    )


def _parse_gb(text: str) -> float:
    return 0.0 if text.strip() == "0" else parse_size(text) / 1e9


def _transfer_prices(value: Value) -> TransferPrices:
    fields = _given(value.mapping(("between_regions", "between_clouds")))
    return TransferPrices(
        **{key: each.parse(lambda text: parse_number(text, decimal_mark=".")) for key, each in fields.items()}
    )


def _own_machines(value: Value, now: float) -> tuple[OwnMachine, ...]:
    machines: list[OwnMachine] = []
    for item in value.items():
        fields = _given(item.mapping(("gpu_type", "gpus", "machines", "free_from")))
        if "gpu_type" not in fields:
            raise item.error("this machine has no GPU type. Add `gpu_type:`.")
        gpus, count = (
            fields[key].parse(_parse_count) if key in fields else 1 for key in ("gpus", "machines")
        )
        if not 1 <= gpus <= MAX_GPUS_PER_VM:
            raise fields["gpus"].error(
                f"one machine has 1 to {MAX_GPUS_PER_VM} GPUs, not {gpus}. For several, add `machines:`."
            )
        if len(machines) + count > MAX_OWN_MACHINES:
            raise item.error(f"this makes more than the limit of {MAX_OWN_MACHINES} machines. Give fewer.")
        free = fields.get("free_from", Value("0s", "")).parse(
            lambda text: max(_seconds_until(text, now, math.ceil, START_OF_DAY), 0)
        )
        for _ in range(count):
            machines.append(
                own_machine(f"own-{len(machines) + 1}", fields["gpu_type"].text().strip(), [free] * gpus)
            )
    return tuple(machines)


def _for_shell(command: str) -> tuple[str, ...]:
    return ("/bin/sh", "-c", command) if command else ()


def _quota(value: Value) -> Quota:
    fields = _given(value.mapping((*_QUOTA_NAMES, "max_vms", "max_gpus")))
    limits = [key for key in ("max_vms", "max_gpus") if key in fields]
    if len(limits) != 1:
        raise value.error("a quota needs either max_vms or max_gpus. For both, write two quotas.")
    names = {key: fields[key].text().strip() for key in _QUOTA_NAMES if key in fields}
    return Quota(fields[limits[0]].parse(_parse_count), "max_gpus" in fields, **names, place=value.place)


def _spot_risk(value: Value) -> SpotRisk | None:
    if not isinstance(value.content, str):
        fields = value.mapping(("interruption_interval", "checkpoint_interval"))
        return SpotRisk(**{key: each.parse(parse_interval) for key, each in fields.items()})
    word = value.content.strip().lower()
    if word not in ("true", "yes", "on", "false", "no", "off"):
        raise value.error(f'"{value.content}" is neither true nor false.')
    return SpotRisk() if word in ("true", "yes", "on") else None


def _tasks_in_sheet(text: str, source: str) -> tuple[Task, ...]:
    sheet = parse_sheet(text, source, ["name|task"])
    columns = {
        key: found for key, title in sheet.titles.items() if (found := _RUNTIME_COLUMN.fullmatch(title))
    }
    if not columns:
        raise InvalidInputError(
            f"{source} has no runtimes. Add a column for each GPU type, such as runtime_V100."
        )
    # Other columns are the user's own, unless they look like a slip for one of ours.
    for key in sorted(sheet.titles.keys() - {*columns, *_TASK_KEYS, *_SLIPS}):
        for meant in difflib.get_close_matches(key, _SLIPS.keys() - sheet.titles.keys(), n=1, cutoff=0.8):
            raise InvalidInputError(
                f'{source}: unknown column "{sheet.titles[key]}". Did you mean {_SLIPS[meant]}?'
            )
    decimal_mark = sheet.decimal_mark(columns)
    name_key = "name" if "name" in sheet.titles else "task"
    names = {row.text(name_key) for row in sheet.rows}

    def task(row: Row) -> Task:
        if _TOTALS.fullmatch(row.text(name_key)):
            raise sheet.error(
                row, name_key, "this looks like a row of totals. Delete it, or rename the task."
            )
        runtimes = {
            column[2]: _runtime_in_cell(sheet, row, key, column[1].lower(), decimal_mark)
            for key, column in columns.items()
            if row.has(key)
        }
        gpus = Value(row.text("gpus") or "1", f"{row.place}: gpus").parse(_parse_count)
        after = _split_names(row.text("after"), names) if row.has("after") else ()
        task = Task(row.text(name_key), runtimes, gpus, after, _for_shell(row.text("command")), row.place)
        if row.has("outputsize"):
            return replace(
                task, output_gb=Value(row.text("outputsize"), f"{row.place}: output_size").parse(_parse_gb)
            )
        return task

    return tuple(map(task, sheet.rows))


def _runtime_in_cell(sheet: Sheet, row: Row, key: str, unit: str, decimal_mark: str) -> int:
    if unit == "runtime":
        return Value(row.text(key), f"{row.place}: {sheet.titles[key]}").parse(parse_interval)
    return math.ceil(round(min(sheet.number(row, key, decimal_mark), 1e12) * _UNIT_SECONDS[unit], 6))


def _split_names(text: str, known: set[str]) -> tuple[str, ...]:
    """Commas and semicolons part names. So do spaces, except within a task's name."""
    pieces = [text] if text in known else [piece.strip() for piece in re.split(r"[,;]", text)]
    return tuple(name for piece in pieces for name in ([piece] if piece in known else piece.split()))
