"""Points in time as people give them: datetimes, dates and ISO 8601 text."""

import re
from contextlib import suppress
from datetime import date, datetime, time, timedelta, timezone, tzinfo

from anchorbeat.errors import InvalidSchedule, shown
from anchorbeat.triggers.instants import to_instant, to_reading
from anchorbeat.triggers.wall_clock import wall_clock
from anchorbeat.triggers.zones import zone_of

# A Monday and the first day of a year, by which most zones had the offset that they have today.
DEFAULT_ANCHOR = datetime(2001, 1, 1)

_YEARS = range(1900, 9000)
_SHORT_HOUR = re.compile(r"(?:^|(?<=[ T]))(\d:)")
# Python reads more: "09.30" as a fraction of a second, and "2030-01-31+02:00" as two o'clock.
_TIME = r"\d\d(?::?\d\d(?::?\d\d(?:[.,]\d+)?)?(?: ?[+-][\d:]+)?)?(?: ?Z)?"
_ISO = re.compile(rf"(?:\d{{4}}-?[\dW][\d-]{{2,5}})?(?:(?:^|[ T])(?P<time>{_TIME}))?")
# No zone is further from UTC, so "09:00-17:00" is a span and not an offset.
_WIDEST_OFFSET = timedelta(hours=14)


def read_moment(value: object, what: str, *, time_alone: bool = False) -> date:
    """Return a datetime, or a date if that is all there is."""
    moment = _parsed(value) if isinstance(value, str) else value
    if isinstance(moment, time):
        if not time_alone:
            raise InvalidSchedule(
                f"{what}={shown(value)} has no date: write it as '2030-01-31 09:00'"
            )
        moment = datetime.combine(DEFAULT_ANCHOR, moment)
    if not isinstance(moment, date):
        raise InvalidSchedule(
            f"{what}={shown(value)} is not a date or time that can be read in only one way: "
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
    if (offset := moment.utcoffset()) is None:
        return local
    if zone and not moment.fold and _is_in(moment, zone):
        return local
    return local.replace(tzinfo=timezone(offset))


def instant_of(moment: datetime, zone: tzinfo) -> int:
    if moment.tzinfo:
        return to_instant(moment)
    return wall_clock(zone).first_reaches(to_reading(moment))


def _is_in(moment: datetime, zone: tzinfo) -> bool:
    # pytz has no fold: it marks the second pass of an hour by the offset alone.
    with suppress(InvalidSchedule):
        same_offset = moment.replace(tzinfo=zone).utcoffset() == moment.utcoffset()
        return same_offset and zone_of(moment.tzinfo) == zone
    return False


def _parsed(text: str) -> date | time | None:
    text = _SHORT_HOUR.sub(r"0\1", " ".join(text[:100].upper().split()))
    if match := _ISO.fullmatch(text):
        with suppress(ValueError):
            if text[2:3] == ":":
                return time.fromisoformat(text)
            return (datetime if match["time"] else date).fromisoformat(text)
    return None
