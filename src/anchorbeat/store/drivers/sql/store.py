"""The store's operations, as SQL. Each is a function of a session, which `_run` provides."""

import time
from collections.abc import Mapping, Sequence
from contextlib import suppress
from functools import partial
from itertools import pairwise

from anchorbeat.errors import InvalidSetting
from anchorbeat.store.drivers.base import (
    END_OF_TIME,
    TIMEOUT,
    Applied,
    Bodies,
    Change,
    Due,
    Matches,
    Search,
    Store,
    Table,
    first_key,
    merge,
)
from anchorbeat.store.drivers.sql.database import Database
from anchorbeat.store.drivers.sql.procedure import PostgreSQLWriter
from anchorbeat.store.drivers.sql.session import (
    COUNTS,
    LONGEST_SCOPE,
    ROWS,
    SCHEMA,
    Conflict,
    Session,
    index_prefix,
    text,
)
from anchorbeat.store.drivers.sql.writers import Keys, MySQLWriter, SQLiteWriter

# A table of up to this many rows is simply counted, so it is right even after edits by hand.
_FEW_ROWS = 1000
_COUNTED_AT_ONCE = 200_000
_SLOTS = f"FROM {COUNTS} WHERE scope = %s AND name = %s"

_WRITERS: dict[str, type[SQLiteWriter | PostgreSQLWriter]] = {
    "sqlite": SQLiteWriter,
    "mysql": MySQLWriter,
    "postgresql": PostgreSQLWriter,
}


class SqlStore(Store):
    def __init__(self, database: Database, scope: str) -> None:
        self.database, self.scope = database, scope
        self._scope = scope.encode()
        if len(self._scope) > LONGEST_SCOPE:
            raise InvalidSetting(
                f"The namespace and global_keyprefix, {scope!r}, exceed {LONGEST_SCOPE} bytes. "
                "Shorten one of them."
            )
        self._fetch, self._dialect = database.fetch, database.dialect
        self._in_table = f"FROM {ROWS} {self._dialect.by_key} WHERE scope = %s AND name = %s"
        self._in_index = f"FROM {ROWS} {self._dialect.by_due} WHERE due_index"
        self.location, self.has_one_writer = database.location, self._dialect.has_one_writer

    def now(self) -> int:
        clock = self._dialect.now.format(local=time.time_ns() // 1000)
        return int(self._fetch(f"SELECT {clock}")[0][0])

    def apply(self, changes: Sequence[Change], read: Mapping[Table, Sequence[str]]) -> Applied:
        return self.database.run(partial(self._apply, changes, read))

    def scan(
        self, table: Table, *, prefix: str = "", after: str | None = None, limit: int
    ) -> list[tuple[str, str]]:
        statement = (
            f"SELECT `key`, value {self._in_table} AND `key` >= %s AND `key` < %s"
            f" ORDER BY `key` {self._dialect.limit}"
        )
        # No text has the byte 0xFF, so that ends the keys with the prefix.
        bounds = first_key(prefix, after).encode(), prefix.encode() + b"\xff"
        rows = self._fetch(statement, self._scope, table.name.encode(), *bounds, limit)
        return [(text(key), text(value)) for key, value in rows]

    def search(self, table: Table, search: Search) -> Matches:
        prefix = search.prefix.encode()
        matching = f"{self._in_table} AND `key` >= %s AND `key` < %s"
        matching += f" AND {self._dialect.terms_contain}" * len(search.needles)
        given = [self._scope, table.name.encode(), prefix, prefix + b"\xff"]
        given += [needle.encode() for needle in search.needles]
        [[total]] = self._fetch(f"SELECT count(*) {matching}", *given)
        if search.past is not None:
            matching += f" AND `key` {'<' if search.reverse else '>'} %s"
            given.append(search.past.encode())
        order = f"ORDER BY `key` {'DESC' if search.reverse else ''} LIMIT {search.limit:d}"
        page = self._fetch(f"SELECT `key` {matching} {order}", *given)
        return Matches(total, [text(key) for [key] in page])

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
        past = self._dialect.past.format(due=after[0]) if after else "true"
        place = [after[1].encode()] if after else []
        statement = (
            f"SELECT due, `key`, value {self._in_index} = %s AND {past} AND due <= %s"
            f" ORDER BY {'due DESC, `key` DESC' if reverse else 'due, `key`'} {self._dialect.limit}"
        )
        rows = self._fetch(statement, self._index(table, index), *place, until, limit)
        return [(due, text(key), text(value)) for due, key, value in rows]

    def count(self, table: Table) -> int:
        ours = self._scope, table.name.encode()
        first = f"SELECT 1 AS one {self._in_table} ORDER BY `key` {self._dialect.limit}"
        [[few]] = self._fetch(f"SELECT count(*) FROM ({first}) AS few", *ours, _FEW_ROWS + 1)
        if few <= _FEW_ROWS:
            return int(few)
        [[lowest, total]] = self._fetch(f"SELECT min(slot), sum(total) {_SLOTS}", *ours)
        missed = 0 if lowest == 0 else self.database.run_apart(partial(self._fill_slot_0, ours))
        return int(total or 0) + missed

    def count_due(self, table: Table, index: str, edges: Sequence[int]) -> list[int]:
        count = f"(SELECT count(*) {self._in_index} = %s AND due >= {{:d}} AND due < {{:d}})"
        counts = [count.format(*span) for span in pairwise(edges)]
        names = [self._index(table, index)] * len(counts)
        return [*self._fetch(f"SELECT {', '.join(counts)}", *names)[0]] if counts else []

    def indexes(self, table: Table) -> list[str]:
        statement = (
            f"SELECT due_index {self._in_index} >= %s AND due_index < %s"
            f" ORDER BY due_index {self._dialect.limit}"
        )
        names, start = [], (prefix := self._index(table, ""))
        # One seek for each name, however many rows it has.
        while found := self._fetch(statement, start, prefix + b"\xff", 1):
            names.append(text(found[0][0][len(prefix) :]))
            start = bytes(found[0][0]) + b"\0"
        return names

    def read_format1_log(self, log: str, after: int, limit: int) -> list[tuple[int, str]]:
        statement = (
            f"SELECT number, value FROM {SCHEMA}anchorbeat_logs"
            " WHERE scope = %s AND name = %s AND number > %s ORDER BY 1 LIMIT %s"
        )
        given = self._scope, log.encode(), after, limit
        records = self._fetch(statement, *given) if self._has_table("logs") else []
        return [(number, text(record)) for number, record in records]

    def drop_format1(self, logs: Sequence[str]) -> None:
        """Format 1 had tables for its logs, for their heads, and for values that expire."""
        for name in filter(self._has_table, ["logs", "heads", "cells"]):
            self._fetch(f"DELETE FROM {SCHEMA}anchorbeat_{name} WHERE scope = %s", self._scope)

    def close(self) -> None:
        self.database.close()

    def _index(self, table: Table, index: str) -> bytes:
        return index_prefix(self._scope, table.name) + index.encode()

    def _has_table(self, name: str) -> bool:
        return bool(self._fetch(self._dialect.has_table.format(f"anchorbeat_{name}")))

    def _apply(self, changes: Sequence[Change], read: Keys, session: Session) -> Applied:
        """Try all the changes as one. After a conflict, read what they expect and try the rest."""
        writer = _WRITERS[self._dialect.name](session, self._scope)
        stored: Bodies = {}
        give_up = time.monotonic() + TIMEOUT
        merged, committed = merge(changes, stored)
        while not merged.is_empty:
            with suppress(Conflict):
                return Applied(committed, writer.commit(merged, read))
            # Only the rows that the remaining changes expect are read. A change that has failed
            # thus stays failed, and the rounds come to an end.
            doubted = {table: list(rows) for table, rows in merged.expect.items()}
            for table, bodies in writer.read(doubted).items():
                stored.setdefault(table, {}).update(zip(doubted[table], bodies, strict=True))
            tried, (merged, committed) = committed, merge(changes, stored)
            if committed == tried and time.monotonic() > give_up:
                raise TimeoutError("the expected rows keep changing")
        return Applied(committed, writer.read(read))

    def _fill_slot_0(self, ours: tuple[bytes, bytes], session: Session) -> int:
        """Return how many rows the writers' slots leave out, and keep that number in slot 0.

        Rows from format 1 or from a dump were not counted as they were written. So the first to ask
        counts the table. It does so in pages, so that no statement outlasts its deadline.
        """
        rest, size, start = f"{self._in_table} AND `key` >= %s", 0, b""
        skip = f"SELECT `key` {rest} ORDER BY `key` {self._dialect.limit} OFFSET {_COUNTED_AT_ONCE}"
        with session.transaction(snapshot=True):
            [[counted]] = session.fetch(f"SELECT sum(total) {_SLOTS} AND slot > 0", *ours)
            while found := session.fetch(skip, *ours, start, 1):
                size, start = size + _COUNTED_AT_ONCE, bytes(found[0][0])
            size += session.fetch(f"SELECT count(*) {rest}", *ours, start)[0][0]
        missed: int = size - int(counted or 0)
        insert = f"INSERT INTO {COUNTS} VALUES (%s, %s, 0, %s) {self._dialect.keep}"
        session.fetch(insert, *ours, missed)
        return missed
