"""Instants and durations are whole microseconds, so that arithmetic on them is exact."""

from datetime import UTC, datetime, timedelta, tzinfo

SECOND = 1_000_000
MINUTE = 60 * SECOND
HOUR = 60 * MINUTE
DAY = 24 * HOUR

_EPOCH = datetime(1970, 1, 1, tzinfo=UTC)
_MICROSECOND = timedelta(microseconds=1)


def to_instant(moment: datetime) -> int:
    """Return the microseconds from the Unix epoch to an aware datetime."""
    return (moment - _EPOCH) // _MICROSECOND


def to_datetime(instant: int, zone: tzinfo = UTC) -> datetime:
    return (_EPOCH + _MICROSECOND * instant).astimezone(zone)
