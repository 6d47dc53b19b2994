"""What follows from an entry's history: failing, paused after failures, overdue."""

from collections.abc import Sequence
from contextlib import suppress

from anchorbeat.beat.context import Context
from anchorbeat.model import deadlines
from anchorbeat.model.alerts import logger
from anchorbeat.model.entry import Entry
from anchorbeat.model.history import History
from anchorbeat.model.outcome import Outcome
from anchorbeat.model.pause import Pause, in_force
from anchorbeat.model.record import FAILURES, RunKey
from anchorbeat.model.run import Run, run_id
from anchorbeat.store import Transaction
from anchorbeat.store.tables import (
    DEADLINES,
    FAILING,
    INBOX,
    PAUSES,
    PROGRESS,
    RUNS,
    Changed,
    Deadline,
    new_key,
)
from anchorbeat.triggers.instants import MINUTE, to_datetime

_NEVER = 2**59


def will_read(tx: Transaction, name: str, entry: Entry | None) -> None:
    tx.will_read(DEADLINES, name)
    if entry and (entry.policy.deadline or entry.policy.pause_after):
        tx.will_read(PAUSES, name)


def update(
    tx: Transaction, entry: Entry | None, history: History, failures: int, now: int
) -> list[int]:
    """`failures` is the count before the latest runs. Return the runs that are newly overdue."""
    name = history.name
    if bool(history.failures) != bool(failures):
        tx.put(FAILING, name, "1" if history.failures and entry else None)
    if entry and history.failures not in (0, failures):
        _pause_if_due(tx, entry, history, now)
    if entry is None or entry.policy.deadline is None:
        if tx.peek(DEADLINES, name):
            history.excused = None
            tx.put(DEADLINES, name, None)
        return []
    return _watch_deadline(tx, entry, history, now)


def _watch_deadline(tx: Transaction, entry: Entry, history: History, now: int) -> list[int]:
    name = history.name
    row = tx.get(DEADLINES, name)
    since = row.since if row else None
    if entry.policy.immediately and (since or history.excused is None):
        history.extra_run = _find_extra_run(tx, entry, history, since)
    history.excused = deadlines.excused_until(entry, history, since, now)
    pauses = tx.peek(PAUSES, name) or ()
    try:
        lateness = deadlines.judge(entry, history, pauses, now)
        first = deadlines.first_awaited(entry, history, pauses)
    except Exception:  # From the user's own trigger, which the loop reports.
        lateness, first = deadlines.Lateness(row.overdue if row else None, [], now + MINUTE), None
    if first is not None:
        history.excused = min(first - 1, now)  # The skips that excuse it may leave the history.
    history.reported = max([history.reported, *lateness.unreported])
    due = lateness.next_check or _NEVER
    tx.put(DEADLINES, name, Deadline(entry.policy.schedule, due, None, lateness.overdue))
    return lateness.unreported


def _find_extra_run(tx: Transaction, entry: Entry, history: History, since: int | None) -> int:
    """Return the run that was planned when the entry was first seen, wherever it is by now, or 0.

    There is none if `immediately` came with an edit. `since` is None if a standby saw it first.
    """
    progress = tx.peek(PROGRESS, entry.name)
    known = {history.extra_run}
    known |= {each.first for each in history.outcomes if each.kind == "sent" or each.is_skip}
    if progress:
        known |= {progress.last, *(progress.edit.kept if progress.edit else ())}
    if since is None:
        return min(filter(None, known), default=0)
    has_record = tx.peek(RUNS, RunKey(entry.name, since)) is not None
    return since if has_record or since in known else 0


def signal(
    context: Context, entry: Entry | None, finished: Sequence[Outcome], overdue: Sequence[int]
) -> None:
    signals = context.signals
    for outcome in finished if signals.is_heard("run_finished") else ():
        name, state, error = outcome.name, outcome.state, outcome.first_error
        run = _run_of(name, entry, outcome.last)
        task_id = outcome.task_id or run_id(context.namespace, name, outcome.position)
        signals.send("run_finished", name, run=run, state=state, task_id=task_id, error=error)
    if entry and signals.is_heard("run_overdue"):
        for planned in overdue:
            signals.send("run_overdue", entry.name, run=_run_of(entry.name, entry, planned))


def _run_of(name: str, entry: Entry | None, planned: int) -> Run:
    """A run has no neighbours if its entry has gone, or if the user's own trigger raises."""
    with suppress(Exception):
        if entry:
            return Run.of(name, entry.trigger, planned)
    return Run(name, to_datetime(planned), None, None)


def report(
    context: Context, schedule: str, name: str, finished: Sequence[Outcome], overdue: Sequence[int]
) -> None:
    """Count and log. A failed task has been logged by its worker."""
    for outcome in finished:
        context.tally[schedule, f"finished:{outcome.state}"] += 1
        if outcome.started_at and outcome.finished_at:
            context.on_duration(schedule, max(outcome.finished_at - outcome.started_at, 0))
    if given_up := [each for each in finished if each.state in FAILURES - {"failed"}]:
        last = given_up[-1]
        logger.warning(
            "%d run(s) of %r did not finish. The one for %s was %s",
            *(len(given_up), name, to_datetime(last.last), last.state),
            extra={"event": last.state},
        )
    if overdue:
        planned = to_datetime(overdue[-1])
        logger.error("The run of %r for %s is overdue", name, planned, extra={"event": "overdue"})


def _pause_if_due(tx: Transaction, entry: Entry, history: History, now: int) -> None:
    """After a resume it takes as many failures again."""
    limit, failures = entry.policy.pause_after, history.failures
    if not limit or failures < limit:
        return
    pauses = tx.get(PAUSES, entry.name) or ()
    if in_force(pauses, now):
        history.paused_for = failures
    elif failures - history.paused_for >= limit:
        history.paused_for = failures
        note = f"{failures} failed run(s) in a row (pause_after={limit})"
        tx.put(PAUSES, entry.name, (*pauses, Pause(now, note)))
        tx.put(INBOX, new_key(), Changed([entry.name], entry.policy.schedule))
