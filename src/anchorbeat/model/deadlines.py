"""Which of an entry's runs are overdue.

A run is overdue once its deadline has passed and neither it nor a later run has succeeded, whether
or not it was ever sent. A run that was skipped on purpose, or cancelled, is excused.
"""

from typing import NamedTuple

from anchorbeat.model.entry import Entry
from anchorbeat.model.history import History
from anchorbeat.model.pause import Pauses, in_force

_EXCUSES = ("paused", "veto", "declined", "cancelled", "edited")
_MOST_REPORTED_AT_ONCE = 100


class Lateness(NamedTuple):
    # The planned time of the oldest run that is overdue.
    overdue: int | None
    # The overdue runs that have not been reported yet.
    unreported: list[int]
    # When the next run will be overdue, unless it succeeds.
    next_check: int | None


def excused_until(entry: Entry, history: History, since: int | None, now: int) -> int:
    """Return the instant up to which runs need not succeed. `since` is when the trigger was set."""
    extra = _extra_run(entry, history)
    if extra and since in (None, extra):
        since = extra - 1
    elif since is not None:
        since -= entry.trigger.once  # A one-off may be planned at that very instant.
    if history.excused is None:
        # Runs from before the deadline was set are not held to it.
        return now if since is None or history.outcomes[1:] else since
    return max(history.excused, since or 0)


def judge(entry: Entry, history: History, pauses: Pauses, now: int) -> Lateness:
    deadline = entry.policy.deadline
    if deadline is None or history.excused is None:
        return Lateness(None, [], None)
    if pause := in_force(pauses, now):
        return Lateness(None, [], pause.until)
    first = first_awaited(entry, history, pauses)
    if first is None or first + deadline > now:
        return Lateness(None, [], first and first + deadline)
    unreported: list[int] = []
    run = _awaited_after(entry, history, pauses, max(first - 1, history.reported))
    while run is not None and run + deadline <= now and len(unreported) < _MOST_REPORTED_AT_ONCE:
        unreported.append(run)
        run = _awaited_after(entry, history, pauses, run)
    return Lateness(first, unreported, run and run + deadline)


def first_awaited(entry: Entry, history: History, pauses: Pauses) -> int | None:
    """Return the oldest run that has still to succeed."""
    cancelled = (pause.at for pause in pauses if pause.cancels)
    after = max(history.excused or 0, history.last_success or 0, *cancelled)
    return _awaited_after(entry, history, pauses, after)


def _awaited_after(entry: Entry, history: History, pauses: Pauses, after: int) -> int | None:
    excused = [(each.first, each.last) for each in history.others if each.kind in _EXCUSES]
    if not entry.trigger.once:
        excused += [(pause.at, pause.until) for pause in pauses if pause.until is not None]
    extra = _extra_run(entry, history)

    def run_after(instant: int) -> int | None:
        return extra if instant < extra else entry.trigger.after(instant)

    run = run_after(after)
    for first, last in sorted(excused):
        if run is not None and first <= run <= last:
            run = run_after(last)
    return run


def _extra_run(entry: Entry, history: History) -> int:
    """Return the planned time of the run that `immediately` added, or 0."""
    if history.extra_run is not None:
        return history.extra_run
    # No leader has looked at the entry yet.
    is_new = entry.stored and not (entry.earlier or history.outcomes)
    return entry.since if is_new and entry.policy.immediately else 0
