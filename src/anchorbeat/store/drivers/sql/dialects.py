"""What differs between the databases: tables, timeouts, clocks, transactions, errors, spelling."""

import re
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
    Dialect,
    Session,
)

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


def _prepare_sqlite(driver: Any) -> None:
    # Text that a person typed into a column of bytes need not be UTF-8.
    driver.text_factory = bytes


_SQLITE = Dialect(
    name="sqlite",
    drivers=["pysqlite"],
    connect_args={"timeout": DEADLINE},
    prepare=_prepare_sqlite,
    has_one_writer=True,
    bind=lambda statement, parameters: (statement.replace("%s", "?"), parameters),
    creations=[
        # Without row ids, rows are kept in the order of their keys, so there is one tree fewer.
        *_tables("BLOB", "BLOB", "WITHOUT ROWID"),
        f"ALTER TABLE {ROWS} ADD due_index BLOB",
        f"ALTER TABLE {ROWS} ADD due BIGINT",
        f"ALTER TABLE {ROWS} ADD terms BLOB",
        f"CREATE INDEX IF NOT EXISTS {SCHEMA}{_BY_DUE} ON anchorbeat_rows (due_index, due, `key`)"
        " WHERE due_index IS NOT NULL",
    ],
    has_table=f"SELECT 1 FROM {SCHEMA}sqlite_master WHERE name = '{{}}'",
    # IMMEDIATE waits for the write lock at the start. A transaction that has already read would
    # not wait for it later, but fail at once if another process is writing.
    begin=["BEGIN IMMEDIATE"],
    begin_borrowed=["BEGIN IMMEDIATE"],
    begin_snapshot=["BEGIN"],
    now="{local}",  # SQLite's own clock has only milliseconds.
    by_due=f"INDEXED BY {_BY_DUE}",
    missing="no such .*|.* no column .*",
)


def _prepare_postgresql(driver: Any) -> None:
    if hasattr(driver, "prepare_threshold"):  # psycopg 3.
        from psycopg import ClientCursor

        # This sends one message for each statement, as psycopg2 does. Nothing is prepared
        # behind a pooler's back, and the server's idle timer runs until the statement ends.
        driver.cursor_factory = ClientCursor
        # Or psycopg would still keep the last hundred statements, each with a batch of rows.
        driver.prepare_threshold = None


def _find_schema(session: Session, *, follows_set_path: bool) -> str:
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


def _names(path: str, user: str) -> list[str]:
    """Return the schemas of a PostgreSQL `search_path`."""
    parts = re.findall(r'"((?:[^"]|"")+)"|([^\s,"]+)', path)
    names = [quoted.replace('""', '"') or bare.lower() for quoted, bare in parts]
    return [user if name == "$user" else name for name in names]


# These are set for each transaction and not for the session, because a pooler may lend the session
# to other clients in between.
_TIMEOUTS = (
    f"SET LOCAL idle_in_transaction_session_timeout = '{STALL}s';"
    f"SET LOCAL tcp_user_timeout = '{STALL}s';"
    f"SET LOCAL statement_timeout = '{DEADLINE}s'"
)
# Each creation is one transaction in one message. On a big table the server thus finishes the
# index after we have stopped waiting, and readers go on meanwhile. The advisory lock is there
# because IF NOT EXISTS does not see a table that another transaction is still creating.
_BEFORE_CREATING = f"""
    SET TRANSACTION ISOLATION LEVEL READ COMMITTED; SET LOCAL client_min_messages = warning;
    SET LOCAL statement_timeout = 0; SET LOCAL lock_timeout = '{STALL}s';
    SELECT pg_advisory_xact_lock(hashtext('anchorbeat'))"""

_POSTGRESQL = Dialect(
    name="postgresql",
    drivers=["psycopg", "psycopg2"],
    connect_args={"connect_timeout": STALL},
    prepare=_prepare_postgresql,
    needs_watchdog=True,
    # ALTER TABLE and CREATE INDEX lock the table even if they have nothing to do, hence each IF.
    # They still need IF NOT EXISTS, as to_regclass may answer from a cache that is out of date.
    # Runs come and go quickly. With autovacuum's defaults, their dead rows would pile up at the
    # head of the index until they were a fifth of the table.
    creations=[
        f"""{_BEFORE_CREATING}; {";".join(_tables("bytea", "bytea", ""))};
        DO $do$ BEGIN IF NOT EXISTS (
            SELECT FROM pg_attribute WHERE attrelid = $name${ROWS}$name$::regclass
                AND attname = 'terms'
        ) THEN
            ALTER TABLE {ROWS} ADD IF NOT EXISTS due_index bytea, ADD IF NOT EXISTS due bigint,
                ADD IF NOT EXISTS terms bytea, SET (autovacuum_vacuum_scale_factor = 0.005,
                autovacuum_vacuum_threshold = 2000, vacuum_index_cleanup = on);
        END IF; END $do$""",
        f"""{_BEFORE_CREATING};
        DO $do$ BEGIN IF to_regclass($name${SCHEMA}{_BY_DUE}$name$) IS NULL THEN
            CREATE INDEX IF NOT EXISTS {_BY_DUE} ON {ROWS} (due_index, due, key)
                WHERE due_index IS NOT NULL;
        END IF; END $do$;
        {procedure.DEFINITION}""",
    ],
    find_schema=_find_schema,
    has_table=f"SELECT 1 WHERE to_regclass($name${SCHEMA}{{}}$name$) IS NOT NULL",
    begin=[f"BEGIN ISOLATION LEVEL READ COMMITTED;{_TIMEOUTS}"],
    begin_borrowed=[f"BEGIN ISOLATION LEVEL READ COMMITTED;{_TIMEOUTS}"],
    begin_snapshot=[f"BEGIN ISOLATION LEVEL REPEATABLE READ;{_TIMEOUTS}"],
    now="(extract(epoch FROM statement_timestamp()) * 1e6)::bigint",
    # After a bulk add, stale statistics make the planner think that few rows match, so it would
    # fetch and sort them all. The subquery hides the limit's value, and it then follows the index.
    limit="LIMIT (SELECT %s)",
    terms_contain="position(%s IN terms) > 0",
    # A table, a column, a function or a schema.
    missing="42P01|42703|42883|3F000",
    # A deadlock, or a serialization failure. The latter occurs only above READ COMMITTED.
    deadlock="40P01|40001",
)


def _bind_in_text(statement: str, parameters: Any) -> tuple[str, Any]:
    """Write the parameters into the statement, with bytes in hex.

    MySQL's drivers would send bytes as text in the connection's character set. Django 4.2 chooses
    `utf8`, which has no emoji, so the server would refuse or alter a name that has one.
    """
    literals = (
        f"X'{each.hex()}'" if isinstance(each, bytes) else "NULL" if each is None else int(each)
        for each in parameters
    )
    return statement % tuple(literals), ()


# A client that freezes in a transaction must not keep its locks. MySQL has no timeout for that, so
# the one for idle sessions is shortened for the length of each transaction.
_BEGIN_BRIEFLY = [f"SET SESSION wait_timeout = {STALL}", "BEGIN"]

_MYSQL = Dialect(
    name="mysql",
    drivers=["pymysql", "mysqldb"],
    connect_args={"connect_timeout": STALL, "read_timeout": DEADLINE, "write_timeout": DEADLINE},
    on_connect=[
        # The default, REPEATABLE READ, also locks the gaps between rows, and so blocks inserts.
        "SET SESSION TRANSACTION ISOLATION LEVEL READ COMMITTED",
        f"SET SESSION innodb_lock_wait_timeout = {DEADLINE}, lock_wait_timeout = {DEADLINE},"
        f" net_read_timeout = {STALL}, net_write_timeout = {STALL},"
        " sql_mode = CONCAT(@@sql_mode, ',STRICT_ALL_TABLES')",
    ],
    bind=_bind_in_text,
    quote="`",
    creations=[
        *_tables("VARBINARY({})", "LONGBLOB", "ENGINE = InnoDB"),
        # Others can read and write during this statement. Format 1 had shorter keys.
        f"ALTER TABLE {ROWS} MODIFY `key` VARBINARY({LONGEST_KEY}) NOT NULL,"
        f" ADD due_index VARBINARY({12 + LONGEST_INDEX}), ADD due BIGINT,"
        f" ADD INDEX {_BY_DUE} (due_index, due, `key`)",
        f"ALTER TABLE {ROWS} ADD terms LONGBLOB",
    ],
    has_table=(
        "SELECT 1 FROM information_schema.tables WHERE table_name = '{}'"
        f" AND '{SCHEMA}' IN (CONCAT('`', table_schema, '`.'),"
        " IF(table_schema = DATABASE(), '', NULL))"
    ),
    begin=_BEGIN_BRIEFLY,
    begin_snapshot=["SET TRANSACTION ISOLATION LEVEL REPEATABLE READ", *_BEGIN_BRIEFLY],
    begin_borrowed=["SET TRANSACTION ISOLATION LEVEL READ COMMITTED", "BEGIN"],
    after_transaction=["SET SESSION wait_timeout = DEFAULT"],
    now="TIMESTAMPDIFF(MICROSECOND, '1970-01-01', UTC_TIMESTAMP(6))",
    by_key="FORCE INDEX (PRIMARY)",
    by_due=f"FORCE INDEX ({_BY_DUE})",
    # MySQL would not use the index for a comparison of pairs.
    past="(due > {due:d} OR due = {due:d} AND `key` > %s)",
    keep="ON DUPLICATE KEY UPDATE scope = scope",
    replace=(
        "ON DUPLICATE KEY UPDATE"
        " value = VALUES(value), due_index = VALUES(due_index), due = VALUES(due),"
        " terms = VALUES(terms)"
    ),
    delete="DELETE r",
    skip_locked="FOR UPDATE SKIP LOCKED",
    rows_at_once=5000,
    # A table, a column or an index.
    missing="1146|1054|1176",
    # 1213 is a deadlock. 1020 and 1412 say that a row, or one of our tables, is newer than the
    # transaction's snapshot.
    deadlock="1213|1020|1412",
)

DIALECTS = {"sqlite": _SQLITE, "postgresql": _POSTGRESQL, "mysql": _MYSQL, "mariadb": _MYSQL}


def dialect_of(name: str) -> Dialect:
    if name not in DIALECTS:
        raise InvalidSetting(
            f"The state cannot be kept in {name!r}. Set anchorbeat_store_url "
            "to a Redis server, or to a PostgreSQL, MySQL, MariaDB or SQLite database."
        )
    return DIALECTS[name]
