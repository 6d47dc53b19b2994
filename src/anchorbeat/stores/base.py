"""What a store must do. It keeps text and knows nothing of schedules.

A store has three kinds of space, all private to one namespace:

- tables of rows, ordered by the UTF-8 bytes of their keys, which never expire;
- logs, whose records are numbered 1, 2, 3 ... in commit order, without holes;
- cells, single values that expire.

Every method is thread-safe, works after a fork, and gives up within a few seconds by raising
StoreUnavailable. Bytes that are not UTF-8 are read back with replacement characters.
"""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

# Seconds that one network operation may take: well inside the lease.
TIMEOUT = 2.0

# In UTF-8 bytes: what every supported database can index.
LONGEST_KEY = 2000
LONGEST_TABLE = 200

_PAGE = 5000


@dataclass(slots=True)
class Change:
    """Writes that are applied together or not at all. The outer key is a table or a log."""

    # Rows that must hold exactly these values (None: be absent), or nothing is written.
    expect: dict[str, dict[str, str | None]] = field(default_factory=dict)
    # Rows to write (None: to delete).
    put: dict[str, dict[str, str | None]] = field(default_factory=dict)
    # Rows to delete if they still hold these values. The others stay, and fail nothing.
    retire: dict[str, dict[str, str]] = field(default_factory=dict)
    append: dict[str, list[str]] = field(default_factory=dict)
    # How many of its newest records a log keeps, after the appends. Numbers are never reused.
    keep: dict[str, int] = field(default_factory=dict)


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


class Store(ABC):
    # Where the state is, for people. Never holds a password.
    location: str

    @abstractmethod
    def now(self) -> int:
        """Return the store's clock, in microseconds since the Unix epoch."""

    @abstractmethod
    def get(self, table: str, keys: Sequence[str]) -> list[str | None]:
        """Return the value of each key, or None where there is no row."""

    @abstractmethod
    def scan(
        self, table: str, *, prefix: str = "", after: str | None = None, limit: int
    ) -> list[tuple[str, str]]:
        """Return the first rows whose keys start with `prefix` and come after `after`."""

    @abstractmethod
    def count(self, table: str) -> int:
        """Return the number of rows."""

    @abstractmethod
    def tail(self, log: str, after: int, limit: int) -> LogPage:
        """Return the oldest kept records numbered above `after`. The limit may be 0."""

    @abstractmethod
    def commit(self, change: Change) -> bool:
        """Apply a change atomically. Return False if an expectation failed."""

    @abstractmethod
    def peek(self, keys: Sequence[str]) -> list[str | None]:
        """Return the value of each cell, or None where it is absent or has expired."""

    @abstractmethod
    def swap(self, swaps: Sequence[Swap]) -> list[str | None]:
        """Try each swap by itself (the keys are distinct), and return what its cell now holds."""

    def sweep(self) -> None:  # noqa: B027 - optional
        """Free a bounded number of expired cells, where the server does not do so itself."""

    def hazards(self) -> list[str]:
        """Describe the server's settings that could lose our state, each with its remedy."""
        return []

    def close(self) -> None:  # noqa: B027 - optional
        """Drop the connections. A later call opens new ones."""

    def rows(
        self, table: str, *, prefix: str = "", after: str | None = None, page: int = _PAGE
    ) -> Iterator[tuple[str, str]]:
        """Yield all that `scan` finds, in pages that grow from `page`. This is not a snapshot."""
        while found := self.scan(table, prefix=prefix, after=after, limit=page):
            yield from found
            if len(found) < page:
                return
            after, page = found[-1][0], min(2 * page, _PAGE)
