"""The store on Django's own connections."""

from collections.abc import Sequence
from contextlib import AbstractContextManager, closing
from operator import methodcaller
from typing import Any

from django.db import Error, connections
from sqlalchemy import URL

from anchorbeat.store.drivers.sql import sources
from anchorbeat.store.drivers.sql.borrowed import BorrowedDatabase, BorrowedSession
from anchorbeat.store.drivers.sql.database import Database
from anchorbeat.store.drivers.sql.dialects import dialect_of
from anchorbeat.store.drivers.sql.search_path import find_schema
from anchorbeat.store.drivers.sql.tables import Tables


class _DjangoSession(BorrowedSession):
    def _send(self, statement: str, parameters: Any) -> tuple[Sequence[Any], int]:
        if self.connection.vendor == "sqlite":
            statement = statement.replace("?", "%s")  # Django has one spelling for every driver.
        with self.connection.cursor() as cursor:
            send = cursor.executemany if isinstance(parameters, list) else cursor.execute
            send(statement, parameters)
            return cursor.fetchall() if cursor.description else [], cursor.rowcount

    def _forbid_commit(self) -> None:
        if self.connection.in_atomic_block:
            self.connection.set_rollback(True)


class DjangoDatabase(BorrowedDatabase):
    """Looks its alias up at each call: threads have a connection each, and tests another name."""

    _errors = (Error,)

    def __init__(self, alias: str) -> None:
        self._alias = alias
        self.dialect = dialect_of(connections[alias].vendor)
        self.tables = _tables(connections[alias])
        self.location = f"django://{alias}"
        self._schemas: dict[str, str] = {}

    def _borrow(self) -> BorrowedSession:
        return _session(connections[self._alias])

    def _own(self) -> AbstractContextManager[Database]:
        # A connection that stayed open would keep the test runner from dropping its database.
        return closing(Database(sources.of_django(self._alias)))

    def _schema(self, session: Any, *, afresh: bool) -> str:
        name = session.connection.settings_dict["NAME"]
        if afresh or name not in self._schemas:
            self._schemas[name] = find_schema(session, session.connection.connection)
        return self._schemas[name]


def create_tables(connection: Any) -> None:
    """Create or upgrade the tables on a Django connection, in a migration with `atomic = False`."""
    session, tables = _session(connection), _tables(connection)
    if session.in_app_transaction:
        raise RuntimeError(
            "anchorbeat's tables cannot be created inside a transaction. "
            "Give the migration atomic = False."
        )
    if tables.is_schema_unknown:
        session.schema = find_schema(session, connection.connection)
    dialect_of(connection.vendor).create(session, tables)


def clear_tables(connection: Any) -> None:
    """Delete every namespace's state, between tests."""
    database = DjangoDatabase(connection.alias)
    if "anchorbeat_rows" in connection.introspection.table_names():
        for table in (database.tables.rows, database.tables.counts):
            database.run(methodcaller("execute", f"DELETE FROM {table}"))


def _session(connection: Any) -> _DjangoSession:
    is_open = not connection.get_autocommit()
    return _DjangoSession(connection, dialect_of(connection.vendor), in_app_transaction=is_open)


def _tables(connection: Any) -> Tables:
    return Tables(None, URL.create(connection.vendor).get_dialect()())
