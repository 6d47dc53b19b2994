"""A Celery crontab whose time of day differs from one start to the next.

`crontab(hour=0, minute=randint(0, 59))` is a common way to spread load. To stock beat that is no
edit, since it remembers only the last run. So such a change moves a run, and does not drop it.
"""

import json
from dataclasses import replace
from datetime import UTC, datetime
from functools import lru_cache
from itertools import product

from anchorbeat.model.entry import Entry
from anchorbeat.triggers import rule_from_json
from anchorbeat.triggers.base import Trigger
from anchorbeat.triggers.instants import HOUR, MINUTE, to_datetime, to_instant


def earlier_draw(entry: Entry, fingerprint: str) -> Entry | None:
    """Return the entry as it was, if only its crontab's single minute or hour has changed since."""
    rule = entry.trigger.outline()
    if "crontab" not in rule:
        return None
    minute, hour, days = rule["crontab"].split(maxsplit=2)
    if not minute.isdigit():
        return None
    # The store keeps only a hash of the earlier trigger, so each candidate has to be tried.
    rest = json.dumps({**rule, "crontab": days})
    trigger_hash = fingerprint.partition("~")[0]
    trigger = _draws(rest, (hour,)).get(trigger_hash)
    if trigger is None and hour.isdigit():
        trigger = _draws(rest, tuple(map(str, range(24)))).get(trigger_hash)
    earlier = trigger and replace(entry, trigger=trigger)
    return earlier if earlier and earlier.fingerprint == fingerprint else None


def since(entry: Entry, earlier: Entry, reached: int, first_seen: int) -> int:
    """Return the instant after which the new draw is owed. The earlier one got to `reached`."""
    keeps_hours = _hours(entry) == _hours(earlier)
    pending, last = earlier.trigger.after(reached), earlier.trigger.before(reached + 1)
    if pending is not None:
        # The run that had not been sent yet is owed, even if its new time has passed.
        moment = to_datetime(pending, entry.trigger.zone)
        start = pending - moment.minute * MINUTE if keeps_hours else _midnight(moment)
        if start <= first_seen:
            return start - 1
    if keeps_hours and last is not None and last > earlier.since:
        # An hour that has had its run gets no second one.
        start = last - to_datetime(last, entry.trigger.zone).minute * MINUTE
        return max(first_seen, start + HOUR - 1)
    return max(first_seen, earlier.since)


def _hours(entry: Entry) -> str:
    return str(entry.trigger.outline()["crontab"].split()[1])


def _midnight(moment: datetime) -> int:
    return to_instant(moment.replace(hour=0, minute=0, fold=0))


@lru_cache(maxsize=32)
def _draws(rest: str, hours: tuple[str, ...]) -> dict[str, Trigger]:
    rule = json.loads(rest)
    triggers = (
        rule_from_json({**rule, "crontab": f"{minute} {hour} {rule['crontab']}"}).bind("", UTC)
        for minute, hour in product(range(60), hours)
    )
    return {trigger.fingerprint: trigger for trigger in triggers}
