"""One change on a database, and rows read by key.

Every writer locks rows in the order of their table's name and then their key, so that two cannot
wait for each other. An absent row is locked by inserting it, and deleted again if it is to stay so.
"""

import secrets
from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from itertools import chain, product
from typing import Any

from anchorbeat.model.stdlib import batches
from anchorbeat.store.drivers.base import Change, Row, Table
from anchorbeat.store.drivers.sql.session import (
    COUNTS,
    ROWS,
    Conflict,
    Session,
    UndoneConflict,
    index_prefix,
    statement_batches,
    text,
)

Keys = Mapping[Table, Sequence[str]]
Found = dict[Table, list[str | None]]

# Below SQLite's old limit on parameters, and the length at which MariaDB makes a list a join.
_KEYS_AT_ONCE = 900
INSERT = f"INSERT INTO {ROWS} (scope, name, `key`, value, due_index, due, terms) VALUES "
ONE_ROW = "(%s, %s, %s, %s, %s, %s, %s)"


def tables_of(change: Change) -> list[Table]:
    return sorted({*change.expect, *change.put, *change.add})


class Writer(ABC):
    # How an INSERT ends that is to overwrite an existing row.
    replace = (
        "ON CONFLICT (scope, name, `key`) DO UPDATE SET value = excluded.value,"
        " due_index = excluded.due_index, due = excluded.due, terms = excluded.terms"
    )

    def __init__(self, scope: bytes) -> None:
        self._scope = scope

    @abstractmethod
    def read(self, session: Session, keys: Keys) -> Found: ...

    @abstractmethod
    def write(self, session: Session, change: Change) -> None:
        """Apply a change inside a transaction, or raise Conflict."""

    def commit(self, session: Session, change: Change, keys: Keys) -> Found:
        """Apply a change and then read rows, or raise Conflict."""
        with session.transaction():
            self.write(session, change)
            return self.read(session, keys)


class SQLiteWriter(Writer):
    """Compares rows in Python, between the statements of a transaction. MySQL's builds on it."""

    by_key = ""
    # How an INSERT ends that is to spare an existing row, and a SELECT that skips locked rows.
    _keep = "ON CONFLICT DO NOTHING"
    _skip_locked = ""
    _delete = "DELETE"
    _rows_at_once = _KEYS_AT_ONCE // ONE_ROW.count("%s")

    def read(self, session: Session, keys: Keys) -> Found:
        wanted = [(table, key) for table, listed in keys.items() for key in listed]
        found = {}
        for some in batches(wanted, _KEYS_AT_ONCE):
            by_table: dict[Table, list[bytes]] = {}
            for table, key in some:
                by_table.setdefault(table, []).append(key.encode())
            selects, parameters = [], []
            for table, batch in by_table.items():
                # Every process starts with a read. Naming the newest column makes that read fail
                # on an older table, which is then altered before the app's transaction has used it.
                selects.append(f"SELECT name, `key`, value, terms IS NULL {self._among(batch)}")
                parameters += [self._scope, table.name.encode(), *batch]
            for name, key, value, _ in session.fetch(" UNION ALL ".join(selects), *parameters):
                found[name, key] = text(value)
        return {
            table: [found.get((table.name.encode(), key.encode())) for key in listed]
            for table, listed in keys.items()
        }

    def write(self, session: Session, change: Change) -> None:
        locked: dict[Table, tuple[dict[bytes, str], list[str]]] = {}
        unchecked, has_written = len(change.expect), False
        for table in tables_of(change):
            expect, (put, add) = change.expect.get(table, {}), change.writes(table)
            unchecked -= table in change.expect
            is_blind = not (expect or table.is_counted or (put and add) or None in put.values())
            # The app's transaction may read from an old snapshot. Only rows that pass through
            # `_lock` are sure to be up to date in it afterwards.
            is_blind = is_blind and not session.in_app_transaction
            # Rows whose old bodies do not matter need no separate lock, as writing locks them.
            # If an expectation on a later table may still fail, that is worth it only for many.
            if is_blind and (not unchecked or len(put or add) > _KEYS_AT_ONCE):
                self._insert(session, table, put or add, self.replace if put else self._keep)
                has_written = True
                continue
            shared = not put and not add and None not in expect.values()
            locked[table] = self._lock(session, table, sorted({*expect, *put, *add}), shared=shared)
            if any(locked[table][0].get(key.encode()) != body for key, body in expect.items()):
                if has_written:
                    raise Conflict
                for each, (_, inserted) in locked.items():
                    self._for_keys(session, self._delete, each, inserted)
                raise UndoneConflict
        for table, (stored, inserted) in locked.items():
            self._write_locked(session, table, change, stored, inserted)

    def _lock(
        self, session: Session, table: Table, keys: list[str], *, shared: bool
    ) -> tuple[dict[bytes, str], list[str]]:
        """Lock rows. Return the bodies of those that exist, and the keys inserted to lock them."""
        # In SQLite, the transaction has locked the whole file already.
        rows = self._for_keys(session, "SELECT `key`, value", table, keys)
        return {key: text(value) for key, value in rows}, []

    def _write_locked(
        self,
        session: Session,
        table: Table,
        change: Change,
        stored: Mapping[bytes, str],
        inserted: list[str],
    ) -> None:
        put, add = change.writes(table)
        kept = {key: row for key, row in put.items() if row}
        kept |= {key: row for key, row in add.items() if key.encode() not in stored}
        gone = [key for key, row in put.items() if not row and key.encode() in stored]
        self._insert(session, table, kept, self.replace)
        unwanted = gone + [key for key in inserted if key not in kept]
        self._for_keys(session, self._delete, table, unwanted)
        if table.is_counted:
            self._count(session, table, sum(key.encode() not in stored for key in kept) - len(gone))

    def _insert(
        self, session: Session, table: Table, rows: Mapping[str, Row | None], ending: str
    ) -> None:
        name, prefix = table.name.encode(), index_prefix(self._scope, table.name)
        values: list[tuple[Any, ...]] = []
        for key in sorted(rows):
            if row := rows[key]:
                place = (None, None) if row[1] is None else (prefix + row[1].encode(), row[2])
                terms = table.terms and table.terms(key, row[0]).encode()
                values.append((self._scope, name, key.encode(), row[0].encode(), *place, terms))
        self._insert_values(session, values, ending)

    def _insert_values(self, session: Session, values: list[tuple[Any, ...]], ending: str) -> None:
        for batch in statement_batches(values, self._rows_at_once, (len(v[3]) for v in values)):
            marks = ", ".join([ONE_ROW] * len(batch))
            session.fetch(f"{INSERT} {marks} {ending}", *chain.from_iterable(batch))

    def _count(self, session: Session, table: Table, growth: int) -> None:
        if not growth:
            return
        name = self._scope, table.name.encode()
        ours = "WHERE scope = %s AND name = %s AND slot"
        slots = f"SELECT slot FROM {COUNTS} {self.by_key} {ours}"
        # One at a time: at REPEATABLE READ, locking a range would keep others from adding a slot.
        for [slot] in session.fetch(f"{slots} > 0", *name):
            if session.fetch(f"{slots} = %s {self._skip_locked}", *name, slot):
                add = f"UPDATE {COUNTS} SET total = total + %s {ours} = %s"
                session.fetch(add, growth, *name, slot)
                return
        insert = f"INSERT INTO {COUNTS} VALUES (%s, %s, %s, %s)"
        session.fetch(insert, *name, 1 + secrets.randbits(62), growth)

    def _for_keys(
        self, session: Session, verb: str, table: Table, keys: list[str], ending: str = ""
    ) -> list[Any]:
        rows: list[Any] = []
        for batch in batches(map(str.encode, keys), _KEYS_AT_ONCE):
            source, parameters = self._exactly(table, batch)
            rows += session.fetch(f"{verb} {source} {ending}", *parameters)
        return rows

    def _exactly(self, table: Table, keys: list[bytes]) -> tuple[str, list[bytes]]:
        """Return a FROM clause that touches no other rows than these, and its parameters."""
        return self._among(keys), [self._scope, table.name.encode(), *keys]

    def _among(self, keys: list[bytes]) -> str:
        marks = ", ".join(["%s"] * len(keys))
        return (
            f"FROM {ROWS} AS r {self.by_key} WHERE scope = %s AND name = %s AND `key` IN ({marks})"
        )


class MySQLWriter(SQLiteWriter):
    by_key = "FORCE INDEX (PRIMARY)"
    replace = (
        "ON DUPLICATE KEY UPDATE"
        " value = VALUES(value), due_index = VALUES(due_index), due = VALUES(due),"
        " terms = VALUES(terms)"
    )
    _keep = "ON DUPLICATE KEY UPDATE due = due"
    _skip_locked = "FOR UPDATE SKIP LOCKED"
    _delete = "DELETE r"
    _rows_at_once = 5000

    def _exactly(self, table: Table, keys: list[bytes]) -> tuple[str, list[bytes]]:
        # Given a list, the server may scan instead, and wait for each locked row that it passes.
        wanted = "SELECT %s AS wanted" + " UNION ALL SELECT %s" * (len(keys) - 1)
        source = (
            f"FROM ({wanted}) AS w STRAIGHT_JOIN {ROWS} AS r {self.by_key}"
            " ON scope = %s AND name = %s AND `key` = wanted"
        )
        return source, [*keys, self._scope, table.name.encode()]

    def _lock(
        self, session: Session, table: Table, keys: list[str], *, shared: bool
    ) -> tuple[dict[bytes, str], list[str]]:
        if not shared:
            # A missing row is locked by inserting a blank one. A blank has an instant but no
            # index, which tells it from every real row.
            name = table.name.encode()
            blanks = [(self._scope, name, key.encode(), b"", None, 0, None) for key in keys]
            self._insert_values(session, blanks, self._keep)
        select = "SELECT `key`, value, due_index IS NULL AND due IS NOT NULL"
        rows = self._for_keys(session, select, table, keys, "LOCK IN SHARE MODE")
        stored = {key: text(value) for key, value, is_blank in rows if not is_blank}
        inserted = [text(key) for key, _, is_blank in rows if is_blank]
        if session.in_app_transaction:
            seen = zip(keys, self.read(session, {table: keys})[table], strict=True)
            stale = {key for key, body in seen if body != stored.get(key.encode())} - {*inserted}
            if stale and shared:
                return self._lock(session, table, keys, shared=False)
            self._touch(session, table, sorted(stale))
        return stored, inserted

    def _touch(self, session: Session, table: Table, keys: list[str]) -> None:
        """Change rows and change them back, so that later reads see them as they are now.

        At REPEATABLE READ a transaction reads old versions of all rows but those that it changed.
        A caller whose expectation failed would read the same old body, and fail again for ever.
        """
        this = "scope = %s AND name = %s AND `key` = %s"
        for key, value in product(keys, ["CONCAT('-', value)", "SUBSTRING(value, 2)"]):
            update = f"UPDATE {ROWS} SET value = {value} WHERE {this}"
            session.fetch(update, self._scope, table.name.encode(), key.encode())
