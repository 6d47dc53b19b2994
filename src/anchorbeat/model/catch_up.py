"""Which of an entry's overdue runs are to be sent, and which are not."""

from datetime import timedelta
from typing import NamedTuple

from anchorbeat.model.entry import Entry
from anchorbeat.model.outcome import Outcome, Reason
from anchorbeat.model.records import Pause
from anchorbeat.model.run import Run
from anchorbeat.triggers.base import Trigger
from anchorbeat.triggers.instants import SECOND


class Plan(NamedTuple):
    skipped: list[Outcome]
    # The planned instants to send now.
    runs: list[int]
    # When there is more to do after those, if ever.
    next_due: int | None


def plan(entry: Entry, after: int, now: int, pause: Pause | None, most: int) -> Plan:
    """Decide on the runs planned after `after`, sending no more than `most` of them."""
    trigger, skipped = entry.trigger, skips(entry, after, now, pause)
    # A trigger remembers its answers. Asking a user's own for each run's neighbours here means
    # that publishing and signals, which need them, do not wait for it.
    may_be_slow = entry.has_own_trigger
    for stretch in skipped:
        after = stretch.last
        if may_be_slow:
            Run.of(entry.name, trigger, after)
    runs: list[int] = []
    try:
        while (planned := trigger.after(runs[-1] if runs else after)) is not None:
            if (due := entry.due(planned)) > now or len(runs) == most:
                return Plan(skipped, runs, due)
            if may_be_slow:
                Run.of(entry.name, trigger, planned)
            runs.append(planned)
    except Exception:
        if not (runs or skipped):
            raise
        return Plan(skipped, runs, now)  # These go first. The next plan meets the error again.
    return Plan(skipped, runs, None)


def skips(entry: Entry, after: int, now: int, pause: Pause | None) -> list[Outcome]:
    """Return the skipped stretches among the runs planned after `after`, oldest first.

    What is skipped is always older than what is sent, so sending goes on after the last stretch.
    """
    trigger, policy = entry.trigger, entry.policy
    found: list[Outcome] = []

    def skip(until: int, reason: Reason, detail: str) -> None:
        nonlocal after
        first = trigger.after(after)
        if first is not None and first <= until:
            last = trigger.before(until + 1) or first
            runs = trigger.count(after, last)
            found.append(Outcome(entry.name, reason, first, last, runs, now, detail))
            after = last

    newest = _last_due_before(entry, now + 1)
    if newest is None or newest <= after:
        return found
    if pause:
        skip(newest if pause.until is None else min(newest, pause.until), "paused", pause.note)

    missed = _last_due_before(entry, now - policy.grace)
    if missed is not None and missed > after:
        if policy.catch_up == "all":
            if (expired := _last_expired(entry, missed, now)) is not None:
                # Each message gets a fresh expiry, so the worker would not drop these.
                is_newest = not _superseded(entry, expired, now)
                skip(expired - is_newest, "missed", "older than its `expires`")
            excess = trigger.count(after, missed) - policy.catch_up_limit
            if excess > 0:
                limit = f"catch_up_limit={policy.catch_up_limit}"
                skip(_nth(trigger, after, missed, excess), "limit", limit)
        elif policy.catch_up == "none":
            skip(missed, "missed", 'catch_up="none"')
        elif _superseded(entry, missed, now):
            skip(missed, "missed", 'catch_up="latest"')
        elif policy.starting_deadline is not None and now - missed > policy.starting_deadline:
            skip(missed, "missed", "beat_cron_starting_deadline")
        else:
            skip(missed - 1, "missed", 'catch_up="latest"')

    if policy.overlap == "skip":
        # Of runs that are due together only one could start, and the newest is worth most.
        skip(newest - 1, "overlap", "")
    return found


def _last_due_before(entry: Entry, instant: int) -> int | None:
    planned = entry.trigger.before(instant)
    if planned is not None and entry.due(planned) >= instant:
        return entry.trigger.before(planned)
    return planned


def _last_expired(entry: Entry, missed: int, now: int) -> int | None:
    """Return the last missed run whose message, had it left on time, would have expired by now."""
    expires = entry.options.get("expires")
    seconds = expires.total_seconds() if isinstance(expires, timedelta) else expires
    # Celery takes 0 for no expiry, and a date is the same for every run.
    if not isinstance(seconds, int | float) or not 0 < seconds * SECOND < now:
        return None
    expired = _last_due_before(entry, now - round(seconds * SECOND))
    return None if expired is None else min(expired, missed)


def _superseded(entry: Entry, planned: int, now: int) -> bool:
    following = entry.trigger.after(planned)
    return following is not None and entry.due(following) <= now


def _nth(trigger: Trigger, after: int, until: int, n: int) -> int:
    """Return the nth run after an instant, by halving: there may be billions to pass."""
    while trigger.after(after) != until:
        middle = (after + until + 1) // 2
        runs = trigger.count(after, middle)
        if runs >= n:
            until = trigger.before(middle + 1) or middle
        else:
            after, n = middle, n - runs
    return until
