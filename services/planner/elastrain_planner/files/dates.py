"""Dates as people write them: `Friday`, `tomorrow 9am`, `8 Jan`, `2027-01-01 17:00`. In local time."""

import re
from datetime import date, datetime, time, timedelta

from elastrain.base.errors import InvalidInputError

_WEEKDAYS = ("monday", "tuesday", "wednesday", "thursday", "friday", "saturday", "sunday")
_MONTHS = (
    *("january", "february", "march", "april", "may", "june"),
    *("july", "august", "september", "october", "november", "december"),
)
_MONTH = "(?P<month>" + "|".join(f"{name[:3]}(?:{name[3:]})?" for name in _MONTHS) + r")\b\.?"
_DAY, _YEAR = r"(?P<day>\d\d?)(?:st|nd|rd|th)?\b", r"(?:,?\s+(?P<year>\d{4})\b)?,?"
_NAMED_DATES = (re.compile(rf"\b{_DAY}\s+{_MONTH}{_YEAR}"), re.compile(rf"\b{_MONTH}\s+{_DAY}(?!:){_YEAR}"))
_DATE = re.compile(
    r"(?:(?P<day>[a-z]{3,9})\b,?\s*)?(?P<date>\d{4}-\d\d?-\d\d?)?(?:(?:t|\s*)(?:at\s+)?"
    r"(?P<hour>\d\d?)(?=:|\s*[ap]m)(?::(?P<minute>\d\d))?(?::(?P<second>\d\d))?\s*(?P<half>[ap]m)?"
    r"\s*(?P<zone>z|utc|[+-]\d\d:?\d\d)?)?"
)
START_OF_DAY, END_OF_DAY = time(0, 0), time(23, 59)


def parse_date(text: str, now: float, usual_time: time = END_OF_DAY) -> float | None:
    """A Unix time, or None if the text is no date. A day alone is at `usual_time`."""
    if text.strip().lower() == "now":
        return now
    found = _DATE.fullmatch(_in_digits(text.strip().lower(), now))
    # A time alone could be a duration, as spreadsheets write those.
    if not found or not (found["day"] or found["date"]):
        return None
    weekday = next((n for n, name in enumerate(_WEEKDAYS) if name.startswith(found["day"] or "?")), None)
    try:
        clock = _clock(found) if found["hour"] else usual_time
        today = datetime.fromtimestamp(now, clock.tzinfo).date()  # in a given zone it may be another day
        if found["date"]:
            day = date(*map(int, found["date"].split("-")))
            if found["day"] and weekday != day.weekday():
                raise ValueError(f"{day} is a {_WEEKDAYS[day.weekday()].title()}")
        elif found["day"] in ("today", "tomorrow"):
            day = today + timedelta(days=found["day"] == "tomorrow")
        elif weekday is None:
            return None
        else:  # the next such weekday
            day = today + timedelta(days=(weekday - today.weekday()) % 7)
            if found["hour"] and datetime.combine(day, clock).timestamp() <= now:
                day += timedelta(days=7)
        return datetime.combine(day, clock).timestamp()
    except (ValueError, OverflowError) as error:
        raise InvalidInputError(f'"{text}" is not a date: {error}.') from None


def _in_digits(text: str, now: float) -> str:
    """Writes `2027/1/8`, `8 Jan 2027` and `Jan 8` as `2027-1-8`. `8/1/2027` could be either of two days."""
    today = datetime.fromtimestamp(now).date()

    def in_digits(found: re.Match[str]) -> str:
        month, day = 1 + [name[:3] for name in _MONTHS].index(found["month"][:3]), int(found["day"])
        # Without a year it is the nearest such day, so that last week's is not taken for next year's.
        year = found["year"] or today.year + round((today.month - month) / 12)
        return f"{year}-{month}-{day}"

    for pattern in _NAMED_DATES:
        text = pattern.sub(in_digits, text)
    return re.sub(r"\b(\d{4})/(\d\d?)/(\d\d?)", r"\1-\2-\3", text)


def _clock(found: re.Match[str]) -> time:
    hour = int(found["hour"])
    if found["half"]:
        if not 1 <= hour <= 12:
            raise ValueError(f"with {found['half']}, the hour must be in 1..12")
        hour = hour % 12 + 12 * (found["half"] == "pm")
    zone = "+00:00" if found["zone"] in ("z", "utc") else found["zone"] or ""
    return time.fromisoformat(f"{hour:02}:{found['minute'] or '00'}:{found['second'] or '00'}{zone}")
