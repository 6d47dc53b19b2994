"""A view of a store with some writes laid over it that have not been made yet.

Inside Django's `atomic()`, writes to a store outside that database wait for the commit. Until then
the caller reads through this view, and so sees its own writes.
"""

from collections.abc import Mapping, Sequence
from typing import Any

from anchorbeat.store.drivers.base import Applied, Change, Due, Matches, Search, Store, Table

# By table and key, the body that a row will have. None: it will be gone.
Pending = dict[Table, dict[str, str | None]]


class PendingStore(Store):
    """Never writes: it only collects the changes. Indexes and counts are as they are stored."""

    def __init__(self, store: Store, pending: Pending) -> None:
        self._store, self._pending = store, pending
        self.location = store.location
        self.changes: list[Change] = []

    def apply(self, changes: Sequence[Change], read: Mapping[Table, Sequence[str]]) -> Applied:
        self.changes += (change for change in changes if change.put or change.add)
        stored = self._store.apply([], read).bodies if read else {}
        bodies = {
            table: list(map(self._pending.get(table, {}).get, keys, stored[table]))
            for table, keys in read.items()
        }
        return Applied([True] * len(changes), bodies)

    def scan(
        self, table: Table, *, prefix: str = "", after: str | None = None, limit: int
    ) -> list[tuple[str, str]]:
        pending = {
            key: body
            for key, body in self._pending.get(table, {}).items()
            if key.startswith(prefix) and (after is None or key > after)
        }
        gone = sum(body is None for body in pending.values())
        stored = self._store.scan(table, prefix=prefix, after=after, limit=limit + gone)
        rows = (dict(stored) | pending).items()
        return sorted((key, body) for key, body in rows if body is not None)[:limit]

    def search(self, table: Table, search: Search) -> Matches:
        pending, terms = self._pending.get(table, {}), table.terms
        assert terms
        stored = self._store.search(table, search._replace(limit=search.limit + len(pending)))
        old = zip(pending, self._store.apply([], {table: [*pending]}).bodies[table], strict=True)
        replaced, new = (
            [key for key, body in rows if body and search.matches(key, terms(key, body))]
            for rows in (old, pending.items())
        )
        page = search.page_of([*(key for key in stored.keys if key not in pending), *new])
        return Matches(stored.total - len(replaced) + len(new), page.keys)

    def now(self) -> int:
        return self._store.now()

    def scan_due(self, table: Table, index: str, **bounds: Any) -> list[Due]:
        return self._store.scan_due(table, index, **bounds)

    def count(self, table: Table) -> int:
        return self._store.count(table)

    def count_due(self, table: Table, index: str, edges: Sequence[int]) -> list[int]:
        return self._store.count_due(table, index, edges)

    def indexes(self, table: Table) -> list[str]:
        return self._store.indexes(table)


def add_changes(pending: Pending, changes: Sequence[Change]) -> None:
    for change in changes:
        for table, rows in change.put.items():
            pending.setdefault(table, {}).update({key: row and row[0] for key, row in rows.items()})
