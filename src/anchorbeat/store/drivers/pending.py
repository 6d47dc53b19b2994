"""A view of a store with some writes laid over it that have not been made yet.

Inside Django's `atomic()`, writes to a store outside that database wait for the commit. Until then
the caller reads through this view, and so sees its own writes.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from anchorbeat.store.drivers.base import (
    Applied,
    Change,
    Matches,
    Search,
    Store,
    Table,
    body_of,
    first_key,
)


@dataclass
class PendingStore:
    """Serves as a `Store`, but never writes: it only collects the changes."""

    store: Store
    # What earlier edits will write.
    pending: Change
    # What has been applied to this view.
    collected: Change = field(default_factory=Change)

    def __getattr__(self, name: str) -> Any:
        """All else, such as indexes and counts, is as it is stored."""
        return getattr(self.store, name)

    def apply(self, changes: Sequence[Change], read: Mapping[Table, Sequence[str]]) -> Applied:
        for change in changes:
            self.collected.include_writes(change)
        bodies = self.store.apply([], read).bodies if read else {}
        for table, keys in read.items():
            rows = self.pending.put.get(table, {})
            pending = {key: body_of(rows[key]) for key in keys if key in rows}
            bodies[table] = list(map(pending.get, keys, bodies[table]))
        return Applied([True] * len(changes), bodies)

    def scan(
        self, table: Table, *, prefix: str = "", after: str | None = None, limit: int
    ) -> list[tuple[str, str]]:
        start, waiting = first_key(prefix, after), self.pending.put.get(table, {}).items()
        pending = {k: body_of(row) for k, row in waiting if k >= start and k.startswith(prefix)}
        gone = sum(body is None for body in pending.values())
        stored = self.store.scan(table, prefix=prefix, after=after, limit=limit + gone)
        rows = (dict(stored) | pending).items()
        return sorted((key, body) for key, body in rows if body is not None)[:limit]

    def search(self, table: Table, search: Search) -> Matches:
        pending = {key: body_of(row) for key, row in self.pending.put.get(table, {}).items()}
        terms = table.terms
        assert terms
        stored = self.store.search(table, search._replace(limit=search.limit + len(pending)))
        old = zip(pending, self.store.apply([], {table: [*pending]}).bodies[table], strict=True)
        replaced, new = (
            [key for key, body in rows if body and search.matches(key, terms(key, body))]
            for rows in (old, pending.items())
        )
        page = search.page_of([*(key for key in stored.keys if key not in pending), *new])
        return Matches(stored.total - len(replaced) + len(new), page.keys)
