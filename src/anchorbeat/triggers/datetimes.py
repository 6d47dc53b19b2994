"""Points in time as people give them: datetimes, dates and text.

Text may be ISO 8601, or anything else that can be read in only one way. dateutil's parser is not
used, because it guesses at ambiguous dates and takes whatever is missing from today.
"""

import re
from contextlib import suppress
from datetime import date, datetime, time, timedelta, timezone, tzinfo

from anchorbeat.errors import InvalidSchedule, shown
from anchorbeat.triggers import describe
from anchorbeat.triggers.instants import to_instant, to_reading
from anchorbeat.triggers.zones import wall_clock, zone_of

# A Monday and the first day of a year, by which most zones had the offset that they have today.
DEFAULT_ANCHOR = datetime(2001, 1, 1)

_YEARS = range(1900, 9000)
# No zone is further from UTC, so "09:00-17:00" is a span and not an offset.
_WIDEST_OFFSET = timedelta(hours=14)

# What `isoformat` writes. Every stored one-off has this form, so it is tried first.
_AS_STORED = re.compile(r"\d{4}-\d\d-\d\dT[\d:.+-]+")
_SHORT_HOUR = re.compile(r"(?:^|(?<=[ T]))(\d:)")
_TWELVE_HOUR = re.compile(r"(?:^|(?<= ))(0?[1-9]|1[0-2])((?::\d\d){0,2}) ?([AP])\.?M\b\.?")
# `fromisoformat` accepts more than this, and would misread "09.30" as a fraction of a second and
# "2030-01-31+02:00" as two o'clock.
_TIME = r"\d\d(?::?\d\d(?::?\d\d(?:[.,]\d+)?)?(?: ?[+-][\d:]+)?)?(?: ?Z)?"
_ISO = re.compile(rf"(?:\d{{4}}-?[\dW][\d-]{{2,5}})?(?:(?:^|[ T])(?P<time>{_TIME}))?")

_WEEKDAY = re.compile(r"(?i)\s*(mon|tue|wed|thu|fri|sat|sun)(?:r?s?|[a-z]*day)[,\s]+")
_PART = r"(\d{4}|\d\d?(?:ST|ND|RD|TH)?|[A-Z]{3,})"
_GAP = r"(?:[-/]|[.,] ?| OF | )"
_WRITTEN_OUT = re.compile(rf"{_PART}{_GAP}{_PART}{_GAP}{_PART}(?:(?:,? AT |,? |T)(\d\d:.*))?")
_MONTHS = {
    spelling.upper(): number
    for number, name in enumerate(describe.MONTHS[1:], 1)
    for spelling in (name, name[:3], name[:4])
}


def read_moment(value: object, what: str, *, time_alone: bool = False) -> date:
    """Return a datetime, or a date if that is all there is."""
    moment = _parsed(value, what) if isinstance(value, str) else value
    if isinstance(moment, time) and time_alone:
        moment = datetime.combine(DEFAULT_ANCHOR, moment)
    if not isinstance(moment, date):
        raise InvalidSchedule(
            f"{what}={shown(value)} has no date, or cannot be read in exactly one way: "
            "write the year first, a 24-hour time and no zone's name, "
            "as in '2030-01-31' or '2030-01-31 21:00'"
        )
    if moment.year not in _YEARS:
        raise InvalidSchedule(
            f"{what}={shown(value)} is out of range: use a year from {_YEARS[0]} to {_YEARS[-1]}"
        )
    if isinstance(moment, datetime) and moment.tzinfo:
        _check_offset(moment, what, value)
    return moment


def is_endless(end: object) -> bool:
    """Whether it is such as 9999-12-31, which databases have for "no end"."""
    moment = _parsed(end, "until") if isinstance(end, str) else end
    return isinstance(moment, date) and moment.year > _YEARS[-1]


def _check_offset(moment: datetime, what: str, value: object) -> None:
    if hasattr(moment.tzinfo, "localize") and moment.tzname() == "LMT":
        raise InvalidSchedule(
            f"{what}={moment} has the offset of over a century ago that pytz gives to tzinfo=: "
            f"use the zone's localize(), or ZoneInfo('{moment.tzinfo}')"
        )
    if abs(moment.utcoffset() or timedelta()) > _WIDEST_OFFSET:
        raise InvalidSchedule(
            f"{what}={shown(value)} has an offset that no zone has: give a single time"
        )


def own_zone(moment: date | None) -> tzinfo | None:
    return zone_of(moment.tzinfo) if isinstance(moment, datetime) and moment.tzinfo else None


def portable(moment: date, zone: tzinfo | None) -> datetime:
    """Return a datetime that ISO 8601 can hold: naive if it is in `zone`, else with an offset."""
    if not isinstance(moment, datetime):
        return datetime.combine(moment, time())
    local = datetime.combine(moment.date(), moment.time().replace(fold=0))
    if (offset := moment.utcoffset()) is None or (
        zone and not moment.fold and _is_in(moment, zone)
    ):
        return local
    return local.replace(tzinfo=timezone(offset))


def instant_of(moment: date, zone: tzinfo) -> int:
    """A moment without an offset is in the zone. A date stands for the midnight that starts it."""
    if isinstance(moment, datetime) and moment.tzinfo:
        return to_instant(moment)
    return wall_clock(zone).first_reaches(to_reading(portable(moment, None)))


def last_instant_of(end: date, zone: tzinfo) -> int:
    """Return the last instant that an end includes. A date stands for all of its day."""
    if isinstance(end, datetime):
        return instant_of(end, zone)
    return instant_of(end + timedelta(days=1), zone) - 1


def read_instant(value: object, zone: tzinfo, what: str = "at") -> int:
    """Read a time as `at()` does. A date is the midnight that starts it."""
    return instant_of(read_moment(value, what), zone)


def read_end(value: object, zone: tzinfo) -> int:
    return last_instant_of(read_moment(value, "until"), zone)


def portable_end(end: date, zone: tzinfo | None) -> date:
    """As `portable`, but a date stays one: when its day ends depends on the zone."""
    return portable(end, zone) if isinstance(end, datetime) else end


def _is_in(moment: datetime, zone: tzinfo) -> bool:
    # pytz has no fold: it marks the second pass of an hour by the offset alone.
    with suppress(InvalidSchedule):
        same_offset = moment.replace(tzinfo=zone).utcoffset() == moment.utcoffset()
        return same_offset and zone_of(moment.tzinfo) == zone
    return False


def _parsed(text: str, what: str) -> date | time | None:
    if _AS_STORED.fullmatch(text):
        return _from_iso(text)
    weekday = _WEEKDAY.match(text)
    found = _meanings(text[weekday.end() :] if weekday else text)
    if weekday:  # It may settle whether the day or the month comes first.
        names = {day: describe.WEEKDAYS[day.isoweekday()] for day in found if isinstance(day, date)}
        found = [day for day, name in names.items() if name[:3] == weekday[1].title()]
        if len(names) == 1 and not found:
            [(day, name)] = names.items()
            raise InvalidSchedule(
                f"{what}={shown(text)} has the wrong weekday: {day:%Y-%m-%d} is a {name}"
            )
    if len(found) > 1:
        raise InvalidSchedule(
            f"{what}={shown(text)} could have the day or the month first: "
            f"write the year first, as '{found[0]}' or '{found[1]}'"
        )
    return found[0] if found else None


def _meanings(text: str) -> list[date | time]:
    """Return all that a text could mean: nothing, one moment, or two for such as 03/02/2030."""
    text = _TWELVE_HOUR.sub(_in_24_hours, " ".join(text[:100].upper().split()))
    text = re.sub(r" ?(UTC|GMT)$", "Z", _SHORT_HOUR.sub(r"0\1", text))
    spellings = [text]
    if match := _WRITTEN_OUT.fullmatch(text):
        *parts, clock = match.groups("")
        spellings = [f"{day} {clock}".strip() for day in _dates(parts)] or spellings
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


def _from_iso(text: str) -> date | time | None:
    if match := _ISO.fullmatch(text):
        with suppress(ValueError):
            if text[2:3] == ":":
                return time.fromisoformat(text)
            return (datetime if match["time"] else date).fromisoformat(text)
    return None
