"""What differs between the databases: tables, timeouts, clocks, transactions, errors, spelling."""

import re
import time
from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from typing import Any

from anchorbeat.errors import InvalidSetting
from anchorbeat.store.drivers.base import LONGEST_INDEX, LONGEST_KEY
from anchorbeat.store.drivers.sql import procedure
from anchorbeat.store.drivers.sql.session import (
    COUNTS,
    DEADLINE,
    LONGEST_SCOPE,
    ROWS,
    SCHEMA,
    STALL,
    Session,
    driver_error,
)
from anchorbeat.store.drivers.sql.writers import MySQLWriter, SQLiteWriter, Writer

_BY_DUE = "anchorbeat_rows_by_due"


def _tables(short: str, long: str, ending: str) -> list[str]:
    """Return how to create the tables, given the types for bytes. `short` may take a length.

    The rows' table starts as format 1 had it. Each dialect then adds the later columns, so a new
    database and an old one go through the same steps.
    """
    owner = f"scope {short.format(LONGEST_SCOPE)} NOT NULL, name {short.format(200)} NOT NULL"
    return [
        f"CREATE TABLE IF NOT EXISTS {COUNTS} ({owner}, slot BIGINT NOT NULL,"
        f" total BIGINT NOT NULL, PRIMARY KEY (scope, name, slot)) {ending}",
        f"CREATE TABLE IF NOT EXISTS {ROWS} ({owner}, `key` {short.format(LONGEST_KEY)} NOT NULL,"
        f" value {long} NOT NULL, PRIMARY KEY (scope, name, `key`)) {ending}",
    ]


class Dialect(ABC):
    # The drivers whose timeouts and errors we know, by SQLAlchemy's names for them.
    drivers: Sequence[str]
    writer: type[Writer]
    # The database's clock, in microseconds.
    now: str
    # Statements that create whatever is missing, while other processes do the same.
    creations: Sequence[str]
    # A query that has a row if the table that is named in place of {} exists.
    has_table: str
    # What the driver is given for a new connection of ours.
    connect_args: Mapping[str, Any]
    # Statements to run on a new connection, and around a transaction.
    on_connect: Sequence[str] = ()
    begin: Sequence[str]
    begin_snapshot: Sequence[str]
    # As `begin`, but leaving nothing set on a connection that is the app's.
    begin_borrowed: Sequence[str]
    after_transaction: Sequence[str] = ()
    # Whether the driver has no timeout of its own for a connection that is established.
    needs_watchdog = False
    has_one_writer = False
    # Clauses that keep a planner on the index, whatever its statistics say.
    by_key = by_due = ""
    limit = "LIMIT %s"
    terms_contain = "instr(terms, %s) > 0"

    @abstractmethod
    def spell(self, statement: str, parameters: Any, schema: str) -> tuple[str, Any]:
        """Return a statement and its parameters as the driver takes them."""

    @abstractmethod
    def is_autocommit(self, driver: Any) -> bool:
        """Tell whether the next statement would commit by itself."""

    @abstractmethod
    def is_missing(self, error: Any) -> bool:
        """Tell whether a statement needs something that `create` makes."""

    def is_deadlock(self, error: Any) -> bool:
        """Tell whether the server rolled a transaction back for the sake of another."""
        return False

    def create(self, session: Session) -> None:
        for statement in self.creations:
            try:
                session.fetch(statement)
            except Exception as error:
                # SQLite and MySQL cannot add a column "if not exists". 1060 is MySQL's refusal.
                cause = driver_error(error)
                if cause.args[:1] != (1060,) and "duplicate column" not in str(cause):
                    raise

    def find_schema(self, session: Session, *, follows_set_path: bool) -> str:
        """Return the schema of our tables when the settings name none, or "" for the default."""
        return ""

    def prepare(self, driver: Any) -> None:  # noqa: B027 - optional
        """Adjust a new connection of ours."""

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
    # IMMEDIATE waits for the write lock at the start. A transaction that has already read would
    # not wait for it later, but fail at once if another process is writing.
    begin = begin_borrowed = ("BEGIN IMMEDIATE",)
    has_one_writer = True
    begin_snapshot = ("BEGIN",)
    by_due = f"INDEXED BY {_BY_DUE}"
    connect_args = {"timeout": DEADLINE}  # noqa: RUF012
    has_table = f"SELECT 1 FROM {SCHEMA}sqlite_master WHERE name = '{{}}'"
    creations = (
        # Without row ids, rows are kept in the order of their keys, so there is one tree fewer.
        *_tables("BLOB", "BLOB", "WITHOUT ROWID"),
        *(
            f"ALTER TABLE {ROWS} ADD {each}"
            for each in ("due_index BLOB", "due BIGINT", "terms BLOB")
        ),
        f"CREATE INDEX IF NOT EXISTS {SCHEMA}{_BY_DUE} ON anchorbeat_rows (due_index, due, `key`)"
        " WHERE due_index IS NOT NULL",
    )

    def spell(self, statement: str, parameters: Any, schema: str) -> tuple[str, Any]:
        # SQLite's own clock has only milliseconds.
        statement = statement.replace("%s", "?").replace(self.now, str(time.time_ns() // 1000))
        return _in_schema(statement, schema, '"'), parameters

    def is_autocommit(self, driver: Any) -> bool:
        mode = getattr(driver, "autocommit", None)
        begins_itself = mode is not True and driver.isolation_level is not None
        return not (begins_itself or driver.in_transaction)

    def is_missing(self, error: Any) -> bool:
        return any(words in str(error) for words in ("no such ", "no column"))

    def prepare(self, driver: Any) -> None:
        # Text that a person typed into a column of bytes need not be UTF-8.
        driver.text_factory = bytes


class _PostgreSQL(Dialect):
    drivers = ("psycopg", "psycopg2")
    writer = procedure.PostgreSQLWriter
    now = "(extract(epoch FROM statement_timestamp()) * 1e6)::bigint"
    # These are set for each transaction and not for the session, because a pooler may lend the
    # session to other clients in between.
    _timeouts = (
        f"SET LOCAL idle_in_transaction_session_timeout = '{STALL}s';"
        f"SET LOCAL tcp_user_timeout = '{STALL}s';"
        f"SET LOCAL statement_timeout = '{DEADLINE}s'"
    )
    begin = begin_borrowed = (f"BEGIN ISOLATION LEVEL READ COMMITTED;{_timeouts}",)
    begin_snapshot = (f"BEGIN ISOLATION LEVEL REPEATABLE READ;{_timeouts}",)
    needs_watchdog = True
    # After a bulk add, stale statistics make the planner think that few rows match, so it would
    # fetch and sort them all. The subquery hides the limit's value, and it then follows the index.
    limit = "LIMIT (SELECT %s)"
    terms_contain = "position(%s IN terms) > 0"
    connect_args = {"connect_timeout": STALL}  # noqa: RUF012
    has_table = f"SELECT 1 WHERE to_regclass($name${SCHEMA}{{}}$name$) IS NOT NULL"
    # Each creation is one transaction in one message. On a big table the server thus finishes the
    # index after we have stopped waiting, and readers go on meanwhile. The advisory lock is there
    # because IF NOT EXISTS does not see a table that another transaction is still creating.
    _before_creating = f"""
        SET TRANSACTION ISOLATION LEVEL READ COMMITTED; SET LOCAL client_min_messages = warning;
        SET LOCAL statement_timeout = 0; SET LOCAL lock_timeout = '{STALL}s';
        SELECT pg_advisory_xact_lock(hashtext('anchorbeat'))"""
    # ALTER TABLE and CREATE INDEX lock the table even if they have nothing to do, hence each IF.
    # They still need IF NOT EXISTS, as to_regclass may answer from a cache that is out of date.
    # Runs come and go quickly. With autovacuum's defaults, their dead rows would pile up at the
    # head of the index until they were a fifth of the table.
    creations = (
        f"""{_before_creating}; {";".join(_tables("bytea", "bytea", ""))};
        DO $do$ BEGIN IF NOT EXISTS (
            SELECT FROM pg_attribute WHERE attrelid = $name${ROWS}$name$::regclass
                AND attname = 'terms'
        ) THEN
            ALTER TABLE {ROWS} ADD IF NOT EXISTS due_index bytea, ADD IF NOT EXISTS due bigint,
                ADD IF NOT EXISTS terms bytea, SET (autovacuum_vacuum_scale_factor = 0.005,
                autovacuum_vacuum_threshold = 2000, vacuum_index_cleanup = on);
        END IF; END $do$""",
        f"""{_before_creating};
        DO $do$ BEGIN IF to_regclass($name${SCHEMA}{_BY_DUE}$name$) IS NULL THEN
            CREATE INDEX IF NOT EXISTS {_BY_DUE} ON {ROWS} (due_index, due, key)
                WHERE due_index IS NOT NULL;
        END IF; END $do$;
        {procedure.DEFINITION}""",
    )

    def spell(self, statement: str, parameters: Any, schema: str) -> tuple[str, Any]:
        schema = schema.replace("%", "%%") if parameters else schema
        return _in_schema(statement.replace("`", ""), schema, '"'), parameters

    def is_autocommit(self, driver: Any) -> bool:
        return bool(driver.autocommit)

    def is_missing(self, error: Any) -> bool:
        # A table, a column, a function or a schema.
        return _sqlstate(error) in ("42P01", "42703", "42883", "3F000")

    def is_deadlock(self, error: Any) -> bool:
        # A deadlock, or a serialization failure. The latter occurs only above READ COMMITTED.
        return _sqlstate(error) in ("40P01", "40001")

    def find_schema(self, session: Session, *, follows_set_path: bool) -> str:
        """Return the schema that has the tables, or else the one in which to create them.

        Statements always name it, because a connection's `search_path` cannot be relied on:
        django-tenants changes it for each request, and a pooler passes it on to the next client.
        """
        [[process, user, current, configured]] = session.fetch(
            "SELECT pg_backend_pid(), current_user::text, setting, reset_val"
            " FROM pg_settings WHERE name = 'search_path'"
        )
        schemas = session.fetch(
            "SELECT nspname::text, to_regclass(quote_ident(nspname) || '.anchorbeat_rows')"
            " IS NOT NULL FROM pg_namespace"
            " WHERE has_schema_privilege(oid, 'USAGE') AND nspname !~ '^pg_' ORDER BY 1"
        )
        has_tables = dict(map(tuple, schemas))
        # A pooler such as PgBouncer gives a new client a made-up process id, which gives it away.
        is_pooled = process != session.driver.info.backend_pid
        # The configured path is that of the role, the database or the connection's options.
        path = _names(current if follows_set_path and not is_pooled else configured, user)
        # Behind a pooler, format 1 made its tables on whatever path the connection had.
        elsewhere = [*_names(current, user), *has_tables] if is_pooled else []
        found = [name for name in path + elsewhere if has_tables.get(name)]
        return [*found, *(name for name in path if name in has_tables), *path, "public"][0]

    def prepare(self, driver: Any) -> None:
        if hasattr(driver, "prepare_threshold"):  # psycopg 3.
            from psycopg import ClientCursor

            # This sends one message for each statement, as psycopg2 does. Nothing is prepared
            # behind a pooler's back, and the server's idle timer runs until the statement ends.
            driver.cursor_factory = ClientCursor
            # Or psycopg would still keep the last hundred statements, each with a batch of rows.
            driver.prepare_threshold = None


class _MySQL(Dialect):
    drivers = ("pymysql", "mysqldb")
    writer = MySQLWriter
    now = "TIMESTAMPDIFF(MICROSECOND, '1970-01-01', UTC_TIMESTAMP(6))"
    on_connect = (
        # The default, REPEATABLE READ, also locks the gaps between rows, and so blocks inserts.
        "SET SESSION TRANSACTION ISOLATION LEVEL READ COMMITTED",
        f"SET SESSION innodb_lock_wait_timeout = {DEADLINE}, lock_wait_timeout = {DEADLINE},"
        f" net_read_timeout = {STALL}, net_write_timeout = {STALL},"
        " sql_mode = CONCAT(@@sql_mode, ',STRICT_ALL_TABLES')",
    )
    # A client that freezes in a transaction must not keep its locks. MySQL has no timeout for that,
    # so the one for idle sessions is shortened for the length of each transaction.
    begin = (f"SET SESSION wait_timeout = {STALL}", "BEGIN")
    begin_snapshot = ("SET TRANSACTION ISOLATION LEVEL REPEATABLE READ", *begin)
    begin_borrowed = ("SET TRANSACTION ISOLATION LEVEL READ COMMITTED", "BEGIN")
    after_transaction = ("SET SESSION wait_timeout = DEFAULT",)
    by_key = MySQLWriter.by_key
    by_due = f"FORCE INDEX ({_BY_DUE})"
    connect_args = {  # noqa: RUF012
        "connect_timeout": STALL,
        "read_timeout": DEADLINE,
        "write_timeout": DEADLINE,
    }
    has_table = (
        "SELECT 1 FROM information_schema.tables WHERE table_name = '{}'"
        f" AND '{SCHEMA}' IN (CONCAT('`', table_schema, '`.'),"
        " IF(table_schema = DATABASE(), '', NULL))"
    )
    creations = (
        *_tables("VARBINARY({})", "LONGBLOB", "ENGINE = InnoDB"),
        # Others can read and write during this statement. Format 1 had shorter keys.
        f"ALTER TABLE {ROWS} MODIFY `key` VARBINARY({LONGEST_KEY}) NOT NULL,"
        f" ADD due_index VARBINARY({12 + LONGEST_INDEX}), ADD due BIGINT,"
        f" ADD INDEX {_BY_DUE} (due_index, due, `key`)",
        f"ALTER TABLE {ROWS} ADD terms LONGBLOB",
    )

    def spell(self, statement: str, parameters: Any, schema: str) -> tuple[str, Any]:
        """Write the parameters into the statement, with bytes in hex.

        The drivers would send bytes as text in the connection's character set. Django 4.2 chooses
        `utf8`, which has no emoji, so the server would refuse or alter a name that has one.
        """
        literals = (
            f"X'{each.hex()}'" if isinstance(each, bytes) else "NULL" if each is None else int(each)
            for each in parameters
        )
        return _in_schema(statement % tuple(literals), schema, "`"), ()

    def is_autocommit(self, driver: Any) -> bool:
        return bool(driver.get_autocommit())

    def is_missing(self, error: Any) -> bool:
        # A table, a column or an index.
        return error.args[:1] in ((1146,), (1054,), (1176,))

    def is_deadlock(self, error: Any) -> bool:
        # 1213 is a deadlock. 1020 and 1412 say that a row, or one of our tables, is newer than the
        # transaction's snapshot.
        return error.args[:1] in ((1213,), (1020,), (1412,))

    def past(self, due: int, key: bytes) -> tuple[str, list[Any]]:
        # MySQL would not use the index for a comparison of pairs.
        return "(due > %s OR due = %s AND `key` > %s)", [due, due, key]

    def unless_present(self, primary_key: str) -> str:
        return "ON DUPLICATE KEY UPDATE scope = scope"


def _in_schema(statement: str, schema: str, quote: str) -> str:
    return statement.replace(
        SCHEMA, schema and f"{quote}{schema.replace(quote, 2 * quote)}{quote}."
    )


def _names(path: str, user: str) -> list[str]:
    """Return the schemas of a PostgreSQL `search_path`."""
    parts = re.findall(r'"((?:[^"]|"")+)"|([^\s,"]+)', path)
    names = [quoted.replace('""', '"') or bare.lower() for quoted, bare in parts]
    return [user if name == "$user" else name for name in names]


def _sqlstate(error: Any) -> str | None:
    return error.diag.sqlstate if hasattr(error, "diag") else None


DIALECTS: dict[str, Dialect] = {"sqlite": _SQLite(), "postgresql": _PostgreSQL()}
DIALECTS |= dict.fromkeys(["mysql", "mariadb"], _MySQL())


def dialect_of(name: str) -> Dialect:
    if name not in DIALECTS:
        raise InvalidSetting(
            f"The state cannot be kept in {name!r}. Set anchorbeat_store_url "
            "to a Redis server, or to a PostgreSQL, MySQL, MariaDB or SQLite database."
        )
    return DIALECTS[name]
