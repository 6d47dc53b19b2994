"""Statements on a connection of the app's, as part of whatever transaction it has open.

Nothing is set on that connection, so its own timeouts and isolation level apply.
"""

import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from functools import partial
from typing import Any

from anchorbeat.errors import AnchorbeatError
from anchorbeat.store.drivers.connections import unavailable
from anchorbeat.store.drivers.sql.database import Database, Result
from anchorbeat.store.drivers.sql.dialects import DEADLINE, Dialect
from anchorbeat.store.drivers.sql.session import Session, UndoneConflict, driver_error
from anchorbeat.store.drivers.sql.tables import Tables


class BorrowedSession(Session):
    """The app's connection, for the length of one call. A subclass knows the app's library."""

    is_borrowed = True

    def __init__(self, connection: Any, dialect: Dialect, *, in_app_transaction: bool) -> None:
        super().__init__(connection, dialect)
        self.in_app_transaction = in_app_transaction
        # Whether the server has ended the app's transaction, as MariaDB does in a deadlock.
        self.is_transaction_lost = False
        self._depth = 0

    @abstractmethod
    def _forbid_commit(self) -> None:
        """Keep an app that catches the error from committing the rest of a lost transaction."""

    @contextmanager
    def transaction(self, *, snapshot: bool = False) -> Iterator[None]:
        begin, commit, undo = self._dialect.begin_borrowed, ["COMMIT"], ["ROLLBACK"]
        if self.in_app_transaction:
            savepoint = f"SAVEPOINT anchorbeat_{self._depth}"
            begin, commit = [savepoint], [f"RELEASE {savepoint}"]
            undo = [f"ROLLBACK TO {savepoint}", *commit]
        self.execute_each(begin)
        self._depth += 1
        try:
            yield
            self.execute_each(commit)
        except UndoneConflict:
            self.execute_each(commit)
            raise
        except BaseException:
            self._undo(undo)
            raise
        finally:
            self._depth -= 1

    def _undo(self, statements: Sequence[str]) -> None:
        try:
            self.execute_each(statements)
        except Exception:  # The error that led here says more than this one.
            if self.in_app_transaction and not self.is_transaction_lost:
                self.is_transaction_lost = True
                self._forbid_commit()


class BorrowedDatabase(ABC):
    """Has the methods of `Database`, but borrows a connection at each call."""

    dialect: Dialect
    tables: Tables
    location: str
    # The errors of the app's database library. Others, such as a test's guard, pass through.
    _errors: tuple[type[Exception], ...]

    @abstractmethod
    def _borrow(self) -> BorrowedSession: ...

    @abstractmethod
    def _own(self) -> AbstractContextManager[Database]:
        """Give the same database, on connections of our own."""

    @abstractmethod
    def _schema(self, session: Any, *, afresh: bool) -> str: ...

    def run(self, work: Callable[[Session], Result]) -> Result:
        session = None
        failures: tuple[type[Exception], ...] = (*self._errors, TimeoutError)
        try:
            session = self._borrow()
            try:
                return self._attempt(session, work)
            except self._errors as error:
                if session.is_transaction_lost or not self.dialect.is_missing(driver_error(error)):
                    raise
            self._create(session)
            return self._attempt(session, work, afresh=True)
        except failures as error:
            cause = driver_error(error)
            # Only the app can repeat its transaction, and it knows that by its library's error.
            if session and session.in_app_transaction and self.dialect.is_deadlock(cause):
                raise
            failure = self._explain(cause)
        raise failure

    def run_apart(self, work: Callable[[Session], Result]) -> Result:
        """Do work that must neither commit the app's transaction nor leave it holding locks."""
        if self.dialect.has_one_writer:
            return self.run(work)  # Another connection would wait for the app's.
        with self._own() as database:
            return database.run(work)

    def close(self) -> None:  # noqa: B027 - the connection is for the app to close
        pass

    def _explain(self, cause: BaseException) -> AnchorbeatError:
        return unavailable(self.location, cause, [])

    def _create(self, session: BorrowedSession) -> None:
        create = partial(self.dialect.create, tables=self.tables)
        if self.dialect.has_one_writer:
            self._attempt(session, create)
        else:
            self.run_apart(create)

    def _attempt(
        self, session: BorrowedSession, work: Callable[[Session], Result], *, afresh: bool = False
    ) -> Result:
        if session.in_app_transaction and self.dialect.has_one_writer:
            # SQLite waits for the write lock only in a transaction that has read nothing yet, and
            # an edit starts by reading. This also makes Python's driver send its belated BEGIN.
            with suppress(*self._errors):
                session.execute(f"DELETE FROM {self.tables.counts} WHERE 0")
        give_up = time.monotonic() + DEADLINE
        while True:
            try:
                # Even a read has a savepoint, as in PostgreSQL any error spoils a transaction.
                with session.transaction() if session.in_app_transaction else nullcontext():
                    if self.tables.is_schema_unknown:
                        session.schema = self._schema(session, afresh=afresh)
                    if afresh:
                        # PostgreSQL remembers that our function was missing until it opens a table.
                        session.fetch(f"SELECT 1 FROM {self.tables.counts} WHERE false")
                    return work(session)
            except self._errors as error:
                may_repeat = not session.in_app_transaction and time.monotonic() < give_up
                if not (may_repeat and self.dialect.is_deadlock(driver_error(error))):
                    raise
