"""What a store must do. It keeps text and knows nothing of schedules.

A store has tables of rows, all private to one namespace. A row has a key and a body. It may also
have a place in one of its table's indexes, which are named freely and ordered by an instant.
Nothing expires by itself.

Every method is thread-safe, works after a fork, and gives up within a few seconds by raising
StoreUnavailable. Bytes that are not UTF-8 are read back with replacement characters.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from heapq import nlargest, nsmallest
from typing import NamedTuple

from msgspec.json import Encoder

from anchorbeat.errors import StoreUnavailable
from anchorbeat.model.masking import without_passwords

# Seconds that one network operation may take. A leader can fail once and still renew its lease.
TIMEOUT = 2.0
# For each process. A gevent worker may run thousands of tasks, which must not open one each.
MOST_CONNECTIONS = 8
# In UTF-8 bytes: what every supported database can index.
LONGEST_KEY = 2100
LONGEST_INDEX = 200
# Later than any instant that a row can have. Its negative is earlier than any.
END_OF_TIME = 2**60

# By itself, msgspec refuses a subclass of str, such as Django's SafeString.
to_json = Encoder(enc_hook=str.__str__).encode


class Table(NamedTuple):
    name: str
    # Whether it can be scanned by key. On Redis that costs about 100 bytes a row.
    is_ordered: bool = True
    # Whether it can be counted. In SQL that costs a further write when rows come or go.
    is_counted: bool = False
    # Makes the table searchable. Given a row's key and body, it returns the text to search in.
    terms: Callable[[str, str], str] | None = None


# A body, the name of its index (None for no index), and its instant there. Bulk writes are many,
# so this is a plain tuple.
Row = tuple[str, str | None, int]
# By table and key, the bodies of some rows. None stands for a row that is absent.
Bodies = dict[Table, dict[str, str | None]]
# A row as an index lists it: the instant, the key and the body, which is also their order.
Due = tuple[int, str, str]


@dataclass(slots=True)
class Change:
    """Writes that are applied together or not at all."""

    # Rows that must have exactly these bodies (None: be absent), or nothing is written.
    expect: Bodies = field(default_factory=dict)
    # Rows to write (None: to delete).
    put: dict[Table, dict[str, Row | None]] = field(default_factory=dict)
    # Rows to write after those, only where there is none. The others stay, and fail nothing.
    add: dict[Table, dict[str, Row]] = field(default_factory=dict)

    @property
    def is_empty(self) -> bool:
        return not (self.expect or self.put or self.add)

    def writes(self, table: Table) -> tuple[Mapping[str, Row | None], Mapping[str, Row]]:
        """Return what to put in a table and what to add to it, with no key in both."""
        put, add = self.put.get(table, {}), self.add.get(table, {})
        return (
            {key: row or add.get(key) for key, row in put.items()},
            {key: row for key, row in add.items() if key not in put},
        )

    def include_writes(self, later: "Change") -> None:
        """Add the writes of a change that is to be applied after this one."""
        for table, rows in later.put.items():
            self.put.setdefault(table, {}).update(rows)
            for key in rows if self.add.get(table) else ():
                self.add[table].pop(key, None)
        for table, added in later.add.items():
            add = self.add.setdefault(table, {})
            add.update({key: row for key, row in added.items() if key not in add})

    def include(self, later: "Change", stored: Bodies) -> bool:
        """Add a change that is to be applied after this one, unless its expectations would fail.

        A row is taken to be as `stored` has it, or else as it is first expected. This change then
        expects that, so it commits only if the answer was right.
        """
        relied_on = []
        for table, expected in later.expect.items():
            put, add = self.put.get(table, {}), self.add.get(table, {})
            ours, known = self.expect.get(table, {}), stored.get(table, {})
            for key, wanted in expected.items():
                if key in put:
                    body = body_of(put[key])
                else:
                    body = ours.get(key, known.get(key, wanted))
                    relied_on.append((table, key, body))
                if wanted != (body_of(add.get(key)) if body is None else body):
                    return False
        for table, key, body in relied_on:
            self.expect.setdefault(table, {})[key] = body
        self.include_writes(later)
        return True


def merge(changes: Sequence[Change], stored: Bodies) -> tuple[Change, list[bool]]:
    """Return one change with the effect of all these in turn, and which of them it includes.

    It writes each row once, so a database can lock rows in order. `stored` has any rows that have
    been read since an earlier attempt failed.
    """
    merged = Change()
    return merged, [merged.include(change, stored) for change in changes]


class Applied(NamedTuple):
    # For each change, whether its expectations held.
    committed: list[bool]
    # For each table, the bodies of the rows that were asked for, after the changes.
    bodies: dict[Table, list[str | None]]


class Search(NamedTuple):
    """Asks for the rows whose key has a prefix, and whose terms contain all of the needles."""

    needles: Sequence[str] = ()
    prefix: str = ""
    # The page has up to `limit` keys that come after `past`, or with `reverse` before it.
    past: str | None = None
    reverse: bool = False
    limit: int = 0

    def matches(self, key: str, terms: str) -> bool:
        return key.startswith(self.prefix) and all(needle in terms for needle in self.needles)

    def page_of(self, keys: Sequence[str]) -> "Matches":
        """Return the answer, given the keys of all the rows that match, in any order."""
        past, rest = self.past, keys
        if past is not None:
            rest = [k for k in keys if k < past] if self.reverse else [k for k in keys if k > past]
        return Matches(len(keys), (nlargest if self.reverse else nsmallest)(self.limit, rest))


class Matches(NamedTuple):
    # How many rows match, on this page or any other.
    total: int
    # The page, starting with the key that is nearest to `past`.
    keys: list[str]


class Store(ABC):
    # Where the state is, for people. Never holds a password.
    location: str
    # Whether a write locks the whole store, as in SQLite.
    has_one_writer = False

    @abstractmethod
    def now(self) -> int:
        """Return the store's clock, in microseconds since the Unix epoch."""

    @abstractmethod
    def apply(self, changes: Sequence[Change], read: Mapping[Table, Sequence[str]]) -> Applied:
        """Apply each change by itself, in order, and then read rows. Either may be empty.

        A change sees what the earlier ones wrote. Rows of different tables are read in the order
        of `read`, or all at one moment.
        """

    @abstractmethod
    def scan(
        self, table: Table, *, prefix: str = "", after: str | None = None, limit: int
    ) -> list[tuple[str, str]]:
        """Return the first rows of an ordered table with keys that start with `prefix`."""

    @abstractmethod
    def search(self, table: Table, search: Search) -> Matches:
        """Search a table that has `terms`. This passes over all rows' terms, but reads no body."""

    @abstractmethod
    def scan_due(
        self,
        table: Table,
        index: str,
        *,
        after: tuple[int, str] | None = None,
        until: int = END_OF_TIME,
        limit: int,
        reverse: bool = False,
    ) -> list[Due]:
        """Return the first (or last) rows of an index past an instant and key, up to an instant."""

    @abstractmethod
    def count(self, table: Table) -> int:
        """Return the number of rows in a counted table, at a cost that does not grow with it."""

    @abstractmethod
    def count_due(self, table: Table, index: str, edges: Sequence[int]) -> list[int]:
        """Return the number of rows from each of up to 900 edges to just before the next."""

    @abstractmethod
    def indexes(self, table: Table) -> list[str]:
        """Return the names of the indexes that have rows, in order."""

    def has_rows(self, indexes: Sequence[tuple[Table, str]]) -> bool:
        """Return whether any of some indexes has a row. An idle beat asks this every second."""
        return any(self.scan_due(table, index, limit=1) for table, index in indexes)

    def hazards(self) -> list[str]:
        """Describe the server's settings that could lose our state, each with its remedy."""
        return []

    def read_format1_log(self, log: str, after: int, limit: int) -> list[tuple[int, str]]:
        """Return the oldest records after a number in a log of format 1, each with its number."""
        return []

    def drop_format1(self, logs: Sequence[str]) -> None:  # noqa: B027 - optional
        """Delete what format 1 kept besides rows: its logs, and values that have yet to expire."""

    def close(self) -> None:  # noqa: B027 - optional
        """Drop the connections. A later call opens new ones."""


def body_of(row: Row | None) -> str | None:
    return row[0] if row else None


def first_key(prefix: str, after: str | None) -> str:
    """Return the lowest key that a scan may find. What follows a key is that key and a NUL."""
    return prefix if after is None else max(prefix, after + "\0")


def unavailable(location: str, error: BaseException, secrets: Iterable[object]) -> StoreUnavailable:
    """Describe a failure in one line, without passwords.

    Raise it outside the `except` block. Otherwise Python chains the driver's error to it, and a
    traceback would print that one unmasked.
    """
    cause = without_passwords(str(error).strip() or type(error).__name__, secrets)
    return StoreUnavailable(f"{location}: {cause.splitlines()[0][:300]}")
