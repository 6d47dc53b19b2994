"""Statements on a database, with deadlines, on connections that are ours alone."""

import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any, TypeVar

from sqlalchemy import URL, Connection, NullPool, create_engine, event
from sqlalchemy.exc import DBAPIError

from anchorbeat.errors import InvalidSetting
from anchorbeat.store.drivers.base import TIMEOUT
from anchorbeat.store.drivers.connections import Pools, unavailable
from anchorbeat.store.drivers.sql.dialects import DEADLINE, Dialect, dialect_of
from anchorbeat.store.drivers.sql.search_path import find_schema
from anchorbeat.store.drivers.sql.session import Conflict, Session, UndoneConflict
from anchorbeat.store.drivers.sql.tables import Tables
from anchorbeat.store.drivers.sql.watchdog import Watchdog

Result = TypeVar("Result")

_DRIVER_PACKAGES = {"MySQLdb": "mysqlclient", "psycopg": "'psycopg[binary]'"}


@dataclass(frozen=True, repr=False)
class Source:
    """How to reach a database."""

    url: URL
    engine_options: dict[str, Any] = field(default_factory=dict)
    engine_callback: Callable[[Any], object] | None = None
    schema: str | None = None
    on_connect: Sequence[str] = ()


class _OwnSession(Session):
    """One connection, on which each statement commits by itself unless in a `transaction`."""

    def __init__(self, connection: Connection, dialect: Dialect, watchdog: Watchdog | None) -> None:
        super().__init__(connection, dialect)
        self._watchdog = watchdog
        self.driver: Any = connection.connection.dbapi_connection
        # The statements that have, or may have, taken effect.
        self.answers = 0

    def fetch_once(self, statement: str, *parameters: Any) -> Sequence[Any]:
        # A server that has hung up leaves the socket readable. Let a harmless statement meet that.
        if self._watchdog and self._watchdog.is_readable():
            self.fetch("SELECT 1")
        self.answers += 1
        return self.fetch(statement, *parameters)

    @contextmanager
    def transaction(self, *, snapshot: bool = False) -> Iterator[None]:
        """After an error the session is closed, which rolls back without waiting for a reply."""
        self.execute_each(self._dialect.begin_snapshot if snapshot else self._dialect.begin)
        try:
            yield
        except Conflict as conflict:
            end = "COMMIT" if isinstance(conflict, UndoneConflict) else "ROLLBACK"
            self.execute_each([end, *self._dialect.after_transaction])
            raise
        self.execute_each(["COMMIT", *self._dialect.after_transaction])

    def close(self) -> None:
        if self._watchdog:
            self._watchdog.close()
        self.connection.invalidate()
        self.connection.close()
        self.driver.close()

    def _send(self, statement: str, parameters: Any) -> tuple[Sequence[Any], int]:
        if self._watchdog:
            self._watchdog.start(DEADLINE)
        try:
            result = super()._send(statement, parameters)
        finally:
            if self._watchdog:
                self._watchdog.stop()
        self.answers += 1
        return result


class Database:
    def __init__(self, source: Source) -> None:
        url = source.url
        self.dialect = dialect_of(url.get_backend_name())
        self._engine = _create_engine(source, self.dialect)
        schemas = self._engine.get_execution_options().get("schema_translate_map") or {}
        self.tables = Tables(schemas.get(source.schema, source.schema), self._engine.dialect)
        # Where the tables turned out to be, if the settings do not say.
        self.schema = ""
        self._source = source
        self._engine_callback = source.engine_callback
        self._pools = Pools(_OwnSession.close)

        given = {**url.query, **source.engine_options.get("connect_args", {})}
        self._secrets = [url.password, *(v for name, v in given.items() if "passw" in name)]
        host = url.host or given.get("host") or given.get("unix_socket") or ""
        port = f":{url.port}" if url.port else ""
        self.location = f"{url.get_backend_name()}://{host}{port}/{url.database or ''}"

    def run(self, work: Callable[[Session], Result]) -> Result:
        """Do some work on a connection. Create the tables if it turns out to need them."""
        started = time.monotonic()
        try:
            try:
                return self._outlast_deadlocks(work)
            except DBAPIError as error:
                if not self.dialect.is_missing(error.orig):
                    raise
            self.schema = ""
            self._outlast_deadlocks(lambda session: self.dialect.create(session, self.tables))
            return self._outlast_deadlocks(work)
        except Exception as error:  # Drivers and engine callbacks raise errors of their own.
            cause = getattr(error, "orig", None) or error
            if _is_disconnect(error) and time.monotonic() - started >= DEADLINE:
                cause = TimeoutError(f"no answer within {DEADLINE} s")
            failure = unavailable(self.location, cause, self._secrets)
        raise failure

    run_apart = run

    def close(self) -> None:
        self._pools.current().close()

    def _outlast_deadlocks(self, work: Callable[[Session], Result]) -> Result:
        """Repeat work that the server rolled back. InnoDB takes locks that no order avoids."""
        give_up = time.monotonic() + DEADLINE
        while True:
            try:
                return self._attempt(work)
            except DBAPIError as error:
                if not self.dialect.is_deadlock(error.orig) or time.monotonic() > give_up:
                    raise

    def _attempt(self, work: Callable[[Session], Result]) -> Result:
        pool = self._pools.current()
        session = pool.take()
        try:
            if session is not None:
                answers, started = session.answers, time.monotonic()
                try:
                    return work(self._with_schema(session))
                except DBAPIError as error:
                    # A connection that died while idle fails at once, on the first statement.
                    # That is a read, a BEGIN or a swap, and each of those is safe to repeat.
                    at_once = session.answers == answers and time.monotonic() - started < TIMEOUT
                    if not (at_once and _is_disconnect(error)):
                        raise
                pool.discard(session)
            session = self._connect()
            session.execute_each([*self._source.on_connect, *self.dialect.on_connect])
            return work(self._with_schema(session))
        except BaseException:
            if session is not None:
                pool.discard(session)
                session = None
            raise
        finally:
            pool.give(session)

    def _with_schema(self, session: _OwnSession) -> _OwnSession:
        if self.tables.is_schema_unknown:
            session.schema = self.schema = self.schema or find_schema(session, session.driver)
        return session

    def _connect(self) -> _OwnSession:
        if self._engine_callback:
            self._engine_callback(self._engine)
            self._engine_callback = None
        connection = self._engine.connect()
        # Or a forked child, as it exits, would roll back and hang up on its parent's connection.
        connection.detach()
        driver: Any = connection.connection.dbapi_connection
        # SQLAlchemy begins once on this connection, and a listener may make that a real BEGIN.
        connection.begin()
        driver.commit()
        if watchdog := connection.info.pop("watchdog", None):
            watchdog.stop()
        self.dialect.prepare(driver)
        return _OwnSession(connection, self.dialect, watchdog)


def _create_engine(source: Source, dialect: Dialect) -> Any:
    options = {
        name: value
        for name, value in source.engine_options.items()
        if "pool" not in name and name != "max_overflow"
    }
    options |= {"poolclass": NullPool, "isolation_level": "AUTOCOMMIT", "hide_parameters": True}
    kind, _, driver = source.url.drivername.partition("+")
    if driver and driver not in dialect.drivers:
        raise InvalidSetting(
            f"The store cannot use the driver {driver!r}. Set anchorbeat_store_url to the same "
            f"database, with a URL that starts with {kind}+{dialect.drivers[0]}://"
        )
    try:
        ours = dialect.connect_args(source.url)
        options["connect_args"] = options.get("connect_args", {}) | ours
        engine = create_engine(source.url, **options)
    except ModuleNotFoundError as error:
        package = _DRIVER_PACKAGES.get(str(error.name), error.name)
        raise InvalidSetting(f"The store needs a driver. Run: pip install {package}") from None

    if dialect.needs_watchdog:
        # SQLAlchemy asks a new connection some questions of its own before it hands it over.
        @event.listens_for(engine, "connect", insert=True)
        def on_connect(driver: Any, record: Any) -> None:
            record.info["watchdog"] = watchdog = Watchdog.of(driver.fileno())
            watchdog.start(DEADLINE)

    return engine


def _is_disconnect(error: Exception) -> bool:
    return isinstance(error, DBAPIError) and error.connection_invalidated
