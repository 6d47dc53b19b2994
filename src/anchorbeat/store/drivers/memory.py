"""A store inside the process, on any clock: for tests and examples."""

import threading
from bisect import bisect_left, bisect_right, insort
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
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


class _Rows:
    """One table. Python sorts text in the same order as the servers sort its UTF-8 bytes."""

    def __init__(self) -> None:
        self.rows: dict[str, Row] = {}
        self.indexes: dict[str, list[tuple[int, str]]] = {}
        # Sorted when a scan needs it.
        self.sorted_keys: list[str] | None = None

    def bodies(self, keys: Sequence[str]) -> list[str | None]:
        return [row and row[0] for row in map(self.rows.get, keys)]

    def write(self, key: str, row: Row | None) -> None:
        old = self.rows.pop(key, None)
        if old and old[1] is not None:
            places = self.indexes[old[1]]
            del places[bisect_left(places, (old[2], key))]
            if not places:
                del self.indexes[old[1]]
        if row:
            self.rows[key] = row
            if row[1] is not None:
                insort(self.indexes.setdefault(row[1], []), (row[2], key))
        if not (old and row):
            self.sorted_keys = None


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
            if (keys := kept.sorted_keys) is None:
                keys = kept.sorted_keys = sorted(kept.rows)
            first = bisect_left(keys, first_key(prefix, after))
            found = keys[first : first + limit]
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
            places = kept.indexes.get(index, [])
            first = 0 if after is None else bisect_right(places, after)
            span = range(first, bisect_left(places, (until + 1, "")))
            found = [places[at] for at in (span[::-1] if reverse else span)[:limit]]
            return [(due, key, kept.rows[key][0]) for due, key in found]

    def count(self, table: Table) -> int:
        with self._lock:
            return len(self._tables[table.name].rows)

    def count_due(self, table: Table, index: str, edges: Sequence[int]) -> list[int]:
        with self._lock:
            places = self._tables[table.name].indexes.get(index, [])
            ranks = [bisect_left(places, (edge, "")) for edge in edges]
            return [max(0, end - start) for start, end in pairwise(ranks)]

    def indexes(self, table: Table) -> list[str]:
        with self._lock:
            return sorted(self._tables[table.name].indexes)

    def hazards(self) -> list[str]:
        return [
            "The memory:// store is not durable: it ends with this process, and no other process "
            "sees it. Outside tests, set anchorbeat_store_url to a Redis server or an SQL database."
        ]

    def _commit(self, change: Change) -> bool:
        for table, expected in change.expect.items():
            if self._tables[table.name].bodies(list(expected)) != list(expected.values()):
                return False
        for table in change.put | change.add:
            kept, (put, add) = self._tables[table.name], change.writes(table)
            for key, row in (*put.items(), *add.items()):
                if key in put or key not in kept.rows:
                    kept.write(key, row)
        return True
