"""Sending the runs of a past range. `backfill` and `repair` differ only in which runs they choose.

backfill           the runs that nobody has sent
backfill, again    every run
repair             the runs in the gaps, except those that someone chose to skip
"""

from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from heapq import merge
from itertools import groupby
from typing import Literal, NamedTuple
from uuid import uuid4

from anchorbeat.control.context import ControlContext, Moment
from anchorbeat.control.read.entry_views import read_range
from anchorbeat.control.read.snapshots import Past
from anchorbeat.control.send.by_hand import (
    AT_ONCE,
    BUSY_POLL_SECONDS,
    Overtaken,
    Request,
    Sending,
    label,
    messages_of,
    refuse_across_rename,
    send,
    without_when,
)
from anchorbeat.control.views import Backfill
from anchorbeat.errors import InvalidSchedule, NotSent, shown
from anchorbeat.model.entry import Entry, Polled
from anchorbeat.model.ledger import SENT_REASONS, Gap, Ledger, runs_between
from anchorbeat.model.message import (
    OutgoingMessage,
    Publisher,
    Vetoed,
)
from anchorbeat.model.record import AGAIN, FAILURES, part_of
from anchorbeat.model.stdlib import batches
from anchorbeat.store import runs
from anchorbeat.triggers.datetimes import read_instant
from anchorbeat.triggers.instants import optional_datetime, to_datetime

Choice = Literal["unsent", "again", "repair"]


class _Run(NamedTuple):
    planned: int
    previous: int | None
    # Whether it has been sent before, so that its `when` has said yes already.
    was_sent: bool
    # Of a fan-out of which only some keys lack the run, their parts.
    parts: frozenset[str] = frozenset()


class Backfiller:
    def __init__(
        self,
        context: ControlContext,
        entry: Entry,
        choice: Choice,
        start: Moment | None,
        until: Moment | None,
    ) -> None:
        self._context, self._entry, self._choice = context, entry, choice
        now, zone = context.clock.now(), entry.trigger.zone
        self._after, end = read_range(start, until, zone)
        self._until = min(end, now)
        if isinstance(entry.trigger, Polled):
            raise InvalidSchedule(
                f"Entry {shown(entry.name)} has a schedule that cannot list its runs"
            )
        refuse_across_rename(context, entry)
        # Today is a valid end, although its day is not over.
        end_begins = now if until is None else read_instant(until, zone, "until")
        if (latest := max(self._after + 1, end_begins)) > now:
            raise InvalidSchedule(
                f"{to_datetime(latest, zone)} is in the future: only past runs can be sent"
            )
        # How many runs have been "sent", "vetoed" and "not_yielded".
        self._tally = Counter[str]()
        # For `pause_after`: the messages of the run that was sent last, and the failures in a row.
        self._last: list[OutgoingMessage] = []
        self._failures = 0

    def plan(self) -> Backfill:
        """Count what would be sent, without asking `when` or `for_each`."""
        past = Past(self._context.repository, self._entry, self._context.clock.now())
        trigger, gaps = self._entry.trigger, self._gaps(past, self._after)
        # The gaps of several keys may hold the same run, so those runs are listed. Other gaps are
        # only added up, since a range may have millions of runs.
        if self._entry.policy.for_each:
            times = [run.planned for run in self._runs(gaps, set())]
            count, busy = len(times), len(self._busy(past).intersection(times))
        else:
            count = sum(gap.runs for _, _, gap in gaps)
            busy = sum(
                any(ledger.runs_of(gap, trigger, planned - 1, planned))
                for planned in self._busy(past)
                for _, ledger, gap in gaps
            )
        whole = runs_between(trigger, self._after, self._until)
        span = [gap for _, _, gap in gaps] if self._choice == "repair" else [whole] if whole else []
        total = count if self._choice == "repair" else whole.runs if whole else 0
        return Backfill(
            self._entry.name,
            total,
            optional_datetime(min((gap.first for gap in span), default=None), trigger.zone),
            optional_datetime(max((gap.last for gap in span), default=None), trigger.zone),
            sent=count - busy,
            already_sent=max(total - count + busy, 0),
        )

    def send(
        self, progress: Callable[[int], object], sleep: Callable[[float], object] | None
    ) -> Backfill:
        sleep = sleep or self._context.clock.sleep
        plan, [request] = self.plan(), Request.for_all(self._context, [self._entry], "backfill")
        after, size = self._after, AT_ONCE if self._entry.is_plain else 1
        with self._context.publisher() as publisher:
            while after < self._until:
                past = request.read_past()
                # If another backfill is at work too, look again at what is left to do.
                with suppress(Overtaken):
                    chosen = self._runs(self._gaps(past, after), self._busy(past))
                    for some in batches(chosen, size):
                        self._stop_after_failures(request, sleep)
                        self._send(request, past, some, publisher, sleep)
                        progress(len(some))
                        after = some[-1].planned
                        if request.past is not past:  # It was overtaken during a fan-out.
                            raise Overtaken
                    break
        left_out = max(plan.runs - self._tally.total(), 0)
        return Backfill(
            plan.name, plan.runs, plan.first, plan.last, already_sent=left_out, **self._tally
        )

    def _gaps(self, past: Past, after: int) -> list[tuple[str, Ledger, Gap]]:
        """Return the stretches to send, each with the part and the ledger of its fan-out key."""
        trigger, until = self._entry.trigger, self._until
        if self._choice == "repair":
            return [each for each in past.gaps(after, until) if past.is_repairable(*each)]
        if self._choice == "again":
            whole = runs_between(trigger, after, until)
            return [("", past.ledger, whole)] if whole else []
        passed = past.progress.position if past.progress else after
        unsent = past.ledger.unsent(after, until, passed, trigger)
        # A fan-out may have been sent without some keys, as when those were still busy.
        keys = past.gaps(after, until) if self._entry.policy.for_each else []
        return [("", past.ledger, gap) for gap in unsent] + [
            (part, ledger, gap)
            for part, ledger, gap in keys
            if part and gap.reason not in SENT_REASONS
        ]

    def _busy(self, past: Past) -> set[int]:
        """Return the planned times of the runs that are left out because they have records."""
        if self._choice == "unsent":
            return {record.planned or key.position for key, record in past.records}
        return past.unfinished if self._choice == "repair" else set()

    def _runs(self, gaps: list[tuple[str, Ledger, Gap]], busy: set[int]) -> Iterator[_Run]:
        def runs_of(part: str, ledger: Ledger, gap: Gap) -> Iterator[tuple[_Run, str]]:
            for planned, previous in ledger.runs_of(gap, self._entry.trigger):
                yield _Run(planned, previous, bool(part) or gap.reason in SENT_REASONS), part

        merged = merge(*(runs_of(*each) for each in gaps), key=lambda pair: pair[0].planned)
        for planned, pairs in groupby(merged, key=lambda pair: pair[0].planned):
            [run, *_], parts = zip(*pairs, strict=True)
            if planned not in busy:
                yield run if "" in parts else run._replace(parts=frozenset(parts))

    def _message(self, request: Request, past: Past, run: _Run) -> OutgoingMessage:
        entry, planned = self._entry, run.planned
        # Beat will send an owed run too. We send the very same message, so that a worker drops
        # whichever of the two comes second.
        if owed := past.owed_run(planned):
            if past.has_unseen_edit:
                # Beat would take this run for one that it had sent before the edit, and send the
                # old trigger's runs for the same period too.
                raise NotSent(
                    f"Beat has yet to take in the new trigger of {shown(entry.name)}. Start it, "
                    "and try again."
                )
            return owed
        # A task id that has been used has a result, which must not be taken for this run's.
        task_id = None if self._choice == "unsent" else str(uuid4())
        # Each run is a request of its own, so that it has its own line in history, and signal.
        own = f"{request.id}{planned:x}{AGAIN * (self._choice == 'again')}"
        message = replace(request.run(planned, run.previous, task_id), request=own)
        return replace(message, entry=without_when(entry)) if run.was_sent else message

    def _send(
        self,
        request: Request,
        past: Past,
        some: Sequence[_Run],
        publisher: Publisher,
        sleep: Callable[[float], object],
    ) -> None:
        """Send some plain runs, or the messages of one run that is not plain."""
        messages = [self._message(request, past, run) for run in some]
        run, is_fan_out = messages[0], self._entry.policy.for_each is not None
        try:
            messages = messages if self._entry.is_plain else messages_of(run)
        except Vetoed:
            self._tally["vetoed"] += 1
            # The veto becomes the reason of the run's gap, so that later repairs leave it alone.
            if run.request and past.ledger.gap_at(run.planned):
                request.note(run, run.outcome("veto", run.position))
            return
        yields_nothing = not messages
        if is_fan_out and self._choice != "again":
            messages = [each for each in messages if _is_lacking(past, each, some[0].parts)]
            if some[0].parts and not messages:
                self._tally["not_yielded"] += 1
                return
        # If only some keys lack the run, those that are left unsent still have their own gaps.
        sending = Sending(request, run, messages, is_whole=not some[0].parts)
        send(self._context, publisher, [sending], sleep)
        if sending.error:
            raise sending.error
        self._tally["sent"] += len({each.planned for each in sending.sent}) + yields_nothing
        self._last = sending.sent

    def _stop_after_failures(self, request: Request, sleep: Callable[[float], object]) -> None:
        """Where runs go one at a time, `pause_after` stops a backfill, and not the entry."""
        policy, last, self._last = self._entry.policy, self._last, []
        if not (last and policy.pause_after and policy.overlap != "allow"):
            return
        name, position, own, _ = last[0].key
        while True:
            outcome = runs.history_of(request.repository, name).find(position, own)
            if outcome is None or outcome.is_finished:
                break
            sleep(BUSY_POLL_SECONDS)
        self._failures = self._failures + 1 if outcome and outcome.state in FAILURES else 0
        if outcome and self._failures >= policy.pause_after:
            raise NotSent(
                f"Stopped after sending {self._tally['sent']} run(s) of {shown(name)}, as "
                f"{self._failures} in a row failed (pause_after={policy.pause_after}). "
                f"{label(last[0])} ended with: {outcome.first_error}. Mend the cause, and make the "
                "same call again."
            )


def _is_lacking(past: Past, message: OutgoingMessage, parts: frozenset[str]) -> bool:
    """Whether an item of a fan-out is to be sent. With `parts`, only those keys lack the run."""
    part = part_of(message.item_key)
    if parts:
        return part in parts
    ledger = past.key_ledgers.get(part) or Ledger()
    gap = ledger.gap_at(message.planned)
    return not ledger.is_done(message.planned) and (gap is None or gap.is_repairable)
