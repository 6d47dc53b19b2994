"""A checkpoint on PostgreSQL, whose thousands of rows are written a table at a time.

That takes the server half as long as a step of the function for each. It is still one statement:
the function applies the rest of the change first, and the inserts depend on its answer.
"""

from collections.abc import Mapping

from anchorbeat.store.drivers.base import TIMEOUT, Change, Row, Table
from anchorbeat.store.drivers.sql.procedure import PostgreSQLWriter
from anchorbeat.store.drivers.sql.session import BATCH_BYTES, Conflict, Session, index_prefix
from anchorbeat.store.drivers.sql.writers import KEEP, REPLACE, Found, Keys, tables_of

# With fewer, planning the statement costs more than it saves.
_FEWEST_ROWS = 100


class BulkWriter(PostgreSQLWriter):
    def commit(self, session: Session, change: Change, keys: Keys) -> Found:
        # The statement sets a timeout, which must not stay on a connection of the app's.
        if keys or session.is_borrowed or not (bulk := _bulk_of(change)):
            return super().commit(session, change, keys)
        put = {table: rows for table, rows in change.put.items() if table not in bulk}
        add = {table: rows for table, rows in change.add.items() if table not in bulk}
        parameters = [";".join(self._steps(session, Change(change.expect, put, add))), ""]
        for rows in bulk.values():
            parameters += _columns(rows)
        if sum(map(len, parameters)) > BATCH_BYTES:
            return super().commit(session, change, keys)
        [[holds]] = session.fetch_once(self._statement(change, list(bulk)), *parameters)
        if not holds:
            raise Conflict
        return {}

    def _statement(self, change: Change, tables: list[Table]) -> str:
        timeout = f"set_config('lock_timeout', '{TIMEOUT + 1}s', true)"
        parts = [f"rest (reply, timeout) AS ({self._call}, {timeout})"]
        may_write = "(SELECT reply FROM rest) IS NOT NULL"
        for number, table in enumerate(tables):
            prefix = index_prefix(self._scope, table.name)
            columns = ", ".join(["string_to_array(%s, ',', '-')"] * 4)
            parts.append(f"""written_{number} AS (
                INSERT INTO {self._tables.rows} (scope, name, key, value, due_index, due)
                SELECT {_bytes(self._scope)}, {_bytes(table.name.encode())}, decode(k, 'hex'),
                    decode(v, 'hex'), {_bytes(prefix)} || decode(i, 'hex'), d::int8
                FROM unnest({columns}) AS u (k, v, i, d) WHERE {may_write}
                {REPLACE if change.put.get(table) else KEEP} RETURNING 1)""")
            # Counting makes each table wait for the one before, which keeps the order of locks.
            may_write += f" AND (SELECT count(*) FROM written_{number}) >= 0"
        return f"WITH {', '.join(parts)} SELECT {may_write}"


def _bulk_of(change: Change) -> dict[Table, Mapping[str, Row | None]]:
    """Return the last tables in the order for locking, as far as they are written unseen."""
    bulk: dict[Table, Mapping[str, Row | None]] = {}
    for table in reversed(tables_of(change)):
        put, add = change.put.get(table, {}), change.add.get(table, {})
        if table in change.expect or table.is_counted or (put and add) or None in put.values():
            break
        bulk = {table: put or add, **bulk}
    return bulk if sum(map(len, bulk.values())) >= _FEWEST_ROWS else {}


def _columns(rows: Mapping[str, Row | None]) -> list[str]:
    """Return the keys, bodies, indexes and instants, spelled as in the function's steps."""
    keys = sorted(rows)
    values = [row for key in keys if (row := rows[key])]
    columns = (
        [key.encode().hex() for key in keys],
        [body.encode().hex() for body, _, _ in values],
        ["-" if index is None else index.encode().hex() for _, index, _ in values],
        ["-" if index is None else str(due) for _, index, due in values],
    )
    # One empty text alone would be read as none at all. Hex may have spaces.
    return [",".join(column) or " " * len(keys) for column in columns]


def _bytes(value: bytes) -> str:
    return f"decode('{value.hex()}', 'hex')"
