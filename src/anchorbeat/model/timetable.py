"""The next run of each entry, in the order of sending. A tick costs only what is due."""

from heapq import heappop, heappush

# Due instant, entry name, planned instant.
Slot = tuple[int, str, int]


class Timetable:
    """A heap of instants, each with its runs. In a heap of runs, a burst would cost n log n."""

    def __init__(self) -> None:
        self._instants: list[int] = []
        self._slots: dict[int, list[Slot]] = {}
        # The instant whose slots are in order, with the first at the end.
        self._sorted: int | None = None
        # A slot counts only while it is the one here, which makes removal cheap.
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
