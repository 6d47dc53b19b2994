"""What an entry's ledger says of its health: whether it is failing, and which runs are overdue.

Health follows the newest planned runs, so repairing or backfilling an old one changes nothing.

A run is overdue once its deadline has passed and neither it nor a later run has succeeded, whether
or not it was ever sent. A run that a person or the user's code chose to skip is excused.
"""

from itertools import takewhile
from typing import Literal, NamedTuple

from anchorbeat.model.entry import Entry
from anchorbeat.model.history import History
from anchorbeat.model.ledger import Gap, Ledger
from anchorbeat.model.pause import AFTER_FAILURES, Pauses, in_force
from anchorbeat.model.progress import Progress
from anchorbeat.model.record import FAILURES
from anchorbeat.triggers.instants import DAY

Health = Literal["ok", "failing", "overdue", "unknown"]

# Any gap of these kinds makes an entry failing, until a later run succeeds.
TROUBLES = FAILURES | {"expired", "error", "delayed", "absent", "limit"}
# Making way for an earlier run is usual. When nothing else has happened for this long, it is not.
STUCK_AFTER = DAY
_MOST_REPORTED_AT_ONCE = 100


class Lateness(NamedTuple):
    # The planned time of the oldest run that is overdue.
    overdue: int | None
    # The overdue runs that have not been reported yet.
    unreported: list[int]
    # When the next run will be overdue, unless it succeeds.
    next_check: int | None


def since_last_success(ledger: Ledger) -> list[Gap]:
    """Return the gaps after the newest success, without backfills from before the entry began."""
    success, began = ledger.last_success or 0, ledger.since
    recent = takewhile(lambda gap: gap.last > success, reversed(ledger.gaps))
    return [gap for gap in recent if not gap.runs or (began and gap.last >= began)][::-1]


def troubles(ledger: Ledger, entry: Entry | None) -> list[Gap]:
    """Return the gaps that make an entry failing, oldest first. It is not failing without any."""
    recent = since_last_success(ledger)
    # A bad row of django-celery-beat is in trouble without any run having failed. Disabling the row
    # ends that trouble, and is noted as a pause of no runs.
    disabled = max((g.last for g in recent if g.reason == "paused" and not g.runs), default=0)
    recent = [gap for gap in recent if gap.runs or gap.reason != "error" or gap.last > disabled]
    if found := [gap for gap in recent if gap.reason in TROUBLES]:
        return found
    # A repair has mended the failures, but nobody has ended the pause that they caused.
    if found := [gap for gap in recent if gap.by == AFTER_FAILURES]:
        return found
    # A task that hangs, or a lock that is never freed, has every later run skipped. Under
    # "replace", a task that is slower than its period has every run revoked.
    replaced = ["revoked"] if entry and entry.policy.overlap == "replace" else []
    stuck = [gap for gap in recent if gap.reason in ("overlap", "declined", *replaced)]
    return stuck if stuck and stuck[-1].last - stuck[0].first >= STUCK_AFTER else []


def failures(ledger: Ledger) -> int:
    """Count the failed runs in a row. Runs that expired in a queue are no fault of the entry's."""
    return sum(
        gap.runs or gap.reason in FAILURES
        for gap in since_last_success(ledger)
        if gap.reason in FAILURES or gap.reason == "error"
    )


def health_of(ledger: Ledger, entry: Entry | None, *, is_overdue: bool) -> Health:
    if is_overdue:
        return "overdue"
    recent = since_last_success(ledger) if ledger.gaps else []
    if recent and troubles(ledger, entry):
        return "failing"
    is_untracked = "untracked" in [gap.reason for gap in recent]
    return "unknown" if is_untracked or not ledger.done else "ok"


def judge_deadline(
    entry: Entry,
    history: History,
    ledger: Ledger,
    progress: Progress | None,
    pauses: Pauses,
    since: int | None,
    now: int,
) -> Lateness:
    """Find the overdue runs, and note in the history which are excused and which are reported.

    `since` is when the entry got its trigger or its deadline, if the history may not know that yet.
    A user's own trigger may raise from here.
    """
    if entry.policy.immediately and progress:
        # No trigger plans the run that `immediately` adds, but it is always the entry's first. It
        # is in the ledger once it has ended. Until then it is the last one sent, or is still owed.
        owed = progress.edit.kept if progress.edit else ()
        runs = history.extra_run, ledger.since, progress.last, *owed
        history.extra_run = min(filter(None, runs), default=0)
    deadline, extra = entry.policy.deadline or 0, history.extra_run or 0
    history.excused = _excused_until(entry, history, since, now)
    # A pause by `pause_after` is nobody's choice, so its runs still have to succeed.
    pauses = tuple(pause for pause in pauses if pause.by != AFTER_FAILURES)
    stretches = _excused_stretches(entry, ledger, pauses)

    def awaited_after(instant: int) -> int | None:
        run = extra if instant < extra else entry.trigger.after(instant)
        for first, last in stretches:
            if run is not None and first <= run <= last:
                run = entry.trigger.after(last)
        return run

    cancelled = (pause.at for pause in pauses if pause.cancels)
    oldest = awaited_after(max(history.excused, ledger.last_success or 0, *cancelled))
    if oldest is not None:  # The pauses that excuse earlier runs are deleted some time after.
        history.excused = min(oldest - 1, now)
    if pause := in_force(pauses, now):
        return Lateness(None, [], pause.until)
    if oldest is None or oldest + deadline > now:
        return Lateness(None, [], oldest and oldest + deadline)
    unreported: list[int] = []
    run = awaited_after(max(oldest - 1, history.reported))
    while run and run + deadline <= now and len(unreported) < _MOST_REPORTED_AT_ONCE:
        unreported.append(run)
        run = awaited_after(run)
    history.reported = max([history.reported, *unreported])
    return Lateness(oldest, unreported, run and run + deadline)


def _excused_until(entry: Entry, history: History, since: int | None, now: int) -> int:
    """Return the instant up to which runs need not succeed, as they are from before an edit."""
    if history.extra_run and since in (None, history.extra_run):
        since = history.extra_run - 1
    elif since is not None:
        since -= entry.trigger.once  # A one-off may be planned at that very instant.
    if history.excused is None:
        # Runs from before the deadline was set are not held to it.
        return now if since is None or history.outcomes[1:] else since
    return max(history.excused, since or 0)


def _excused_stretches(entry: Entry, ledger: Ledger, pauses: Pauses) -> list[tuple[int, int]]:
    """Return the times whose runs someone chose to skip. A pause only puts off a one-off."""
    chosen = (g for g in since_last_success(ledger) if g.is_chosen and g.reason != "revoked")
    paused = [(p.at, p.until) for p in pauses if p.until is not None and not entry.trigger.once]
    return sorted([(gap.first, gap.last) for gap in chosen] + paused)
