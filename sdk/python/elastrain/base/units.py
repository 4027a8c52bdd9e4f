"""Sizes, durations, ranges and ids as people type them, and back."""

import re

from elastrain.base.errors import InvalidInputError

_SIZE = re.compile(r"(-?\d{1,20}(?:\.\d+)?)\s*(?:([kmgt])(i?)b?|(b))?", re.IGNORECASE)
_SECONDS = {"d": 86400.0, "h": 3600.0, "m": 60.0, "s": 1.0, "ms": 0.001}
_DURATION_TERM = re.compile(
    r"(\d{1,12}(?:\.\d+)?)\s*(ms|d(?:ays?)?|h(?:(?:ou)?rs?)?|m(?:in(?:ute)?s?)?|s(?:ec(?:ond)?s?)?)\s*"
)
_RANGE = re.compile(r"(\d{1,9})(?:\s*(?:\.\.|-)\s*(\d{1,9}))?")


def parse_size(text: str) -> int:
    """Bytes in `16GiB`, `16Gi` (powers of 1024) or `16 GB` (powers of 1000)."""
    match = _SIZE.fullmatch(text.strip())
    if not match:
        raise InvalidInputError(f'"{text}" is not a size. Write, say, 16GiB or 512MiB.')
    number, prefix, binary, plain_bytes = match.groups()
    if float(number) <= 0:
        raise InvalidInputError(f'"{text}" is not above zero. Write, say, 16GiB or 512MiB.')
    if not (prefix or plain_bytes):
        raise InvalidInputError(f'"{text}" has no unit. Write {number}GiB or {number}MiB.')
    power = "kmgt".index(prefix.lower()) + 1 if prefix else 0
    size = round(float(number) * (1024 if binary else 1000) ** power)
    if not 0 < size < 2**63:
        raise InvalidInputError(f'"{text}" is out of range. Write, say, 16GiB or 512MiB.')
    return int(size)


def format_size(size_bytes: float) -> str:
    for unit in ("B", "KiB", "MiB", "GiB"):
        if size_bytes < 1024:
            return f"{round(size_bytes, 1):g}{unit}"
        size_bytes /= 1024
    return f"{round(size_bytes, 1):g}TiB"


def format_excess(size_bytes: int, limit_bytes: int) -> str:
    """By the difference, since a size just past its limit would be rounded to the limit itself."""
    return f"{format_size(size_bytes - limit_bytes)} more than the limit of {format_size(limit_bytes)}"


def parse_duration(text: str) -> float:
    """Seconds in `90s`, `5h30m` or `2 days`."""
    lowered = text.strip().lower()
    if re.fullmatch(r"\d+(\.\d+)?", lowered):
        if float(lowered) == 0:
            return 0.0
        raise InvalidInputError(f'"{text}" has no unit. Write {lowered}s, {lowered}m or {lowered}h.')
    if not lowered or _DURATION_TERM.sub("", lowered):
        raise InvalidInputError(f'"{text}" is not a duration. Write, say, 90s, 45m or 5h30m.')
    terms = _DURATION_TERM.findall(lowered)
    return sum(float(number) * _SECONDS[unit if unit == "ms" else unit[0]] for number, unit in terms)


def format_duration(seconds: float) -> str:
    """The two largest units: `12ms`, `8.5s`, `3m20s`, `5h30m`."""
    if seconds < 1:
        return f"{seconds * 1000:.0f}ms" if seconds else "0s"
    if seconds < 60:
        return f"{round(seconds, 1):g}s"
    large, small = ("m", "s") if seconds < 3600 else ("h", "m") if seconds < 86400 else ("d", "h")
    count, rest = divmod(round(seconds / _SECONDS[small]), round(_SECONDS[large] / _SECONDS[small]))
    return f"{count}{large}{rest}{small}" if rest else f"{count}{large}"


def parse_range(text: str) -> tuple[int, int]:
    """The ends of `1..4`, or twice the same for `2`."""
    match = _RANGE.fullmatch(text.strip())
    if not match:
        raise InvalidInputError(f'"{text}" is not a number or a range. Write, say, 2 or 1..4.')
    low, high = int(match[1]), int(match[2] or match[1])
    if low > high:
        raise InvalidInputError(f'"{text}" runs backwards. Write {high}..{low}.')
    return low, high


def format_range(low: int, high: int) -> str:
    return str(low) if low == high else f"{low}..{high}"


def is_sweep(text: str) -> bool:
    return bool(re.fullmatch(r"sweep-[0-9]{1,18}", text))


def count_of(count: int, noun: str) -> str:
    return f"{count} {noun}" if count == 1 else f"{count} {noun}s"
