"""The store's operations, as SQL. Each is a function of a session, which `_run` provides."""

import time
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from itertools import pairwise

from anchorbeat.errors import InvalidSetting
from anchorbeat.model.stdlib import batches
from anchorbeat.store.drivers.base import (
    END_OF_TIME,
    TIMEOUT,
    Applied,
    Change,
    Due,
    Format1,
    LogPage,
    Matches,
    Search,
    Store,
    Table,
    merge_all,
)
from anchorbeat.store.drivers.sql.database import Database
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
from anchorbeat.store.drivers.sql.writers import Keys

# A table of up to this many rows is simply counted, so it is right even after edits by hand.
_FEW_ROWS = 1000
# Up to this many matches of a search are simply fetched, and sorted here.
_FEW_MATCHES = 20_000
_COUNTED_AT_ONCE = 200_000
_SPANS_AT_ONCE = 200
_DELETED_AT_ONCE = 20_000
# The rows of one log of format 1.
_RECORDS = f"FROM {SCHEMA}anchorbeat_logs WHERE scope = %s AND name = %s"
_HEAD = f"FROM {SCHEMA}anchorbeat_heads WHERE scope = %s AND name = %s"

Bodies = dict[Table, dict[str, str | None]]


class SqlStore(Store):
    def __init__(self, database: Database, scope: str) -> None:
        self.database, self.scope = database, scope
        self._scope = scope.encode()
        if len(self._scope) > LONGEST_SCOPE:
            raise InvalidSetting(
                f"The namespace and global_keyprefix, {scope!r}, exceed {LONGEST_SCOPE} bytes. "
                "Shorten one of them."
            )
        self._run, self._fetch, self._dialect = database.run, database.fetch, database.dialect
        self._writer = self._dialect.writer(self._scope)
        self._in_table = f"FROM {ROWS} {self._dialect.by_key} WHERE scope = %s AND name = %s"
        self._in_index = f"FROM {ROWS} {self._dialect.by_due} WHERE due_index"
        self.location, self.has_one_writer = database.location, self._dialect.has_one_writer
        self.format1 = _SqlFormat1(self, database, self._scope)

    def now(self) -> int:
        return int(self._fetch(f"SELECT {self._dialect.now}")[0][0])

    def apply(self, changes: Sequence[Change], read: Mapping[Table, Sequence[str]]) -> Applied:
        return self._run(partial(self._apply, changes, read))

    def scan(
        self, table: Table, *, prefix: str = "", after: str | None = None, limit: int
    ) -> list[tuple[str, str]]:
        # The first key after another is that key and a NUL. No text has the byte 0xFF.
        start = prefix if after is None else max(prefix, after + "\0")
        statement = (
            f"SELECT `key`, value {self._in_table} AND `key` >= %s AND `key` < %s"
            f" ORDER BY `key` {self._dialect.limit}"
        )
        bounds = start.encode(), prefix.encode() + b"\xff"
        rows = self._fetch(statement, self._scope, table.name.encode(), *bounds, limit)
        return [(text(key), text(value)) for key, value in rows]

    def search(self, table: Table, search: Search) -> Matches:
        prefix = search.prefix.encode()
        matching = f"{self._in_table} AND `key` >= %s AND `key` < %s"
        matching += f" AND {self._dialect.terms_contain}" * len(search.needles)
        given = [self._scope, table.name.encode(), prefix, prefix + b"\xff"]
        given += [needle.encode() for needle in search.needles]
        # Most searches have few matches, and then one pass over the table finds them all.
        some = self._fetch(f"SELECT `key` {matching} LIMIT {_FEW_MATCHES + 1}", *given)
        if len(some) <= _FEW_MATCHES:
            return search.page_of([text(key) for [key] in some])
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
        past, place = self._dialect.past(after[0], after[1].encode()) if after else ("true", [])
        statement = (
            f"SELECT due, `key`, value {self._in_index} = %s AND {past} AND due <= %s"
            f" ORDER BY {'due DESC, `key` DESC' if reverse else 'due, `key`'} {self._dialect.limit}"
        )
        rows = self._fetch(statement, self._index(table, index), *place, until, limit)
        return [Due(due, text(key), text(value)) for due, key, value in rows]

    def count(self, table: Table) -> int:
        return self._run(partial(self._count, table.name.encode()))

    def count_due(self, table: Table, index: str, edges: Sequence[int]) -> list[int]:
        name = self._index(table, index)
        count = f"(SELECT count(*) {self._in_index} = %s AND due >= %s AND due < %s)"
        counts: list[int] = []
        for batch in batches(pairwise(edges), _SPANS_AT_ONCE):
            parameters = [part for span in batch for part in (name, *span)]
            counts += self._fetch(f"SELECT {', '.join([count] * len(batch))}", *parameters)[0]
        return counts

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

    def close(self) -> None:
        self.database.close()

    def _index(self, table: Table, index: str) -> bytes:
        return index_prefix(self._scope, table.name) + index.encode()

    def _apply(self, changes: Sequence[Change], read: Keys, session: Session) -> Applied:
        """Try all the changes as one. After a conflict, read what they expect and try the rest."""
        merged, committed = merge_all(changes), [True] * len(changes)
        stored: Bodies = {}
        give_up = None
        while merged is None or merged.expect or merged.put or merged.add:
            if merged is not None:
                with suppress(Conflict):
                    return Applied(committed, self._writer.commit(session, merged, read))
            # A later round reads only what the remaining changes expect. A change that has failed
            # thus stays failed, and the rounds come to an end.
            doubted = _expected_keys([merged] if stored and merged else changes)
            for table, bodies in self._writer.read(session, doubted).items():
                stored.setdefault(table, {}).update(zip(doubted[table], bodies, strict=True))
            tried, (merged, committed) = committed, _merge_given(changes, stored)
            if committed == tried:
                give_up = give_up or time.monotonic() + TIMEOUT
                if time.monotonic() > give_up:
                    raise TimeoutError("the expected rows keep changing")
        return Applied(committed, self._writer.read(session, read))

    def _count(self, name: bytes, session: Session) -> int:
        ours = self._scope, name
        first = f"SELECT 1 AS one {self._in_table} ORDER BY `key` {self._dialect.limit}"
        [[few]] = session.fetch(f"SELECT count(*) FROM ({first}) AS few", *ours, _FEW_ROWS + 1)
        if few <= _FEW_ROWS:
            return int(few)
        sums = f"SELECT min(slot), sum(total) FROM {COUNTS} WHERE scope = %s AND name = %s"
        [[lowest, total]] = session.fetch(sums, *ours)
        if lowest == 0:
            return int(total)
        if session.is_borrowed:
            if not self._dialect.has_one_writer:
                self.database.run_apart(partial(self._count, name))  # This fills slot 0.
            return self._count_rows(name, session)
        # Rows from format 1 or from a dump were not counted as they were written. So the first to
        # ask counts the table, and puts the difference in slot 0. Until then the sum is not used.
        with session.transaction(snapshot=True):
            [[lowest, total]] = session.fetch(sums, *ours)
            size = self._count_rows(name, session)
        if lowest != 0:
            ending = self._dialect.unless_present("scope, name, slot")
            insert = f"INSERT INTO {COUNTS} VALUES (%s, %s, 0, %s) {ending}"
            session.fetch(insert, *ours, size - int(total or 0))
        return size

    def _count_rows(self, name: bytes, session: Session) -> int:
        """Count in pages, so that no statement outlasts its deadline."""
        rest, size, start = f"{self._in_table} AND `key` >= %s", 0, b""
        skip = f"SELECT `key` {rest} ORDER BY `key` {self._dialect.limit} OFFSET {_COUNTED_AT_ONCE}"
        while found := session.fetch(skip, self._scope, name, start, 1):
            size, start = size + _COUNTED_AT_ONCE, bytes(found[0][0])
        return size + int(session.fetch(f"SELECT count(*) {rest}", self._scope, name, start)[0][0])


def _merge_given(changes: Sequence[Change], stored: Bodies) -> tuple[Change, list[bool]]:
    """Merge the changes that commit if the expected rows are as stored, and say which they are."""
    merged, committed = Change(), []

    def body_of(table: Table, key: str) -> str | None:
        body = stored[table][key]
        if key in merged.put.get(table, ()):
            row = merged.put[table][key]
        elif body is None:
            row = merged.add.get(table, {}).get(key)
        else:
            return body
        return row and row[0]

    for change in changes:
        expected = [(table, key) for table, rows in change.expect.items() for key in rows]
        committed.append(all(body_of(t, key) == change.expect[t][key] for t, key in expected))
        if committed[-1]:
            for table, key in expected:
                if key not in merged.put.get(table, ()):
                    merged.expect.setdefault(table, {})[key] = stored[table][key]
            merged.include_writes(change)
    return merged, committed


def _expected_keys(changes: Sequence[Change]) -> Mapping[Table, list[str]]:
    keys: dict[Table, list[str]] = {}
    for change in changes:
        for table, rows in change.expect.items():
            keys.setdefault(table, []).extend(rows)
    return keys


@dataclass
class _SqlFormat1(Format1):
    """Format 1 had the further tables `logs`, `heads`, `cells` and `locks`."""

    database: Database
    scope: bytes

    def commit(self, change: Change) -> bool:
        if not self._has("locks"):
            return super().commit(change)
        return self.database.run(partial(self._commit, change))

    def tail(self, log: str, after: int, limit: int) -> LogPage:
        fetch, ours = self.database.fetch, (self.scope, log.encode())
        if not (self._has("heads") and (heads := fetch(f"SELECT head {_HEAD}", *ours))):
            return LogPage(0, [])
        page = f"SELECT number, value {_RECORDS} AND number BETWEEN %s AND %s ORDER BY 1 LIMIT %s"
        records = fetch(page, *ours, after + 1, heads[0][0], limit)
        return LogPage(heads[0][0], [(number, text(record)) for number, record in records])

    def drop_log(self, log: str) -> None:
        fetch, ours = self.database.fetch, (self.scope, log.encode())
        if self._has("heads"):
            while first := fetch(f"SELECT min(number) {_RECORDS}", *ours)[0][0]:
                fetch(f"DELETE {_RECORDS} AND number < %s", *ours, first + _DELETED_AT_ONCE)
            fetch(f"DELETE {_HEAD}", *ours)

    def drop_cells(self) -> None:
        if self._has("cells"):
            self.database.fetch(
                f"DELETE FROM {SCHEMA}anchorbeat_cells WHERE scope = %s", self.scope
            )

    def _has(self, table: str) -> bool:
        query = self.database.dialect.has_table.format(f"anchorbeat_{table}")
        return bool(self.database.fetch(query))

    def _commit(self, change: Change, session: Session) -> bool:
        """The older release's writers take turns by locking their namespace's row of `locks`."""
        lock = f"INSERT INTO {SCHEMA}anchorbeat_locks VALUES (%s, 1)"
        try:
            with session.transaction():
                session.fetch(f"{lock} {self.database.dialect.unless_present('scope')}", self.scope)
                self.database.dialect.writer(self.scope).write(session, change)
                # The older release keeps no counts, so its rows must be counted afresh.
                session.fetch(f"DELETE FROM {COUNTS} WHERE scope = %s AND slot = 0", self.scope)
        except Conflict:
            return False
        return True
