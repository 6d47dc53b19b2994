"""Publishing from the caller's process: an extra run now, or one that failed, again.

Each message has its record in the store before it leaves, and loses it if the broker refuses it.

Two people may ask for the same runs at once. So each commit of records also moves the entry's
`History.last_by_hand`. A sender that finds it moved by someone else reads the entry's past again.
"""

from collections import Counter, defaultdict
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from itertools import chain
from uuid import uuid4

from msgspec import structs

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
from anchorbeat.store import Cache, Transaction, runs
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

    def __init__(self, context: ControlContext, entry: Entry, kind: SentBy, last: int) -> None:
        self.context, self.entry, self._kind, self.id = context, entry, kind, new_key()
        # A rollback of the caller's transaction cannot recall a message, so it must not undo the
        # message's record either.
        self.repository = context.writable.apart()
        self.position = max(context.clock.now(), last + 1, entry.born)
        # `History.last_by_hand` as this request last saw it.
        self.last_by_hand = last
        # Set by `read_past`. The records of runs that were given up are by planned time and key.
        self.past: Past | None = None
        self.given_up = defaultdict[tuple[int, str], list[RunKey]](list)

    @classmethod
    def for_all(
        cls, context: ControlContext, entries: Sequence[Entry], kind: SentBy
    ) -> list["Request"]:
        histories = context.writable.apart().get_many(HISTORY, [each.name for each in entries])
        last = {name: history.last_by_hand for name, history in histories.items()}
        return [cls(context, each, kind, last.get(each.name, 0)) for each in entries]

    def read_past(self) -> Past:
        """Return what was done. From now on, `reserve` notices when that is out of date."""
        name = self.entry.name
        self.last_by_hand = (self.repository.get(HISTORY, name) or History(name)).last_by_hand
        self.past = past = Past(self.repository, self.entry, self.context.clock.now())
        self.given_up.clear()
        # A run that was given up before a rename has its record under the entry's earlier name.
        names = runs.names_of(self.repository, name)
        given_up = (runs.records_of(self.repository, each, codec=GIVEN_UP) for each in names)
        for key, record in chain(past.records, *given_up):
            if record.state in FAILURES:
                self.given_up[record.planned or key.position, key.item_part(record)].append(key)
        return past

    def run(self, planned: int, previous: int | None, task_id: str | None) -> OutgoingMessage:
        return OutgoingMessage(
            self.entry,
            planned,
            self.position,
            previous,
            fixed_id=task_id,
            request=self.id,
            kind=self._kind,
        )

    def note(self, run: OutgoingMessage, outcome: Outcome) -> None:
        """Leave an outcome of a run for beat to settle."""
        self.repository.put_many(NOTES, {run.key: Note(outcome, self.entry.policy.schedule)})

    def record(self, message: OutgoingMessage, now: int) -> RunRecord:
        task_id = message.task_id(self.context.settings.namespace)
        return structs.replace(message.record(now), task_id=task_id, item=message.item_key)

    def reserve(
        self, messages: Sequence[OutgoingMessage], now: int, tx: Transaction
    ) -> tuple[list[OutgoingMessage], list[OutgoingMessage], int] | None:
        """Write the records of those messages that may go, unless another sender has been at work.

        Return those messages, the ones that overlap control holds back, and `last_by_hand`.
        """
        name = self.entry.name
        keys = {(name, part_of(each.item_key)) for each in messages}
        locks = keys if self.entry.policy.overlap != "allow" else ()
        tx.will_read(LEDGERS, *keys)
        tx.will_read(LATEST, *locks)
        tx.will_read(RUNS, *(key for each in messages for key in self._rivals(each)))
        history = tx.get(HISTORY, name) or History(name)
        if self.past and history.last_by_hand != self.last_by_hand:
            return None
        latest = [found for key in locks if (found := tx.peek(LATEST, key))]
        tx.will_read(RUNS, *(run for each in latest for run in (each.sent, each.taken) if run))
        free, busy = list[OutgoingMessage](), list[OutgoingMessage]()
        for message in filter(partial(self._is_wanted, tx), messages):
            (free if not locks or self._may_go(tx, message, now) else busy).append(message)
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
        return free, busy, history.last_by_hand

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


class Sending:
    """The messages of one run on their way, or those of several runs that have one each."""

    def __init__(
        self,
        request: Request,
        run: OutgoingMessage,
        messages: list[OutgoingMessage],
        *,
        is_whole: bool = False,
    ) -> None:
        """If a fan-out breaks off, its unsent items count as lost.

        With `is_whole` the run itself counts as failed instead, so that it is repaired as a whole.
        """
        self.request, self._run, self._total, self._is_whole = request, run, len(messages), is_whole
        # The messages that are still to be tried, that the broker has taken, and that overlap
        # control has held back.
        self.pending = messages.copy()
        self.sent, self.busy = list[OutgoingMessage](), list[OutgoingMessage]()
        self.error: AnchorbeatError | None = None

    def give_way(self) -> None:
        """Another sender has been at work. Finish a fan-out without the items that it has taken."""
        run, before = self._run, self.request.past
        if not (before and self.sent):
            raise Overtaken(
                f"A run of {shown(run.entry.name)} has just been sent by hand. "
                "Look at its history, and try again if need be."
            )
        taken = self.request.read_past().parts_sent_since(before, run.planned)
        if not run.request.endswith(AGAIN):
            self.pending = [each for each in self.pending if each.key.part not in taken]

    def close(self, error: BaseException | None) -> None:
        """Note that no more of a fan-out's items will follow."""
        if self._run.entry.policy.for_each and self._run.request and (self.sent or not self._total):
            self.request.note(self._run, self._whole(error))

    def result(self) -> Outcome | AnchorbeatError:
        """Return the run's outcome so far, or why it was not sent."""
        run = self._run
        if self.error or (self._total and not self.sent):
            return self.error or NotSent(
                f'Entry {shown(run.entry.name)} has overlap="skip", and a run of it is still '
                "queued or running. Try again when that has finished."
                if self.busy
                else f"{label(run)} has turned up after all, and a worker has it."
            )
        if run.entry.policy.for_each:
            return self._whole(None)._replace(state="queued")
        return Outcome.of_record(
            run.key, self.request.record(run, self.request.context.clock.now())
        )

    def _whole(self, error: BaseException | None) -> Outcome:
        run, detail = self._run, f"{len(self.sent)} messages"
        whole = run.outcome(run.kind, run.position, detail)
        if error and self._is_whole:
            return whole._replace(detail=f"partly sent: {detail}", error=describe_error(error))
        if error:
            return whole._replace(counts=+Counter(lost=self._total - len(self.sent)))
        left_out = f", and {len(self.busy)} left out as still running" if self.busy else ""
        return whole._replace(detail=detail + left_out, counts=+Counter(skipped=len(self.busy)))


def send(
    context: ControlContext,
    publisher: Publisher,
    sendings: Sequence[Sending],
    sleep: Callable[[float], object] | None = None,
) -> None:
    """Publish their messages. With `sleep`, wait for those that overlap control holds back."""
    identity, failure = context.checked_format(may_upgrade=True).identity, None
    try:
        while going := [each for each in sendings if each.pending and not each.error]:
            _send_batch(context, publisher, identity, going)
            for each in going:
                if sleep and each.busy:
                    each.pending, each.busy = each.busy + each.pending, []
                    sleep(BUSY_POLL_SECONDS)
    except BaseException as error:
        failure = error
        raise
    finally:
        for each in sendings:
            each.close(each.error or failure)


def _send_batch(
    context: ControlContext, publisher: Publisher, identity: str, sendings: Sequence[Sending]
) -> None:
    """Publish the next messages of each, as one batch and in a few round trips for all."""
    publisher.connect()
    repository, cache, now = context.writable.apart(), Cache(), context.clock.now()
    jobs = [partial(each.request.reserve, each.pending[:AT_ONCE], now) for each in sendings]
    owners: dict[OutgoingMessage, Sending] = {}
    for each, reserved in zip(sendings, repository.transact_all(jobs, cache), strict=True):
        if reserved is None:
            each.give_way()
            continue
        free, busy, each.request.last_by_hand = reserved
        del each.pending[:AT_ONCE]
        each.busy += busy
        owners |= dict.fromkeys(free, each)
    results: Sequence[str | SendError] = [SendError("outage")] * len(owners)
    try:
        results = publisher.publish([*owners], identity, now) if owners else []
    finally:
        job = partial(_confirm, dict(zip(owners, results, strict=True)), now)
        errors = repository.transact(job, cache)
        for message, each in owners.items():
            if message in errors:
                each.error = each.error or errors[message]
            else:
                each.sent.append(message)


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
    refused, sendings = dict[str, AnchorbeatError](), dict[str, Sending]()
    for request in Request.for_all(context, [*map(without_when, entries)], "manual"):
        entry, run = request.entry, request.run(context.clock.now(), None, str(uuid4()))
        try:
            if entry.policy.incremental:
                refuse_across_rename(context, entry)
            sendings[entry.name] = Sending(request, run, messages_of(run))
        except AnchorbeatError as error:
            refused[entry.name] = error
    with context.publisher() as publisher:
        send(context, publisher, [*sendings.values()])
    return refused | {name: each.result() for name, each in sendings.items()}


def rerun(context: ControlContext, entry: Entry, scheduled_at: Moment) -> Outcome | AnchorbeatError:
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
        failed |= {
            part
            for part, ledger in past.key_ledgers.items()
            if any(g.first <= planned <= g.last and g.reason in TROUBLES for g in ledger.gaps)
        }
        failed -= past.parts_done(planned) if last and last.kind == "sent" else set()
        if not (messages := [each for each in messages if each.key.part in failed]):
            raise NotSent(
                f"{label(run)} has no failed item that for_each still yields. To send the items "
                "that have not succeeded, use repair."
            )
    sending = Sending(request, run, messages)
    with context.publisher() as publisher:
        send(context, publisher, [sending])
    return sending.result()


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
    if state not in FAILURES:
        times = [each.last for each in past.ledger.gaps if each.reason in FAILURES]
        latest = to_datetime(times[-1], run.entry.trigger.zone).isoformat(" ") if times else ""
        hint = f" Its latest failed run is for {latest}." if times else ""
        raise NotSent(
            f"{label(run)} is {f'recorded as {state}' if state else 'not on record as failed'}."
            f"{hint} Only a failed, interrupted or lost run is rerun. Use repair for one that was "
            "skipped, and to repeat any other, backfill it with again=True (or --again)."
        )
    return last
