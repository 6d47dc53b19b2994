"""Statements on a connection of the app's, as part of whatever transaction it has open.

Nothing is set on that connection, so its own timeouts and isolation level apply.
"""

from abc import abstractmethod
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager, suppress
from dataclasses import dataclass
from typing import Any
from uuid import uuid4

from anchorbeat.model.stdlib import T
from anchorbeat.store.drivers.sql.database import Database, OwnDatabase
from anchorbeat.store.drivers.sql.session import COUNTS, Session


@dataclass(repr=False, eq=False)
class BorrowedSession(Session):
    """The app's connection, for the length of one call. A subclass knows the app's library."""

    # Django's or SQLAlchemy's, which has `driver` inside it.
    connection: Any = None

    @abstractmethod
    def _forbid_commit(self) -> None:
        """Keep an app that catches the error from committing the rest of a lost transaction."""

    @contextmanager
    def transaction(self, *, snapshot: bool = False) -> Iterator[None]:
        begin, commit, undo = self.dialect.begin_borrowed, ["COMMIT"], ["ROLLBACK"]
        if self.in_app_transaction:
            savepoint = f"SAVEPOINT anchorbeat_{uuid4().hex}"
            begin, commit = [savepoint], [f"RELEASE {savepoint}"]
            undo = [f"ROLLBACK TO {savepoint}", *commit]
        self.execute(begin)
        try:
            yield
            self.execute(commit)
        except BaseException:
            try:
                self.execute(undo)
            except Exception:
                # The server has ended the whole transaction, as MariaDB does in a deadlock. The
                # error that led here says more than this one, and is the one to be raised.
                if self.in_app_transaction:
                    self._forbid_commit()
            raise


@dataclass(repr=False, eq=False)
class BorrowedDatabase(Database):
    """Borrows the app's connection at each call.

    Its `_errors` are those of the app's database library, so that others, such as a test's guard
    against using the database, pass through.
    """

    # Gives the same database, on connections of our own.
    own: Callable[[], OwnDatabase]

    @abstractmethod
    def _borrow(self) -> BorrowedSession: ...

    def run_apart(self, work: Callable[[Session], T]) -> T:
        if self.dialect.has_one_writer:  # Another connection would wait for the app's.
            return self.run(work)
        # A connection that stayed open would keep a test runner from dropping its database.
        with closing(self.own()) as database:
            return database.run(work)

    def _create_tables(self) -> None:
        self.run_apart(self.dialect.create)
        # PostgreSQL remembers that our function was missing until it next opens a table.
        self._perform(lambda session: session.fetch(f"SELECT 1 FROM {COUNTS} WHERE false"))

    def _perform(self, work: Callable[[Session], T]) -> T:
        session = self._borrow()
        if not session.in_app_transaction:
            return self._outlast_deadlocks(lambda: work(session))
        if self.dialect.has_one_writer:
            # SQLite waits for the write lock only in a transaction that has read nothing yet, and
            # an edit starts by reading. This also makes Python's driver send its belated BEGIN.
            with suppress(*self._errors):
                session.fetch(f"DELETE FROM {COUNTS} WHERE 0")
        # Even a read has a savepoint, as in PostgreSQL any error spoils the whole transaction.
        with session.transaction():
            return work(session)
