"""What a worker writes to a run's record when it takes a message, and when it is done with one.

A message starts only if its step is open. A run with no record is open only while the scheduler
has not passed it: from then on it has a record until it has ended. So a copy never runs, however
late it comes. The exception is a message whose record the store is known to have lost, by going
back in time: it may be a real run, so it starts.
"""

from collections.abc import Collection
from dataclasses import dataclass, field
from itertools import count
from typing import Literal, NamedTuple

from anchorbeat.model.header import Header
from anchorbeat.model.ledger import Ledger
from anchorbeat.model.outcome import COVERED
from anchorbeat.model.record import (
    AGAIN,
    MOST_DEATHS,
    Latest,
    RunKey,
    RunRecord,
    Step,
    StepState,
    part_of,
)
from anchorbeat.store import Transaction
from anchorbeat.store.tables import (
    DECLARED,
    GIVEN_UP,
    HISTORY,
    LATEST,
    LEDGERS,
    META,
    PROGRESS,
    RUNS,
    Meta,
)

# start      the record says that this worker has it
# untracked  start it, although this store is not the one that has its record
# copy       drop it: another message has started this run, or the run has been cancelled
# overlap    drop it: it is recorded as skipped, since the run before it has not finished
# covered    drop it: it is recorded as skipped, since a success has covered its time
# wait       keep it, and ask again later
Verdict = Literal["start", "untracked", "copy", "overlap", "covered", "wait"]

_numbers = count(1)


class Ending(NamedTuple):
    """What became of a delivery. "queued" means that the broker has the same message again."""

    state: StepState
    at: int
    error: str = ""
    started_at: int | None = None
    # After "retrying": when the next attempt is due.
    eta: int | None = None
    # Whether the later steps of its canvas will be sent.
    continues: bool = True
    # After "failed" or "interrupted": whether its message is left for the broker to bring back.
    may_return: bool = False
    # The numbers of the steps that it has added to its run with `add_to_chord()` or `chunks()`.
    added: Collection[int] = ()


@dataclass(slots=True, eq=False)
class Delivery:
    """One scheduled message in a worker's hands."""

    header: Header
    task: str
    task_id: str
    queue: str = ""
    retries: int = 0
    acks_late: bool = False
    # The broker's name for the message, which kombu calls its delivery tag.
    tag: str = field(default="", kw_only=True)
    # Unique in its worker.
    id: str = field(default_factory=lambda: f"{next(_numbers):x}")

    @property
    def attempt(self) -> int:
        return self.header.attempt + self.retries

    @property
    def begins_run(self) -> bool:
        """Whether nothing of the run can have been executed yet, so that it may be skipped."""
        return not self.attempt and self.header.steps == 1 and not self.header.later


def take(tx: Transaction, delivery: Delivery, worker: str, now: int, *, starts: bool) -> Verdict:
    """Record a delivery as prefetched or, if it `starts`, as running. This is safe to repeat."""
    header = delivery.header
    record = tx.get(RUNS, header.key) or _without_record(tx, header)
    if record is None:
        return "wait" if _is_undecided(tx, header.key) else "copy"
    if record.is_stand_in:
        return "copy"
    _add_steps(record, header)
    step = record.steps.setdefault(header.step, Step())
    if (step.worker, step.delivery) != (worker, delivery.id) or not step.is_held:
        verdict = _rival_verdict(step, delivery)
        if verdict != "start":
            return verdict
    _revive(tx, record, header)
    step.later, record.needs_resend = header.later, False
    if record.is_cancelled:
        step.move("take", "revoked", "Cancelled")
        record.conclude(now)
        tx.put(RUNS, header.key, record)
        return "copy"

    verdict = "start" if header.overlap == "allow" else _take_turn(tx, delivery, record, now)
    if verdict == "start" and header.incremental and _is_covered(tx, header, now):
        verdict = "covered"
    step.worker, step.delivery, step.token = worker, delivery.id, header.token
    step.attempt, step.acks_late = delivery.attempt, delivery.acks_late
    step.tag = delivery.tag if delivery.acks_late else ""
    if len(record.steps) > 1:
        step.task, step.task_id = delivery.task, delivery.task_id
    else:
        record.queue = delivery.queue  # The broker puts it back there if this worker dies.
    if verdict in ("overlap", "covered"):
        step.move("take", "skipped", COVERED if verdict == "covered" else "")
    elif verdict == "start" and starts:
        step.move("take", "running")
        record.started_at = record.started_at or now
    else:
        # While a task waits to start again, its history shows the error of the attempt before.
        step.move("take", "prefetched", step.error if record.started_at else "")
    record.item, record.task_id = header.item, header.run_id
    record.conclude(now)
    tx.put(RUNS, header.key, record)
    return verdict


def finish(tx: Transaction, delivery: Delivery, worker: str, ending: Ending) -> None:
    """Record how a delivery ended, unless another has taken over its step."""
    header, state, error = delivery.header, ending.state, ending.error
    record = tx.get(RUNS, header.key) or tx.get(GIVEN_UP, header.key)
    step = record.steps.get(header.step) if record else None
    if record and state == "retrying" and error:
        record.note_retry(delivery.attempt, ending.at, error)
    if not record or not step or (step.worker, step.delivery) != (worker, delivery.id):
        if state == "queued":
            _give_back_unheld(tx, delivery, ending.at)
        elif record and step and step.is_held and step.attempt > delivery.attempt:
            # Celery sends a retry before the task has ended, so it often arrives before this.
            step.error = error if step.state == "prefetched" else step.error
            tx.put(RUNS, header.key, record)
        return
    # A worker that was taken for dead finds its step interrupted, or queued to start again.
    if not (step.is_held or step.state == "interrupted" or step.awaits_restart):
        return
    _revive(tx, record, header)
    if state in ("queued", "retrying") and record.is_cancelled:
        state, error = "revoked", "Cancelled"
    step.move("report", state, step.error if state == "queued" else error)
    step.later = () if state == "succeeded" and ending.continues else header.later
    if state == "queued" or ending.may_return:
        step.delivery, step.tag = "", delivery.tag
    if state == "interrupted" and ending.may_return:
        record.restart(step)
    for number in ending.added:
        record.steps.setdefault(number, Step())
    record.conclude(ending.at)
    if len(record.steps) == 1 and not step.attempt:
        record.started_at = ending.started_at
    record.queue = delivery.queue if not record.is_finished and len(record.steps) == 1 else ""
    record.expected_at = 0 if record.is_finished else ending.eta or ending.at
    record.needs_resend = False
    if record.state == "succeeded":
        _add_success(tx, header)
    tx.put(RUNS, header.key, record)


def disown(tx: Transaction, key: RunKey, worker: str, held: Collection[str], now: int) -> None:
    """End the steps that a record gives to a worker that no longer has their deliveries."""

    def stale(record: RunRecord | None) -> list[Step]:
        steps = record.steps.values() if record else ()
        return [s for s in steps if s.is_held and s.worker == worker and s.delivery not in held]

    if stale(tx.peek(RUNS, key)) and (record := tx.get(RUNS, key)):
        for step in stale(record):
            step.move("take back", "untracked", "The store has lost the report of its end")
        record.conclude(now)
        tx.put(RUNS, key, record)


def was_received(tx: Transaction, header: Header) -> bool:
    """Whether another message for the header's step would be a copy."""
    record = tx.get(RUNS, header.key) or _without_record(tx, header)
    step = record.steps.get(header.step, Step()) if record else None
    return step is None or step.state not in ("queued", "lost") or step.attempt > 0


def queued_record(header: Header) -> RunRecord:
    """Return the record that the sender writes for a message."""
    planned = None if header.planned == header.key.position else header.planned
    return RunRecord.queued(header.sent_at, header.schedule, header.kind, planned, header.previous)


def latest_key(header: Header) -> tuple[str, str]:
    return header.key.name, part_of(header.item)


def ledgers_of(tx: Transaction, header: Header) -> dict[tuple[str, str], Ledger]:
    """Return the ledger of a run's name and key, then those of the names that the entry got since.

    There are none for the run of an entry that has been removed, as its name may be in new use.
    """
    (name, part), found = latest_key(header), {}
    ledger = tx.get(LEDGERS, (name, part))
    if ledger is None and part:  # A new key learns of a rename from the entry's own ledger.
        ledger = Ledger(renamed_to=(tx.get(LEDGERS, (name, "")) or Ledger()).renamed_to)
    ledger = (ledger or Ledger()).of_incarnation(header.born)
    while ledger and not ledger.is_before_birth(header.key.position):
        found[name, part] = ledger
        if not (name := ledger.renamed_to) or (name, part) in found:
            break
        # Under the new name, a fan-out key may have no ledger yet, and gets an empty one. The
        # entry's own ledger was copied by the rename, so if that is missing the entry has been
        # deleted since, and the loop ends.
        ledger = tx.get(LEDGERS, (name, part)) or (Ledger() if part else None)
    return found


def _add_success(tx: Transaction, header: Header) -> None:
    # An incremental run has covered everything up to its time. An extra run has no period.
    previous = 0 if header.incremental else None if header.kind == "manual" else header.previous
    for key, ledger in ledgers_of(tx, header).items():
        ledger.succeed(header.planned, previous)
        if header.item is not None:
            ledger.keep_key(header.item, max(header.planned, header.sent_at), header.period)
        tx.put(LEDGERS, key, ledger)


def _is_covered(tx: Transaction, header: Header, now: int) -> bool:
    """Whether a success of an incremental entry has done this run's work, or a later run's."""
    ledgers = list(ledgers_of(tx, header).values())
    if not ledgers:
        # The entry has been removed, and its last success with it. The task would have no point to
        # start from and would do all its work again, so the run counts as covered.
        return True
    if header.key.request.endswith(AGAIN) or ledgers[0].is_ahead_of(max(now, header.sent_at)):
        return False
    return any(header.planned <= (ledger.last_success or 0) for ledger in ledgers)


def _without_record(tx: Transaction, header: Header) -> RunRecord | None:
    """Return the record to go on from, or None if the run has ended or is undecided."""
    # `passed` is the position up to which the sender has recorded the entry's runs. A run behind it
    # has had a record, so it has ended. One ahead of it has reached the worker before its record.
    key = header.key
    tx.will_read(GIVEN_UP, key)
    if key.request:
        history = tx.get(HISTORY, key.name)
        passed = history.last_by_hand if history else None
    else:
        progress = tx.get(PROGRESS, key.name)
        passed = progress.position if progress else None
    if record := tx.get(GIVEN_UP, key):
        return record
    if passed is None or key.position <= passed:
        meta = tx.get(META, "store") or Meta("")
        has_ended = passed is not None or key.position <= meta.forgotten
        if has_ended and not any(after < header.sent_at <= until for after, until in meta.losses):
            return None
    return None if _is_undecided(tx, key) else queued_record(header)


def _revive(tx: Transaction, record: RunRecord, header: Header) -> None:
    """A worker has news of a step, so undo what was concluded from its silence, if anything."""
    if record.recorded_as:
        tx.put(GIVEN_UP, header.key, None)
        # In a record that was given up, `expected_at` is when the record is to be deleted.
        record.expected_at = 0
    record.reopen(header.later)


def _is_undecided(tx: Transaction, key: RunKey) -> bool:
    """Whether a run that has no record may be about to be sent under its entry's new name."""
    progress = None if key.request else tx.get(PROGRESS, key.name)
    return bool(progress and progress.is_being_renamed and key.position > progress.position)


def _give_back_unheld(tx: Transaction, delivery: Delivery, now: int) -> None:
    """Touch the record of a message that a worker has given back without knowing that it held it.

    The worker's write to take it got no answer, and may yet arrive. That write expects the record
    as it was, so any change makes it fail.
    """
    key = delivery.header.key
    record = tx.get(RUNS, key) or _without_record(tx, delivery.header)
    if record and not record.is_finished:
        record.queue = delivery.queue if delivery.header.steps == 1 else ""
        record.expected_at = max(now, record.expected_at + 1)
        tx.put(RUNS, key, record)


def _add_steps(record: RunRecord, header: Header) -> None:
    """The sender knows a canvas as one message, so the first worker to get a step lists them."""
    if len(record.steps) < header.steps:
        first = record.steps.get(0) or Step()
        for number in range(header.steps):
            record.steps.setdefault(number, Step(first.state))
    if header.added and header.added.start not in record.steps:
        record.steps.update({number: Step() for number in header.added})
        # The task that was replaced is over, even if its report has yet to come.
        replaced = None if header.replaces is None else record.steps.get(header.replaces)
        if replaced and replaced.is_held and replaced.attempt < header.attempt:
            replaced.move("replace", "retrying")


def _rival_verdict(step: Step, delivery: Delivery) -> Verdict:
    """Judge a delivery that does not hold its step."""
    if delivery.attempt != step.attempt:  # A retry may overtake the report of the attempt before.
        has_ended = step.state in ("succeeded", "failed", "revoked", "expired")
        return "start" if delivery.attempt > step.attempt and not has_ended else "copy"
    if step.state == "queued":
        return "start"
    if step.state in ("lost", "untracked", "skipped"):
        # A step keeps the id of the delivery that ran it, or that was skipped for overlap. With no
        # id, nothing of this attempt has run, so its message may still start.
        return "copy" if step.delivery else "start"
    # From here on, only the broker's redelivery of the very message that the step had may start.
    if delivery.header.token != step.token:
        return "copy"
    if step.state == "running":
        # The first delivery may yet be given back, or beat may find that its worker is dead.
        return "wait"
    may_repeat = step.state == "interrupted" and delivery.acks_late and step.deaths < MOST_DEATHS
    # If it is prefetched, the worker that had it will find that it may not start.
    return "start" if step.state == "prefetched" or step.may_return or may_repeat else "copy"


def _take_turn(tx: Transaction, delivery: Delivery, record: RunRecord, now: int) -> Verdict:
    """Under overlap control, let a run go ahead only when the one that had the turn has ended."""
    header = delivery.header
    tx.will_read(LATEST, latest_key(header))
    name, is_being_renamed = _present_name(tx, header.key.name)
    key = name, part_of(header.item)
    latest = tx.get(LATEST, key) or Latest()
    if latest.taken == header.key:
        return "start"
    if is_being_renamed:  # Beat has copied the lock to the new name, which would miss this run.
        return "wait"
    # A backfill's run waits under any policy. Its sender has reported it as sent, and if it is from
    # before the entry was first seen, no gap would remain to say that it was left out.
    may_skip = header.overlap == "skip" and header.kind != "backfill"
    may_skip &= delivery.begins_run and not record.recorded_as
    if latest.taken:
        # That run has usually ended and its record is gone, so a guess saves a round trip.
        tx.cache.guess(RUNS, latest.taken, None)
        other = tx.get(RUNS, latest.taken)
        if other and not other.is_finished:
            return "overlap" if may_skip else "wait"
        if may_skip and not header.key.request and latest.taken.overtakes(header.key, now):
            # A newer run has started and ended while this run waited in the queue.
            return "overlap"
    latest.taken = header.key
    if header.item is not None:
        latest.keep_key(max(header.planned, header.sent_at), header.period)
    tx.put(LATEST, key, latest)
    return "start"


def _present_name(tx: Transaction, name: str) -> tuple[str, bool]:
    """Return the name under which all an entry's runs take turns, and if it is about to change."""
    names = [name]
    while (row := tx.get(PROGRESS, names[-1])) and row.renamed_to not in ("", *names):
        names.append(row.renamed_to)
    if not (row and row.is_being_renamed):
        return names[-1], False
    # If the entry has since left the code, no leader will finish the rename.
    declared = tx.get(DECLARED, names[-1])
    return names[-1], not (declared and declared.left_at)
