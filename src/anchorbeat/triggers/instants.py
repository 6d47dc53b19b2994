"""Instants and durations are whole microseconds, so that arithmetic on them is exact.

A reading of a wall clock is counted the same way, as if that clock showed UTC.
"""

from datetime import UTC, datetime, timedelta, tzinfo

SECOND = 1_000_000
MINUTE = 60 * SECOND
HOUR = 60 * MINUTE
DAY = 24 * HOUR

MICROSECOND = timedelta(microseconds=1)
_EPOCH = datetime(1970, 1, 1, tzinfo=UTC)
_LOCAL_EPOCH = datetime(1970, 1, 1)


def to_instant(moment: datetime) -> int:
    """Return the microseconds from the Unix epoch to an aware datetime."""
    return (moment - _EPOCH) // MICROSECOND


def to_datetime(instant: int, zone: tzinfo = UTC) -> datetime:
    return (_EPOCH + MICROSECOND * instant).astimezone(zone)


def optional_datetime(instant: int | None, zone: tzinfo) -> datetime | None:
    return None if instant is None else to_datetime(instant, zone)


def seconds_since(instant: int, now: int) -> float:
    """Return an age, which is 0 if another machine's clock has put the instant in the future."""
    return max(now - instant, 0) / SECOND


def to_reading(local: datetime) -> int:
    return (local - _LOCAL_EPOCH) // MICROSECOND


def to_local(reading: int) -> datetime:
    return _LOCAL_EPOCH + MICROSECOND * reading
