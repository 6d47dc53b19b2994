"""Which of an entry's overdue runs are to be sent, and which are not."""

from bisect import bisect_left
from collections.abc import Iterator
from datetime import timedelta
from typing import NamedTuple

from anchorbeat.model.entry import Entry, Policy
from anchorbeat.model.outcome import Outcome, Reason
from anchorbeat.model.pause import Pause, Pauses, in_force
from anchorbeat.model.run import Run
from anchorbeat.triggers.base import Trigger
from anchorbeat.triggers.instants import SECOND


class Plan(NamedTuple):
    # Oldest first. What is skipped is always older than what is sent.
    skipped: list[Outcome]
    # The planned instants to send now.
    runs: list[int]
    # When there is more to do after those, if ever.
    next_due: int | None
    # A pause that runs from before it, or a one-off, are waiting out.
    waits_for: Pause | None = None


def plan(entry: Entry, after: int, now: int, pauses: Pauses, most: int) -> Plan:
    """Decide on the runs planned after `after`, sending no more than `most` of them."""
    trigger, skipped = entry.trigger, skips(entry, after, now, pauses)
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
            due = entry.due(planned)
            if due > now or len(runs) == most or _pause_over(entry, planned, pauses):
                return Plan(skipped, runs, due)
            if pauses and (pause := in_force(pauses, now)):
                return Plan(skipped, runs, due, pause)
            if may_be_slow:
                Run.of(entry.name, trigger, planned)
            runs.append(planned)
    except Exception:
        if not (runs or skipped):
            raise
        return Plan(skipped, runs, now)  # These go first. The next plan meets the error again.
    return Plan(skipped, runs, None)


def skips(entry: Entry, after: int, now: int, pauses: Pauses = ()) -> list[Outcome]:
    """Return the stretches to skip before the next run is sent, oldest first."""
    trigger, found = entry.trigger, list[Outcome]()
    while (first := trigger.after(after)) is not None:
        pause = _pause_over(entry, first, pauses)
        reasons = _reasons_to_skip(entry, after, now, pauses, pause)
        if (stretch := next((each for each in reasons if first <= each[0]), None)) is None:
            break
        until, reason, detail = stretch
        last = trigger.before(until + 1) or first
        runs = trigger.count(after, last)
        skip = Outcome(entry.name, reason, first, last, runs, now, detail)
        rule = trigger.outline() if runs > 1 else None
        found.append(skip._replace(by=pause.by if pause else "", rule=rule or None))
        after = last
    return found


def sends_newest(policy: Policy) -> bool:
    """Whether a missed run is sent however late it is, so long as no later one is due."""
    if policy.catch_up in ("all", None):
        return policy.catch_up_limit > 0
    return policy.catch_up == "latest" and policy.starting_deadline is None


def _pause_over(entry: Entry, planned: int, pauses: Pauses) -> Pause | None:
    """Return the pause that skips a run. A one-off waits for a pause to end instead."""
    once = entry.trigger.once
    position = entry.position_of(planned)
    return next((p for p in pauses if p.covers(position) and (p.cancels or not once)), None)


def _reasons_to_skip(
    entry: Entry, after: int, now: int, pauses: Pauses, pause: Pause | None
) -> Iterator[tuple[int, Reason, str]]:
    """Yield how far to skip, and why. `pause` is the one over the first owed run, if any."""
    newest = entry.last_due_before(now + 1) or after
    if pause and pause.cancels:
        yield pause.until or now, "cancelled", pause.note
    elif pause:
        yield min(newest, pause.until or newest), "paused", pause.note
    elif newest > after and not in_force(pauses, now):
        yield from _missed(entry, after, newest, now, pauses)


def _missed(
    entry: Entry, after: int, newest: int, now: int, pauses: Pauses
) -> Iterator[tuple[int, Reason, str]]:
    """Yield how far the entry's policy skips, and why, as far as the next pause."""
    trigger, policy = entry.trigger, entry.policy
    later = (pause for pause in pauses if pause.at > after and not pause.cancels)
    ahead = next((p for p in later if p.covers(trigger.after(p.at - 1) or 0)), None)
    if ahead and not trigger.once:
        newest = min(newest, trigger.before(ahead.at) or after)

    def is_superseded(planned: int) -> bool:
        following = trigger.after(planned)
        while following is not None and (pause := _pause_over(entry, following, pauses)):
            following = trigger.after(pause.until or now)
        return following is not None and entry.due(following) <= now

    missed = entry.last_due_before(now - policy.grace)
    if missed is not None and (missed := min(missed, newest)) > after:
        if policy.catch_up in ("all", None):
            if (expired := _last_expired(entry, missed, now)) is not None:
                # Each message gets a fresh expiry, so the worker would not drop these.
                expired -= not is_superseded(expired)
                yield expired, "missed", "older than its `expires`"
            if trigger.count(after, missed) > policy.catch_up_limit:
                limit = f"catch_up_limit={policy.catch_up_limit}"
                yield (
                    _last_over_limit(trigger, after, missed, policy.catch_up_limit),
                    "limit",
                    limit,
                )
        elif policy.catch_up == "none":
            yield missed, "missed", 'catch_up="none"'
        elif is_superseded(missed):
            yield missed, "missed", 'catch_up="latest"'
        elif policy.starting_deadline is not None and now - missed > policy.starting_deadline:
            yield missed, "missed", "beat_cron_starting_deadline"
        else:
            yield missed - 1, "missed", 'catch_up="latest"'
    if policy.overlap in ("skip", "replace"):
        # Of runs that are due together only one could start, and the newest is worth most.
        yield newest - 1, "overlap", ""


def _last_expired(entry: Entry, missed: int, now: int) -> int | None:
    """Return the last missed run whose message, had it left on time, would have expired by now."""
    expires = entry.options.get("expires", entry.task_expires)
    seconds = expires.total_seconds() if isinstance(expires, timedelta) else expires
    # Celery takes 0 for no expiry, and a date is the same for every run.
    if not isinstance(seconds, int | float) or not 0 < seconds * SECOND < now:
        return None
    expired = entry.last_due_before(now - round(seconds * SECOND))
    return None if expired is None else min(expired, missed)


def _last_over_limit(trigger: Trigger, after: int, until: int, limit: int) -> int:
    """Return the run just before the newest `limit` runs, by halving: there may be billions.

    Each step counts the runs that would be kept, which soon are few. Counting those to skip would
    ask a user's own trigger for all of them in each of some forty steps.
    """
    return after + bisect_left(
        range(after, until), True, key=lambda instant: trigger.count(instant, until) <= limit
    )
