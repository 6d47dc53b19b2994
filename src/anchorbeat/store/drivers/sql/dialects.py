"""What differs between the databases: timeouts, clocks, transactions, errors and spellings."""

import time
from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any

from sqlalchemy import URL

from anchorbeat.errors import InvalidSetting
from anchorbeat.store.drivers.base import LONGEST_KEY, TIMEOUT
from anchorbeat.store.drivers.sql import procedure
from anchorbeat.store.drivers.sql.bulk import BulkWriter
from anchorbeat.store.drivers.sql.session import Session, driver_error, text
from anchorbeat.store.drivers.sql.tables import BY_DUE, LONGEST_DUE_INDEX, MYSQL, Tables
from anchorbeat.store.drivers.sql.writers import MySQLWriter, SQLiteWriter, Writer

# Whole seconds for which the server lets a client stall inside a transaction.
_STALL = int(TIMEOUT)
# Whole seconds for one statement: enough to outwait a stalled client's lock.
DEADLINE = _STALL + 1


class Dialect(ABC):
    # Those whose timeouts and errors we know.
    drivers: Sequence[str]
    writer: type[Writer]
    # The database's clock, in microseconds.
    now: str
    # Statements to run on a new connection, around a transaction, and before creating tables.
    on_connect: Sequence[str] = ()
    begin: Sequence[str]
    begin_snapshot: Sequence[str]
    # As `begin`, but leaving nothing set on a connection that is the app's.
    begin_borrowed: Sequence[str]
    after_transaction: Sequence[str] = ()
    before_creating: Sequence[str] = ()
    # Whether the driver has no timeout of its own for a connection that is established.
    needs_watchdog = False
    has_one_writer = False
    # Clauses that keep a planner on the index, whatever its statistics say.
    by_key = by_due = ""
    limit = "LIMIT %s"
    terms_contain = "instr(terms, %s) > 0"

    @abstractmethod
    def connect_args(self, url: URL) -> dict[str, Any]: ...

    @abstractmethod
    def is_missing(self, error: Any) -> bool:
        """Tell whether a statement needs something that `create` makes."""

    @abstractmethod
    def create(self, session: Session, tables: Tables) -> None:
        """Make what is missing, while other processes do the same or use the tables."""

    @abstractmethod
    def has_table(self, session: Session, tables: Tables, short: str) -> bool: ...

    @abstractmethod
    def is_autocommit(self, driver_connection: Any) -> bool:
        """Tell whether the next statement would commit by itself."""

    def is_deadlock(self, error: Any) -> bool:
        """Tell whether the server rolled a transaction back for the sake of another."""
        return False

    def prepare(self, driver_connection: Any) -> None:  # noqa: B027 - optional
        """Adjust a new connection."""

    def spell(self, statement: str) -> str:
        return statement

    def past(self, due: int, key: bytes) -> tuple[str, list[Any]]:
        """Return a condition for the rows after a place in an index, and its parameters."""
        return "(due, `key`) > (%s, %s)", [due, key]

    def unless_present(self, primary_key: str) -> str:
        """Return the end of an INSERT that leaves an existing row as it is, and locks it."""
        return f"ON CONFLICT ({primary_key}) DO UPDATE SET scope = excluded.scope WHERE false"


class _SQLite(Dialect):
    drivers = ("pysqlite",)
    writer = SQLiteWriter
    now = "anchorbeat_now()"
    # Takes the write lock at once. A reader that upgrades later would fail without waiting.
    begin = begin_borrowed = ("BEGIN IMMEDIATE",)
    has_one_writer = True
    begin_snapshot = ("BEGIN",)
    by_due = f"INDEXED BY {BY_DUE}"

    def connect_args(self, url: URL) -> dict[str, Any]:
        return {"timeout": DEADLINE, "check_same_thread": False}

    def prepare(self, driver_connection: Any) -> None:
        # Text that a person typed into a column of bytes need not be UTF-8.
        driver_connection.text_factory = bytes

    def spell(self, statement: str) -> str:
        # SQLite's own clock has only milliseconds.
        return statement.replace("%s", "?").replace(self.now, str(time.time_ns() // 1000))

    def is_autocommit(self, driver_connection: Any) -> bool:
        mode = getattr(driver_connection, "autocommit", None)
        begins_itself = mode is not True and driver_connection.isolation_level is not None
        return not (begins_itself or driver_connection.in_transaction)

    def is_missing(self, error: Any) -> bool:
        return any(words in str(error) for words in ("no such ", "no column"))

    def create(self, session: Session, tables: Tables) -> None:
        with session.transaction():
            for creation in tables.creations():
                session.execute(creation)
            if not self._has(session, tables, BY_DUE):
                session.execute(f"ALTER TABLE {tables.rows} ADD due_index BLOB")
                session.execute(f"ALTER TABLE {tables.rows} ADD due BIGINT")
                session.execute(
                    f"CREATE INDEX {tables.rows}_by_due ON anchorbeat_rows (due_index, due, `key`)"
                    " WHERE due_index IS NOT NULL"
                )
            columns = session.fetch("PRAGMA table_info(anchorbeat_rows)")
            if "terms" not in [text(column[1]) for column in columns]:
                session.execute(f"ALTER TABLE {tables.rows} ADD terms BLOB")

    def has_table(self, session: Session, tables: Tables, short: str) -> bool:
        return self._has(session, tables, f"anchorbeat_{short}")

    def _has(self, session: Session, tables: Tables, name: str) -> bool:
        catalog = tables.rows.removesuffix("anchorbeat_rows") + "sqlite_master"
        return bool(session.fetch(f"SELECT 1 FROM {catalog} WHERE name = %s", name))


class _PostgreSQL(Dialect):
    drivers = ("psycopg", "psycopg2")
    writer = BulkWriter
    now = "(extract(epoch FROM statement_timestamp()) * 1e6)::bigint"
    # Nothing is set on the session, which a pooler may lend to others between transactions.
    _timeouts = (
        f"SET LOCAL idle_in_transaction_session_timeout = '{_STALL}s';"
        f"SET LOCAL tcp_user_timeout = '{_STALL}s';"
        f"SET LOCAL statement_timeout = '{DEADLINE}s'"
    )
    begin = begin_borrowed = (f"BEGIN ISOLATION LEVEL READ COMMITTED;{_timeouts}",)
    begin_snapshot = (f"BEGIN ISOLATION LEVEL REPEATABLE READ;{_timeouts}",)
    # IF NOT EXISTS does not see a table that another transaction is still creating.
    before_creating = ("SELECT pg_advisory_xact_lock(hashtext('anchorbeat'))",)
    needs_watchdog = True
    # Given a limit that it cannot see, the planner picks the plan that starts soonest. Otherwise
    # it sorts all the rows whenever it believes them to be few.
    limit = "LIMIT (SELECT %s)"
    terms_contain = "position(%s IN terms) > 0"

    def connect_args(self, url: URL) -> dict[str, Any]:
        arguments: dict[str, Any] = {"connect_timeout": _STALL}
        if url.get_driver_name() == "psycopg":
            from psycopg import ClientCursor

            # One message for each statement, as psycopg2 sends. Nothing is prepared behind a
            # pooler's back, and the server's idle timer runs until the statement is complete.
            arguments["cursor_factory"] = ClientCursor
            # Or psycopg would still keep the last hundred statements, each with a batch of rows.
            arguments["prepare_threshold"] = None
        return arguments

    def spell(self, statement: str) -> str:
        return statement.replace("`", "")

    def is_autocommit(self, driver_connection: Any) -> bool:
        return bool(driver_connection.autocommit)

    def is_missing(self, error: Any) -> bool:
        # A table, a column, a function or a schema.
        return _sqlstate(error) in ("42P01", "42703", "42883", "3F000")

    def is_deadlock(self, error: Any) -> bool:
        # The second comes where the database's default isolation is above READ COMMITTED.
        return _sqlstate(error) in ("40P01", "40001")

    def create(self, session: Session, tables: Tables) -> None:
        # Runs come and go quickly. By default their remains would pile up at the head of the
        # index until they were a fifth of the table.
        columns = f"""
            ALTER TABLE {tables.rows} ADD IF NOT EXISTS due_index bytea,
                ADD IF NOT EXISTS due bigint, ADD IF NOT EXISTS terms bytea,
                SET (autovacuum_vacuum_scale_factor = 0.005,
                autovacuum_vacuum_threshold = 2000, vacuum_index_cleanup = on)"""
        index = f"""
            CREATE INDEX IF NOT EXISTS {BY_DUE} ON {tables.rows} (due_index, due, key)
                WHERE due_index IS NOT NULL"""
        # Both lock the table even if they have nothing to do, so they are tried only if needed.
        # They still need IF NOT EXISTS: to_regclass may answer from a cache that is out of date.
        if_needed = "DO $do$ BEGIN IF to_regclass($name${}$name$) IS NULL THEN {}; END IF; END $do$"
        # Each step is a transaction in one message. On a big table the server thus finishes the
        # index after we have stopped waiting, and readers go on meanwhile.
        start = [
            "SET TRANSACTION ISOLATION LEVEL READ COMMITTED",
            "SET LOCAL client_min_messages = warning",
            "SET LOCAL statement_timeout = 0",
            f"SET LOCAL lock_timeout = '{_STALL}s'",
            *self.before_creating,
        ]
        by_due = tables.name("rows_by_due")
        for step in (
            [*tables.creations(), columns],
            [if_needed.format(by_due, index), procedure.definition(tables, DEADLINE)],
        ):
            session.execute(";".join([*start, *step]))

    def has_table(self, session: Session, tables: Tables, short: str) -> bool:
        statement = f"SELECT to_regclass($name${tables.name(short)}$name$) IS NOT NULL"
        return bool(session.fetch(statement)[0][0])


class _MySQL(Dialect):
    drivers = ("pymysql", "mysqldb")
    writer = MySQLWriter
    now = "TIMESTAMPDIFF(MICROSECOND, '1970-01-01', UTC_TIMESTAMP(6))"
    on_connect = (
        # Repeatable read locks the gaps between rows, where others write.
        "SET SESSION TRANSACTION ISOLATION LEVEL READ COMMITTED",
        f"SET SESSION innodb_lock_wait_timeout = {DEADLINE}, lock_wait_timeout = {DEADLINE},"
        f" net_read_timeout = {_STALL}, net_write_timeout = {_STALL},"
        " sql_mode = CONCAT(@@sql_mode, ',STRICT_ALL_TABLES')",
    )
    # MySQL has no timeout for idle transactions, so the one for idle sessions stands in.
    begin = (f"SET SESSION wait_timeout = {_STALL}", "BEGIN")
    begin_snapshot = ("SET TRANSACTION ISOLATION LEVEL REPEATABLE READ", *begin)
    begin_borrowed = ("SET TRANSACTION ISOLATION LEVEL READ COMMITTED", "BEGIN")
    after_transaction = ("SET SESSION wait_timeout = DEFAULT",)
    by_key = MySQLWriter.by_key
    by_due = f"FORCE INDEX ({BY_DUE})"

    def connect_args(self, url: URL) -> dict[str, Any]:
        return {
            "connect_timeout": _STALL,
            "read_timeout": DEADLINE,
            "write_timeout": DEADLINE,
            # Count the rows changed. SQLAlchemy asks for rows found, which hides a lost swap.
            "client_flag": 0,
        }

    def is_autocommit(self, driver_connection: Any) -> bool:
        return bool(driver_connection.get_autocommit())

    def is_missing(self, error: Any) -> bool:
        # A table, a column or an index.
        return error.args[:1] in ((1146,), (1054,), (1176,))

    def is_deadlock(self, error: Any) -> bool:
        # The others: a row, or one of our tables, is newer than the transaction's snapshot.
        return error.args[:1] in ((1213,), (1020,), (1412,))

    def create(self, session: Session, tables: Tables) -> None:
        for creation in tables.creations():
            session.execute(creation)
        try:
            if not self._has(session, tables, "rows", "terms"):
                session.execute(f"ALTER TABLE {tables.rows} ADD terms LONGBLOB")
        except Exception as error:
            if driver_error(error).args[:1] != (1060,):
                raise
        if self._has(session, tables, "rows", "due"):
            return
        try:
            # One statement, which others read and write through. Format 1 had shorter keys.
            session.execute(
                f"ALTER TABLE {tables.rows} MODIFY `key` VARBINARY({LONGEST_KEY}) NOT NULL,"
                f" ADD due_index VARBINARY({LONGEST_DUE_INDEX}), ADD due BIGINT,"
                f" ADD INDEX {BY_DUE} (due_index, due, `key`)"
            )
        except Exception as error:
            # Another process has just added the columns.
            if driver_error(error).args[:1] != (1060,):
                raise

    def has_table(self, session: Session, tables: Tables, short: str) -> bool:
        return self._has(session, tables, short, "scope")

    def past(self, due: int, key: bytes) -> tuple[str, list[Any]]:
        # It would not seek for a comparison of pairs.
        return "(due > %s OR due = %s AND `key` > %s)", [due, due, key]

    def unless_present(self, primary_key: str) -> str:
        return "ON DUPLICATE KEY UPDATE scope = scope"

    def _has(self, session: Session, tables: Tables, short: str, column: str) -> bool:
        statement = (
            "SELECT 1 FROM information_schema.columns WHERE table_schema = COALESCE(%s, DATABASE())"
            " AND table_name = %s AND column_name = %s"
        )
        return bool(session.fetch(statement, tables.schema, f"anchorbeat_{short}", column))


def _sqlstate(error: Any) -> str | None:
    return error.diag.sqlstate if hasattr(error, "diag") else None


DIALECTS: dict[str, Dialect] = {"sqlite": _SQLite(), "postgresql": _PostgreSQL()}
DIALECTS |= dict.fromkeys(MYSQL, _MySQL())


def dialect_of(name: str) -> Dialect:
    if name not in DIALECTS:
        raise InvalidSetting(
            f"The state cannot be kept in {name!r}. Set anchorbeat_store_url "
            "to a Redis server, or to a PostgreSQL, MySQL, MariaDB or SQLite database."
        )
    return DIALECTS[name]
