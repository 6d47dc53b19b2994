"""A store inside the process, on any clock: for tests and examples."""

import threading
import time
from bisect import bisect_left, bisect_right
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

from anchorbeat.stores.base import Change, LogPage, Store, Swap


def _wall_clock() -> int:
    return time.time_ns() // 1000


@dataclass(slots=True)
class _Log:
    head: int = 0
    records: list[tuple[int, str]] = field(default_factory=list)


class MemoryStore(Store):
    location = "memory://"

    def __init__(self, clock: Callable[[], int] = _wall_clock) -> None:
        self._clock = clock
        self._lock = threading.RLock()
        self._tables: defaultdict[str, dict[str, str]] = defaultdict(dict)
        # Sorted when a scan needs it. Code points sort as their UTF-8 bytes do.
        self._sorted_keys: dict[str, list[str]] = {}
        self._logs: defaultdict[str, _Log] = defaultdict(_Log)
        self._cells: dict[str, tuple[str, int]] = {}
        self._cells_after_sweep = 0

    def now(self) -> int:
        return self._clock()

    def get(self, table: str, keys: Sequence[str]) -> list[str | None]:
        with self._lock:
            return list(map(self._tables[table].get, keys))

    def scan(
        self, table: str, *, prefix: str = "", after: str | None = None, limit: int
    ) -> list[tuple[str, str]]:
        with self._lock:
            rows = self._tables[table]
            if (keys := self._sorted_keys.get(table)) is None:
                keys = self._sorted_keys[table] = sorted(rows)
            first = bisect_left(keys, prefix)
            if after is not None:
                first = bisect_right(keys, after, first)
            return [(k, rows[k]) for k in keys[first : first + limit] if k.startswith(prefix)]

    def count(self, table: str) -> int:
        return len(self._tables[table])

    def tail(self, log: str, after: int, limit: int) -> LogPage:
        with self._lock:
            kept = self._logs[log]
            first = max(0, len(kept.records) - (kept.head - after))
            return LogPage(kept.head, kept.records[first : first + limit])

    def commit(self, change: Change) -> bool:
        with self._lock:
            for table, rows in change.expect.items():
                if self.get(table, list(rows)) != list(rows.values()):
                    return False
            for table, rows in change.put.items():
                for key, value in rows.items():
                    self._write(table, key, value)
            for table, retired in change.retire.items():
                for key, value in retired.items():
                    if self._tables[table].get(key) == value:
                        self._write(table, key, None)
            for name, records in change.append.items():
                log = self._logs[name]
                log.records.extend(enumerate(records, log.head + 1))
                log.head += len(records)
            for name, newest in change.keep.items():
                kept = self._logs[name].records
                del kept[: max(0, len(kept) - newest)]
            return True

    def peek(self, keys: Sequence[str]) -> list[str | None]:
        with self._lock:
            now = self._clock()
            return [self._cell(key, now) for key in keys]

    def swap(self, swaps: Sequence[Swap]) -> list[str | None]:
        with self._lock:
            now = self._clock()
            held = []
            for key, old, new, seconds in swaps:
                if (value := self._cell(key, now)) == old:
                    value = new
                    self._cells[key] = new, now + round(seconds * 1e6)
                held.append(value)
            return held

    def sweep(self) -> None:
        with self._lock:
            # Waiting for the cells to double keeps the cost for each of them constant.
            if len(self._cells) > 2 * self._cells_after_sweep:
                now = self._clock()
                self._cells = {key: cell for key, cell in self._cells.items() if cell[1] > now}
                self._cells_after_sweep = len(self._cells)

    def hazards(self) -> list[str]:
        return [
            "The memory:// store is not durable: it ends with this process, and no other process "
            "sees it. Outside tests, set anchorbeat_store_url to a Redis server or an SQL database."
        ]

    def _write(self, table: str, key: str, value: str | None) -> None:
        rows = self._tables[table]
        size = len(rows)
        if value is None:
            rows.pop(key, None)
        else:
            rows[key] = value
        if len(rows) != size:
            self._sorted_keys.pop(table, None)

    def _cell(self, key: str, now: int) -> str | None:
        cell = self._cells.get(key)
        return cell[0] if cell and cell[1] > now else None
