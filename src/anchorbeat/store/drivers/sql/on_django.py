"""The store in one of Django's DATABASES, on the app's connection or on new ones like it."""

import asyncio
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from typing import Any

from django.db import Error, connections

from anchorbeat.store.drivers.sql.borrowed import BorrowedDatabase, BorrowedSession
from anchorbeat.store.drivers.sql.database import OwnDatabase, Resolve, sqlite_file
from anchorbeat.store.drivers.sql.dialects import dialect_of
from anchorbeat.store.drivers.sql.session import COUNTS, ROWS, send
from anchorbeat.store.drivers.sql.writers import INSERT, ONE_ROW


def own_database(alias: str, resolve: Resolve) -> OwnDatabase:
    """Return the database on connections that Django makes for us, with our timeouts."""
    django, dialect = connections[alias], dialect_of(connections[alias].vendor)
    given = django.settings_dict
    changes: dict[str, Any] = {"AUTOCOMMIT": True}
    if django.vendor == "sqlite":
        changes["NAME"] = sqlite_file(str(given["NAME"]), resolve, is_uri=True)
    # A connection from Django's pool would have to go back to it.
    options = {name: value for name, value in given["OPTIONS"].items() if name != "pool"}
    changes["OPTIONS"] = {**options, **dialect.connect_args}
    port = f":{given['PORT']}" if given["PORT"] else ""
    location = f"{django.vendor}://{given['HOST']}{port}/{(given | changes)['NAME']}"
    connect = partial(_connect, lambda: type(django)(given | changes, alias))
    return OwnDatabase(dialect, location, [given["PASSWORD"]], connect)


def _connect(new_wrapper: Callable[[], Any], watch: Callable[[Any], None]) -> Any:
    """Have the project's own ENGINE connect, which may fetch a fresh password each time."""
    wrapper = new_wrapper()
    get_new_connection = wrapper.get_new_connection

    def watched(params: dict[str, Any]) -> Any:
        watch(driver := get_new_connection(params))
        return driver

    wrapper.get_new_connection = watched
    # Django refuses to connect while an event loop runs, lest coroutines share the connection. Ours
    # is lent to one caller at a time, and `Schedule` may be called from a coroutine.
    loop = asyncio._get_running_loop()
    asyncio._set_running_loop(None)
    try:
        wrapper.connect()
    finally:
        asyncio._set_running_loop(loop)
    return wrapper.connection


class _DjangoSession(BorrowedSession):
    def _send(self, statement: str, parameters: Any) -> Sequence[Any]:
        if self.connection.vendor == "sqlite":
            statement = statement.replace("?", "%s")  # Django has one spelling for every driver.
        return send(self.connection, statement, parameters)

    def _forbid_commit(self) -> None:
        if self.connection.in_atomic_block:
            self.connection.set_rollback(True)


class DjangoDatabase(BorrowedDatabase):
    """Looks its alias up at each call: threads have a connection each, and tests another name."""

    _errors = (Error, TimeoutError)

    def __init__(self, alias: str) -> None:
        dialect, own = dialect_of(connections[alias].vendor), partial(own_database, alias, Path)
        super().__init__(dialect, f"django://{alias}", secrets=(), own=own)
        self._alias = alias
        self._schemas: dict[str, str] = {}

    def clear(self) -> None:
        """Delete every namespace's state."""
        if "anchorbeat_rows" in connections[self._alias].introspection.table_names():
            self.fetch(f"DELETE FROM {ROWS}")
            self.fetch(f"DELETE FROM {COUNTS}")

    def restore(self, row: Sequence[Any]) -> None:
        """Write a row from a dump, given all its columns. Its table will be counted afresh."""
        self.fetch(f"{INSERT} {ONE_ROW} {self.dialect.replace}", *row)
        self.fetch(f"DELETE FROM {COUNTS} WHERE scope = %s AND name = %s AND slot = 0", *row[:2])

    def _borrow(self) -> BorrowedSession:
        django = connections[self._alias]
        is_open = not django.get_autocommit()  # This connects, if need be.
        session = _DjangoSession(self.dialect, django.connection, is_open, connection=django)
        name = django.settings_dict["NAME"]
        if name not in self._schemas:
            self._schemas[name] = self.dialect.find_schema(session, follows_set_path=False)
        session.schema = self._schemas[name]
        return session
