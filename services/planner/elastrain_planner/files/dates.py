"""Dates as people write them: `Friday`, `tomorrow 9am`, `2027-01-01 17:00`. They are in local time."""

import re
from datetime import date, datetime, time, timedelta

from elastrain.base.errors import InvalidInputError

_WEEKDAYS = ("monday", "tuesday", "wednesday", "thursday", "friday", "saturday", "sunday")
_DATE = re.compile(
    r"(?:(?P<day>[a-z]{3,9})\b,?\s*)?(?P<date>\d{4}-\d\d?-\d\d?)?(?:(?:t|\s*)(?:at\s+)?"
    r"(?P<hour>\d\d?)(?=:|\s*[ap]m)(?::(?P<minute>\d\d))?(?::(?P<second>\d\d))?\s*(?P<half>[ap]m)?"
    r"\s*(?P<zone>z|utc|[+-]\d\d:?\d\d)?)?"
)
_END_OF_DAY = time(23, 59)


def parse_date(text: str, now: float) -> float | None:
    """A Unix time, or None if the text is no date. A day alone means its end, and a weekday the next such."""
    found = _DATE.fullmatch(text.strip().lower())
    # A time alone could be a duration, as spreadsheets write those.
    if not found or not (found["day"] or found["date"]):
        return None
    today = datetime.fromtimestamp(now).date()
    weekday = next((n for n, name in enumerate(_WEEKDAYS) if name.startswith(found["day"] or "?")), None)
    try:
        clock = _clock(found) if found["hour"] else _END_OF_DAY
        if found["date"]:
            day = date(*map(int, found["date"].split("-")))
            if found["day"] and weekday != day.weekday():
                raise ValueError(f"{day} is a {_WEEKDAYS[day.weekday()].title()}")
        elif found["day"] in ("today", "tomorrow"):
            day = today + timedelta(days=found["day"] == "tomorrow")
        elif weekday is None:
            return None
        else:
            day = today + timedelta(days=(weekday - today.weekday()) % 7)
            if datetime.combine(day, clock).timestamp() <= now:
                day += timedelta(days=7)
        return datetime.combine(day, clock).timestamp()
    except (ValueError, OverflowError) as error:
        raise InvalidInputError(f'"{text}" is not a date: {error}.') from None


def _clock(found: re.Match[str]) -> time:
    hour = int(found["hour"])
    if found["half"]:
        if not 1 <= hour <= 12:
            raise ValueError(f"with {found['half']}, the hour must be in 1..12")
        hour = hour % 12 + 12 * (found["half"] == "pm")
    zone = "+00:00" if found["zone"] in ("z", "utc") else found["zone"] or ""
    return time.fromisoformat(f"{hour:02}:{found['minute'] or '00'}:{found['second'] or '00'}{zone}")
