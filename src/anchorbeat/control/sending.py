"""Runs that are sent by hand, from the caller's process: one now, or a range of past ones."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from itertools import takewhile
from uuid import uuid4

from anchorbeat.control.context import ControlContext, Moment
from anchorbeat.control.listing import planned_runs
from anchorbeat.control.outcomes import outcome_view, record
from anchorbeat.control.views import Backfill, OutcomeView
from anchorbeat.errors import BrokerUnavailable, InvalidSchedule, NotSent, shown
from anchorbeat.model import expansion
from anchorbeat.model.batches import batches
from anchorbeat.model.entry import Polled
from anchorbeat.model.message import OutgoingMessage, Publisher, describe_error
from anchorbeat.model.outcome import Outcome
from anchorbeat.model.run import derived_id
from anchorbeat.repository import overlap
from anchorbeat.triggers.clocks.datetimes import read_end, read_instant
from anchorbeat.triggers.instants import to_datetime

_AT_ONCE = 500
_BUSY_POLL_SECONDS = 0.25


def run_now(context: ControlContext, name: str) -> OutcomeView:
    entry, now = context.require(name), context.clock.now()
    entry = replace(entry, policy=replace(entry.policy, when=None))
    run = OutgoingMessage(entry, now, fixed_id=str(uuid4()))
    sent = busy = 0
    with context.publisher() as publisher:
        for messages in batches(_messages(run), _AT_ONCE):
            held = _deliver(
                context, publisher, messages, worker_waits=entry.policy.overlap == "wait"
            )
            sent, busy = sent + len(messages) - len(held), busy + len(held)
    if busy and not sent:
        raise NotSent(
            f'Entry {shown(name)} has overlap="skip", and a run of it is still queued or running. '
            "Try again when that has finished."
        )
    outcome = Outcome.of(name, "manual", now, now)._replace(task_id=run.fixed_id)
    if entry.policy.for_each:
        detail = f"{sent} messages" + f", and {busy} left out as still running" * bool(busy)
        outcome = outcome._replace(detail=detail, task_id=None)
    record(context, outcome)
    return outcome_view(context, outcome, entry.trigger.zone)


class Backfiller:
    def __init__(
        self, context: ControlContext, name: str, start: Moment, until: Moment | None
    ) -> None:
        self._context = context
        self._entry = entry = context.require(name)
        now, zone = context.clock.now(), entry.trigger.zone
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
        entry, salt = self._entry, uuid4().hex
        instants = takewhile(self._until.__ge__, planned_runs(entry.trigger, self._after))
        runs = (
            OutgoingMessage(entry, t, None, derived_id(f"{salt}:{t}") if again else None)
            for t in instants
        )
        sent = vetoed = 0
        ends: list[OutgoingMessage] = []
        try:
            with self._context.publisher() as publisher:
                for some in batches(runs, _AT_ONCE if entry.is_plain else 1):
                    try:
                        messages = some if entry.is_plain else _messages(some[0])
                        self._send_all(publisher, messages, sleep)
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
        for some in batches(messages, _AT_ONCE):
            while some := _deliver(self._context, publisher, some, worker_waits=False):
                sleep(_BUSY_POLL_SECONDS)

    def _record(self, first: OutgoingMessage, last: OutgoingMessage, runs: int) -> None:
        context, entry = self._context, self._entry
        is_one_task = runs == 1 and not entry.policy.for_each
        task_id = last.task_id(context.namespace) if is_one_task else None
        span = first.planned, last.planned, runs, context.clock.now()
        record(context, Outcome(entry.name, "backfill", *span, task_id=task_id))


def _deliver(
    context: ControlContext,
    publisher: Publisher,
    messages: list[OutgoingMessage],
    *,
    worker_waits: bool,
) -> list[OutgoingMessage]:
    """Publish messages of one entry, and return those that overlap control holds back."""
    publisher.connect()
    errors = overlap.deliver(
        context.repository, context.namespace, publisher, messages, worker_waits=worker_waits
    )
    for message, error in errors.items():
        if error.kind != "busy":
            kind = BrokerUnavailable if error.kind == "outage" else NotSent
            raise kind(f"{_label(message)} was not sent: {error.detail}")
    return [message for message in messages if message in errors]


def _messages(run: OutgoingMessage) -> Iterator[OutgoingMessage]:
    try:
        yield from expansion.messages(run)
    except expansion.Vetoed:
        raise
    except Exception as error:
        raise NotSent(f"{_label(run)} was stopped by {describe_error(error)}") from error


def _label(message: OutgoingMessage) -> str:
    planned = to_datetime(message.planned, message.entry.trigger.zone)
    return f"The run of {shown(message.entry.name)} for {planned.isoformat(' ', 'seconds')}"
