"""The real engine, in long strides from one instant at which something happens to the next."""

from collections.abc import Iterator
from typing import Any

from anchorbeat.beat.context import Context
from anchorbeat.beat.replica import Replica
from anchorbeat.beat.working_set import WorkingSet
from anchorbeat.model.pause import in_force
from anchorbeat.store.codec import Codec
from anchorbeat.store.tables import ALL, DEADLINES, INBOX, NOTES, PAUSES
from anchorbeat.testing.worker import StridingClock, TimelineWorker
from anchorbeat.triggers.instants import DAY

# Every entry stays in memory, where the time of its next run can be seen.
_LOOKAHEAD = 500 * 365 * DAY


class StridingBeat:
    def __init__(self, context: Context, clock: StridingClock, worker: TimelineWorker) -> None:
        context.lookahead, context.watching_since = _LOOKAHEAD, clock.watching_since
        self.replica, self._repository = Replica(context), context.repository
        self._clock, self._worker = clock, worker
        # The entries at each of whose runs the clock stops.
        self._watched: set[str] = set()

    def run_until(self, end: int) -> None:
        clock = self._clock
        self._stride(clock.instant)
        self._watched.clear()
        for entries in self.replica.working_sets():
            entries.unprepared.update(entries.loaded.values())
        while clock.instant < end:
            self._stride(min([end, *(stop for stop in self._stops() if stop is not None)]))
        self._worker.record_uneventful()
        self._stride(end)
        while self.replica.chores.sweep():
            pass

    def _stride(self, until: int) -> None:
        clock = self._clock
        # A stride of one microsecond is the end of a pause or a hold (see `_stops`). The runs that
        # it has kept back are late by the whole of it, as they would be under a real beat.
        if until == clock.instant + 1:
            clock.stride_began = until
        clock.instant, is_busy = until, True
        self._work()
        while is_busy:
            is_busy = self.replica.serve(until) == 0
            is_busy |= self._work()
            # Settling may pause an entry, and a receiver of its signals may change anything.
            is_busy = (
                is_busy or self._settle() or self._work() or bool(self._repository.indexes(INBOX))
            )
        clock.stride_began = until

    def _work(self) -> bool:
        """Give the worker a turn, and return whether a run that waited for it may now be sent."""
        ended, has_woken = self._worker.work(), False
        # Other entries are left asleep, since an `is_due` schedule that is asked early may say yes.
        for entries in self.replica.working_sets():
            for behind in map(entries.backlog.entries.get, ended):
                if behind and behind.status == "waiting":
                    entries.backlog.wake(behind)
                    has_woken = True
        return has_woken

    def _settle(self) -> bool:
        """History keeps only the newest skips, so they are collected on their way there."""
        notes = dict(self._repository.scan(NOTES))
        has_more = self.replica.chores.settle()
        left = self._repository.get_many(NOTES, list(notes))
        skips = (n.outcome for key, n in notes.items() if n.outcome.is_skip and key not in left)
        self._worker.skips += sorted(skips, key=lambda skip: (skip.at, skip.last))
        return has_more

    def _stops(self) -> Iterator[int | None]:
        """Yield the instants at which more may happen than a run being sent when it is due."""
        yield self._worker.next_ending()
        ends = [self._next_due(PAUSES, ALL)]
        for entries in self.replica.working_sets():
            self._watch_new(entries)
            yield entries.backlog.next_retry()
            yield from (self._next_stop(entries, name) for name in self._watched)
            ends += [hold.until for hold in entries.holds]
        # The engine has to meet a pause or a hold while it is still in force.
        yield from (max(end - 1, self._clock.instant + 1) for end in ends if end is not None)
        yield from (self._next_due(DEADLINES, each) for each in self._repository.indexes(DEADLINES))

    def _next_stop(self, entries: WorkingSet, name: str) -> int | None:
        """The runs of a paused entry are all skipped, so one stride can pass them."""
        one = entries.loaded.get(name)
        pause = in_force(one.pauses, self._clock.instant) if one else None
        run = entries.timetable.runs.get(name)
        return pause.until if pause else run and run[0]

    def _watch_new(self, entries: WorkingSet) -> None:
        for one in entries.unprepared:
            if not one.is_plain or self._worker.is_eventful(one.entry):
                self._watched.add(one.entry.name)
        entries.unprepared.clear()

    def _next_due(self, codec: Codec[str, Any], index: str) -> int | None:
        rows = self._repository.due(codec, index, after=(self._clock.instant + 1, ""), limit=1)
        return rows[0][0] if rows else None
