"""The entries that the cursor does not speak for, and whose turn it is.

An entry leaves the timetable for the backlog whenever it needs more than "send this run now":
after downtime, when its queue refuses it, when it is paused, or when it waits on user code or on
its previous run. It has a gap of its own until it has caught up, so it holds up no other entry.
An entry whose trigger is the user's own code is always here, so that the loop never calls that.
"""

from collections.abc import Callable, Iterator, Mapping
from heapq import heappop, heappush
from itertools import count

from anchorbeat.engine.context import Context
from anchorbeat.engine.gap import BacklogEntry
from anchorbeat.model.entry import Entry
from anchorbeat.model.message import OutgoingMessage, SendError
from anchorbeat.model.outcome import JournalRecord
from anchorbeat.model.records import Cursor, Pause


class Backlog:
    def __init__(
        self,
        context: Context,
        saved: dict[str, str],
        absent: set[str],
        rejoin: Callable[[Entry, int | None], None],
    ) -> None:
        self._context, self._rejoin = context, rejoin
        self.gaps: dict[str, BacklogEntry] = {}
        self._saved = saved
        # The rows of absent entries stay, for when they return or another schedule takes them.
        self._touched = saved.keys() - absent
        # Gaps take equal turns, the entry that runs most often first: it has least time to lose.
        self._ready: list[tuple[int, int, int, BacklogEntry]] = []
        self._resting: list[tuple[int, int, BacklogEntry]] = []
        # Resting goes by uptime. These wait for their next run, by the wall clock.
        self._sleeping: list[tuple[int, int, BacklogEntry]] = []
        self._serving: dict[str, BacklogEntry] = {}
        # The heaps hold a gap's latest ticket and may hold void ones.
        self._tickets: dict[str, int] = {}
        self._numbers = count()

    def add(self, entry: Entry, after: int, period: int = 0) -> None:
        self.gaps[entry.name] = gap = BacklogEntry(entry, after)
        self._touched.add(entry.name)
        heappush(self._ready, (0, period, self._ticket(gap), gap))

    def discard(self, name: str) -> None:
        if self.gaps.pop(name, None) or name in self._saved:
            self._tickets.pop(name, None)
            self._touched.add(name)

    def wait(self) -> int | None:
        """Return the time until some gap wants a turn."""
        if self._ready:
            return 0
        clock = self._context.clock
        waits = [at - clock.uptime() for at, _, _ in self._resting[:1]]
        waits += [at - clock.now() for at, _, _ in self._sleeping[:1]]
        return max(min(waits), 0) if waits else None

    def is_settled(self, now: int) -> bool:
        """Whether all that was due by an instant is sent, or waits on a queue or on a task."""
        return not (
            self._ready
            or (self._resting and self._resting[0][0] <= self._context.clock.uptime())
            or (self._sleeping and self._sleeping[0][0] <= now)
            or any(gap.awaits_user_code for gap in self.gaps.values())
        )

    def next_retry(self) -> int | None:
        """Return the uptime at which a gap next wants a turn, other than to look at a flight."""
        clock = self._context.clock
        turns = [at for at, _, gap in self._resting if not gap.is_blocked]
        turns += [at - clock.now() + clock.uptime() for at, _, _ in self._sleeping[:1]]
        return min(turns, default=None)

    def offer(
        self, cursor: Cursor, pauses: Mapping[str, Pause], room: int, log: JournalRecord
    ) -> Iterator[OutgoingMessage]:
        uptime = self._context.clock.uptime()
        for waiting, reached in (self._resting, uptime), (self._sleeping, cursor.instant):
            while waiting and waiting[0][0] <= reached:
                _, ticket, gap = heappop(waiting)
                # One that was only waiting for something goes before those with much to send.
                heappush(self._ready, (0, 0, ticket, gap))
        while self._ready and room > 0:
            *_, ticket, gap = heappop(self._ready)
            name = gap.entry.name
            if self._tickets.get(name) != ticket:
                continue
            self._serving[name] = gap
            try:
                sends = gap.offer(self._context, cursor, pauses.get(name), room, log)
            except Exception as error:
                gap.fail(error, log)
                sends = []
            room -= max(len(sends), 1)
            yield from sends

    def take_over(self, send: OutgoingMessage, error: SendError | None, log: JournalRecord) -> None:
        """Settle a message from the timetable that met a setback, or came after one that did."""
        name = send.entry.name
        if name not in self._serving:
            self._serving[name] = self.gaps[name] = BacklogEntry(send.entry, send.planned - 1)
        self.settle(send, error, log)

    def settle(self, send: OutgoingMessage, error: SendError | None, log: JournalRecord) -> None:
        gap = self._serving[send.entry.name]
        try:
            gap.settle(send, error, log)
        except Exception as failure:
            gap.fail(failure, log)

    def finish(self, cursor: Cursor, log: JournalRecord) -> None:
        """End the turns: each gap closes, rests, or queues for another."""
        serving, self._serving = self._serving, {}
        self._touched.update(serving)
        uptime = self._context.clock.uptime()
        for gap in serving.values():
            rest = gap.finish(log)
            if rest:
                heappush(self._resting, (uptime + rest, self._ticket(gap), gap))
            elif gap.is_asleep(cursor.instant):
                if gap.next_due is not None:
                    heappush(self._sleeping, (gap.next_due, self._ticket(gap), gap))
            elif gap.entry.has_own_trigger or not self._close(gap, cursor):
                heappush(self._ready, (gap.turns, 0, self._ticket(gap), gap))

    def unsaved(self) -> dict[str, str | None]:
        """Return the rows to write, and count them as written."""
        rows: dict[str, str | None] = {}
        for name in self._touched:
            text = str(self.gaps[name].after) if name in self.gaps else None
            if text != self._saved.get(name):
                rows[name] = text
                if text is None:
                    del self._saved[name]
                else:
                    self._saved[name] = text
        self._touched = set()
        return rows

    def _close(self, gap: BacklogEntry, cursor: Cursor) -> bool:
        entry = gap.entry
        try:
            planned = entry.trigger.after(gap.after)
            if planned is not None and entry.due(planned) <= cursor.edge(entry.name):
                return False
        except Exception:
            return False  # Its next turn meets the same error, and reports it.
        self.discard(entry.name)
        self._rejoin(entry, planned)
        return True

    def _ticket(self, gap: BacklogEntry) -> int:
        self._tickets[gap.entry.name] = ticket = next(self._numbers)
        return ticket
