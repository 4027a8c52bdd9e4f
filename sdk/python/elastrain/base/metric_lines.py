"""The lines of $ELASTRAIN_METRICS_FILE: one JSON object each. A job writes them, and its node reads them."""

import json
import os
from collections.abc import Mapping
from typing import Any

from elastrain.base.errors import InvalidInputError

VARIABLE = "ELASTRAIN_METRICS_FILE"
MAX_METRICS = 100
MAX_NAME_CHARACTERS = 100
MAX_LINE_BYTES = 64 * 1024
MAX_STEP = 2**53


def append(step: object, metrics: Mapping[str, object]) -> None:
    """Outside a job it only checks them, so that a script runs unchanged on a laptop."""
    number, values = checked(step, metrics)
    if (path := os.getenv(VARIABLE)) and not os.getenv("ELASTRAIN_IS_REPLAYING"):
        line = json.dumps(values if number is None else {"step": number} | values)
        # One write to a file that is open for appending, so that the lines of several processes do not mix.
        with open(path, "ab", buffering=0) as file:
            file.write(line.encode() + b"\n")


def parse(line: bytes) -> tuple[int | None, dict[str, float]]:
    """A logger's line may hold text too, such as a time or a phase. That is passed over."""
    if len(line) > MAX_LINE_BYTES:
        raise InvalidInputError(f"it is longer than the limit of {MAX_LINE_BYTES // 1024} KiB.")
    try:
        fields = json.loads(line)
    except (ValueError, RecursionError):
        fields = None
    if not isinstance(fields, dict):
        raise InvalidInputError('it is not a JSON object, such as {"step": 10, "val_loss": 0.3}.')
    step = fields.pop("step", None)
    # JavaScript and jq write NaN as null. To pass it over would leave the last good value standing.
    fields = {name: "nan" if value is None else value for name, value in fields.items()}
    return checked(step, {name: float(value) for name, value in fields.items() if _is_number(value)})


def checked(step: object, metrics: Mapping[str, object]) -> tuple[int | None, dict[str, float]]:
    if not 1 <= len(metrics) <= MAX_METRICS:
        raise InvalidInputError(f"a report has from 1 to {MAX_METRICS} metrics with numbers as values.")
    for name in metrics:
        if not (isinstance(name, str) and 1 <= len(name) <= MAX_NAME_CHARACTERS and name.isprintable()):
            raise InvalidInputError(f"a metric's name is 1 to {MAX_NAME_CHARACTERS} printable characters.")
    number = None if step is None else _number("step", step)
    if number is not None and not (0 <= number <= MAX_STEP and number.is_integer()):
        raise InvalidInputError(f"step: {number:g} is not a whole number of 0 or more.")
    values = {name: _number(name, value) for name, value in metrics.items()}
    return None if number is None else int(number), values


def _is_number(value: Any) -> bool:
    try:
        float(value)
    except (TypeError, ValueError, OverflowError):
        return False
    return True


def _number(name: str, value: Any) -> float:
    """A tensor or an array with one element will do."""
    try:
        if not isinstance(value, str | bytes):
            return float(value.item() if hasattr(value, "item") else value)
    except (TypeError, ValueError, OverflowError, RuntimeError):
        pass
    raise InvalidInputError(f"{name}: expected one number, found a {type(value).__name__}.")
