"""What the first stored format had besides rows. Only the upgrade needs it, as `store.format1`.

A log has records numbered 1, 2, 3 ... A cell is a single value that expires. Where there never
was a format 1, all of it reads as empty.
"""

from abc import ABC, abstractmethod
from typing import NamedTuple

from anchorbeat.store.drivers.base import Change, Store


class LogPage(NamedTuple):
    # The number of the last record ever appended, or 0.
    head: int
    records: list[tuple[int, str]]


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

    def drop_cells(self) -> None:  # noqa: B027 - optional
        """Delete the cells, where the server does not let them expire by itself."""


class MemoryFormat1(Format1):
    """No older release has written to this process's memory, so it has no logs."""

    def tail(self, log: str, after: int, limit: int) -> LogPage:
        return LogPage(0, [])

    def drop_log(self, log: str) -> None:
        pass
