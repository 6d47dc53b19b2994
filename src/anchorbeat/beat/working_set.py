"""The entries that a leader has in memory. Each is in the timetable or in the backlog.

An entry is loaded when the store's index says that its next run is near, and unloaded once that run
is far off again. The index may list an entry too early, which only costs a read. It must never list
one too late.
"""

from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from heapq import heappop, heappush

from anchorbeat.beat.backlog import Backlog
from anchorbeat.beat.checkpointer import Checkpointer
from anchorbeat.beat.context import Context
from anchorbeat.beat.loader import CachedProgress, LoadedEntry, Loader
from anchorbeat.model.header import times_around
from anchorbeat.model.message import OutgoingMessage
from anchorbeat.model.outcome import Outcome
from anchorbeat.model.pause import Hold, hold_on
from anchorbeat.model.progress import Phase
from anchorbeat.model.run import run_id
from anchorbeat.store import END_OF_TIME
from anchorbeat.store.tables import HOLDS, PROGRESS, index
from anchorbeat.triggers.instants import SECOND

# So many entries are loaded at a time.
PAGE = 2000
# Beyond this many entries in memory, only those that are due already are loaded.
MOST_LOADED = 110_000
# A loaded entry takes about 1.6 KB, with its prepared message. The entries in the code are in
# memory anyway, so only stored entries count towards this lower limit.
_MOST_STORED = 70_000
# With more than this many entries in the backlog, those that are blocked or failing are unloaded,
# and loaded again after `_PUT_OFF`.
_MOST_BEHIND = 20_000
_PUT_OFF = 15 * SECOND


@dataclass(slots=True)
class Cursor:
    """A place in one of the schedule's indexes. Every row up to it has been loaded."""

    phase: Phase
    instant: int = -END_OF_TIME
    name: str = ""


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
        phases: tuple[Phase, ...] = ("next", "waiting", "paused", "held")
        self._cursors = {phase: Cursor(phase) for phase in phases}
        # Walks the whole index in spare time, after the zone, tzdata or the clock has changed.
        is_indexed = checkpointer.checkpoint.indexed_in == context.zones
        self._reindexing = Cursor("next", END_OF_TIME + 1) if is_indexed else Cursor("next")
        # The entries whose progress the next checkpoint writes, and those to unload after it.
        self._changed: set[LoadedEntry] = set()
        self._leaving: set[LoadedEntry] = set()
        # An entry whose next run is due after this is not kept.
        self._kept_until = 0
        self._rewind_at: int | None = None
        # Those whose messages could be prepared in spare time.
        self.unprepared: set[LoadedEntry] = set()
        self.read_holds(context.clock.now())

    @property
    def is_reindexed(self) -> bool:
        """Whether every entry's place in the index was worked out under the present zones."""
        return self._reindexing.instant > END_OF_TIME

    def horizon(self, now: int) -> int:
        """Return the instant up to which an entry that changes must be in memory."""
        return max(now + self._context.lookahead, self._cursors["next"].instant)

    def has_due_runs(self, now: int) -> bool:
        return self.timetable.next_due() <= now

    def reached(self, now: int) -> int:
        """Return the instant up to which every run has been sent, or is in the backlog."""
        return min(now, self._cursors["next"].instant - 1, self.timetable.next_due() - 1)

    def wait(self, now: int) -> int:
        if self._cursor_to_move(now):
            return 0
        due = self.timetable.next_due()
        # A wait of 0 means that a burst is going on. If the next run only came due while this step
        # was running, the wait is 1 instead, so that the replica rests a moment and more runs can
        # join its batch.
        return min(self.backlog.wait(), max(due - self._context.clock.now(), int(due > now)))

    def is_caught_up(self, now: int) -> bool:
        cursors = self._cursors.values()
        is_loaded = self.is_reindexed and all(each.instant > now for each in cursors)
        return is_loaded and not self.has_due_runs(now) and self.backlog.is_caught_up(now)

    def read_holds(self, now: int) -> None:
        holds = self._context.repository.scan(HOLDS)
        self.holds[:] = [hold for _, hold in holds if hold.is_in_force(now)]
        self._cursors["held"] = Cursor("held")

    def load(self, now: int) -> None:
        """Load pages of the indexes: those that are due, or one that soon will be."""
        if not all(hold.is_in_force(now) for hold in self.holds):
            self.read_holds(now)
        if self._rewind_at is not None and self._context.clock.uptime() >= self._rewind_at:
            self._rewind_at = None
            self._cursors |= {"next": Cursor("next"), "waiting": Cursor("waiting")}
        self._set_kept_until(now)
        rows = 0
        while rows < PAGE and (wanted := self._cursor_to_move(now)):
            rows += self._load_page(*wanted, now)

    def reload(self, names: list[str], now: int, *, is_indexed: bool = False) -> None:
        """Take in entries that have changed. All that was sent must have been checkpointed."""
        self._set_kept_until(now)
        found = {one.entry.name: one for one in self.loader.load_changed(names, now)}
        for name in names:
            old, new = self.loaded.get(name), found.get(name)
            behind = self.backlog.entries.get(name)
            if old and new and behind and not new.entry.stored:
                # An entry in the code can only have been paused or resumed. It keeps its place in
                # the backlog, since it may be half way through a fan-out.
                old.pauses = new.pauses
                self.backlog.wake(behind)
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

    def prepare_next(self) -> None:
        """Work out ahead of time what sending an entry's next run will ask for."""
        one = self.unprepared.pop()
        entry, progress = one.entry, one.progress
        self._context.publisher.prepare(entry)
        # If the trigger raises, it will again when the run is due, and is reported then.
        with suppress(Exception):
            if (planned := entry.trigger.after(progress.position)) is not None:
                times_around(entry.trigger, planned, progress.last)
                one.next_task_id = run_id(self._context.namespace, entry.name, planned)
                one.prepared_for = planned

    def fall_behind(self, message: OutgoingMessage) -> None:
        """Move an entry to the backlog, because a run from the timetable could not be sent.

        Its position was advanced when the run was taken, so that is undone. The entry starts in the
        middle of a turn, so that the backlog deals with the error as with one of its own messages.
        """
        one = self.loaded[message.entry.name]
        progress = one.progress
        progress.position, progress.last, progress.call = message.planned - 1, message.previous, ""
        progress.phase, progress.due = "next", one.entry.due(message.planned)
        self.timetable.discard(one.entry.name)
        self._leaving.discard(one)
        self.backlog.serving[one.entry.name] = self.backlog.add(one)

    def end_turns(self, now: int) -> None:
        """Move each entry that has had a turn in the backlog to where it now belongs."""
        backlog = self.backlog
        is_crowded = len(backlog.entries) > _MOST_BEHIND
        for name in list(backlog.serving):
            behind = backlog.serving.pop(name)
            one, turn = behind.loaded, behind.finish(now)
            status, due, progress = turn.status, turn.due, one.progress
            if status == "up to date" and not one.entry.has_own_trigger:
                del backlog.entries[name]
                self._admit(one, now)
                continue
            is_put_off = is_crowded and status in ("waiting", "retrying")
            # The cursors have passed this entry's place, so they must start again to find it.
            if is_put_off:
                self._rewind_at = self._rewind_at or self._context.clock.uptime() + _PUT_OFF
            # A paused entry is unloaded until its pause ends. But if the cursor over paused entries
            # has already passed that time, it would never be loaded again, so it stays.
            is_paused = status == "paused" and (
                due is None or due > self._cursors["paused"].instant
            )
            if is_put_off or is_paused or status == "held":
                del backlog.entries[name]
                self._leaving.add(one)
            else:
                backlog.queue(behind, turn)
            phase: Phase = status if status in ("waiting", "paused", "held") else "next"
            if (
                one.is_changed
                or one in self._leaving
                or (phase, due) != (progress.phase, progress.due)
            ):
                self._changed.add(one)
            progress.phase, progress.due, one.is_changed = phase, due, False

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
        if self._cursors["next"].instant > now:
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
        for cursor in self._cursors.values():
            if cursor.instant <= now and has_room:
                return cursor, now if is_full else now + lookahead
            if cursor.instant <= now + lookahead * 2 // 3 and not (is_busy or is_full):
                return cursor, now + lookahead
        return None if is_busy or self.is_reindexed else (self._reindexing, END_OF_TIME)

    def _load_page(self, cursor: Cursor, until: int, now: int) -> int:
        """Return the number of rows read. If the store fails, the cursor stays where it is."""
        listed_in = index(cursor.phase, self._checkpointer.schedule)
        page = self._context.repository.due(
            PROGRESS, listed_in, after=(cursor.instant, cursor.name), until=until, limit=PAGE
        )
        rows = [row for row in page if row[1] not in self.loaded]
        if cursor.phase == "held":
            rows = [row for row in rows if not hold_on(row[1], self.holds, now)]
        found = self.loader.load(rows, cursor.phase, now)
        cursor.instant, cursor.name = page[-1][:2] if len(page) == PAGE else (until + 1, "")
        self._set_kept_until(now)
        for one in found:
            self._admit(one, now, is_indexed=cursor.phase == "next")
        return len(page)

    def _set_kept_until(self, now: int) -> None:
        """Keep entries for three lookaheads, so one that runs every minute is never unloaded."""
        soon = now + 3 * self._context.lookahead if len(self.loaded) < self._room else now
        self._kept_until = max(soon, self._cursors["next"].instant)

    def _admit(self, one: LoadedEntry, now: int, *, is_indexed: bool = False) -> None:
        """Put an entry in the timetable or in the backlog, or have it unloaded if it is far off.

        `is_indexed` says that the index of next runs lists the entry already. Its row is then
        written again only if it is listed at the wrong time.
        """
        entry, progress = one.entry, one.progress
        self.loaded[entry.name] = one
        listed_at, was_changed, one.is_changed = progress.due, one.is_changed, False
        # If the trigger raises, the backlog reports that, and keeps trying.
        with suppress(Exception):
            if not (progress.begun or entry.has_own_trigger):
                self.plan(one, progress.first_owed(entry), now)
                is_listed = is_indexed and (listed_at == progress.due or listed_at is None)
                if is_listed and progress.phase == "next" and not was_changed:
                    self._changed.discard(one)
                if one not in self._leaving:
                    self.unprepared.add(one)
                return
        # An entry that was paused with no end is in no index, and has to be put back in one.
        if was_changed or progress.due is None:
            progress.due = progress.due or now
            self._changed.add(one)
        self.backlog.add(one)

    def _drop(self, one: LoadedEntry) -> None:
        del self.loaded[one.entry.name]
        self.timetable.discard(one.entry.name)
        self.backlog.entries.pop(one.entry.name, None)
        self._changed.discard(one)
        self._leaving.discard(one)
        self.unprepared.discard(one)


class Timetable:
    """The next run of each entry, in the order of sending. A tick costs only what is due."""

    def __init__(self) -> None:
        # A run is the instant at which it is due, its entry's name and its planned time.
        self.runs: dict[str, tuple[int, str, int]] = {}
        # A heap cannot remove an item, so one that is not in `runs` is dropped when it comes up.
        self._heap: list[tuple[int, str, int]] = []

    def put(self, name: str, due: int, planned: int) -> None:
        self.runs[name] = run = due, name, planned
        heappush(self._heap, run)

    def discard(self, name: str) -> None:
        self.runs.pop(name, None)

    def take(self, now: int) -> Iterator[tuple[int, str, int]]:
        """Take out the runs that are due, one by one."""
        while self.next_due() <= now:
            _, name, _ = heappop(self._heap)
            yield self.runs.pop(name)

    def next_due(self) -> int:
        while self._heap and self.runs.get(self._heap[0][1]) is not self._heap[0]:
            heappop(self._heap)
        return self._heap[0][0] if self._heap else END_OF_TIME
