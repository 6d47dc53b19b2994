"""The store on an SQLAlchemy `Session` or `Connection` of the app's."""

import os
from contextlib import AbstractContextManager, nullcontext
from typing import Any

from sqlalchemy import Connection, orm
from sqlalchemy.exc import DBAPIError

from anchorbeat.errors import AnchorbeatError, InvalidSetting, shown
from anchorbeat.store.drivers.base import Store
from anchorbeat.store.drivers.sql.borrowed import BorrowedDatabase, BorrowedSession
from anchorbeat.store.drivers.sql.database import Database
from anchorbeat.store.drivers.sql.dialects import DIALECTS
from anchorbeat.store.drivers.sql.store import SqlStore

_ASYNC = ("AsyncSession", "AsyncConnection", "async_scoped_session")


def on_sqlalchemy(store: Store, session: Any) -> SqlStore:
    """Return a store's state as a session sees it. Like any statement, a call begins a transaction.

    The app commits that transaction, unless the connection's isolation level is AUTOCOMMIT.
    """
    # Known by name, since importing them needs greenlet.
    if any(kind.__name__ in _ASYNC for kind in type(session).__mro__):
        raise TypeError(
            f"using() cannot take an {type(session).__name__}. Give it a Session or a Connection, "
            "or commit first and then await the call without using(), as in schedule.aadd(...)."
        )
    if not isinstance(session, orm.Session | orm.scoped_session | Connection):
        raise TypeError(
            f"Expected an SQLAlchemy Session or Connection, not {shown(type(session).__name__)}."
        )
    if not (isinstance(store, SqlStore) and isinstance(store.database, Database)):
        raise _elsewhere(store.location)
    return SqlStore(_SqlAlchemyDatabase(store.database, session), store.scope)


class _SqlAlchemySession(BorrowedSession):
    def _forbid_commit(self) -> None:
        self.connection.invalidate()


class _SqlAlchemyDatabase(BorrowedDatabase):
    _errors = (DBAPIError,)

    def __init__(self, own: Database, session: Any) -> None:
        self._database, self._session = own, session
        self.dialect, self.tables, self.location = own.dialect, own.tables, own.location

    def _borrow(self) -> BorrowedSession:
        session = self._session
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
        is_open = not self.dialect.is_autocommit(connection.connection.dbapi_connection)
        borrowed = _SqlAlchemySession(connection, self.dialect, in_app_transaction=is_open)
        # In SQLite the session itself would create the tables, in whatever file it has open.
        if self.dialect.has_one_writer:
            file = os.fsdecode(borrowed.fetch("PRAGMA database_list")[0][2])
            ours = self._database.run(lambda own: own.fetch("PRAGMA database_list"))[0][2]
            if not (file and os.path.samefile(file, ours)):
                raise _elsewhere(self.location)
        return borrowed

    def _own(self) -> AbstractContextManager[Database]:
        return nullcontext(self._database)

    def _schema(self, session: Any, *, afresh: bool) -> str:
        return self._database.schema or self._database.run(lambda _: self._database.schema)

    def _explain(self, cause: BaseException) -> AnchorbeatError:
        # The tables have just been created, and yet the session does not see them.
        if self.dialect.is_missing(cause):
            return _elsewhere(self.location)
        return super()._explain(cause)


def _elsewhere(location: str) -> InvalidSetting:
    return InvalidSetting(
        f"The schedule is kept in {location}, which is not the session's database. "
        "Set anchorbeat_store_url to the database that the session uses."
    )
