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
    is_untracked = any(gap.reason == "untracked" for gap in recent)
    return "unknown" if is_untracked or not ledger.done else "ok"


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


class Deadlines:
    """The runs that an entry's deadline is waiting for. Its own trigger may raise from here."""

    def __init__(self, entry: Entry, history: History, ledger: Ledger, pauses: Pauses) -> None:
        self._entry, self._history = entry, history
        # A pause by `pause_after` is nobody's choice, so its runs still have to succeed.
        self._pauses = tuple(pause for pause in pauses if pause.by != AFTER_FAILURES)
        chosen = (g for g in since_last_success(ledger) if g.is_chosen and g.reason != "revoked")
        excused = [(gap.first, gap.last) for gap in chosen]
        if not entry.trigger.once:
            excused += [(each.at, each.until) for each in self._pauses if each.until is not None]
        self._excused, self._extra = sorted(excused), _extra_run(entry, history)
        cancelled = (pause.at for pause in pauses if pause.cancels)
        # The oldest run that has still to succeed.
        self.first = self._awaited_after(
            max(history.excused or 0, ledger.last_success or 0, *cancelled)
        )

    def judge(self, now: int) -> Lateness:
        deadline, first = self._entry.policy.deadline, self.first
        if pause := in_force(self._pauses, now):
            return Lateness(None, [], pause.until)
        if deadline is None or first is None:
            return Lateness(None, [], None)
        if first + deadline > now:
            return Lateness(None, [], first + deadline)
        unreported: list[int] = []
        run = self._awaited_after(max(first - 1, self._history.reported))
        while run and run + deadline <= now and len(unreported) < _MOST_REPORTED_AT_ONCE:
            unreported.append(run)
            run = self._awaited_after(run)
        return Lateness(first, unreported, run and run + deadline)

    def _awaited_after(self, after: int) -> int | None:
        run = self._run_after(after)
        for first, last in self._excused:
            if run is not None and first <= run <= last:
                run = self._run_after(last)
        return run

    def _run_after(self, instant: int) -> int | None:
        return self._extra if instant < self._extra else self._entry.trigger.after(instant)


def _extra_run(entry: Entry, history: History) -> int:
    """Return the planned time of the run that `immediately` added, or 0."""
    if history.extra_run is not None:
        return history.extra_run
    # No leader has looked at the entry yet.
    is_new = entry.stored and not (entry.earlier or history.outcomes)
    return entry.since if is_new and entry.policy.immediately else 0
