"""What the first stored format had besides rows. Only the upgrade needs it, as `store.format1`.

A log has records numbered 1, 2, 3 ... A cell is a single value that expires, and workers of the
older release share the cells with ours. Where there never was a format 1, all of it reads as empty.
"""

import threading
from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import NamedTuple

from anchorbeat.store.drivers.base import Change, Store


class LogPage(NamedTuple):
    # The number of the last record ever appended, or 0.
    head: int
    records: list[tuple[int, str]]


class Swap(NamedTuple):
    """Write `new` to a cell, for `seconds`, if it holds `old` (None: is absent or expired)."""

    key: str
    old: str | None
    new: str
    seconds: float


class Format1(ABC):
    def __init__(self, store: Store) -> None:
        self._store = store

    def commit(self, change: Change) -> bool:
        """Apply a change in turn with the older release's. Return whether its expectations held."""
        return self._store.apply([change], {}).committed[0]

    @abstractmethod
    def tail(self, log: str, after: int, limit: int) -> LogPage:
        """Return the oldest kept records numbered above `after`. The limit may be 0."""

    @abstractmethod
    def drop_log(self, log: str) -> None:
        """Delete a log's records and its head."""

    @abstractmethod
    def peek(self, keys: Sequence[str]) -> list[str | None]:
        """Return the value of each cell, or None where it is absent or has expired."""

    @abstractmethod
    def swap(self, swaps: Sequence[Swap]) -> list[str | None]:
        """Try each swap by itself (the keys are distinct), and return what its cell now holds."""

    def sweep(self) -> None:  # noqa: B027 - optional
        """Free a bounded number of expired cells, where the server does not do so itself."""


class MemoryFormat1(Format1):
    """No older release has written to this process's memory, so it has cells and no logs."""

    def __init__(self, store: Store) -> None:
        super().__init__(store)
        self._lock = threading.RLock()
        self._cells: dict[str, tuple[str, int]] = {}

    def tail(self, log: str, after: int, limit: int) -> LogPage:
        return LogPage(0, [])

    def drop_log(self, log: str) -> None:
        pass

    def peek(self, keys: Sequence[str]) -> list[str | None]:
        now = self._store.now()
        return [cell[0] if cell and cell[1] > now else None for cell in map(self._cells.get, keys)]

    def swap(self, swaps: Sequence[Swap]) -> list[str | None]:
        with self._lock:
            for key, old, new, seconds in swaps:
                if self.peek([key]) == [old]:
                    self._cells[key] = new, self._store.now() + round(seconds * 1e6)
            return self.peek([swap.key for swap in swaps])
