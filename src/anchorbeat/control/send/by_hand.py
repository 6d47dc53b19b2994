"""Publishing from the caller's process. Each message has its record before it leaves."""

from collections.abc import Iterable, Sequence
from functools import partial
from typing import Self

from msgspec.structs import replace

from anchorbeat.control.context import ControlContext
from anchorbeat.errors import BrokerUnavailable, NotSent, shown
from anchorbeat.model import expansion
from anchorbeat.model.batches import batches
from anchorbeat.model.entry import Entry
from anchorbeat.model.history import History
from anchorbeat.model.message import OutgoingMessage, Publisher, SendError, describe_error
from anchorbeat.model.outcome import Outcome
from anchorbeat.model.record import RunKey, RunRecord, SentBy, part_of
from anchorbeat.store import Cache, Transaction, Writes, runs
from anchorbeat.store.tables import HISTORY, LATEST, NOTES, RUNS, Note, new_key
from anchorbeat.triggers.instants import to_datetime

AT_ONCE = 500


class Request:
    """One call's runs of one entry. They share a position, and one line of its history."""

    kind: SentBy = "manual"

    def __init__(self, context: ControlContext, entry: Entry) -> None:
        self.context, self.entry, self.id = context, entry, new_key()
        # The messages that the broker has taken. A caller may empty it.
        self.sent: list[OutgoingMessage] = []

    def begin(self) -> Self:
        """Take a position after that of the last request."""
        self._identity = self.context.checked_format(may_upgrade=True).identity
        self.repository = self.context.writable.apart()  # No rollback takes a message back.
        history = self.repository.get(HISTORY, self.entry.name)
        self.last_by_hand = history.last_by_hand if history else 0
        self.position = max(self.context.clock.now(), self.last_by_hand + 1)
        return self

    def run(self, planned: int, previous: int | None, task_id: str | None) -> OutgoingMessage:
        whose = self.id, self.kind
        return OutgoingMessage(self.entry, planned, self.position, previous, None, task_id, *whose)

    def deliver(
        self, publisher: Publisher, messages: Sequence[OutgoingMessage]
    ) -> list[OutgoingMessage]:
        """Publish messages, and return those that overlap control holds back."""
        publisher.connect()
        cache, now = Cache(), self.context.clock.now()
        free, busy = self.repository.transact(partial(self._reserve, messages, now), cache)
        if not free:
            return busy
        results: Sequence[str | SendError] = [SendError("outage")] * len(free)
        try:
            results = publisher.publish(free, self._identity, now)
        finally:
            job = partial(self._confirm, dict(zip(free, results, strict=True)), now)
            errors = self.repository.transact(job, cache)
            self.sent += [message for message in free if message not in errors]
        for message, error in errors.items():
            kind = BrokerUnavailable if error.kind == "outage" else NotSent
            raise kind(f"{label(message)} was not sent: {error.detail}")
        return busy

    def record_as_lost(self, messages: Iterable[OutgoingMessage]) -> None:
        """Leave the rest of a fan-out that has broken off where `rerun` finds it."""
        now = self.context.clock.now()
        for some in batches(messages, AT_ONCE):
            writes = Writes()
            for message in some:
                record = self.record(message, now)
                record.end_unheld("lost", now, "It could not be sent")
                writes.add(RUNS, message.key, record)
            self.repository.commit(writes)

    def sum_up(self, first: int, last: int, count: int, detail: str = "") -> Outcome:
        """Note what holds for all the messages together."""
        outcome = Outcome(self.entry.name, self.kind, first, last, count, self.position, detail)
        outcome, writes = outcome._replace(position=self.position, request=self.id), Writes()
        key = RunKey(outcome.name, self.position, self.id)
        writes.put(NOTES, key, Note(outcome, self.entry.policy.schedule))
        self.repository.commit(writes)
        return outcome._replace(state="queued")

    def record(self, message: OutgoingMessage, now: int) -> RunRecord:
        record = message.record(now)
        record.task_id, record.item = message.task_id(self.context.namespace), message.item_key
        return record

    def wanted(
        self, tx: Transaction, history: History, messages: Sequence[OutgoingMessage]
    ) -> Sequence[OutgoingMessage]:
        """Return the messages that are still to be sent, as the store has it now."""
        return messages

    def reserved(self, tx: Transaction, history: History, free: list[OutgoingMessage]) -> None:
        """Write whatever else goes with the records of these messages."""

    def withdrawn(self, tx: Transaction, unsent: list[OutgoingMessage], of: int) -> None:
        """Undo that for the messages that the broker has not taken, out of so many."""

    def may_go(self, tx: Transaction, message: OutgoingMessage, now: int) -> bool:
        # Under "wait" it is the worker that keeps the run waiting.
        return runs.take_turn(tx, message, now) or self.entry.policy.overlap == "wait"

    def _reserve(
        self, messages: Sequence[OutgoingMessage], now: int, tx: Transaction
    ) -> tuple[list[OutgoingMessage], list[OutgoingMessage]]:
        name, is_exclusive = self.entry.name, self.entry.policy.overlap != "allow"
        keys = [(name, part_of(each.item_key)) for each in messages] if is_exclusive else []
        tx.will_read(LATEST, *keys)
        history = tx.get(HISTORY, name) or History(name)
        latest = [found for key in keys if (found := tx.peek(LATEST, key))]
        tx.will_read(RUNS, *(run for each in latest for run in (each.sent, each.taken) if run))
        free, busy = list[OutgoingMessage](), list[OutgoingMessage]()
        for message in self.wanted(tx, history, messages):
            (free if not is_exclusive or self.may_go(tx, message, now) else busy).append(message)
        if free:
            self.reserved(tx, history, free)
            for message in free:
                tx.put(RUNS, message.key, self.record(message, now))
            # From here on a message of this request starts only if it has a record.
            history.last_by_hand = max(history.last_by_hand, self.position)
            tx.put(HISTORY, name, history)
        return free, busy

    def _confirm(
        self, results: dict[OutgoingMessage, str | SendError], now: int, tx: Transaction
    ) -> dict[OutgoingMessage, SendError]:
        """Note each message's queue, or delete its record, which voids it if it left after all."""
        tx.will_read(RUNS, *(message.key for message in results))
        errors = {}
        for message, result in results.items():
            record = tx.peek(RUNS, message.key)
            if record is None or record.steps:  # A worker has it.
                continue
            tx.get(RUNS, message.key)
            if isinstance(result, SendError):
                errors[message] = result
                tx.put(RUNS, message.key, None)
            else:
                expected_at = now + self.entry.delay
                tx.put(RUNS, message.key, replace(record, queue=result, expected_at=expected_at))
        if errors:
            self.withdrawn(tx, list(errors), len(results))
        return errors


def messages_of(run: OutgoingMessage) -> list[OutgoingMessage]:
    """User code has its whole say first, so that its failure leaves no run half sent."""
    try:
        return list({message.item_key: message for message in expansion.messages(run)}.values())
    except expansion.Vetoed:
        raise
    except Exception as error:
        raise NotSent(f"{label(run)} was stopped by {describe_error(error)}") from error


def label(message: OutgoingMessage) -> str:
    planned = to_datetime(message.planned, message.entry.trigger.zone)
    return f"The run of {shown(message.entry.name)} for {planned.isoformat(' ', 'seconds')}"
