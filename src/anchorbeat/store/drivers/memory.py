"""A store inside the process, on any clock: for tests and examples."""

import threading
from bisect import bisect_left, insort
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import pairwise

from anchorbeat.model.clock import Clock
from anchorbeat.store.drivers.base import (
    END_OF_TIME,
    Applied,
    Change,
    Due,
    Matches,
    Row,
    Search,
    Store,
    Table,
    first_key,
)


@dataclass
class _Rows:
    """One table. Python sorts text in the same order as the servers sort its UTF-8 bytes."""

    rows: dict[str, Row] = field(default_factory=dict)
    # All the lists are sorted. Each index has its own, of the instants and keys of its rows.
    keys: list[str] = field(default_factory=list)
    places: dict[str, list[tuple[int, str]]] = field(default_factory=lambda: defaultdict(list))

    def bodies(self, keys: Iterable[str]) -> list[str | None]:
        return [row and row[0] for row in map(self.rows.get, keys)]

    def rank(self, index: str, due: int, key: str = "") -> int:
        """Return how many places of an index come before one."""
        return bisect_left(self.places[index], (due, key))

    def write(self, key: str, row: Row | None) -> None:
        if old := self.rows.pop(key, None):
            del self.keys[bisect_left(self.keys, key)]
            if old[1] is not None:
                del self.places[old[1]][self.rank(old[1], old[2], key)]
        if row:
            self.rows[key] = row
            insort(self.keys, key)
            if row[1] is not None:
                insort(self.places[row[1]], (row[2], key))


class MemoryStore(Store):
    location = "memory://"

    def __init__(self, clock: Callable[[], int] | None = None) -> None:
        self._clock = clock or Clock().now
        self._lock = threading.RLock()
        self._tables: defaultdict[str, _Rows] = defaultdict(_Rows)

    def now(self) -> int:
        return self._clock()

    def apply(self, changes: Sequence[Change], read: Mapping[Table, Sequence[str]]) -> Applied:
        with self._lock:
            return Applied(
                [self._commit(change) for change in changes],
                {table: self._tables[table.name].bodies(keys) for table, keys in read.items()},
            )

    def scan(
        self, table: Table, *, prefix: str = "", after: str | None = None, limit: int
    ) -> list[tuple[str, str]]:
        with self._lock:
            kept = self._tables[table.name]
            first = bisect_left(kept.keys, first_key(prefix, after))
            found = kept.keys[first : first + limit]
            return [(key, kept.rows[key][0]) for key in found if key.startswith(prefix)]

    def search(self, table: Table, search: Search) -> Matches:
        assert table.terms
        with self._lock:
            rows = self._tables[table.name].rows.items()
            found = [key for key, row in rows if search.matches(key, table.terms(key, row[0]))]
        return search.page_of(found)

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
        with self._lock:
            kept = self._tables[table.name]
            start = (after[0], first_key("", after[1])) if after else (-END_OF_TIME, "")
            span = range(kept.rank(index, *start), kept.rank(index, until + 1))
            found = [kept.places[index][at] for at in (span[::-1] if reverse else span)[:limit]]
            return [(due, key, kept.rows[key][0]) for due, key in found]

    def count(self, table: Table) -> int:
        with self._lock:
            return len(self._tables[table.name].rows)

    def count_due(self, table: Table, index: str, edges: Sequence[int]) -> list[int]:
        with self._lock:
            ranks = [self._tables[table.name].rank(index, edge) for edge in edges]
            return [max(0, end - start) for start, end in pairwise(ranks)]

    def indexes(self, table: Table) -> list[str]:
        with self._lock:
            return sorted(name for name, rows in self._tables[table.name].places.items() if rows)

    def hazards(self) -> list[str]:
        return [
            "The memory:// store is not durable: it ends with this process, and no other process "
            "sees it. Outside tests, set anchorbeat_store_url to a Redis server or an SQL database."
        ]

    def _commit(self, change: Change) -> bool:
        for table, expected in change.expect.items():
            if self._tables[table.name].bodies(expected) != list(expected.values()):
                return False
        for table in change.put | change.add:
            kept, (put, add) = self._tables[table.name], change.writes(table)
            for key, row in (*put.items(), *add.items()):
                if key in put or key not in kept.rows:
                    kept.write(key, row)
        return True
