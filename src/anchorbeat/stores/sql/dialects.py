"""What differs between the databases: timeouts, clocks, transactions and bulk statements."""

import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from typing import Any

from sqlalchemy import (
    URL,
    BigInteger,
    ColumnElement,
    Table,
    any_,
    bindparam,
    case,
    cast,
    func,
    literal_column,
    select,
)
from sqlalchemy.dialects import mysql, postgresql, sqlite

from anchorbeat.stores.base import TIMEOUT

# Whole seconds for which the server lets a client stall inside a transaction.
_STALL = int(TIMEOUT)
# Whole seconds for one statement: enough to outwait a stalled client's lock.
DEADLINE = _STALL + 1


class Dialect(ABC):
    # Those whose timeouts and errors we know.
    drivers: Sequence[str]
    # The database's clock, in microseconds.
    now: ColumnElement[int]
    # Statements to run on a new connection, around a transaction, and around creating tables.
    on_connect: Sequence[str] = ()
    begin: Sequence[str]
    after_transaction: Sequence[str] = ()
    before_creating: Sequence[str] = ()
    # Whether the driver has no timeout of its own for a connection that is established.
    needs_watchdog = False

    @abstractmethod
    def connect_args(self, url: URL) -> dict[str, Any]: ...

    @abstractmethod
    def is_missing_table(self, error: Any) -> bool: ...

    @abstractmethod
    def upsert(self, table: Table, only_if: Any = None, **values: Any) -> Any:
        """Insert a row, or overwrite the one with its key. Count no row if `only_if` fails."""

    def prepare(self, driver_connection: Any) -> None:  # noqa: B027 - optional
        """Adjust a new connection."""

    def bulk_upsert(self, table: Table) -> Any:
        return self.upsert(table)

    def bulk_parameters(self, shared: dict[str, Any], columns: dict[str, list[Any]]) -> Any:
        """Arrange values for `bulk_upsert`: the scope and name, and a list for each other one."""
        rows = zip(*columns.values(), strict=True)
        return [dict(zip(columns, row, strict=True), **shared) for row in rows]

    def among_keys(self, table: Table, within: Callable[[Any], Any]) -> Any:
        """Match the rows of the parameter `keys`. `within` fixes the rest of the primary key."""
        return within(table) & table.c.key.in_(bindparam("keys", expanding=True))


def _on_conflict(insert: Any, only_if: Any = None) -> Any:
    table = insert.table
    changes = {each.name: insert.excluded[each.name] for each in table.c if not each.primary_key}
    return insert.on_conflict_do_update(
        index_elements=list(table.primary_key), set_=changes, where=only_if
    )


class _SQLite(Dialect):
    drivers = ("pysqlite",)
    now = literal_column("anchorbeat_now()", BigInteger)
    # Takes the write lock at once. A reader that upgrades later would fail without waiting.
    begin = ("BEGIN IMMEDIATE",)

    def connect_args(self, url: URL) -> dict[str, Any]:
        return {"timeout": DEADLINE, "check_same_thread": False}

    def prepare(self, driver_connection: Any) -> None:
        driver_connection.create_function("anchorbeat_now", 0, lambda: time.time_ns() // 1000)
        # SQLite lets a person type text into a column of bytes.
        driver_connection.text_factory = bytes

    def is_missing_table(self, error: Any) -> bool:
        return "no such table" in str(error)

    def upsert(self, table: Table, only_if: Any = None, **values: Any) -> Any:
        return _on_conflict(sqlite.insert(table).values(**values), only_if)


class _PostgreSQL(Dialect):
    drivers = ("psycopg", "psycopg2")
    now = literal_column("(extract(epoch FROM statement_timestamp()) * 1e6)::bigint", BigInteger)
    # Nothing is set on the session, which a pooler may lend to others between transactions.
    begin = (
        "BEGIN ISOLATION LEVEL READ COMMITTED;"
        f"SET LOCAL idle_in_transaction_session_timeout = '{_STALL}s';"
        f"SET LOCAL tcp_user_timeout = '{_STALL}s';"
        f"SET LOCAL statement_timeout = '{DEADLINE}s'",
    )
    # IF NOT EXISTS does not see a table that another transaction is still creating.
    before_creating = ("SELECT pg_advisory_xact_lock(hashtext('anchorbeat'))",)
    needs_watchdog = True

    def connect_args(self, url: URL) -> dict[str, Any]:
        arguments: dict[str, Any] = {"connect_timeout": _STALL}
        if url.get_driver_name() == "psycopg":
            from psycopg import ClientCursor

            # One message for each statement, as psycopg2 sends. Nothing is prepared behind a
            # pooler's back, and the server's idle timer runs until the statement is complete.
            arguments["cursor_factory"] = ClientCursor
        return arguments

    def is_missing_table(self, error: Any) -> bool:
        return bool(error.diag.sqlstate == "42P01")

    def upsert(self, table: Table, only_if: Any = None, **values: Any) -> Any:
        return _on_conflict(postgresql.insert(table).values(**values), only_if)

    def bulk_upsert(self, table: Table) -> Any:
        values = [
            bindparam(column.name, type_=column.type)
            if column.name in ("scope", "name")
            else func.unnest(self._array(f"{column.name}s", column))
            for column in table.c
        ]
        return _on_conflict(postgresql.insert(table).from_select(list(table.c), select(*values)))

    def bulk_parameters(self, shared: dict[str, Any], columns: dict[str, list[Any]]) -> Any:
        return shared | {f"{name}s": values for name, values in columns.items()}

    def among_keys(self, table: Table, within: Callable[[Any], Any]) -> Any:
        # Each key is looked up alone. Given the list, a planner whose statistics predate a bulk
        # add reads the whole table for it.
        wanted, other = func.unnest(self._array("keys", table.c.key)).alias("wanted"), table.alias()
        place: ColumnElement[Any] = literal_column("ctid")
        found = select(place).where(within(other), other.c.key == literal_column("wanted"))
        places = select(found.scalar_subquery()).select_from(wanted)
        return place == any_(func.array(places.scalar_subquery()))

    def _array(self, name: str, column: Any) -> Any:
        return cast(bindparam(name), postgresql.ARRAY(column.type, dimensions=1))


class _MySQL(Dialect):
    drivers = ("pymysql", "mysqldb")
    now = literal_column("TIMESTAMPDIFF(MICROSECOND, '1970-01-01', UTC_TIMESTAMP(6))", BigInteger)
    on_connect = (
        # Repeatable read locks the gaps between rows, where other namespaces write.
        "SET SESSION TRANSACTION ISOLATION LEVEL READ COMMITTED",
        f"SET SESSION innodb_lock_wait_timeout = {DEADLINE}, lock_wait_timeout = {DEADLINE},"
        f" net_read_timeout = {_STALL}, net_write_timeout = {_STALL},"
        " sql_mode = CONCAT(@@sql_mode, ',STRICT_ALL_TABLES')",
    )
    # MySQL has no timeout for idle transactions, so the one for idle sessions stands in.
    begin = (f"SET SESSION wait_timeout = {_STALL}", "BEGIN")
    after_transaction = ("SET SESSION wait_timeout = DEFAULT",)

    def connect_args(self, url: URL) -> dict[str, Any]:
        return {
            "connect_timeout": _STALL,
            "read_timeout": DEADLINE,
            "write_timeout": DEADLINE,
            # Count the rows changed. SQLAlchemy asks for rows found, which hides a lost swap.
            "client_flag": 0,
        }

    def is_missing_table(self, error: Any) -> bool:
        return bool(error.args[:1] == (1146,))

    def upsert(self, table: Table, only_if: Any = None, **values: Any) -> Any:
        insert = mysql.insert(table).values(**values)
        # Assigned in order, so `only_if` may read the last column and no other.
        changes = []
        for column in table.c:
            if not column.primary_key:
                new: Any = insert.inserted[column.name]
                changes.append(
                    (column.name, new if only_if is None else case((only_if, new), else_=column))
                )
        return insert.on_duplicate_key_update(changes)


DIALECTS: dict[str, Dialect] = {
    "sqlite": _SQLite(),
    "postgresql": _PostgreSQL(),
    "mysql": _MySQL(),
    "mariadb": _MySQL(),
}
