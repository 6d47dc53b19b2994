"""A Celery crontab whose time of day differs from one start to the next.

`crontab(hour=0, minute=randint(0, 59))` is a common way to spread load. To stock beat that is no
edit, since it remembers only the last run. So such a change moves a run, and does not drop it.
"""

from datetime import datetime, timedelta

from anchorbeat.model.declared import DeclaredEntry
from anchorbeat.model.entry import Entry
from anchorbeat.model.outcome import Outcome
from anchorbeat.model.progress import Progress
from anchorbeat.triggers import cron_syntax
from anchorbeat.triggers.base import Trigger
from anchorbeat.triggers.instants import HOUR, MINUTE, to_datetime, to_instant


def follow(
    entry: Entry, progress: Progress, before: DeclaredEntry, first_seen: int, now: int
) -> Outcome | None:
    """If only a crontab's minutes or its single hour have changed, go on under the new time."""
    old, new, earlier = before.rule or {}, entry.trigger.outline(), before.trigger()
    if not earlier or before.left_at or progress.edit or not {"crontab"} <= old.keys() & new.keys():
        return None
    (old_minute, old_hour, old_days), (minute, hour, days) = (
        rule["crontab"].split(maxsplit=2) for rule in (old, new)
    )
    if keeps_hours := old_hour == hour:
        old_minutes, minutes = (
            cron_syntax.read_field(cron_syntax.MINUTE, m) for m in (old_minute, minute)
        )
        is_drawn = len(old_minutes.numbers) == len(minutes.numbers)
    else:
        is_drawn = all(map(str.isdigit, (old_minute, minute, old_hour, hour)))
    if {**old, "crontab": old_days} != {**new, "crontab": days} or not is_drawn:
        return None
    since = _since(earlier, entry.trigger, progress, first_seen, keeps_hours=keeps_hours)
    progress.position = since = max(since, progress.last or since)
    detail = "its time moved"
    if (entry.trigger.after(first_seen) or since + 1) <= since:
        detail += f", and this {'hour' if keeps_hours else 'day'} has had its run already"
    return Outcome.of(entry.name, "edited", min(since, now), now, detail)


def _since(
    earlier: Trigger, new: Trigger, progress: Progress, first_seen: int, *, keeps_hours: bool
) -> int:
    """Return the instant after which the new draw is owed."""
    if (pending := earlier.after(progress.position)) is not None:
        # The run that had not been sent yet is owed, even if its new time has passed.
        moment = to_datetime(pending, earlier.zone)
        start = pending - moment.minute * MINUTE if keeps_hours else _midnight(moment)
        if start <= first_seen:
            since = start - 1
            for _ in range(earlier.count(since, pending - 1)):  # These have had their turn.
                since = new.after(since) or since
            return since
    since = max(first_seen, progress.position)
    if (last := progress.last) is None:
        return since
    # An hour or a day that has had its run gets no second one.
    moment = to_datetime(last, earlier.zone)
    if keeps_hours:
        return max(since, last - moment.minute * MINUTE + HOUR - 1)
    return max(since, _midnight(moment + timedelta(days=1)) - 1)


def _midnight(moment: datetime) -> int:
    return to_instant(moment.replace(hour=0, minute=0, fold=0))
