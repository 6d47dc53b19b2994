"""The entries that need more than "send this run now", and whose turn it is.

An entry leaves the timetable for the backlog after downtime, when its queue refuses it, when it is
paused, or when it waits on user code or on its previous run. It stays until it has caught up, and
holds up no other entry. One whose trigger is the user's own code is always here, so that the loop
never calls that.
"""

from collections.abc import Iterator, Sequence
from heapq import heappop, heappush
from itertools import count

from anchorbeat.beat.backlog_entry import BacklogEntry, Status, Turn
from anchorbeat.beat.context import Context
from anchorbeat.beat.loader import LoadedEntry
from anchorbeat.model.message import OutgoingMessage, SendError
from anchorbeat.model.outcome import Outcome
from anchorbeat.model.pause import Hold

# No more entries are loaded while this many are waiting for a turn.
_MOST_READY = 10_000


class Backlog:
    def __init__(self, context: Context, holds: Sequence[Hold], notes: list[Outcome]) -> None:
        self._context, self._holds, self._notes = context, holds, notes
        self._entries: dict[str, BacklogEntry] = {}
        # Entries take equal turns, the one that runs most often first: it has least time to lose.
        self._ready: list[tuple[int, int, int, BacklogEntry]] = []
        # Resting goes by uptime. Sleeping is for an entry's next run, and goes by the wall clock.
        self._resting: list[tuple[int, int, BacklogEntry]] = []
        self._sleeping: list[tuple[int, int, BacklogEntry]] = []
        self._serving: dict[str, BacklogEntry] = {}
        # The heaps hold an entry's latest ticket, and may hold void ones.
        self._tickets: dict[str, int] = {}
        self._numbers = count()

    def __len__(self) -> int:
        return len(self._entries)

    def __contains__(self, name: str) -> bool:
        return name in self._entries

    @property
    def is_swamped(self) -> bool:
        return len(self._ready) > _MOST_READY

    @property
    def serves_only_plain(self) -> bool:
        """Whether the entries whose turn it is can have their next before this one is saved."""
        return all(each.loaded.is_plain for each in self._serving.values())

    def add(self, one: LoadedEntry, period: int = 0) -> None:
        self._entries[one.entry.name] = behind = BacklogEntry(self._context, one, self._notes)
        heappush(self._ready, (0, period, self._ticket(behind), behind))

    def take_over(self, one: LoadedEntry) -> None:
        """Add an entry in the middle of its turn: a message from the timetable was not sent."""
        self.discard(name := one.entry.name)
        self._serving[name] = self._entries[name] = BacklogEntry(self._context, one, self._notes)

    def wake(self, name: str) -> None:
        behind = self._entries[name]
        heappush(self._ready, (0, 0, self._ticket(behind), behind))

    def discard(self, name: str) -> None:
        self._entries.pop(name, None)
        self._tickets.pop(name, None)

    def wait(self) -> int | None:
        """Return the time until some entry wants a turn."""
        if self._ready:
            return 0
        clock = self._context.clock
        waits = [at - clock.uptime() for at, _, _ in self._resting[:1]]
        waits += [at - clock.now() for at, _, _ in self._sleeping[:1]]
        return max(min(waits), 0) if waits else None

    def next_retry(self) -> int | None:
        """Return the uptime of the next turn that is not only to see whether a run has ended."""
        clock = self._context.clock
        turns = [at for at, _, each in self._resting if each.status is not Status.BLOCKED]
        turns += [at - clock.now() + clock.uptime() for at, _, _ in self._sleeping[:1]]
        return min(turns, default=None)

    def is_caught_up(self, now: int) -> bool:
        """Whether all that was due by an instant is sent, or waits on a queue or on a task."""
        return not (
            self._ready
            or (self._sleeping and self._sleeping[0][0] <= now)
            or any(each.status is Status.ASKING for each in self._entries.values())
        )

    def oldest_due(self) -> int | None:
        """Return when the oldest run that waits for the scheduler was due."""
        late = (each for each in self._entries.copy().values() if each.status is not Status.BLOCKED)
        return min(filter(None, (each.loaded.progress.due for each in late)), default=None)

    def offer(self, now: int, room: int) -> list[OutgoingMessage]:
        uptime, messages = self._context.clock.uptime(), list[OutgoingMessage]()
        for waiting, reached in (self._resting, uptime), (self._sleeping, now):
            while waiting and waiting[0][0] <= reached:
                _, ticket, behind = heappop(waiting)
                # One that was only waiting for something goes before those with much to send.
                heappush(self._ready, (0, 0, ticket, behind))
        while self._ready and room > 0:
            *_, ticket, behind = heappop(self._ready)
            name = behind.loaded.entry.name
            if self._tickets.get(name) == ticket:
                self._serving[name] = behind
                offered = behind.offer(now, room, self._holds)
                room -= max(len(offered), 1)
                messages += offered
        return messages

    def note_result(self, message: OutgoingMessage, result: str | SendError, now: int) -> None:
        """Tell an entry whether its message was sent. This writes no history."""
        error = result if isinstance(result, SendError) else None
        self._serving[message.entry.name].note_result(message, error, now)

    def finish(self, now: int) -> Iterator[tuple[LoadedEntry, Turn]]:
        """End the turns. Each entry is queued for another, unless the caller discards it."""
        serving, self._serving = self._serving, {}
        uptime = self._context.clock.uptime()
        for name, behind in serving.items():
            turn = behind.finish(now)
            yield behind.loaded, turn
            if self._entries.get(name) is not behind:
                continue
            ticket = self._ticket(behind)
            if turn.rest:
                heappush(self._resting, (uptime + turn.rest, ticket, behind))
            elif turn.status not in (Status.UP_TO_DATE, Status.PAUSED):
                heappush(self._ready, (behind.turns, 0, ticket, behind))
            elif turn.due is not None:
                heappush(self._sleeping, (turn.due, ticket, behind))

    def _ticket(self, behind: BacklogEntry) -> int:
        self._tickets[behind.loaded.entry.name] = ticket = next(self._numbers)
        return ticket
