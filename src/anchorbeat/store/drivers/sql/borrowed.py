"""Statements on a connection of the app's, as part of whatever transaction it has open.

Nothing is set on that connection, so its own timeouts and isolation level apply.
"""

from abc import abstractmethod
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, suppress
from functools import partial
from typing import Any

from anchorbeat.errors import AnchorbeatError
from anchorbeat.store.drivers.base import unavailable
from anchorbeat.store.drivers.sql.database import Database, Result
from anchorbeat.store.drivers.sql.dialects import Dialect
from anchorbeat.store.drivers.sql.session import COUNTS, Session, UndoneConflict, driver_error


class BorrowedSession(Session):
    """The app's connection, for the length of one call. A subclass knows the app's library."""

    is_borrowed = True
    # Whether the server has ended the app's transaction, as MariaDB does in a deadlock.
    is_transaction_lost = False
    _depth = 0

    def __init__(self, connection: Any, driver: Any, dialect: Dialect, *, is_open: bool) -> None:
        """`connection` is Django's or SQLAlchemy's, and `driver` is the one inside it."""
        super().__init__(driver, dialect.spell)
        self.connection, self.dialect, self.in_app_transaction = connection, dialect, is_open

    @abstractmethod
    def _forbid_commit(self) -> None:
        """Keep an app that catches the error from committing the rest of a lost transaction."""

    @contextmanager
    def transaction(self, *, snapshot: bool = False) -> Iterator[None]:
        begin, commit, undo = self.dialect.begin_borrowed, ["COMMIT"], ["ROLLBACK"]
        if self.in_app_transaction:
            savepoint = f"SAVEPOINT anchorbeat_{self._depth}"
            begin, commit = [savepoint], [f"RELEASE {savepoint}"]
            undo = [f"ROLLBACK TO {savepoint}", *commit]
        self.execute(begin)
        self._depth += 1
        try:
            yield
            self.execute(commit)
        except BaseException as error:
            self._end(commit if isinstance(error, UndoneConflict) else undo)
            raise
        finally:
            self._depth -= 1

    def _end(self, statements: Sequence[str]) -> None:
        try:
            self.execute(statements)
        except Exception:  # The error that led here says more than this one.
            if self.in_app_transaction and not self.is_transaction_lost:
                self.is_transaction_lost = True
                self._forbid_commit()


class BorrowedDatabase(Database):
    """Borrows the app's connection at each call."""

    # The errors of the app's database library. Others, such as a test's guard, pass through.
    _errors: tuple[type[Exception], ...]

    @abstractmethod
    def _borrow(self) -> BorrowedSession: ...

    @abstractmethod
    def _own(self) -> AbstractContextManager[Database]:
        """Give the same database, on connections of our own."""

    @abstractmethod
    def _schema(self, session: BorrowedSession, *, afresh: bool) -> str:
        """Return the schema of our tables. `afresh` says that they have just been created."""

    def run(self, work: Callable[[Session], Result]) -> Result:
        session = None
        failures: tuple[type[Exception], ...] = (*self._errors, TimeoutError)
        try:
            session = self._borrow()
            try:
                return self._perform(session, work)
            except self._errors as error:
                if session.is_transaction_lost or not self.dialect.is_missing(driver_error(error)):
                    raise
            self.run_apart(self.dialect.create)
            return self._perform(session, work, afresh=True)
        except failures as error:
            cause = driver_error(error)
            # Only the app can repeat its transaction, and it knows to by its library's error.
            if session and session.in_app_transaction and self.dialect.is_deadlock(cause):
                raise
            failure = self._explain(cause)
        raise failure

    def run_apart(self, work: Callable[[Session], Result]) -> Result:
        if self.dialect.has_one_writer:  # Another connection would wait for the app's.
            return self._perform(self._borrow(), work)
        with self._own() as database:
            return database.run(work)

    def _explain(self, cause: BaseException) -> AnchorbeatError:
        return unavailable(self.location, cause, [])

    def _perform(
        self, session: BorrowedSession, work: Callable[[Session], Result], *, afresh: bool = False
    ) -> Result:
        attempt = partial(self._attempt, session, work, afresh)
        if not session.in_app_transaction:
            return self._outlast_deadlocks(attempt)
        if self.dialect.has_one_writer:
            # SQLite waits for the write lock only in a transaction that has read nothing yet, and
            # an edit starts by reading. This also makes Python's driver send its belated BEGIN.
            with suppress(*self._errors):
                session.fetch(f"DELETE FROM {COUNTS} WHERE 0")
        # Even a read has a savepoint, as in PostgreSQL any error spoils the whole transaction.
        with session.transaction():
            return attempt()

    def _attempt(
        self, session: BorrowedSession, work: Callable[[Session], Result], afresh: bool
    ) -> Result:
        session.schema = self._schema(session, afresh=afresh)
        if afresh:
            # PostgreSQL remembers that our function was missing until it next opens a table.
            session.fetch(f"SELECT 1 FROM {COUNTS} WHERE false")
        return work(session)
