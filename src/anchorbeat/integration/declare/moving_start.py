"""An interval in code that counts from `start=datetime.now()`, and so anew at every restart."""

from datetime import UTC, datetime, timedelta
from functools import lru_cache

from anchorbeat.errors import InvalidSchedule
from anchorbeat.triggers.base import Trigger
from anchorbeat.triggers.clocks.datetimes import instant_of
from anchorbeat.triggers.instants import HOUR, to_instant

# An app may read the clock a little before it imports this package.
_LOADED = datetime.now(UTC) - timedelta(seconds=10)


@lru_cache(maxsize=4096)
def refuse_moving_start(trigger: Trigger) -> None:
    """Raise if restarts would keep putting off the next run. Short intervals come to no harm."""
    rule = trigger.outline()
    if "every" not in rule or "start" not in rule:
        return
    start = datetime.fromisoformat(rule["start"])
    # Nobody types microseconds. A time from a database has them, but is from before this process.
    if not start.microsecond or not _is_recent(start, trigger):
        return
    following = trigger.after(first := instant_of(start, trigger.zone))
    if following is None or following - first >= HOUR:
        raise InvalidSchedule(
            f"start={start} was read from the clock, so each restart would put off the next run, "
            "perhaps for ever: leave start out, or write a fixed time such as start='09:00'"
        )


def _is_recent(start: datetime, trigger: Trigger) -> bool:
    if instant_of(start, trigger.zone) >= to_instant(_LOADED):
        return True
    # `now()` and `utcnow()` give no zone, and theirs may not be the entry's.
    readings = start.astimezone(), start.replace(tzinfo=start.tzinfo or UTC)
    return any(_LOADED <= reading <= datetime.now(UTC) for reading in readings)
