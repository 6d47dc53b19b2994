"""The entries that a leader has in memory. Each is in the timetable or in the backlog.

An entry is loaded when the store's index says that its next run is near, and unloaded once that run
is far off again. The index may list an entry too early, which only costs a read. It must never list
one too late.
"""

from contextlib import suppress
from functools import partial
from heapq import heappop, heappush

from anchorbeat.beat.backlog import Backlog, Status
from anchorbeat.beat.checkpointer import Checkpointer
from anchorbeat.beat.context import Context
from anchorbeat.beat.loader import PAGE, CachedProgress, Cursor, LoadedEntry, Loader
from anchorbeat.model.header import times_around
from anchorbeat.model.message import OutgoingMessage
from anchorbeat.model.outcome import Outcome
from anchorbeat.model.pause import Hold, hold_on
from anchorbeat.model.progress import Phase
from anchorbeat.store import END_OF_TIME
from anchorbeat.store.tables import HOLDS, PROGRESS
from anchorbeat.triggers.instants import SECOND

# Beyond this many entries in memory, only those that are due already are loaded.
MOST_LOADED = 110_000
# A loaded entry takes about 1.6 KB, with its prepared message. The entries in the code are in
# memory anyway, so only stored entries count towards this lower limit.
_MOST_STORED = 70_000
# With more than this many entries in the backlog, those that are blocked or failing are unloaded,
# and loaded again after `_PUT_OFF`.
_MOST_BEHIND = 20_000
_PUT_OFF = 15 * SECOND

_PHASES: dict[Status, Phase] = {
    Status.BLOCKED: "waiting",
    Status.HELD: "held",
    Status.PAUSED: "paused",
}

# Due instant, entry name, planned instant.
Slot = tuple[int, str, int]


class WorkingSet:
    def __init__(
        self, context: Context, checkpointer: Checkpointer, cached_progress: CachedProgress | None
    ) -> None:
        self._context, self._checkpointer = context, checkpointer
        self._room = min(MOST_LOADED, _MOST_STORED + len(context.declared))
        # The outcomes of runs that were not sent, until a checkpoint takes them.
        self.notes: list[Outcome] = []
        self.loader = Loader(context, checkpointer, cached_progress, self.notes)
        self.loaded: dict[str, LoadedEntry] = {}
        self.timetable, self.holds = Timetable(), list[Hold]()
        self.backlog = Backlog(context, self.holds, self.notes)
        cursor = partial(Cursor, context, checkpointer.schedule, PAGE)
        phases: tuple[Phase, ...] = ("next", "waiting", "paused", "held")
        self._cursors = [cursor(each) for each in phases]
        self._next, self._waiting, self._paused, self._held = self._cursors
        # Walks the whole index in spare time, after the zone, tzdata or the clock has changed.
        self._reindexing: Cursor | None = None
        if checkpointer.checkpoint.indexed_in != context.zones:
            self._reindexing = cursor("next")
        # The entries whose progress the next checkpoint writes, and those to unload after it.
        self._changed: set[LoadedEntry] = set()
        self._leaving: set[LoadedEntry] = set()
        # An entry whose next run is due after this is not kept.
        self._kept_until = 0
        self._rewind_at: int | None = None
        self._has_holds = False
        # Those whose messages could be prepared in spare time.
        self.unprepared: set[LoadedEntry] = set()

    def horizon(self, now: int) -> int:
        """Return the instant up to which an entry that changes must be in memory."""
        return max(now + self._context.lookahead, self._next.instant)

    def has_due_runs(self, now: int) -> bool:
        return (due := self.timetable.next_due()) is not None and due <= now

    def reached(self, now: int) -> int:
        """Return the instant up to which every run has been sent, or is in the backlog."""
        due = self.timetable.next_due()
        return min(now, self._next.instant - 1, now if due is None else due - 1)

    def wait(self, now: int) -> int | None:
        if self._cursor_to_move(now) or self._may_reindex(now):
            return 0
        waits = [self.backlog.wait()]
        if (due := self.timetable.next_due()) is not None:
            # A wait of 0 means that a burst is going on. If the next run only came due while this
            # step was running, the wait is 1 instead, so that the replica rests a moment and more
            # runs can join its batch.
            waits.append(max(due - self._context.clock.now(), int(due > now)))
        return min((wait for wait in waits if wait is not None), default=None)

    def is_caught_up(self, now: int) -> bool:
        is_loaded = not self._reindexing and all(each.instant > now for each in self._cursors)
        return is_loaded and not self.has_due_runs(now) and self.backlog.is_caught_up(now)

    def cached_progress(self, reached: int) -> CachedProgress:
        return CachedProgress(reached, {name: one.progress for name, one in self.loaded.items()})

    def read_holds(self, now: int) -> None:
        holds = [hold for _, hold in self._context.repository.scan(HOLDS)]
        self.holds[:] = [hold for hold in holds if hold.is_in_force(now)]
        self._has_holds = True
        self._held.rewind()

    def load(self, now: int) -> None:
        """Load pages of the indexes: those that are due, or one that soon will be."""
        if not self._has_holds or not all(hold.is_in_force(now) for hold in self.holds):
            self.read_holds(now)
        if self._rewind_at is not None and self._context.clock.uptime() >= self._rewind_at:
            self._rewind_at = None
            self._next.rewind()
            self._waiting.rewind()
        self._set_kept_until(now)
        rows = 0
        while rows < PAGE and (wanted := self._cursor_to_move(now)):
            rows += self._load_page(*wanted, now)
        if self._reindexing and self._may_reindex(now):
            self._load_page(self._reindexing, END_OF_TIME, now)
            if self._reindexing.is_at_end:
                checkpointer, zones = self._checkpointer, self._context.zones
                checkpointer.checkpoint = checkpointer.checkpoint._replace(indexed_in=zones)
                self._reindexing = None

    def reload(self, names: list[str], now: int, *, is_indexed: bool = False) -> None:
        """Take in entries that have changed. All that was sent must have been checkpointed."""
        if not names:
            return
        self._set_kept_until(now)
        found = {one.entry.name: one for one in self.loader.load_changed(names, now)}
        for name in names:
            old, new = self.loaded.get(name), found.get(name)
            if old and new and name in self.backlog and not new.entry.stored:
                # An entry in the code can only have been paused or resumed. It keeps its place in
                # the backlog, since it may be half way through a fan-out.
                old.pauses = new.pauses
                self.backlog.wake(name)
                continue
            if old:
                self._drop(old)
            if new:
                self._admit(new, now, is_indexed=is_indexed)

    def plan(self, one: LoadedEntry, planned: int | None, now: int) -> None:
        """Put an entry's next run in the timetable, or let it go until that is due soon."""
        entry, progress = one.entry, one.progress
        self._changed.add(one)
        if planned is not None:
            progress.phase = "next"
            progress.due = due = entry.due(planned)
            if due <= self._kept_until:
                self.timetable.put(entry.name, due, planned)
                return
        elif entry.stored and entry.trigger.once:
            # This also replaces a digest from format 2, which new arguments would not match.
            progress.call = entry.call
            progress.phase, progress.due = "spent", now + self._context.memory
        else:
            progress.due = None
        self._leaving.add(one)

    def prepare(self, one: LoadedEntry) -> None:
        """Work out ahead of time what sending an entry's next run will ask for."""
        entry, progress = one.entry, one.progress
        self._context.publisher.prepare(entry)
        # If the trigger raises, it will again when the run is due, and is reported then.
        with suppress(Exception):
            if (planned := entry.trigger.after(progress.position)) is not None:
                times_around(entry.trigger, planned, progress.last)

    def fall_behind(self, message: OutgoingMessage) -> None:
        """Go back to before a run from the timetable that was not sent."""
        one = self.loaded[message.entry.name]
        progress = one.progress
        progress.position, progress.last, progress.call = message.planned - 1, message.previous, ""
        progress.phase, progress.due = "next", one.entry.due(message.planned)
        self.timetable.discard(one.entry.name)
        self._leaving.discard(one)
        self.backlog.take_over(one)

    def end_turns(self, now: int) -> None:
        """Move each entry that has had a turn in the backlog to where it now belongs."""
        is_crowded = len(self.backlog) > _MOST_BEHIND
        for one, turn in self.backlog.finish(now):
            progress, name = one.progress, one.entry.name
            place = progress.phase, progress.due
            if turn.status is Status.UP_TO_DATE and not one.entry.has_own_trigger:
                self.backlog.discard(name)
                self._admit(one, now)
                continue
            progress.phase, progress.due = _PHASES.get(turn.status, "next"), turn.due
            if turn.has_moved or place != (progress.phase, progress.due):
                self._changed.add(one)
            is_put_off = is_crowded and turn.status in (Status.BLOCKED, Status.RETRYING)
            # A paused entry is unloaded until its pause ends. But if the cursor over paused entries
            # has already passed that time, it would never be loaded again, so it stays.
            is_paused = turn.status is Status.PAUSED and not (
                turn.due is not None and turn.due <= self._paused.instant
            )
            if is_put_off or is_paused or turn.status is Status.HELD:
                self.backlog.discard(name)
                self._changed.add(one)
                self._leaving.add(one)
            # The cursors have passed this entry's place, so they must start again to find it.
            if is_put_off:
                self._rewind_at = self._rewind_at or self._context.clock.uptime() + _PUT_OFF

    def stage(self) -> None:
        """Add the rows that have changed to the next checkpoint."""
        if self._changed:
            rows = self._checkpointer.writes.change.put.setdefault(PROGRESS.table, {})
            rows.update({one.entry.name: PROGRESS.dump(one.progress) for one in self._changed})
            self._changed.clear()

    def unload(self, now: int) -> None:
        """Let go of the entries that are not due soon, now that their rows have been written."""
        for one in self._leaving:
            self.loaded.pop(one.entry.name, None)
        self.unprepared -= self._leaving
        self._leaving.clear()
        if self._next.instant > now:
            self.loader.cached_progress = None

    def _cursor_to_move(self, now: int) -> tuple[Cursor, int] | None:
        """Return a cursor that has rows to load, and how far."""
        # An entry that is being unloaded gets its new place in the index with the next checkpoint.
        # A cursor that moved before then could pass that place, and the entry would never return.
        if self._leaving or self.backlog.is_swamped:
            return None
        lookahead, is_full = self._context.lookahead, len(self.loaded) >= self._room
        is_busy = self.has_due_runs(now)
        has_room = not (is_busy and len(self.loaded) > 5 * PAGE)
        for cursor in self._cursors:
            if cursor.instant <= now and has_room:
                return cursor, now if is_full else now + lookahead
            if cursor.instant <= now + lookahead * 2 // 3 and not (is_busy or is_full):
                return cursor, now + lookahead
        return None

    def _may_reindex(self, now: int) -> bool:
        is_busy = self._leaving or self.backlog.is_swamped or self.has_due_runs(now)
        return self._reindexing is not None and not is_busy

    def _load_page(self, cursor: Cursor, until: int, now: int) -> int:
        def is_loaded_or_held(name: str) -> object:
            return name in self.loaded or hold_on(name, self.holds, now)

        is_held = cursor is self._held
        page = cursor.page(until, is_loaded_or_held if is_held else self.loaded.__contains__)
        with self._context.loading():
            found = self.loader.load(page, cursor.phase, now)
            cursor.move_past(page)
            self._set_kept_until(now)
            for one in found:
                self._admit(one, now, is_indexed=cursor.phase == "next")
        return page.size

    def _set_kept_until(self, now: int) -> None:
        """Keep entries for three lookaheads, so one that runs every minute is never unloaded."""
        soon = now + 3 * self._context.lookahead if len(self.loaded) < self._room else now
        self._kept_until = max(soon, self._next.instant)

    def _admit(self, one: LoadedEntry, now: int, *, is_indexed: bool = False) -> None:
        """Find an entry its place. If `is_indexed`, its row is written only if that is wrong."""
        entry, progress = one.entry, one.progress
        self.loaded[entry.name] = one
        listed_at, was_changed, one.is_changed = progress.due, one.is_changed, False
        try:
            if not (progress.begun or entry.has_own_trigger):
                self.plan(one, progress.first_owed(entry), now)
                is_listed = is_indexed and (listed_at == progress.due or listed_at is None)
                if is_listed and progress.phase == "next" and not was_changed:
                    self._changed.discard(one)
                if one not in self._leaving:
                    self.unprepared.add(one)
                return
        except Exception:  # The backlog reports what a trigger raises, and keeps trying.
            pass
        # An entry that was paused with no end is in no index, and has to be put back in one.
        if was_changed or progress.due is None:
            progress.due = progress.due or now
            self._changed.add(one)
        self.backlog.add(one)

    def _drop(self, one: LoadedEntry) -> None:
        del self.loaded[one.entry.name]
        self.timetable.discard(one.entry.name)
        self.backlog.discard(one.entry.name)
        self._changed.discard(one)
        self._leaving.discard(one)
        self.unprepared.discard(one)


class Timetable:
    """The next run of each entry, in the order of sending. A tick costs only what is due.

    It is a heap of instants, each with a list of its runs. With a heap of single runs, a burst
    would cost n log n.
    """

    def __init__(self) -> None:
        self._instants: list[int] = []
        self._slots: dict[int, list[Slot]] = {}
        # The instant whose slots are in order, with the first at the end.
        self._sorted: int | None = None
        # Each entry's present slot. Removing an entry only deletes it from here, which is cheap,
        # and its slot in the lists above is ignored when it comes up.
        self._current: dict[str, Slot] = {}
        self._discarded = 0

    def put(self, name: str, due: int, planned: int) -> None:
        self._current[name] = slot = (due, name, planned)
        if due in self._slots:
            self._slots[due].append(slot)
        else:
            self._slots[due] = [slot]
            heappush(self._instants, due)
        if due == self._sorted:
            self._sorted = None

    def discard(self, name: str) -> None:
        self._discarded += self._current.pop(name, None) is not None
        if self._discarded > len(self._current) + 1000:
            self._instants, self._slots, self._discarded = [], {}, 0
            for due, other, planned in list(self._current.values()):
                self.put(other, due, planned)

    def due_of(self, name: str) -> int | None:
        slot = self._current.get(name)
        return slot[0] if slot else None

    def pop(self, now: int) -> Slot | None:
        """Take out the first run that is due."""
        due = self.next_due()
        if due is None or due > now:
            return None
        if due != self._sorted:
            self._sorted = due
            self._slots[due].sort(reverse=True)
            self.next_due()  # Drops the void slots that have come to the end.
        return self._current.pop(self._slots[due].pop()[1])

    def next_due(self) -> int | None:
        while self._instants:
            due = self._instants[0]
            slots = self._slots[due]
            while slots:
                if self._current.get(slots[-1][1]) is slots[-1]:
                    return due
                slots.pop()
            del self._slots[heappop(self._instants)]
        return None
