"""What beat does about an entry's health: indexing it, pausing after failures, and telling people.

The rules themselves are in `model/health.py`.
"""

from collections.abc import Sequence
from contextlib import suppress
from functools import partial
from itertools import takewhile
from typing import Any

from anchorbeat.beat.context import Context
from anchorbeat.model import health
from anchorbeat.model.alerts import logger
from anchorbeat.model.clock import Backoff
from anchorbeat.model.entry import Entry
from anchorbeat.model.history import History
from anchorbeat.model.ledger import Ledger
from anchorbeat.model.outcome import Outcome
from anchorbeat.model.pause import AFTER_FAILURES, Pause, in_force
from anchorbeat.model.record import FAILURES
from anchorbeat.model.run import Run, run_id
from anchorbeat.store import Transaction, Writes
from anchorbeat.store.tables import (
    DEADLINES,
    FAILING,
    HEALTH_CHANGES,
    INBOX,
    LEDGERS,
    NOTES,
    PAUSES,
    PROGRESS,
    RUNS,
    Changed,
    Deadline,
    HealthChanges,
    Note,
    index,
    new_key,
    note_key,
    read_index,
)
from anchorbeat.triggers.instants import MINUTE, SECOND, to_datetime

_NEVER = 2**59
# While a receiver of `health_changed` keeps raising: how long to wait between attempts, and how
# many of an entry's changes are kept for it.
_AFTER_RAISING = Backoff(2 * SECOND, 5 * MINUTE)
_MOST_UNANNOUNCED = 20
_ANNOUNCED_AT_ONCE = 500


def update(
    context: Context, tx: Transaction, entry: Entry, history: History, ledger: Ledger, now: int
) -> list[int]:
    """Index an entry's health, and note any change. Return the runs that are newly overdue."""
    name, lateness = entry.name, _watch_deadline(tx, entry, history, ledger, now)
    troubles = health.troubles(ledger, entry)
    if bool(troubles) != bool(tx.peek(FAILING, name)):
        tx.put(FAILING, name, "1" if troubles else None)

    new = health.health_of(ledger, entry, is_overdue=lateness.overdue is not None)
    is_new_entry = new == "unknown" and not (ledger.done or history.health)
    if new != (history.health or "ok") and not is_new_entry:
        old = history.health or ("ok" if ledger.done else "unknown")
        history.health = "" if new == "ok" else new
        if context.signals.is_heard("health_changed"):
            error = troubles[-1].detail or troubles[-1].reason if troubles else ""
            row = tx.get(HEALTH_CHANGES, name) or HealthChanges(entry.policy.schedule, [])
            changes = [*row.changes, (old, new, now, error)][-_MOST_UNANNOUNCED:]
            tx.put(HEALTH_CHANGES, name, row._replace(changes=changes))
    return lateness.unreported


def _watch_deadline(
    tx: Transaction, entry: Entry, history: History, ledger: Ledger, now: int
) -> health.Lateness:
    """Judge the entry's deadline, and index the entry by when it must be judged again."""
    name = entry.name
    if not entry.policy.deadline:
        if tx.peek(DEADLINES, name):
            # The entry had a deadline until an edit removed it, so what was kept for it is cleared.
            history.excused = None
            tx.put(DEADLINES, name, None)
        return health.Lateness(None, [], None)
    row = tx.get(DEADLINES, name) or Deadline(entry.policy.schedule, now)
    progress, pauses = tx.peek(PROGRESS, name), tx.peek(PAUSES, name) or ()
    try:
        lateness = health.judge_deadline(entry, history, ledger, progress, pauses, row.since, now)
    except Exception:  # From the user's own trigger, which the loop reports.
        lateness = health.Lateness(row.overdue, [], now + MINUTE)
    due = lateness.next_check or _NEVER
    tx.put(DEADLINES, name, Deadline(entry.policy.schedule, due, None, lateness.overdue))
    return lateness


def pause_if_due(tx: Transaction, entry: Entry, history: History, ledger: Ledger, now: int) -> str:
    """Apply `pause_after`, and return the note of the pause if that makes one.

    After a resume it takes as many failures again, so the history counts those already answered.
    """
    limit, failures = entry.policy.pause_after, health.failures(ledger)
    history.paused_for = min(history.paused_for, failures)
    has_failed = any(o.state in FAILURES or o.kind == "error" for o in history.fresh.values())
    if not limit or failures < limit or not has_failed:
        return ""
    pauses = tx.get(PAUSES, entry.name) or ()
    if in_force(pauses, now):
        history.paused_for = failures
    if failures - history.paused_for < limit:
        return ""
    history.paused_for = failures
    note = f"{failures} failed run(s) in a row (pause_after={limit})"
    tx.put(PAUSES, entry.name, (*pauses, Pause(now, note, by=AFTER_FAILURES)))
    tx.put(INBOX, new_key(), Changed([entry.name], entry.policy.schedule))
    return note


def report_hanging(context: Context) -> None:
    """Make an entry failing if a worker has had its run for a day, and none has succeeded since.

    Nothing else would, since a run that never ends is never settled. A long task of a rare entry is
    left alone until the entry's next run has been sent.
    """
    repository, now, writes = context.repository, context.clock.now(), Writes()
    held = (name for name in repository.indexes(RUNS) if read_index(name)[0] == "worker")
    until = now - health.STUCK_AFTER
    rows = [row for name in held for row in repository.due(RUNS, name, until=until, limit=500)]
    hanging = {key.name: (key.position, record) for _, key, record in rows if record}
    progress, failing = repository.get_from([PROGRESS, FAILING], list(hanging))
    ledgers = repository.get_many(LEDGERS, [(name, "") for name in hanging])
    for name, (position, record) in hanging.items():
        last_success = ledgers.get((name, ""), Ledger()).last_success or 0
        is_overtaken = name in progress and (progress[name].last or 0) > position
        if is_overtaken and last_success < position and name not in failing:
            what = "a run" if record.item is None else f"the key {record.item!r}"
            note = Outcome.of(
                name, "error", position, now, f"{what} has not ended for a day", runs=0
            )
            writes.put(NOTES, note_key(note), Note(note, record.schedule))
    repository.commit(writes)


def announce(context: Context, schedule: str) -> None:
    """Fire `health_changed` for the changes in the store, and delete those that were received.

    A change is stored with the commit that causes it, so a crash cannot lose it. While a receiver
    raises, the entry's later changes wait, so that a recovery is never told before its failure.
    """
    if not context.signals.is_heard("health_changed"):
        return
    repository, now = context.repository, context.clock.now()
    listed = index("changed", schedule)

    def tell(name: str, change: Sequence[Any]) -> bool:
        old, new, since, error = change
        return context.signals.send(
            "health_changed", name, old=old, new=new, since=to_datetime(since), error=error
        )

    for _, name, row in repository.due(HEALTH_CHANGES, listed, until=now, limit=_ANNOUNCED_AT_ONCE):
        told = list(takewhile(partial(tell, name), row.changes if row else ()))
        repository.transact(partial(_note_announced, name, told, now))


def _note_announced(name: str, told: Sequence[object], now: int, tx: Transaction) -> None:
    row = tx.get(HEALTH_CHANGES, name)
    if row and (left := [change for change in row.changes if change not in told]):
        due = now + _AFTER_RAISING.rest(row.attempts)
        tx.put(HEALTH_CHANGES, name, HealthChanges(row.schedule, left, due, row.attempts + 1))
    else:
        tx.put(HEALTH_CHANGES, name, None)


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
    context: Context,
    schedule: str,
    name: str,
    finished: Sequence[Outcome],
    overdue: Sequence[int],
    paused: str,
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
    if paused:
        text = "Paused %r after %s. Its runs are skipped until someone resumes it"
        logger.warning(text, name, paused, extra={"event": "paused"})
