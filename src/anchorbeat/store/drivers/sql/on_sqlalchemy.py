"""The store on connections that SQLAlchemy makes: new ones from a URL, or the app's `Session`."""

import os
import re
from collections.abc import Callable, Sequence
from contextlib import suppress
from contextvars import ContextVar
from functools import cache
from typing import Any

from sqlalchemy import create_engine, event
from sqlalchemy.engine import URL, Connection, make_url
from sqlalchemy.exc import ArgumentError, DBAPIError, NoSuchModuleError
from sqlalchemy.pool import NullPool

from anchorbeat.errors import AnchorbeatError, InvalidSetting, shown
from anchorbeat.store.drivers.base import Store
from anchorbeat.store.drivers.sql.borrowed import BorrowedDatabase, BorrowedSession
from anchorbeat.store.drivers.sql.database import OwnDatabase, Resolve, sqlite_file
from anchorbeat.store.drivers.sql.dialects import DIALECTS, dialect_of
from anchorbeat.store.drivers.sql.store import SqlStore

_DRIVER_PACKAGES = {"MySQLdb": "mysqlclient", "psycopg": "'psycopg[binary]'"}
# While a thread connects: the function that puts its new connection under the watchdog.
_watch: ContextVar[Callable[[Any], None]] = ContextVar("watch")


def of_backend(conf: Any, text: str | None, callback: Any, resolve: Resolve) -> OwnDatabase:
    """Read the settings of Celery's `db+` backend. Building that would create its tables."""
    url = _parse(text or conf.get("database_url"))
    dialect, options = dialect_of(url.get_backend_name()), conf.get("database_engine_options") or {}
    if dialect.has_one_writer and url.query.get("mode") != "memory":
        url = url.set(database=sqlite_file(url.database or "", resolve, is_uri="uri" in url.query))
    engine = _create_engine(url, options)
    # The user's engine callback may use the network, which merely opening a store must not. So it
    # is called before the first connection.
    configure = cache(lambda: callback and callback(engine))

    def connect(watch: Callable[[Any], None]) -> Any:
        _watch.set(watch)
        configure()
        pooled = engine.raw_connection()
        # SQLAlchemy must forget the connection. Otherwise a forked child's copy of its pool would
        # roll back and close the parent's connection when it is garbage collected.
        pooled.detach()
        return pooled.dbapi_connection

    given = {**url.query, **options.get("connect_args", {})}
    secrets = [url.password, *(value for name, value in given.items() if "passw" in name)]
    host = url.host or given.get("host") or given.get("unix_socket") or ""
    port = f":{url.port}" if url.port else ""
    location = f"{url.get_backend_name()}://{host}{port}/{url.database or ''}"
    schema = (conf.get("database_table_schemas") or {}).get("task")
    schema = (engine.get_execution_options().get("schema_translate_map") or {}).get(schema, schema)
    # Only the engine callback can have set a `search_path` on a connection that is ours alone.
    return OwnDatabase(dialect, location, secrets, connect, schema or "", follows_set_path=True)


def of_folder(url: str | None, resolve: Resolve) -> OwnDatabase:
    """Celery's `file://` backend, whose cleanup deletes only files with names of its own."""
    if not (folder := re.sub(r"^(file://)?(localhost(?=/))?", "", url or "")):
        raise InvalidSetting("A file:// store needs a folder, such as file:///var/lib/celery.")
    file = URL.create("sqlite", database=os.path.join(folder, "anchorbeat.sqlite3"))
    return of_backend({"database_url": file}, None, None, resolve)


def _parse(text: Any) -> URL:
    url = None
    with suppress(ArgumentError, ValueError):
        url = make_url(text)
    # A bare @ in the password would put the rest of it in the host or the database's name.
    if url is None or "@" in (url.host or "") or re.search(r"://[^:/]*:[^@]*@[^=]*@", str(text)):
        raise InvalidSetting(
            "The database URL cannot be read. Write postgresql://user:password@host:5432/name, "
            "and percent-encode any of / ? # @ in the password."
        )
    return url.set(drivername=re.sub(r"^postgres\b", "postgresql", url.drivername))


def _create_engine(url: URL, given: dict[str, Any]) -> Any:
    kind, _, driver = url.drivername.partition("+")
    dialect = dialect_of(kind)
    if driver and driver not in dialect.drivers:
        raise InvalidSetting(
            f"The store cannot use the driver {driver!r}. Set anchorbeat_store_url to the same "
            f"database, with a URL that starts with {kind}+{dialect.drivers[0]}://"
        )
    options = {n: value for n, value in given.items() if "pool" not in n and n != "max_overflow"}
    options |= {"poolclass": NullPool, "isolation_level": "AUTOCOMMIT"}
    options["connect_args"] = {**given.get("connect_args", {}), **dialect.connect_args}
    if dialect.has_one_writer:  # A connection passes from one of our threads to another.
        options["connect_args"]["check_same_thread"] = False
    try:
        engine = create_engine(url, **options)
    except ModuleNotFoundError as error:
        package = _DRIVER_PACKAGES.get(str(error.name), error.name)
        raise InvalidSetting(f"The store needs a driver. Run: pip install {package}") from None
    except NoSuchModuleError:
        raise InvalidSetting(
            f"This SQLAlchemy does not know the driver {driver!r}. Run: pip install 'sqlalchemy>=2'"
        ) from None
    # SQLAlchemy asks a new connection some questions of its own before it hands it over.
    event.listen(engine, "connect", lambda driver, _: _watch.get()(driver), insert=True)
    return engine


def on_sqlalchemy(store: Store, session: Any) -> SqlStore:
    """Return a store's state as a session sees it. Like any statement, a call begins a transaction.

    The app commits that transaction, unless the connection's isolation level is AUTOCOMMIT.
    """
    from sqlalchemy import orm  # It is slow to import, and only `using()` needs it.

    if not isinstance(session, orm.Session | orm.scoped_session | Connection):
        raise TypeError(
            f"Expected an SQLAlchemy Session or Connection, not {shown(type(session).__name__)}. "
            "With an async one, commit first and then await the call without using(), as in "
            "schedule.aadd(...)."
        )
    if not (isinstance(store, SqlStore) and isinstance(store.database, OwnDatabase)):
        raise _elsewhere(store.location)
    return SqlStore(_SqlAlchemyDatabase(store.database, session), store.scope)


class _SqlAlchemySession(BorrowedSession):
    def _send(self, statement: str, parameters: Any) -> Sequence[Any]:
        options = {"no_parameters": not parameters}
        result = self.connection.exec_driver_sql(statement, parameters or None, options)
        return result.all() if result.returns_rows else []

    def _forbid_commit(self) -> None:
        self.connection.invalidate()


class _SqlAlchemyDatabase(BorrowedDatabase):
    _errors = (DBAPIError, TimeoutError)

    def __init__(self, own: OwnDatabase, session: Any) -> None:
        super().__init__(own.dialect, own.location, own.secrets, lambda: own)
        self._session = session

    def _borrow(self) -> BorrowedSession:
        session, own = self._session, self.own()
        connection = session if isinstance(session, Connection) else session.connection()
        if DIALECTS.get(connection.dialect.name) is not self.dialect:
            raise _elsewhere(self.location)
        if connection.dialect.driver not in self.dialect.drivers:
            raise InvalidSetting(
                f"The store cannot use a session with the driver {connection.dialect.driver!r}. "
                f"Use {' or '.join(self.dialect.drivers)}."
            )
        if not connection.in_transaction():
            connection.begin()
        driver = connection.connection.dbapi_connection
        is_open = not _is_autocommit(driver)
        schema = own.schema or own.run(lambda connected: connected.schema)
        borrowed = _SqlAlchemySession(self.dialect, driver, is_open, schema, connection)
        # In SQLite, missing tables are created through the session. If it has another file open,
        # that would silently start a second schedule, so the files are compared first.
        if self.dialect.has_one_writer:
            file = os.fsdecode(borrowed.fetch("PRAGMA database_list")[0][2])
            ours = own.fetch("PRAGMA database_list")[0][2]
            if not (file and os.path.samefile(file, ours)):
                raise _elsewhere(self.location)
        return borrowed

    def _explain(self, error: BaseException) -> AnchorbeatError:
        # The tables have just been created, and yet the session does not see them.
        if self.dialect.is_missing(error):
            return _elsewhere(self.location)
        return super()._explain(error)


def _is_autocommit(driver: Any) -> bool:
    """Tell whether the next statement would commit by itself. Each driver has its own way."""
    if hasattr(driver, "get_autocommit"):  # MySQL's drivers.
        return bool(driver.get_autocommit())
    if not hasattr(driver, "in_transaction"):  # PostgreSQL's.
        return bool(driver.autocommit)
    mode = getattr(driver, "autocommit", None)  # SQLite's has this from Python 3.12 on.
    begins_itself = mode is not True and driver.isolation_level is not None
    return not (begins_itself or driver.in_transaction)


def _elsewhere(location: str) -> InvalidSetting:
    return InvalidSetting(
        f"The schedule is kept in {location}, which is not the session's database. "
        "Set anchorbeat_store_url to the database that the session uses."
    )
