"""Publishing from the caller's process: an extra run now, or one that failed, again.

Each message has its record in the store before it leaves, and loses it if the broker refuses it.
"""

from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from uuid import uuid4

from anchorbeat.control.context import ControlContext, Moment
from anchorbeat.control.read.snapshots import Past
from anchorbeat.errors import AnchorbeatError, BrokerUnavailable, NotSent, shown
from anchorbeat.model.entry import Entry
from anchorbeat.model.health import TROUBLES
from anchorbeat.model.history import History
from anchorbeat.model.ledger import Ledger
from anchorbeat.model.message import (
    OutgoingMessage,
    Publisher,
    SendError,
    Vetoed,
    describe_error,
    expand,
)
from anchorbeat.model.outcome import Outcome
from anchorbeat.model.record import AGAIN, FAILURES, RunKey, RunRecord, SentBy, part_of
from anchorbeat.model.stdlib import batches
from anchorbeat.store import Cache, Transaction, Writes, runs
from anchorbeat.store.tables import (
    GIVEN_UP,
    HISTORY,
    LATEST,
    LEDGERS,
    NOTES,
    PROGRESS,
    RUNS,
    Note,
    new_key,
)
from anchorbeat.triggers.datetimes import read_instant
from anchorbeat.triggers.instants import SECOND, to_datetime

AT_ONCE = 500
BUSY_POLL_SECONDS = 0.25


class Overtaken(NotSent):
    """Another process has sent a run of the entry by hand since this one read what was done."""


class Request:
    """One call's runs of one entry. They share a position, after that of the last request."""

    def __init__(
        self, context: ControlContext, entry: Entry, kind: SentBy, identity: str, last: int
    ) -> None:
        self.context, self.entry, self.id = context, entry, new_key()
        self._kind, self.identity = kind, identity
        # A rollback of the caller's transaction cannot recall a message, so it must not undo the
        # message's record either.
        self.repository = context.writable.apart()
        self.position = max(context.clock.now(), last + 1, entry.born)
        # The messages of the latest `send` that the broker has taken.
        self.sent: list[OutgoingMessage] = []
        # Set by `read_past`: `History.last_by_hand` as this request last saw it, and the records of
        # the runs that were given up, by planned time and key.
        self._last_by_hand: int | None = None
        self.given_up = defaultdict[tuple[int, str], list[RunKey]](list)

    @classmethod
    def for_all(
        cls, context: ControlContext, entries: Sequence[Entry], kind: SentBy
    ) -> list["Request"]:
        identity = context.checked_format(may_upgrade=True).identity
        histories = context.writable.apart().get_many(HISTORY, [each.name for each in entries])
        last = {name: history.last_by_hand for name, history in histories.items()}
        return [cls(context, each, kind, identity, last.get(each.name, 0)) for each in entries]

    def read_past(self) -> Past:
        """Return what was done. From now on, sending raises Overtaken if that is out of date."""
        name = self.entry.name
        self._last_by_hand = (self.repository.get(HISTORY, name) or History(name)).last_by_hand
        past = Past(self.repository, self.entry, self.context.clock.now())
        self.given_up.clear()
        for key, record in (*past.records, *runs.records_of(self.repository, name, codec=GIVEN_UP)):
            if record.state in FAILURES:
                self.given_up[record.planned or key.position, key.item_part(record)].append(key)
        return past

    def run(self, planned: int, previous: int | None, task_id: str | None) -> OutgoingMessage:
        whose = self.id, self._kind
        return OutgoingMessage(self.entry, planned, self.position, previous, None, task_id, *whose)

    def send(
        self,
        publisher: Publisher,
        run: OutgoingMessage,
        messages: Sequence[OutgoingMessage],
        sleep: Callable[[float], object] | None = None,
        *,
        is_whole: bool = False,
    ) -> int:
        """Publish a run's messages, and return how many of them overlap control has held back.

        With `sleep`, wait until those can go too. If a fan-out breaks off, its unsent items count
        as lost, or with `is_whole` the run itself as failed, so that it is repaired as a whole.
        """
        self.sent, busy = [], 0
        try:
            for batch in batches(messages, AT_ONCE):
                while (batch := self._deliver(publisher, batch)) and sleep:
                    sleep(BUSY_POLL_SECONDS)
                busy += len(batch)
        except BaseException as error:
            if self.entry.policy.for_each and run.request and self.sent:
                lost = {} if is_whole else {"lost": len(messages) - len(self.sent)}
                self.close_fan_out(run, lost, describe_error(error) if is_whole else "")
            raise
        return busy

    def _deliver(
        self, publisher: Publisher, messages: Sequence[OutgoingMessage]
    ) -> list[OutgoingMessage]:
        """Publish messages, and return those that overlap control holds back."""
        busy, errors = Request.deliver_all(publisher, {self: messages})
        for error in errors.values():
            raise error
        return busy

    @staticmethod
    def deliver_all(
        publisher: Publisher, messages: Mapping["Request", Sequence[OutgoingMessage]]
    ) -> tuple[list[OutgoingMessage], dict[OutgoingMessage, AnchorbeatError]]:
        """Publish the messages of some requests as one batch, in a few round trips for all.

        Return those that overlap control holds back, and the errors of those that failed.
        """
        publisher.connect()
        first = next(iter(messages))
        repository, cache, now = first.repository, Cache(), first.context.clock.now()
        jobs = [partial(request._reserve, some, now) for request, some in messages.items()]
        reserved = zip(messages, repository.transact_all(jobs, cache), strict=True)
        senders, busy = dict[OutgoingMessage, Request](), list[OutgoingMessage]()
        for request, (free, held_back, seen) in reserved:
            request._last_by_hand = None if request._last_by_hand is None else seen
            senders |= dict.fromkeys(free, request)
            busy += held_back
        if not senders:
            return busy, {}
        results: Sequence[str | SendError] = [SendError("outage")] * len(senders)
        try:
            results = publisher.publish([*senders], first.identity, now)
        finally:
            job = partial(_confirm, dict(zip(senders, results, strict=True)), now)
            errors = repository.transact(job, cache)
            for message, request in senders.items():
                if message not in errors:
                    request.sent.append(message)
        return busy, errors

    def close_fan_out(
        self, run: OutgoingMessage, unsent: Mapping[str, int], error: str = ""
    ) -> Outcome:
        """Note that no more of a run's items will follow. `unsent` counts the others by state."""
        busy = unsent.get("skipped")
        left_out = f", and {busy} left out as still running" if busy else ""
        detail = f"{'partly sent: ' if error else ''}{len(self.sent)} messages{left_out}"
        outcome = Outcome.of(self.entry.name, run.kind, run.planned, self.position, detail)
        counts = {state: count for state, count in unsent.items() if count}
        return self.note(run, outcome._replace(error=error, counts=counts))._replace(state="queued")

    def note(self, run: OutgoingMessage, outcome: Outcome) -> Outcome:
        """Leave an outcome of a run for beat to settle."""
        outcome, writes = outcome._replace(position=run.position, request=run.request), Writes()
        writes.put(NOTES, run.key, Note(outcome, self.entry.policy.schedule))
        self.repository.commit(writes)
        return outcome

    def record(self, message: OutgoingMessage, now: int) -> RunRecord:
        record = message.record(now)
        record.task_id, record.item = (
            message.task_id(self.context.settings.namespace),
            message.item_key,
        )
        return record

    def outcome(self, run: OutgoingMessage) -> Outcome:
        return Outcome.of_record(run.key, self.record(run, self.context.clock.now()))

    def _reserve(
        self, messages: Sequence[OutgoingMessage], now: int, tx: Transaction
    ) -> tuple[list[OutgoingMessage], list[OutgoingMessage], int]:
        name, is_exclusive = self.entry.name, self.entry.policy.overlap != "allow"
        keys = {(name, part_of(each.item_key)) for each in messages}
        tx.will_read(LEDGERS, *keys)
        keys = keys if is_exclusive else set()
        tx.will_read(LATEST, *keys)
        tx.will_read(RUNS, *(key for each in messages for key in self._rivals(each)))
        history = tx.get(HISTORY, name) or History(name)
        is_overtaken = self._last_by_hand not in (None, history.last_by_hand)
        if is_overtaken and not self.sent:
            raise Overtaken(
                f"A run of {shown(name)} has just been sent by hand. "
                "Look at its history, and try again if need be."
            )
        latest = [found for key in keys if (found := tx.peek(LATEST, key))]
        tx.will_read(RUNS, *(run for each in latest for run in (each.sent, each.taken) if run))
        free, busy = list[OutgoingMessage](), list[OutgoingMessage]()
        for message in filter(partial(self._is_wanted, tx), messages):
            (free if not is_exclusive or self._may_go(tx, message, now) else busy).append(message)
        for message in free:
            # A message that was given up may yet turn up. It must not start beside this one.
            for key in self._rivals(message):
                if tx.get(RUNS, key):
                    runs.cancel(tx, key, now, "Sent again by hand")
                else:
                    tx.put(GIVEN_UP, key, None)
            tx.put(RUNS, message.key, self.record(message, now))
        if free:
            # From here on a message of this request starts only if it has a record.
            history.last_by_hand = max(history.last_by_hand + 1, self.position)
            tx.put(HISTORY, name, history)
        # A fan-out that has begun is finished first. The next run then finds that it is overtaken.
        return free, busy, 0 if is_overtaken else history.last_by_hand

    def _rivals(self, message: OutgoingMessage) -> list[RunKey]:
        """Return the keys under which the same run may have been sent."""
        if not message.request:
            return [message.key]
        return self.given_up.get((message.planned, part_of(message.item_key)), [])

    def _is_wanted(self, tx: Transaction, message: OutgoingMessage) -> bool:
        """Beat may have sent an owed run meanwhile, and a run that was lost may have turned up."""
        records = [record for key in self._rivals(message) if (record := tx.get(RUNS, key))]
        if self._kind == "backfill" and message.request and not message.request.endswith(AGAIN):
            # A backfill may go on for hours after it has chosen its runs.
            ledger = tx.get(LEDGERS, (self.entry.name, part_of(message.item_key))) or Ledger()
            if ledger.of_incarnation(self.entry.born).is_done(message.planned):
                return False
        if message.request:
            return all(record.is_finished for record in records)
        progress = tx.get(PROGRESS, self.entry.name)
        return not records and not (progress and progress.position >= message.position)

    def _may_go(self, tx: Transaction, message: OutgoingMessage, now: int) -> bool:
        if self._kind != "backfill":  # Under "wait" it is the worker that keeps the run waiting.
            return runs.take_turn(tx, message, now) or self.entry.policy.overlap == "wait"
        # Whatever the policy, each run of a backfill waits for the one before it.
        policy = replace(self.entry.policy, overlap="wait", pause_after=None)
        return runs.take_turn(tx, replace(message, entry=replace(self.entry, policy=policy)), now)


def _confirm(
    results: dict[OutgoingMessage, str | SendError], now: int, tx: Transaction
) -> dict[OutgoingMessage, AnchorbeatError]:
    """Note the queue of each message that was sent, and delete the records of the others.

    If the broker did get one of those after all, a worker finds no record and drops it.
    """
    tx.will_read(RUNS, *(message.key for message in results))
    errors: dict[OutgoingMessage, AnchorbeatError] = {}
    for message, result in results.items():
        record = tx.peek(RUNS, message.key)
        if record is None or record.steps:  # A worker has it.
            continue
        tx.get(RUNS, message.key)
        if isinstance(result, SendError):
            kind = BrokerUnavailable if result.kind == "outage" else NotSent
            errors[message] = kind(f"{label(message)} was not sent: {result.detail}")
            tx.put(RUNS, message.key, None)
        else:
            record.queue, record.expected_at = result, now + message.entry.delay
            tx.put(RUNS, message.key, record)
    return errors


def run_now(
    context: ControlContext, entries: Sequence[Entry]
) -> dict[str, Outcome | AnchorbeatError]:
    """Send an extra run of each entry. Return by name its outcome, or why it was not sent."""
    results: dict[str, Outcome | AnchorbeatError] = {}
    together: dict[Request, list[OutgoingMessage]] = {}
    for request in Request.for_all(context, [*map(without_when, entries)], "manual"):
        name, run = request.entry.name, request.run(context.clock.now(), None, str(uuid4()))
        try:
            if request.entry.policy.incremental:
                refuse_across_rename(context, request.entry)
            if request.entry.policy.for_each:
                results[name] = _send(request, run, messages_of(run))
            else:
                together[request] = messages_of(run)
        except AnchorbeatError as error:
            results[name] = error
    if together:
        with context.publisher() as publisher:
            busy, errors = Request.deliver_all(publisher, together)
        for request, [run] in together.items():
            result = request.outcome(run) if request.sent else _why_unsent(run, run in busy)
            results[run.entry.name] = errors.get(run, result)
    return results


def rerun(context: ControlContext, entry: Entry, scheduled_at: Moment) -> Outcome:
    [request] = Request.for_all(context, [without_when(entry)], "rerun")
    past = request.read_past()
    planned = _planned(past.history, read_instant(scheduled_at, entry.trigger.zone, "scheduled_at"))
    gap = past.ledger.gap_at(planned)
    previous = dict(past.ledger.runs_of(gap, entry.trigger, planned - 1, planned)) if gap else {}
    run = request.run(planned, previous.get(planned), str(uuid4()))
    last = _refuse_unless_failed(past, run)
    messages = messages_of(run)
    if entry.policy.for_each:
        # Only history knows the failed items of an extra run, which leaves no gaps.
        failed = {part_of(p.label) for p in (last.parts if last else ()) if p.state in FAILURES}
        failed |= {part for time, part in request.given_up if time == planned}
        # The rerun's success counts for the whole run, so it takes the keys that expired too.
        for part, ledger in past.key_ledgers.items():
            if any(g.first <= planned <= g.last and g.reason in TROUBLES for g in ledger.gaps):
                failed.add(part)
        failed -= {
            part
            for part, ledger in past.key_ledgers.items()
            if ledger.is_done(planned) and last and last.kind == "sent"
        }
        if not (messages := [each for each in messages if each.key.part in failed]):
            raise NotSent(
                f"{label(run)} has no failed item that for_each still yields. To send the items "
                "that have not succeeded, use repair."
            )
    return _send(request, run, messages)


def refuse_across_rename(context: ControlContext, entry: Entry) -> None:
    """Refuse while what the entry has done is under another name, since it would be done again."""
    name, old = entry.name, entry.policy.renamed_from or entry.name
    found = context.repository.get_many(PROGRESS, [name, old])
    if name in found and not found[name].renamed_to:
        return
    if old in found and not found[old].renamed_to:
        raise NotSent(
            f"Beat has yet to rename {shown(old)} to {shown(name)}. Start it, and try again."
        )
    if name in found:
        raise NotSent(
            f"Entry {shown(name)} has been renamed to {shown(found[name].renamed_to)}. Use that "
            "name, or start beat with this code first."
        )


def without_when(entry: Entry) -> Entry:
    return replace(entry, policy=replace(entry.policy, when=None))


def messages_of(run: OutgoingMessage) -> list[OutgoingMessage]:
    """Call `when` and `for_each` to the end first, so that an error leaves no run half sent."""
    try:
        return list({message.item_key: message for message in expand(run)}.values())
    except Vetoed:
        raise
    except Exception as error:
        raise NotSent(f"{label(run)} was stopped by {describe_error(error)}") from error


def label(message: OutgoingMessage) -> str:
    planned = to_datetime(message.planned, message.entry.trigger.zone)
    return f"The run of {shown(message.entry.name)} for {planned.isoformat(' ', 'seconds')}"


def _send(request: Request, run: OutgoingMessage, messages: list[OutgoingMessage]) -> Outcome:
    with request.context.publisher() as publisher:
        busy = request.send(publisher, run, messages)
    if messages and not request.sent:
        raise _why_unsent(run, bool(busy))
    if run.entry.policy.for_each:
        return request.close_fan_out(run, {"skipped": busy})
    return request.outcome(run)


def _why_unsent(run: OutgoingMessage, is_busy: bool) -> NotSent:
    return NotSent(
        f'Entry {shown(run.entry.name)} has overlap="skip", and a run of it is still queued '
        "or running. Try again when that has finished."
        if is_busy
        else f"{label(run)} has turned up after all, and a worker has it."
    )


def _planned(history: History, given: int) -> int:
    """A run that was sent by hand has microseconds, which are not shown and so not typed."""
    close = [each.last for each in history.sent if given <= each.last < given + SECOND]
    return given if given % SECOND else min(close, default=given)


def _refuse_unless_failed(past: Past, run: OutgoingMessage) -> Outcome | None:
    """Return the run's last sending if history still has it."""
    planned, sent = run.planned, past.history.sent
    last = next((each for each in reversed(sent) if each.first == each.last == planned), None)
    gap, is_done = past.ledger.gap_at(planned), past.ledger.is_done(planned)
    state = last.state if last else gap.reason if gap else "succeeded" if is_done else None
    # A repair may have left the history before the failure that it mended. Under `incremental`
    # it may be a later run that has covered it, and the worker then skips the rerun.
    if is_done and last and last.kind == "sent" and not run.entry.policy.incremental:
        state = "succeeded"
    if planned in past.unfinished and state not in ("running", "retrying"):
        state = "queued"
    if state is None:
        times = [each.last for each in past.ledger.gaps if each.reason in FAILURES]
        latest = to_datetime(times[-1], run.entry.trigger.zone).isoformat(" ") if times else ""
        hint = f" Its latest failed run is for {latest}." if times else ""
        raise NotSent(f"{label(run)} is not on record as failed.{hint}")
    if state not in FAILURES:
        raise NotSent(
            f"{label(run)} is recorded as {state}. Only a failed, interrupted or lost run is "
            "rerun. Use repair for one that was skipped, and to repeat any other, backfill it "
            "with again=True (or --again)."
        )
    return last
