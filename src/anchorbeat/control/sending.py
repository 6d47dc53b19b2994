"""Runs that are sent by hand, from the caller's process: one now, or a range of past ones."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import replace
from itertools import islice, takewhile
from uuid import uuid4

from anchorbeat.control.context import ControlContext, Moment
from anchorbeat.control.listing import planned_runs
from anchorbeat.control.outcomes import outcome_view, record
from anchorbeat.control.views import Backfill, OutcomeView
from anchorbeat.engine import expansion, overlap
from anchorbeat.engine.context import Publisher
from anchorbeat.errors import BrokerUnavailable, InvalidSchedule, NotSent, shown
from anchorbeat.model.entry import Polled
from anchorbeat.model.message import OutgoingMessage, describe_error
from anchorbeat.model.outcome import Outcome
from anchorbeat.model.run import derived_id
from anchorbeat.triggers.clocks.datetimes import read_end, read_instant
from anchorbeat.triggers.instants import to_datetime

_AT_ONCE = 500
_BUSY_POLL_SECONDS = 0.25


def run_now(access: ControlContext, name: str) -> OutcomeView:
    entry, now = access.require(name), access.clock.now()
    entry = replace(entry, policy=replace(entry.policy, when=None))
    run = OutgoingMessage(entry, now, fixed_id=str(uuid4()))
    sent = busy = 0
    with access.publisher() as publisher:
        for sends in _chunks(_messages(run)):
            held = _deliver(access, publisher, sends, worker_waits=entry.policy.overlap == "wait")
            sent, busy = sent + len(sends) - len(held), busy + len(held)
    if busy and not sent:
        raise NotSent(
            f'Entry {shown(name)} has overlap="skip", and a run of it is still queued or running. '
            "Try again when that has finished."
        )
    outcome = Outcome.of(name, "manual", now, now)._replace(task_id=run.fixed_id)
    if entry.policy.for_each:
        detail = f"{sent} messages" + f", and {busy} left out as still running" * bool(busy)
        outcome = outcome._replace(detail=detail, task_id=None)
    record(access, outcome)
    return outcome_view(access, outcome, entry.trigger.zone)


class Backfiller:
    def __init__(
        self, access: ControlContext, name: str, start: Moment, until: Moment | None
    ) -> None:
        self._access = access
        self._entry = entry = access.require(name)
        now, zone = access.clock.now(), entry.trigger.zone
        self._after = read_instant(start, zone, "start") - 1
        # Today is a valid end, although its day is not over.
        end_begins = now if until is None else read_instant(until, zone, "until")
        self._until = now if until is None else min(now, read_end(until, zone))
        if isinstance(entry.trigger, Polled):
            raise InvalidSchedule(f"Entry {shown(name)} has a schedule that cannot list its runs")
        if (latest := max(self._after + 1, end_begins)) > now:
            raise InvalidSchedule(
                f"{to_datetime(latest, zone)} is in the future: a backfill sends only past runs"
            )
        if self._until <= self._after:
            raise InvalidSchedule(f"The backfill ends ({until}) before it starts ({start})")

    def plan(self) -> Backfill:
        name, trigger = self._entry.name, self._entry.trigger
        first, last = trigger.after(self._after), trigger.before(self._until + 1)
        if first is None or last is None or first > last:
            return Backfill(name, 0, None, None)
        runs = trigger.count(self._after, self._until)
        return Backfill(
            name, runs, to_datetime(first, trigger.zone), to_datetime(last, trigger.zone)
        )

    def send(
        self, again: bool, progress: Callable[[int], object], sleep: Callable[[float], object]
    ) -> Backfill:
        entry, policy = self._entry, self._entry.policy
        salt = uuid4().hex
        instants = takewhile(self._until.__ge__, planned_runs(entry.trigger, self._after))
        runs = (
            OutgoingMessage(entry, t, None, derived_id(f"{salt}:{t}") if again else None)
            for t in instants
        )
        is_plain = policy.overlap == "allow" and not (policy.when or policy.for_each)
        sent = vetoed = 0
        ends: list[OutgoingMessage] = []
        try:
            with self._access.publisher() as publisher:
                for some in _chunks(runs, _AT_ONCE if is_plain else 1):
                    try:
                        self._send_all(publisher, some if is_plain else _messages(some[0]), sleep)
                        sent, ends = sent + len(some), [(ends or some)[0], some[-1]]
                    except expansion.Vetoed:
                        vetoed += 1
                    progress(len(some))
        finally:
            # One line for all of it, which would otherwise push everything else out of the history.
            if ends:
                self._record(ends[0], ends[1], sent)
        return replace(self.plan(), sent=sent, vetoed=vetoed)

    def _send_all(
        self,
        publisher: Publisher,
        messages: Iterable[OutgoingMessage],
        sleep: Callable[[float], object],
    ) -> None:
        for sends in _chunks(messages):
            while sends := _deliver(self._access, publisher, sends, worker_waits=False):
                sleep(_BUSY_POLL_SECONDS)

    def _record(self, first: OutgoingMessage, last: OutgoingMessage, runs: int) -> None:
        access, entry = self._access, self._entry
        is_one_task = runs == 1 and not entry.policy.for_each
        task_id = last.task_id(access.namespace) if is_one_task else None
        span = first.planned, last.planned, runs, access.clock.now()
        record(access, Outcome(entry.name, "backfill", *span, task_id=task_id))


def _deliver(
    access: ControlContext,
    publisher: Publisher,
    sends: Sequence[OutgoingMessage],
    *,
    worker_waits: bool,
) -> list[OutgoingMessage]:
    """Publish messages of one entry, and return those that overlap control holds back."""
    store, namespace, entry = access.store, access.namespace, sends[0].entry
    is_exclusive = entry.policy.overlap != "allow"
    publisher.connect()
    stranded = overlap.take_flights(store, namespace, sends) if is_exclusive else []
    busy = [replace(send, setback=None) for send in sends if send.setback]
    flying = stranded + [send for send in sends if not send.setback]
    outgoing = flying + busy if worker_waits else flying
    publisher.publish(outgoing)
    if is_exclusive:
        overlap.confirm_flights(store, namespace, flying)
    for send in outgoing:
        if send.setback:
            kind = BrokerUnavailable if send.setback.kind == "outage" else NotSent
            raise kind(f"{_label(send)} was not sent: {send.setback.detail}")
    return [] if worker_waits else busy


def _messages(run: OutgoingMessage) -> Iterator[OutgoingMessage]:
    try:
        yield from expansion.messages(run)
    except expansion.Vetoed:
        raise
    except Exception as error:
        raise NotSent(f"{_label(run)} was stopped by {describe_error(error)}") from error


def _chunks(
    sends: Iterable[OutgoingMessage], size: int = _AT_ONCE
) -> Iterator[list[OutgoingMessage]]:
    rest = iter(sends)
    return iter(lambda: list(islice(rest, size)), [])


def _label(send: OutgoingMessage) -> str:
    planned = to_datetime(send.planned, send.entry.trigger.zone)
    return f"The run of {shown(send.entry.name)} for {planned.isoformat(' ', 'seconds')}"
