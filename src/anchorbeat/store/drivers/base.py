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


class Due(NamedTuple):
    """A row as an index lists it: in order of the instant, and then of the key's bytes."""

    due: int
    key: str
    body: str


@dataclass(slots=True)
class Change:
    """Writes that are applied together or not at all."""

    # Rows that must have exactly these bodies (None: be absent), or nothing is written.
    expect: dict[Table, dict[str, str | None]] = field(default_factory=dict)
    # Rows to write (None: to delete).
    put: dict[Table, dict[str, Row | None]] = field(default_factory=dict)
    # Rows to write after those, only where there is none. The others stay, and fail nothing.
    add: dict[Table, dict[str, Row]] = field(default_factory=dict)

    def writes(self, table: Table) -> tuple[Mapping[str, Row | None], Mapping[str, Row]]:
        """Return what to put in a table and what to add to it, with no key in both."""
        put, add = self.put.get(table, {}), self.add.get(table, {})
        if not put or not add or put.keys().isdisjoint(add):
            return put, add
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
            put, add = self.put.get(table, {}), self.add.setdefault(table, {})
            for key, row in added.items():
                if key in put:
                    put[key] = put[key] or row
                else:
                    add.setdefault(key, row)


def merge_all(changes: Sequence[Change]) -> Change | None:
    """Return one change that commits if and only if all of these would, with the same result.

    It writes each row once, so a database can lock rows in order. Return None if one change
    contradicts another, or expects a row that another only adds: that depends on what is stored.
    """
    if len(changes) == 1:
        return changes[0]
    merged = Change()
    for change in changes:
        for table, expected in change.expect.items():
            put, add = merged.put.get(table, {}), merged.add.get(table, {})
            before = merged.expect.setdefault(table, {})
            for key, body in expected.items():
                if key in put:
                    row = put[key]
                    if (row and row[0]) != body:
                        return None
                elif key in add or before.setdefault(key, body) != body:
                    return None
        merged.include_writes(change)
    return merged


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


class LogPage(NamedTuple):
    # The number of the last record ever appended, or 0.
    head: int
    records: list[tuple[int, str]]


@dataclass
class Format1:
    """What format 1 kept besides rows. Only the upgrade uses it, as `store.format1`.

    A log has records numbered 1, 2, 3 and so on. A cell is a single value that expires. This base
    class has neither, and serves a store that can never have had format 1.
    """

    store: "Store"

    def commit(self, change: Change) -> bool:
        """Apply a change, but not during one of the older release's. Return whether it held."""
        return self.store.apply([change], {}).committed[0]

    def tail(self, log: str, after: int, limit: int) -> LogPage:
        """Return the oldest kept records numbered above `after`. The limit may be 0."""
        return LogPage(0, [])

    def drop_log(self, log: str) -> None:
        """Delete a log's records and its head."""

    def drop_cells(self) -> None:
        """Delete the cells, where the server does not let them expire by itself."""


class Store(ABC):
    # Where the state is, for people. Never holds a password.
    location: str
    format1: Format1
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
        """Return the number of rows from each edge up to just before the next."""

    @abstractmethod
    def indexes(self, table: Table) -> list[str]:
        """Return the names of the indexes that have rows, in order."""

    def has_rows(self, indexes: Sequence[tuple[Table, str]]) -> bool:
        """Return whether any of some indexes has a row. An idle beat asks this every second."""
        return any(self.scan_due(table, index, limit=1) for table, index in indexes)

    def hazards(self) -> list[str]:
        """Describe the server's settings that could lose our state, each with its remedy."""
        return []

    def close(self) -> None:  # noqa: B027 - optional
        """Drop the connections. A later call opens new ones."""


def unavailable(location: str, error: BaseException, secrets: Iterable[object]) -> StoreUnavailable:
    """Describe a failure in one line, without passwords.

    Raise it outside the `except` block. Otherwise Python chains the driver's error to it, and a
    traceback would print that one unmasked.
    """
    cause = without_passwords(str(error).strip() or type(error).__name__, secrets)
    return StoreUnavailable(f"{location}: {cause.splitlines()[0][:300]}")
