"""One change on a database, and rows read by key.

Every writer locks rows in the order of their table's name and then their key, so that two cannot
wait for each other. An absent row is locked by inserting it, and deleted again if it is to stay so.
"""

import secrets
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import chain, product
from typing import Any

from anchorbeat.model.stdlib import batches
from anchorbeat.store.drivers.base import Change, Row, Table
from anchorbeat.store.drivers.sql.session import (
    COUNTS,
    ROWS,
    Conflict,
    Session,
    index_prefix,
    statement_batches,
    text,
)

Keys = Mapping[Table, Sequence[str]]
Found = dict[Table, list[str | None]]

# Below the limit that older versions of SQLite have on parameters.
_KEYS_AT_ONCE = 900
INSERT = f"INSERT INTO {ROWS} (scope, name, `key`, value, due_index, due, terms) VALUES "
ONE_ROW = "(%s, %s, %s, %s, %s, %s, %s)"


def tables_of(change: Change) -> list[Table]:
    return sorted({*change.expect, *change.put, *change.add})


def columns_of(scope: bytes, table: Table, key: str, row: Row) -> tuple[Any, ...]:
    """Return a row's `value`, `due_index`, `due` and `terms`."""
    body, index, due = row
    terms = table.terms and table.terms(key, body).encode()
    if index is None:
        return body.encode(), None, None, terms
    return body.encode(), index_prefix(scope, table.name) + index.encode(), due, terms


@dataclass
class SQLiteWriter:
    """Compares rows in Python, between the statements of a transaction. MySQL's builds on it."""

    session: Session
    scope: bytes

    def read(self, keys: Keys) -> Found:
        return {table: [*map(self._select(table, keys[table]).get, keys[table])] for table in keys}

    def commit(self, change: Change, keys: Keys) -> Found:
        """Apply a change and then read rows, or raise Conflict."""
        with self.session.transaction():
            if self.write(change):
                return self.read(keys)
        raise Conflict

    def write(self, change: Change) -> bool:
        """Apply a change inside a transaction, and return whether its expectations held.

        When InnoDB rolls an insert back, those who were waiting for that row deadlock with each
        other. So if an expectation fails, the rows that were inserted as locks are deleted, and the
        transaction is left to commit. Only after a bulk write does it have to be rolled back.
        """
        locked: dict[Table, tuple[dict[str, str], list[str]]] = {}
        has_written, dialect = False, self.session.dialect
        for table in tables_of(change):
            expect, (put, add) = change.expect.get(table, {}), change.writes(table)
            is_blind = not (expect or table.is_counted or (put and add) or None in put.values())
            # Rows whose old bodies do not matter need no separate lock, as writing locks them. But
            # the app's transaction may read from an old snapshot, and only rows that pass through
            # `_lock` are sure to be up to date in it afterwards.
            if is_blind and len(put or add) > _KEYS_AT_ONCE and not self.session.in_app_transaction:
                self._insert(table, put or add, dialect.replace if put else dialect.keep)
                has_written = True
                continue
            shared = not put and not add and None not in expect.values()
            locked[table] = self._lock(table, sorted({*expect, *put, *add}), shared=shared)
            if any(locked[table][0].get(key) != body for key, body in expect.items()):
                if has_written:
                    raise Conflict
                for each, (_, inserted) in locked.items():
                    self._for_keys(dialect.delete, each, inserted)
                return False
        for table, (stored, inserted) in locked.items():
            put, add = change.writes(table)
            kept = {key: row for key, row in put.items() if row}
            kept |= {key: row for key, row in add.items() if key not in stored}
            gone = [key for key, row in put.items() if not row and key in stored]
            self._insert(table, kept, dialect.replace)
            self._for_keys(
                dialect.delete, table, gone + [key for key in inserted if key not in kept]
            )
            if table.is_counted and (growth := len(kept.keys() - stored.keys()) - len(gone)):
                self._count(table, growth)
        return True

    def _lock(
        self, table: Table, keys: list[str], *, shared: bool
    ) -> tuple[dict[str, str], list[str]]:
        """Lock rows. Return the bodies of those that exist, and the keys inserted to lock them."""
        # In SQLite, the transaction has locked the whole file already.
        return self._select(table, keys), []

    def _select(self, table: Table, keys: Sequence[str]) -> dict[str, str]:
        # Every process starts with a read. Naming the newest column makes that read fail on an
        # older table, which is then altered before the app's transaction has used it.
        rows = self._for_keys("SELECT `key`, value, terms IS NULL", table, keys)
        return {text(key): text(value) for key, value, _ in rows}

    def _insert(self, table: Table, rows: Mapping[str, Any], ending: str) -> None:
        scope, name = self.scope, table.name.encode()
        values = [
            (scope, name, key.encode(), *columns_of(scope, table, key, rows[key]))
            for key in sorted(rows)
        ]
        self._insert_values(values, ending)

    def _insert_values(self, values: list[tuple[Any, ...]], ending: str) -> None:
        for batch in statement_batches(
            values, self.session.dialect.rows_at_once, (len(v[3]) for v in values)
        ):
            marks = ", ".join([ONE_ROW] * len(batch))
            self.session.fetch(f"{INSERT} {marks} {ending}", *chain.from_iterable(batch))

    def _count(self, table: Table, growth: int) -> None:
        fetch, name = self.session.fetch, (self.scope, table.name.encode())
        ours = "WHERE scope = %s AND name = %s AND slot"
        slots = f"SELECT slot FROM {COUNTS} {self.session.dialect.by_key} {ours}"
        # One at a time: at REPEATABLE READ, locking a range would keep others from adding a slot.
        for [slot] in fetch(f"{slots} > 0", *name):
            if fetch(f"{slots} = %s {self.session.dialect.skip_locked}", *name, slot):
                fetch(f"UPDATE {COUNTS} SET total = total + %s {ours} = %s", growth, *name, slot)
                return
        new_slot = 1 + secrets.randbits(62)
        fetch(f"INSERT INTO {COUNTS} VALUES (%s, %s, %s, %s)", *name, new_slot, growth)

    def _for_keys(
        self, verb: str, table: Table, keys: Sequence[str], ending: str = ""
    ) -> list[Any]:
        rows: list[Any] = []
        for batch in batches(map(str.encode, keys), _KEYS_AT_ONCE):
            source, parameters = self._among(table, batch)
            rows += self.session.fetch(f"{verb} {source} {ending}", *parameters)
        return rows

    def _among(self, table: Table, keys: list[bytes]) -> tuple[str, list[bytes]]:
        """Return a FROM clause that touches no other rows than these, and its parameters."""
        marks = ", ".join(["%s"] * len(keys))
        source = f"FROM {ROWS} WHERE scope = %s AND name = %s AND `key` IN ({marks})"
        return source, [self.scope, table.name.encode(), *keys]


class MySQLWriter(SQLiteWriter):
    def _among(self, table: Table, keys: list[bytes]) -> tuple[str, list[bytes]]:
        # Given a list, the server may scan instead, and wait for each locked row that it passes.
        wanted = "SELECT %s AS wanted" + " UNION ALL SELECT %s" * (len(keys) - 1)
        source = (
            f"FROM ({wanted}) AS w STRAIGHT_JOIN {ROWS} AS r {self.session.dialect.by_key}"
            " ON scope = %s AND name = %s AND `key` = wanted"
        )
        return source, [*keys, self.scope, table.name.encode()]

    def _lock(
        self, table: Table, keys: list[str], *, shared: bool
    ) -> tuple[dict[str, str], list[str]]:
        if not shared:
            # A missing row is locked by inserting a blank one. A blank has an instant but no
            # index, which tells it from every real row.
            name = table.name.encode()
            blanks = [(self.scope, name, key.encode(), b"", None, 0, None) for key in keys]
            self._insert_values(blanks, self.session.dialect.keep)
        select = "SELECT `key`, value, due_index IS NULL AND due IS NOT NULL"
        rows = self._for_keys(select, table, keys, "LOCK IN SHARE MODE")
        stored = {text(key): text(value) for key, value, is_blank in rows if not is_blank}
        inserted = [text(key) for key, _, is_blank in rows if is_blank]
        if self.session.in_app_transaction:
            seen = self._select(table, keys)
            stale = {key for key in keys if seen.get(key) != stored.get(key)} - {*inserted}
            if stale and shared:
                return self._lock(table, keys, shared=False)
            self._touch(table, sorted(stale))
        return stored, inserted

    def _touch(self, table: Table, keys: list[str]) -> None:
        """Change rows and change them back, so that later reads see them as they are now.

        At REPEATABLE READ a transaction reads old versions of all rows but those that it changed.
        A caller whose expectation failed would read the same old body, and fail again for ever.
        """
        this = "scope = %s AND name = %s AND `key` = %s"
        for key, value in product(keys, ["CONCAT('-', value)", "SUBSTRING(value, 2)"]):
            update = f"UPDATE {ROWS} SET value = {value} WHERE {this}"
            self.session.fetch(update, self.scope, table.name.encode(), key.encode())
