"""The entries that the cursor does not speak for, and whose turn it is.

An entry leaves the timetable for the backlog whenever it needs more than "send this run now":
after downtime, when its queue refuses it, when it is paused, or when it waits on user code or on
its previous run. It has a gap of its own until it has caught up, so it holds up no other entry.
"""

from collections.abc import Callable, Iterator, Mapping
from heapq import heappop, heappush
from itertools import count

from anchorbeat.core.entry import Entry, Polled
from anchorbeat.core.outcome import JournalRecord
from anchorbeat.core.records import Cursor, Pause
from anchorbeat.core.send import Send
from anchorbeat.engine.context import Context
from anchorbeat.engine.gap import Gap


class Backlog:
    def __init__(
        self,
        context: Context,
        saved: dict[str, str],
        absent: set[str],
        rejoin: Callable[[Entry, int | None], None],
    ) -> None:
        self._context, self._rejoin = context, rejoin
        self.gaps: dict[str, Gap] = {}
        self._saved = saved
        # The rows of absent entries stay, for when they return or another schedule takes them.
        self._touched = saved.keys() - absent
        # Gaps take equal turns, the entry that runs most often first: it has least time to lose.
        self._ready: list[tuple[int, int, int, Gap]] = []
        self._resting: list[tuple[int, int, Gap]] = []
        self._serving: dict[str, Gap] = {}
        # The heaps hold a gap's latest ticket and may hold void ones.
        self._tickets: dict[str, int] = {}
        self._numbers = count()

    def add(self, entry: Entry, after: int, period: int = 0) -> None:
        self.gaps[entry.name] = gap = Gap(entry, after)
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
        return max(self._resting[0][0] - self._context.clock.uptime(), 0) if self._resting else None

    def next_retry(self) -> int | None:
        """Return the uptime at which a gap next wants a turn, other than to look at a flight."""
        return min((at for at, _, gap in self._resting if not gap.is_blocked), default=None)

    def offer(
        self, cursor: Cursor, pauses: Mapping[str, Pause], room: int, log: JournalRecord
    ) -> Iterator[Send]:
        uptime = self._context.clock.uptime()
        while self._resting and self._resting[0][0] <= uptime:
            _, ticket, gap = heappop(self._resting)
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

    def take_over(self, send: Send, log: JournalRecord) -> None:
        """Settle a message from the timetable that met a setback, or came after one that did."""
        name = send.entry.name
        if name not in self._serving:
            self._serving[name] = self.gaps[name] = Gap(send.entry, send.planned - 1)
        self.settle(send, log)

    def settle(self, send: Send, log: JournalRecord) -> None:
        gap = self._serving[send.entry.name]
        try:
            gap.settle(send, log)
        except Exception as error:
            gap.fail(error, log)

    def finish(self, cursor: Cursor, log: JournalRecord) -> None:
        """End the turns: each gap closes, rests, or queues for another."""
        serving, self._serving = self._serving, {}
        self._touched.update(serving)
        uptime = self._context.clock.uptime()
        for gap in serving.values():
            rest = gap.finish(log)
            if not rest and self._close(gap, cursor):
                continue
            if rest:
                heappush(self._resting, (uptime + rest, self._ticket(gap), gap))
            else:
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

    def _close(self, gap: Gap, cursor: Cursor) -> bool:
        entry = gap.entry
        if isinstance(entry.trigger, Polled):
            return False
        try:
            planned = entry.trigger.after(gap.after)
            if planned is not None and entry.due(planned) <= cursor.edge(entry.name):
                return False
        except Exception:
            return False  # Its next turn meets the same error, and reports it.
        self.discard(entry.name)
        self._rejoin(entry, planned)
        return True

    def _ticket(self, gap: Gap) -> int:
        self._tickets[gap.entry.name] = ticket = next(self._numbers)
        return ticket
