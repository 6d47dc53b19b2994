from datetime import datetime

from anchorbeat.triggers import zone_of
from anchorbeat.triggers.instants import to_datetime, to_instant


def bound(recurrence, name="job", zone="UTC"):
    return recurrence.rule.bind(name, zone_of(zone))


def instant(text, zone="UTC"):
    moment = datetime.fromisoformat(text)
    return to_instant(moment if moment.tzinfo else moment.replace(tzinfo=zone_of(zone)))


def runs(recurrence, after, count, name="job"):
    """Return up to `count` runs, as local times to the minute."""
    trigger, found = bound(recurrence, name), []
    planned = instant(after, trigger.zone)
    while len(found) < count and (planned := trigger.after(planned)) is not None:
        found.append(f"{to_datetime(planned, trigger.zone):%Y-%m-%d %H:%M}")
    return found
