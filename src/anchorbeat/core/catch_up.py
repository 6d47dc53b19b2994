"""Which of an entry's overdue runs are not to be sent."""

from anchorbeat.core.entry import Entry
from anchorbeat.core.outcome import Outcome, Reason
from anchorbeat.core.records import Pause
from anchorbeat.triggers.base import Trigger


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
            excess = trigger.count(after, missed) - policy.catch_up_limit
            if excess > 0:
                limit = f"catch_up_limit={policy.catch_up_limit}"
                skip(_nth(trigger, after, missed, excess), "limit", limit)
        elif policy.catch_up == "none":
            skip(missed, "missed", 'catch_up="none"')
        elif _superseded(entry, missed, now):
            skip(missed, "missed", 'catch_up="latest"')
        elif policy.deadline is not None and now - missed > policy.deadline:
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
