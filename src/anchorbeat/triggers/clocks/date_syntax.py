"""The text of dates and times: ISO 8601, and whatever else can be read in only one way.

dateutil's parser would guess, and take whatever is missing from today.
"""

import re
from contextlib import suppress
from datetime import date, datetime, time

from anchorbeat.triggers import describe

_SHORT_HOUR = re.compile(r"(?:^|(?<=[ T]))(\d:)")
_TWELVE_HOUR = re.compile(r"(?:^|(?<= ))(0?[1-9]|1[0-2])((?::\d\d){0,2}) ?([AP])\.?M\b\.?")
# Python reads more: "09.30" as a fraction of a second, and "2030-01-31+02:00" as two o'clock.
_TIME = r"\d\d(?::?\d\d(?::?\d\d(?:[.,]\d+)?)?(?: ?[+-][\d:]+)?)?(?: ?Z)?"
_ISO = re.compile(rf"(?:\d{{4}}-?[\dW][\d-]{{2,5}})?(?:(?:^|[ T])(?P<time>{_TIME}))?")

_PART = r"(\d{4}|\d\d?(?:ST|ND|RD|TH)?|[A-Z]{3,})"
_GAP = r"(?:[-/]|[.,] ?| OF | )"
_WRITTEN_OUT = re.compile(
    rf"(?:([A-Z]+),? )?{_PART}{_GAP}{_PART}{_GAP}{_PART}(?:(?:,? AT |,? |T)(\d\d:.*))?"
)
_MONTHS = {
    spelling.upper(): number
    for number, name in enumerate(describe.MONTHS[1:], 1)
    for spelling in (name, name[:3], name[:4])
}


def meanings(text: str) -> list[date | time]:
    """Return all that a text could mean: nothing, one moment, or two for such as 03/02/2030."""
    text = _TWELVE_HOUR.sub(_in_24_hours, " ".join(text[:100].upper().split()))
    text = re.sub(r" ?(UTC|GMT)$", "Z", _SHORT_HOUR.sub(r"0\1", text))
    spellings = [text]
    if match := _WRITTEN_OUT.fullmatch(text):
        weekday, *parts, clock = match.groups("")
        days = (day for day in _dates(parts) if _falls_on(day, weekday))
        spellings = [f"{day} {clock}".strip() for day in days] or spellings
    return [moment for moment in map(_from_iso, spellings) if moment is not None]


def _in_24_hours(match: re.Match[str]) -> str:
    return f"{int(match[1]) % 12 + 12 * (match[3] == 'P'):02}{match[2] or ':00'}"


def _dates(parts: list[str]) -> list[date]:
    first, second, third = parts
    # Nobody writes the day between the year and the month.
    orders = [(first, second, third), (third, second, first), (third, first, second)]
    found = set()
    for year, month, day in orders:
        if len(year) == 4:
            with suppress(ValueError):
                found.add(
                    date(int(year), _MONTHS.get(month) or int(month), int(day.rstrip("STNDRH")))
                )
    return sorted(found)


def _falls_on(day: date, weekday: str) -> bool:
    name = describe.WEEKDAYS[day.isoweekday()].upper()
    return weekday in ("", name, name[:3])


def _from_iso(text: str) -> date | time | None:
    if match := _ISO.fullmatch(text):
        with suppress(ValueError):
            if text[2:3] == ":":
                return time.fromisoformat(text)
            return (datetime if match["time"] else date).fromisoformat(text)
    return None
