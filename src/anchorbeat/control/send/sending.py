"""One run that is sent by hand: an extra one now, or one that failed, again."""

from dataclasses import replace
from itertools import chain
from uuid import uuid4

from anchorbeat.control.context import ControlContext, Moment
from anchorbeat.control.send.by_hand import AT_ONCE, Request, label, messages_of
from anchorbeat.control.send.sent_runs import WHOLE_HISTORY
from anchorbeat.errors import NotSent, shown
from anchorbeat.model.batches import batches
from anchorbeat.model.entry import Entry
from anchorbeat.model.history import History
from anchorbeat.model.message import OutgoingMessage
from anchorbeat.model.outcome import Outcome
from anchorbeat.model.record import FAILURES, RunKey, RunRecord, overall
from anchorbeat.store import Transaction, runs
from anchorbeat.store.tables import GIVEN_UP, RUNS
from anchorbeat.triggers.datetimes import read_instant
from anchorbeat.triggers.instants import SECOND, to_datetime


def run_now(context: ControlContext, entry: Entry) -> Outcome:
    request = Request(context, _without_when(entry)).begin()
    run = request.run(context.clock.now(), None, str(uuid4()))
    return _send(request, run, messages_of(run))


def rerun(context: ControlContext, entry: Entry, scheduled_at: Moment) -> Outcome:
    request = _Rerun(context, _without_when(entry)).begin()
    history = runs.history_of(request.repository, entry.name, WHOLE_HISTORY)
    planned = _planned(history, read_instant(scheduled_at, entry.trigger.zone, "scheduled_at"))
    run = request.run(planned, history.run_before(entry, planned), str(uuid4()))
    failed = _failed_records(request, history, run)
    messages = messages_of(run)
    if entry.policy.for_each:
        # A record is known by the key that its item had in the sending that failed.
        kinds, parts = {each.kind for each in failed.values()}, {key.part: key for key in failed}
        for message in messages:
            for part in parts.keys() & {replace(message, kind=kind).key.part for kind in kinds}:
                request.replaced[message] = [parts[part]]
        messages = list(request.replaced)
        if not messages:
            raise NotSent(
                f"{label(run)} has no failed item that is on record and that for_each still "
                "yields. To send all its items, backfill it with again=True (or --again)."
            )
    else:
        request.replaced[messages[0]] = list(failed)
    try:
        return _send(request, run, messages)
    finally:
        if entry.policy.for_each and (request.sent or request.has_withdrawn):
            request.record_as_lost(set(messages) - set(request.sent))


class _Rerun(Request):
    kind = "rerun"

    def __init__(self, context: ControlContext, entry: Entry) -> None:
        super().__init__(context, entry)
        # For each message, the records of the sending that it stands in for.
        self.replaced: dict[OutgoingMessage, list[RunKey]] = {}
        self.has_withdrawn = False

    def reserved(self, tx: Transaction, history: History, free: list[OutgoingMessage]) -> None:
        if not self.sent and history.last_by_hand != self.last_by_hand:
            raise NotSent(
                f"A run of {shown(self.entry.name)} has just been sent by hand. "
                "Look at its history, and try again if need be."
            )
        # Without its record, a message that was given up and yet turns up does not start.
        for key in chain.from_iterable(map(self.replaced.__getitem__, free)):
            tx.put(GIVEN_UP, key, None)

    def withdrawn(self, tx: Transaction, unsent: list[OutgoingMessage], of: int) -> None:
        self.has_withdrawn = True


def _without_when(entry: Entry) -> Entry:
    return replace(entry, policy=replace(entry.policy, when=None))


def _send(request: Request, run: OutgoingMessage, messages: list[OutgoingMessage]) -> Outcome:
    busy = 0
    with request.context.publisher() as publisher:
        for some in batches(messages, AT_ONCE):
            busy += len(request.deliver(publisher, some))
    if busy and not request.sent:
        raise NotSent(
            f'Entry {shown(run.entry.name)} has overlap="skip", and a run of it is still queued '
            "or running. Try again when that has finished."
        )
    if not run.entry.policy.for_each:
        return Outcome.of_record(run.key, request.record(run, request.context.clock.now()))
    left_out = f", and {busy} left out as still running" if busy else ""
    return request.sum_up(run.planned, run.planned, 1, f"{len(request.sent)} messages{left_out}")


def _planned(history: History, given: int) -> int:
    """A run that was sent by hand has microseconds, which are not shown and so not typed."""
    close = [each.last for each in history.sent if given <= each.last < given + SECOND]
    return given if given % SECOND else min(close, default=given)


def _failed_records(
    request: Request, history: History, run: OutgoingMessage
) -> dict[RunKey, RunRecord]:
    """Return what is on record of the run's last sending, or raise unless that has failed."""
    name, planned = request.entry.name, run.planned
    records = {
        key: record
        for codec in (RUNS, GIVEN_UP)
        for key, record in runs.records_of(request.repository, name, codec=codec)
        if (record.planned or key.position) == planned
    }
    states = {
        (o.position, o.request): o.state for o in history.sent if o.first == o.last == planned
    }
    # History has one line for all the runs of a backfill, and none for a run from long ago.
    for sending in {(key.position, key.request) for key in records} - states.keys():
        parts = [record.state for key, record in records.items() if key[1:3] == sending]
        states[sending] = overall(filter(None, parts))
    if not states:
        times = [each.last for each in history.sent if each.state in FAILURES]
        latest = to_datetime(times[-1], run.entry.trigger.zone).isoformat(" ") if times else ""
        hint = f" Its latest failed run is for {latest}." if times else ""
        raise NotSent(
            f"{label(run)} is not on record as failed.{hint} To send a run that has left the "
            "history, backfill it with again=True (or --again)."
        )
    last = max(states)
    if states[last] not in FAILURES:
        raise NotSent(
            f"{label(run)} is recorded as {states[last] or 'skipped'}. Only a failed, interrupted "
            "or lost run is rerun. To repeat another, backfill it with again=True (or --again)."
        )
    return {k: each for k, each in records.items() if k[1:3] == last and each.state in FAILURES}
