"""Answers that take a whole table to find. Asking again reads only the rows that have changed.

Each is kept with the number of the last notice before it was found, and is replaced whole, so
threads need no lock.
"""

from collections.abc import Iterable
from contextlib import suppress

from anchorbeat.control.context import ControlContext, in_force
from anchorbeat.model.entry import DEFAULT_SCHEDULE, Entry
from anchorbeat.model.records import CHANGES, ENTRIES, PAUSES, CorruptRecord, Notice, dumps

# Beyond this many changes, reading the table is hardly slower than following them.
_MOST_NOTICES = 1000
_MOST_NAMES = 5000


class Census:
    def __init__(self, access: ControlContext) -> None:
        self._access = access
        self._paused: tuple[int | None, frozenset[str]] = None, frozenset()
        self._unused_at: dict[str, int] = {}

    def paused(self) -> int:
        """Return how many of the entries that exist are paused."""
        store, declared = self._access.store, self._access.declared
        revision, known = self._paused
        head, changed = self._changed_since(revision)
        if changed is None:
            kept, names = frozenset[str](), [n for n, text in store.rows(PAUSES) if in_force(text)]
        else:
            kept, names = known.difference(changed), list(self._access.pauses(changed))
        rows = self._entry_rows(names)
        known = kept.union(name for name, text in rows if text is not None or name in declared)
        self._paused = head, known
        return len(known)

    def is_used(self, schedule: str) -> bool:
        """Whether any stored entry belongs to a schedule."""
        access = self._access
        head, changed = self._changed_since(self._unused_at.get(schedule))
        rows = access.store.rows(ENTRIES) if changed is None else self._entry_rows(changed)
        needle = "" if schedule == DEFAULT_SCHEDULE else dumps(schedule)
        entries = (access.load(name, text) for name, text in rows if text and needle in text)
        if any(isinstance(entry, Entry) and entry.policy.schedule == schedule for entry in entries):
            return True
        self._unused_at[schedule] = head
        return False

    def _entry_rows(self, names: list[str]) -> Iterable[tuple[str, str | None]]:
        for start in range(0, len(names), _MOST_NAMES):
            some = names[start : start + _MOST_NAMES]
            yield from zip(some, self._access.store.get(ENTRIES, some), strict=True)

    def _changed_since(self, revision: int | None) -> tuple[int, list[str] | None]:
        """Return the last notice's number, and the names changed up to it, if they can be told."""
        store = self._access.store
        head, names = store.tail(CHANGES, 0, 0).head, set[str]()
        if revision is None or not 0 <= head - revision <= _MOST_NOTICES:
            return head, None
        with suppress(CorruptRecord):
            while revision < head and len(names) <= _MOST_NAMES:
                records = store.tail(CHANGES, revision, min(head - revision, 50)).records
                if not records or records[0][0] != revision + 1:
                    break
                for _, text in records:
                    names.update(*Notice.load(text))
                revision = records[-1][0]
        return head, list(names) if revision == head and len(names) <= _MOST_NAMES else None
