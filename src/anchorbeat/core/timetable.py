"""The next run of each entry, in the order of sending. A tick costs only what is due."""

from collections.abc import Iterator
from heapq import heapify, heappop, heappush

# Due instant, entry name, planned instant.
Slot = tuple[int, str, int]


class Timetable:
    def __init__(self) -> None:
        self._heap: list[Slot] = []
        # A slot in the heap counts only while it is the one here, which makes removal cheap.
        self._current: dict[str, Slot] = {}

    def put(self, name: str, due: int, planned: int) -> None:
        self._current[name] = slot = (due, name, planned)
        heappush(self._heap, slot)

    def discard(self, name: str) -> int | None:
        """Take an entry out, and return the run that it was waiting for."""
        slot = self._current.pop(name, None)
        if len(self._heap) > 2 * len(self._current) + 1000:
            self._heap = list(self._current.values())
            heapify(self._heap)
        return slot[2] if slot else None

    def due_of(self, name: str) -> int | None:
        slot = self._current.get(name)
        return slot[0] if slot else None

    def pop(self, now: int) -> Slot | None:
        """Take out the first run that is due."""
        heap, current = self._heap, self._current
        while heap and heap[0][0] <= now:
            slot = heappop(heap)
            if current.get(slot[1]) is slot:
                return current.pop(slot[1])
        return None

    def next_due(self) -> int | None:
        heap = self._heap
        while heap and self._current.get(heap[0][1]) is not heap[0]:
            heappop(heap)
        return heap[0][0] if heap else None

    def due_by(self, instant: int) -> Iterator[str]:
        """Yield the names that are due by an instant, in no order, leaving them in place."""
        heap, branches = self._heap, [0]
        while branches:
            index = branches.pop()
            if index < len(heap) and heap[index][0] <= instant:
                yield heap[index][1]
                branches += (2 * index + 1, 2 * index + 2)
