"""The store's operations, as SQL."""

from collections.abc import Iterable, Iterator, Sequence
from functools import partial
from itertools import groupby
from typing import Any

from anchorbeat.errors import InvalidSetting
from anchorbeat.stores.base import Change, LogPage, Store, Swap
from anchorbeat.stores.sql.database import Database, Session, Source
from anchorbeat.stores.sql.statements import Statements
from anchorbeat.stores.sql.tables import LONGEST_SCOPE

# The most rows, and roughly bytes, in one statement, so that each ends within its deadline.
_BATCH_ROWS = 5000
_BATCH_BYTES = 2_000_000
_BATCH_SWAPS = 250
_SWEPT_AT_ONCE = 20_000


class SqlStore(Store):
    def __init__(self, source: Source, scope: str) -> None:
        self._scope = scope.encode()
        if len(self._scope) > LONGEST_SCOPE:
            raise InvalidSetting(
                f"The namespace and global_keyprefix, {scope!r}, exceed {LONGEST_SCOPE} bytes. "
                "Shorten one of them."
            )
        self._database = Database(source)
        self._sql = Statements(self._database.tables, self._database.dialect, self._scope)
        self.location = self._database.location

    def now(self) -> int:
        return int(self._fetch(self._sql.now)[0][0])

    def get(self, table: str, keys: Sequence[str]) -> list[str | None]:
        return self._database.run(lambda session: self._get(session, table, keys))

    def scan(
        self, table: str, *, prefix: str = "", after: str | None = None, limit: int
    ) -> list[tuple[str, str]]:
        # The first key after another is that key and a NUL. No text has the byte 0xFF.
        start = prefix if after is None else max(prefix, after + "\0")
        bounds = {"start": start.encode(), "end": prefix.encode() + b"\xff"}
        rows = self._fetch(self._sql.scan, name=table.encode(), limit=limit, **bounds)
        return [(_text(key), _text(value)) for key, value in rows]

    def count(self, table: str) -> int:
        return int(self._fetch(self._sql.count, name=table.encode())[0][0])

    def tail(self, log: str, after: int, limit: int) -> LogPage:
        head = self._database.run(lambda session: self._head(session, log))
        if head <= after or not limit:
            return LogPage(head, [])
        span = {"first": after + 1, "last": head, "limit": limit}
        records = self._fetch(self._sql.tail, name=log.encode(), **span)
        return LogPage(head, [(number, _text(value)) for number, value in records])

    def commit(self, change: Change) -> bool:
        return self._database.run(partial(self._commit, change))

    def peek(self, keys: Sequence[str]) -> list[str | None]:
        return self._database.run(lambda session: _look_up(session, self._sql.peek, keys))

    def swap(self, swaps: Sequence[Swap]) -> list[str | None]:
        if len(swaps) == 1:
            return [self._database.run(partial(self._swap_one, swaps[0]))]
        return self._database.run(partial(self._swap_many, swaps)) if swaps else []

    def sweep(self) -> None:
        if last := self._fetch(self._sql.last_to_free, limit=_SWEPT_AT_ONCE)[0][0]:
            self._database.run(lambda session: session.execute(self._sql.free, {"last": last}))

    def close(self) -> None:
        self._database.close()

    def _fetch(self, statement: Any, **parameters: Any) -> Sequence[Any]:
        return self._database.run(lambda session: session.execute(statement, parameters).all())

    def _get(self, session: Session, table: str, keys: Iterable[str]) -> list[str | None]:
        return _look_up(session, self._sql.get, keys, name=table.encode())

    def _head(self, session: Session, log: str) -> int:
        return session.execute(self._sql.head, {"name": log.encode()}).scalar() or 0

    def _commit(self, change: Change, session: Session) -> bool:
        with session.transaction():
            # Commits take turns, so they are serializable and logs are numbered in their order.
            session.execute(self._sql.lock)
            for table, rows in change.expect.items():
                if self._get(session, table, rows) != list(rows.values()):
                    return False
            for table, rows in change.put.items():
                kept = [(key.encode(), value) for key, value in rows.items() if value is not None]
                self._write(session, self._sql.put, table, "key", kept)
                self._delete(session, table, [key for key in rows if rows[key] is None])
            for table, retired in change.retire.items():
                held = zip(retired, self._get(session, table, retired), strict=True)
                self._delete(session, table, [key for key, value in held if value == retired[key]])
            for log in change.append | change.keep:
                self._extend(session, log, change.append.get(log, []), change.keep.get(log))
        return True

    def _extend(self, session: Session, log: str, records: list[str], keep: int | None) -> None:
        name, head = log.encode(), self._head(session, log)
        if records:
            self._write(session, self._sql.append, log, "number", enumerate(records, head + 1))
            head += len(records)
            session.execute(self._sql.set_head, {"scope": self._scope, "name": name, "head": head})
        if keep is not None and head > keep:
            session.execute(self._sql.trim, {"name": name, "last": head - keep})

    def _write(
        self, session: Session, upsert: Any, name: str, column: str, rows: Iterable[tuple[Any, str]]
    ) -> None:
        shared = {"scope": self._scope, "name": name.encode()}
        for keys, values in _batches(rows):
            columns = {column: keys, "value": values}
            session.execute(upsert, self._database.dialect.bulk_parameters(shared, columns))

    def _delete(self, session: Session, table: str, keys: list[str]) -> None:
        for _, batch in _batches(enumerate(keys)):
            session.execute(self._sql.delete, {"name": table.encode(), "keys": batch})

    def _swap_one(self, swap: Swap, session: Session) -> str | None:
        statement = self._sql.fill if swap.old is None else self._sql.replace
        while session.execute(statement, _swap_parameters(swap)).rowcount == 0:
            [held] = _look_up(session, self._sql.peek, [swap.key])
            # If it has come to hold `old` since the attempt, the attempt deserves another go.
            if held != swap.old or held == swap.new:
                return held
        return swap.new

    def _swap_many(self, swaps: Sequence[Swap], session: Session) -> list[str | None]:
        with session.transaction():
            # In the order of their keys, so that two batches cannot wait for each other.
            for is_empty, group in groupby(sorted(swaps), lambda swap: swap.old is None):
                statement = self._sql.fill if is_empty else self._sql.replace
                parameters = list(map(_swap_parameters, group))
                for first in range(0, len(parameters), _BATCH_SWAPS):
                    session.execute(statement, parameters[first : first + _BATCH_SWAPS])
            return _look_up(session, self._sql.peek, [swap.key for swap in swaps])


def _swap_parameters(swap: Swap) -> dict[str, Any]:
    old = {} if swap.old is None else {"old": swap.old.encode()}
    lifetime = round(swap.seconds * 1e6)
    return {"cell": swap.key.encode(), "new": swap.new.encode(), "lifetime": lifetime, **old}


def _look_up(
    session: Session, statement: Any, keys: Iterable[str], **parameters: Any
) -> list[str | None]:
    values: list[str | None] = []
    for _, batch in _batches(enumerate(keys)):
        rows: Sequence[Any] = session.execute(statement, {"keys": batch, **parameters}).all()
        found = {key: _text(value) for key, value in rows}
        values += map(found.get, batch)
    return values


def _batches(pairs: Iterable[tuple[Any, str]]) -> Iterator[tuple[list[Any], list[bytes]]]:
    """Split labelled texts into batches, each as its labels and its encoded texts."""
    labels, encoded, size = [], [], 0
    for label, text in pairs:
        labels.append(label)
        encoded.append(text.encode())
        size += len(encoded[-1])
        if len(labels) == _BATCH_ROWS or size >= _BATCH_BYTES:
            yield labels, encoded
            labels, encoded, size = [], [], 0
    if labels:
        yield labels, encoded


def _text(stored: bytes) -> str:
    return stored.decode(errors="replace")
