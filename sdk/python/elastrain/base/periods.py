"""Calendar periods, in this machine's time zone."""

from collections.abc import Sequence
from datetime import datetime, time, timedelta
from enum import StrEnum

from elastrain.base.errors import InvalidInputError
from elastrain.base.units import parse_duration

MAX_PERIODS = 1000


class Period(StrEnum):
    DAY = "day"
    WEEK = "week"
    MONTH = "month"
    TOTAL = "total"


SPLITS = ("user", "job", "tag", "node", "gpu-type")


def period_and_split(words: Sequence[str]) -> tuple[Period, str]:
    """Of the words that `usage --by` was given."""
    words = [word.lower().replace("_", "-") for word in words]
    for word in (word for word in words if word not in (*Period, *SPLITS)):
        raise InvalidInputError(f'by: "{word[:40]}" is none of {", ".join([*Period, *SPLITS])}.')
    periods, splits = {word for word in words if word not in SPLITS}, set(words).intersection(SPLITS)
    if len(periods) > 1 or len(splits) > 1:
        raise InvalidInputError("by: give one period, one split, or one of each, as in month and tag.")
    return Period(next(iter(periods), Period.TOTAL)), next(iter(splits), "user")


def parse_moment(text: str, now: datetime) -> datetime:
    """`2026-03-01`, `2026-03-01T12:00Z`, `2026-03`, or a time ago such as `30d`."""
    text = text.strip()
    try:
        if text[:4].isdecimal() and text[4:5] == "-":
            moment = datetime.fromisoformat(f"{text}-01" if len(text) == len("2026-03") else text)
        else:
            moment = now - timedelta(seconds=parse_duration(text))
        if 1970 < moment.year < 9000:
            return moment.astimezone()
    except (ValueError, OverflowError, InvalidInputError):
        pass
    raise InvalidInputError(
        f'"{text[:80]}" is not a date after 1970, or a time ago. Write, say, 2026-03-01, 2026-03 or 30d.'
    )


def boundaries(start: datetime, end: datetime, period: Period) -> list[datetime]:
    """The start, each local midnight at which a period begins, and the end. Weeks begin on Monday."""
    if start >= end:
        raise InvalidInputError(f"The start, {start:%F %R}, is not before the end, {end:%F %R}.")
    found, day = [start], start.astimezone().date()
    while period is not Period.TOTAL:
        if period is Period.MONTH:
            day = (day.replace(day=1) + timedelta(days=31)).replace(day=1)
        else:
            day += timedelta(days=1 if period is Period.DAY else 7 - day.weekday())
        if (midnight := datetime.combine(day, time()).astimezone()) >= end:
            break
        found.append(midnight)
        if len(found) > MAX_PERIODS:
            raise InvalidInputError(f"That is over {MAX_PERIODS} {period}s. Choose a longer period.")
    return [*found, end]
