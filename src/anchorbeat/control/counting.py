"""Answers that take a whole table to find. Asking again reads only the rows that have changed.

Each is kept with the number of the last notice before it was found, and is replaced whole, so
threads need no lock.
"""

from collections.abc import Iterable

from anchorbeat.control.context import ControlContext, in_force
from anchorbeat.model.batches import batches
from anchorbeat.model.entry import DEFAULT_SCHEDULE, Entry
from anchorbeat.model.records import ENTRIES, PAUSES, dumps
from anchorbeat.repository.catalog import changed_since

_ROWS_AT_ONCE = 5000


class Counting:
    def __init__(self, context: ControlContext) -> None:
        self._context = context
        self._paused: tuple[int | None, frozenset[str]] = None, frozenset()
        self._unused_at: dict[str, int] = {}

    def paused(self) -> int:
        """Return how many of the entries that exist are paused."""
        repository, declared = self._context.repository, self._context.declared
        revision, known = self._paused
        head, changed = changed_since(repository, revision)
        if changed is None:
            kept = frozenset[str]()
            names = [name for name, text in repository.rows(PAUSES) if in_force(text)]
        else:
            kept, names = known.difference(changed), list(self._context.pauses(changed))
        rows = self._entry_rows(names)
        known = kept.union(name for name, text in rows if text is not None or name in declared)
        self._paused = head, known
        return len(known)

    def is_used(self, schedule: str) -> bool:
        """Whether any stored entry belongs to a schedule."""
        context = self._context
        head, changed = changed_since(context.repository, self._unused_at.get(schedule))
        rows = context.repository.rows(ENTRIES) if changed is None else self._entry_rows(changed)
        needle = "" if schedule == DEFAULT_SCHEDULE else dumps(schedule)
        entries = (context.load(name, text) for name, text in rows if text and needle in text)
        if any(isinstance(entry, Entry) and entry.policy.schedule == schedule for entry in entries):
            return True
        self._unused_at[schedule] = head
        return False

    def _entry_rows(self, names: list[str]) -> Iterable[tuple[str, str | None]]:
        for some in batches(names, _ROWS_AT_ONCE):
            yield from zip(some, self._context.repository.get(ENTRIES, some), strict=True)
