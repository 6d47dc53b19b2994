"""Sending the runs of a past range, but none that has been sent before."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from itertools import takewhile
from uuid import uuid4

from anchorbeat.app.django.naive_times import refuse_ambiguous
from anchorbeat.control.context import ControlContext, Moment
from anchorbeat.control.read.listing import planned_runs
from anchorbeat.control.send.by_hand import AT_ONCE, Request, messages_of
from anchorbeat.control.send.sent_runs import SentRuns, covers, with_runs, without_runs
from anchorbeat.control.views import Backfill
from anchorbeat.errors import InvalidSchedule, shown
from anchorbeat.model import expansion
from anchorbeat.model.batches import batches
from anchorbeat.model.entry import Entry, Polled
from anchorbeat.model.history import History
from anchorbeat.model.message import OutgoingMessage, Publisher
from anchorbeat.store import Transaction, runs
from anchorbeat.store.tables import HISTORY, PROGRESS, RUNS
from anchorbeat.triggers.datetimes import read_end, read_instant
from anchorbeat.triggers.instants import to_datetime

_BUSY_POLL_SECONDS = 0.25


class Backfiller:
    def __init__(
        self, context: ControlContext, entry: Entry, start: Moment, until: Moment | None
    ) -> None:
        self._context, self._entry = context, entry
        now, zone = context.clock.now(), entry.trigger.zone
        refuse_ambiguous(start, until, zone=zone)
        self._after = read_instant(start, zone, "start") - 1
        # Today is a valid end, although its day is not over.
        end_begins = now if until is None else read_instant(until, zone, "until")
        self._until = now if until is None else min(now, read_end(until, zone))
        if isinstance(entry.trigger, Polled):
            raise InvalidSchedule(
                f"Entry {shown(entry.name)} has a schedule that cannot list its runs"
            )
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
        count = trigger.count(self._after, self._until)
        return Backfill(
            name, count, to_datetime(first, trigger.zone), to_datetime(last, trigger.zone)
        )

    def send(
        self, again: bool, progress: Callable[[int], object], sleep: Callable[[float], object]
    ) -> Backfill:
        entry, request = self._entry, _Backfill(self._context, self._entry, again).begin()
        before = SentRuns.read(request.repository, entry, self._context.clock.now())
        is_plain, vetoed = entry.is_plain, 0
        planned = takewhile(
            lambda run: run <= self._until, planned_runs(entry.trigger, self._after)
        )
        try:
            with self._context.publisher() as publisher:
                for instants in batches(planned, AT_ONCE if is_plain else 1):
                    try:
                        if some := request.runs_to_send(instants, before):
                            messages = some if is_plain else messages_of(some[0])
                            request.send_all(publisher, messages, sleep)
                    except expansion.Vetoed:
                        vetoed += 1
                    progress(len(instants))
        finally:
            # One line for all of it, which would otherwise push everything else out of the history.
            if request.own:
                request.sum_up(request.first, request.last, request.own)
        plan = self.plan()
        done = plan.runs - request.count - vetoed
        return replace(plan, sent=request.count, vetoed=vetoed, already_sent=done)


class _Backfill(Request):
    kind = "backfill"

    def __init__(self, context: ControlContext, entry: Entry, again: bool) -> None:
        super().__init__(context, entry)
        self._again = again
        # The runs of the latest batch that no earlier backfill had sent.
        self._new: set[int] = set()
        # How many runs it has sent. Then how many under its own request, and from when to when.
        self.count = self.own = self.first = self.last = 0

    def runs_to_send(self, instants: Sequence[int], before: SentRuns) -> list[OutgoingMessage]:
        entry, found = self.entry, []
        for planned in instants:
            is_sent = planned in before
            if not is_sent and before.is_owed(planned):
                # As the scheduler will send it, so that only the first of the two starts.
                position, previous = entry.position_of(planned), before.previous(planned)
                found.append(OutgoingMessage(entry, planned, position, previous))
            elif self._again:
                found.append(self.run(planned, None, str(uuid4())))
            elif not is_sent:
                found.append(self.run(planned, None, None))
        return found

    def send_all(
        self,
        publisher: Publisher,
        messages: Sequence[OutgoingMessage],
        sleep: Callable[[float], object],
    ) -> None:
        """Send some plain runs, or the items of one run."""
        try:
            for some in batches(messages, AT_ONCE):
                while some := self.deliver(publisher, some):
                    sleep(_BUSY_POLL_SECONDS)
        finally:
            sent, self.sent = self.sent, []
            self.count += len({each.planned for each in sent}) if messages else 1
            if own := {each.planned for each in sent if each.request}:
                self.first, self.last = self.first if self.own else min(own), max(own)
                self.own += len(own)
                if self.entry.policy.for_each:
                    self.record_as_lost(set(messages) - set(sent))

    def wanted(
        self, tx: Transaction, history: History, messages: Sequence[OutgoingMessage]
    ) -> Sequence[OutgoingMessage]:
        """Another backfill may be at work, and so may the scheduler."""
        owed = [each for each in messages if not each.request]
        tx.will_read(RUNS, *(each.key for each in owed))
        progress = tx.get(PROGRESS, self.entry.name) if owed else None
        is_begun = self.entry.policy.for_each and self.sent

        def is_wanted(message: OutgoingMessage) -> bool:
            if message.request:
                return bool(
                    self._again or is_begun or not covers(history.backfilled, message.planned)
                )
            is_passed = progress is not None and progress.position >= message.position
            return not is_passed and tx.get(RUNS, message.key) is None

        return list(filter(is_wanted, messages))

    def reserved(self, tx: Transaction, history: History, free: list[OutgoingMessage]) -> None:
        planned = {each.planned for each in free}
        self._new = {each for each in planned if not covers(history.backfilled, each)}
        history.backfilled = with_runs(history.backfilled, planned, self.entry.trigger)

    def withdrawn(self, tx: Transaction, unsent: list[OutgoingMessage], of: int) -> None:
        if self.entry.policy.for_each and len(unsent) < of:
            return
        if history := tx.get(HISTORY, self.entry.name):
            planned = self._new.intersection(each.planned for each in unsent)
            history.backfilled = without_runs(history.backfilled, planned, self.entry.trigger)
            tx.put(HISTORY, self.entry.name, history)

    def may_go(self, tx: Transaction, message: OutgoingMessage, now: int) -> bool:
        """Whatever the policy, each run of a backfill waits for the one before it."""
        waiting = replace(self.entry, policy=replace(self.entry.policy, overlap="wait"))
        return runs.take_turn(tx, replace(message, entry=waiting), now)
