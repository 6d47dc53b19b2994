"""What the store knows of an entry in the code, so that the next deploy can tell what changed."""

from collections.abc import Iterable
from contextlib import suppress
from dataclasses import replace
from datetime import UTC, datetime
from hashlib import blake2b
from typing import Any, NamedTuple

from anchorbeat.errors import InvalidSchedule
from anchorbeat.model.entry import Entry
from anchorbeat.model.progress import Progress
from anchorbeat.triggers import rule_from_json
from anchorbeat.triggers.base import Trigger
from anchorbeat.triggers.instants import HOUR, MINUTE, to_datetime, to_instant

# An entry that the leader's code has lacked for less than this is taken to be part of a
# rolling deploy, and is caught up when it returns.
ROLLOUT = HOUR


class DeclaredEntry(NamedTuple):
    fingerprint: str
    schedule: str
    # Its trigger as data, where it has such a form.
    rule: dict[str, Any] | None = None
    jitter: int = 0
    deadline: int | None = None
    # Set while the leader's code lacks the entry.
    left_at: int | None = None
    # How often its `start` has changed with no run in between, and the last run before that.
    start_changes: int = 0
    last_run: int | None = None

    @classmethod
    def of(cls, entry: Entry) -> "DeclaredEntry":
        policy, rule = entry.policy, entry.trigger.outline() or None
        return cls(entry.trigger.fingerprint, policy.schedule, rule, policy.jitter, policy.deadline)

    @property
    def start(self) -> str | None:
        return self.rule.get("start") if self.rule else None

    def has_lapsed(self, now: int) -> bool:
        return self.left_at is not None and now - self.left_at > ROLLOUT

    def has_trigger_of(self, other: "DeclaredEntry") -> bool:
        is_comparable = self.rule and other.rule
        return self.fingerprint == other.fingerprint and not (
            is_comparable and self.rule != other.rule
        )

    def trigger(self) -> Trigger | None:
        with suppress(InvalidSchedule):
            return rule_from_json(self.rule).bind("", UTC)
        return None


def digest(entries: Iterable[Entry]) -> str:
    names = "\n".join(sorted(entry.name for entry in entries))
    return blake2b(names.encode(), digest_size=8).hexdigest()


def has_start_from_clock(row: DeclaredEntry) -> bool:
    """Nobody types a fraction of a second, so such a start comes from `datetime.now()`."""
    return row.start is not None and datetime.fromisoformat(row.start).microsecond > 0


def with_first_start(entry: Entry, known: DeclaredEntry) -> Entry:
    """Return the entry as it is to run, given what the store knows of it.

    A start that is read from the clock is later in every process, so each restart would put off the
    next run. Such an entry keeps the start that it had first. Any other start is taken as written.
    """
    row, trigger = DeclaredEntry.of(entry), entry.trigger
    if row.start != known.start and has_start_from_clock(row) and has_start_from_clock(known):
        with suppress(InvalidSchedule):
            rule = rule_from_json(trigger.outline() | {"start": known.start})
            return replace(entry, trigger=rule.bind(entry.name, trigger.zone))
    return entry


def moved_run_after(
    entry: Entry, progress: Progress, before: DeclaredEntry, deployed: int
) -> int | None:
    """If a deploy has moved a Celery crontab's pending run into the past, return where to go on.

    `crontab(hour=0, minute=randint(0, 59))` is a common way to spread load. A restart at 00:20 that
    draws 10 in place of 30 would, as an ordinary edit, lose that day's run. Stock beat sends it, as
    it remembers only the last run. So the runs after the returned instant are owed.
    """
    old, new, earlier = before.rule or {}, entry.trigger.outline(), before.trigger()
    if not earlier or before.left_at or progress.edit or not {"crontab"} <= old.keys() & new.keys():
        return None
    (old_minute, old_hour, old_days), (minute, hour, days) = (
        rule["crontab"].split(maxsplit=2) for rule in (old, new)
    )
    keeps_hours = old_hour == hour
    is_one_a_day = all(map(str.isdigit, (old_minute, minute, old_hour, hour)))
    has_same_days = {**old, "crontab": old_days} == {**new, "crontab": days}
    pending = earlier.after(progress.position)
    if pending is None or not (has_same_days and (keeps_hours or is_one_a_day)):
        return None
    # Look at the hour, or the day, of the run that had not been sent yet.
    moment = to_datetime(pending, earlier.zone)
    midnight = to_instant(moment.replace(hour=0, minute=0, fold=0))
    after = (pending - moment.minute * MINUTE if keeps_hours else midnight) - 1
    old_runs, runs = (each.count(after, after + HOUR) for each in (earlier, entry.trigger))
    if keeps_hours and old_runs != runs:
        return None  # It now runs more or less often, so no run has simply moved.
    for _ in range(earlier.count(after, pending - 1)):  # So many of its runs have been sent.
        after = entry.trigger.after(after) or after
    after = max(after, progress.last or after)
    return after if entry.trigger.count(after, max(after, deployed)) else None
