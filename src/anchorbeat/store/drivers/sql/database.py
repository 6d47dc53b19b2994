"""Statements on a database, with deadlines, on connections that are ours alone."""

import _socket
import os
import threading
import time
import weakref
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, nullcontext, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, ClassVar
from urllib.parse import quote, unquote

from anchorbeat.errors import AnchorbeatError, InvalidSetting
from anchorbeat.model.stdlib import T, unpatched
from anchorbeat.store.drivers.base import MOST_CONNECTIONS, TIMEOUT, unavailable
from anchorbeat.store.drivers.sql.session import DEADLINE, Conflict, Dialect, Session, driver_error

# Gives the absolute path for a relative one.
Resolve = Callable[[str], Path]

# Seconds. Firewalls and load balancers forget quiet connections without telling either end.
_LONGEST_IDLE = 60


@dataclass(repr=False, eq=False)
class Database(ABC):
    dialect: Dialect
    # Where the database is, for people. Never holds a password.
    location: str
    # Passwords, which are masked in errors.
    secrets: Sequence[object]
    # What counts as a failure of the store. Other errors pass through.
    _errors: ClassVar[tuple[type[Exception], ...]]

    @abstractmethod
    def _perform(self, work: Callable[[Session], T]) -> T:
        """Do the work on a connection, and let its errors through as they are."""

    def run(self, work: Callable[[Session], T]) -> T:
        """Do some work on a connection. Create the tables if it turns out to need them."""
        try:
            try:
                return self._perform(work)
            except self._errors as error:
                if not self.dialect.is_missing(error):
                    raise
            self._create_tables()
            return self._perform(work)
        except self._errors as error:
            # A deadlock gets here only in a transaction of the app's. Only the app can repeat
            # that, and it knows to by its library's error.
            if self.dialect.is_deadlock(error):
                raise
            failure = self._explain(error)
        raise failure

    def run_apart(self, work: Callable[[Session], T]) -> T:
        """Do work that must neither commit the app's transaction nor leave it holding locks."""
        return self.run(work)

    def fetch(self, statement: str, *parameters: Any) -> Sequence[Any]:
        return self.run(lambda session: session.fetch(statement, *parameters))

    def close(self) -> None:  # noqa: B027 - optional
        """Drop the connections that are ours."""

    def _create_tables(self) -> None:
        self._perform(self.dialect.create)

    def _explain(self, error: BaseException) -> AnchorbeatError:
        return unavailable(self.location, driver_error(error), self.secrets)

    def _outlast_deadlocks(self, attempt: Callable[[], T]) -> T:
        """Repeat work that the server rolled back. InnoDB takes locks that no order avoids."""
        give_up = time.monotonic() + DEADLINE
        while True:
            try:
                return attempt()
            except Exception as error:
                if not self.dialect.is_deadlock(error):
                    raise
                if time.monotonic() > give_up:
                    raise TimeoutError(str(driver_error(error))) from None


@dataclass(repr=False, eq=False)
class OwnDatabase(Database):
    # Returns a new connection of the driver's, in autocommit mode. It must pass the connection to
    # the function that it is given before it sends any statement, so that those have a deadline.
    connect: Callable[[Callable[[Any], None]], Any]
    # That of our tables. Unless the settings name it, the first connection looks it up.
    schema: str = ""
    # Whether a `search_path` that is set on a new connection says where our tables are.
    follows_set_path: bool = False

    _errors = (Exception,)  # Drivers and engine callbacks raise errors of their own.

    def __post_init__(self) -> None:
        # A forked child gets a pool of its own. It also keeps its parent's, because closing those
        # connections would end them for the parent too.
        self._pools: dict[int, _Pool] = {}
        weakref.finalize(self, _close_pool, self._pools)

    def close(self) -> None:
        _close_pool(self._pools)

    def _perform(self, work: Callable[[Session], T]) -> T:
        with _no_fork() if self.dialect.has_one_writer else nullcontext():
            return self._outlast_deadlocks(lambda: self._attempt(work))

    def _attempt(self, work: Callable[[Session], T]) -> T:
        pool = self._pools.get(os.getpid()) or self._pools.setdefault(
            os.getpid(), _Pool(self.dialect)
        )
        session = pool.take()
        try:
            started = time.monotonic()
            if session.driver and started - session.used_at < _LONGEST_IDLE:
                try:
                    return self._use(session, work)
                except Exception:
                    # A connection that died while idle fails at once, on the first statement.
                    # That is a read or a BEGIN, so it is safe to repeat on a new connection.
                    if session.used_at >= started or time.monotonic() - started >= TIMEOUT:
                        raise
            session.close()
            return self._use(session, work)
        finally:
            pool.give_back(session)

    def _use(self, session: "_OwnSession", work: Callable[[Session], T]) -> T:
        try:
            if session.driver is None:
                session.open(self.connect)
            session.schema = self.schema = self.schema or self.dialect.find_schema(
                session, follows_set_path=self.follows_set_path
            )
            return work(session)
        except BaseException:
            session.close()  # This rolls back, without waiting for a reply.
            raise


def sqlite_file(name: str, resolve: Resolve, *, is_uri: bool) -> str:
    """Make an SQLite database the same one in every process, whatever its working directory."""
    if name in ("", ":memory:"):  # Each connection would have a database of its own.
        raise InvalidSetting(
            "An SQLite database in memory cannot keep the state. Name a file, such as "
            'sqlite:///celery.db, or in tests set anchorbeat_store_url = "memory://".'
        )
    if not (is_uri and name.startswith("file:")):
        return name if os.path.isabs(name) else str(resolve(name))
    path, mark, query = name.removeprefix("file:").partition("?")
    if os.path.isabs(path) or "mode=memory" in query:
        return name
    return f"file:{quote(str(resolve(unquote(path))))}{mark}{query}"


class _OwnSession(Session):
    """One connection, on which each statement commits by itself unless in a `transaction`."""

    # When a statement last took effect, or may have.
    used_at = 0.0
    # A duplicate of the connection's socket, if the driver has no timeouts of its own.
    _watched: _socket.socket | None = None

    def open(self, connect: Callable[[Callable[[Any], None]], Any]) -> None:
        self.driver = connect(self._watch)
        if self._watched:
            _deadlines().pop(self._watched, None)
        self.dialect.prepare(self.driver)
        self.execute(self.dialect.on_connect)

    def fetch_once(self, statement: str, *parameters: Any) -> Sequence[Any]:
        # If the server has hung up on an idle connection, the socket is readable. A harmless
        # statement should then be the one to fail, since this one could not be repeated.
        with suppress(BlockingIOError):
            if self._watched:
                self._watched.recv(1, _socket.MSG_PEEK)
                self.fetch("SELECT 1")
        self.used_at = time.monotonic()
        return self.fetch(statement, *parameters)

    @contextmanager
    def transaction(self, *, snapshot: bool = False) -> Iterator[None]:
        """After any other error than a conflict, the database closes the session."""
        self.execute(self.dialect.begin_snapshot if snapshot else self.dialect.begin)
        try:
            yield
        except Conflict:
            self.execute(["ROLLBACK", *self.dialect.after_transaction])
            raise
        self.execute(["COMMIT", *self.dialect.after_transaction])

    def close(self) -> None:
        if self._watched:
            self._watched.close()
        with suppress(Exception):
            self.driver.close()
        self.driver = self._watched = None

    def _watch(self, driver: Any) -> None:
        if self.dialect.needs_watchdog:
            # The driver may close its socket at any time, and the number then passes to another
            # file, which the watchdog must not shut down. A duplicate stays ours.
            self._watched = _socket.socket(fileno=_socket.dup(driver.fileno()))
            self._watched.setblocking(False)
            _deadlines()[self._watched] = time.monotonic() + DEADLINE

    def _send(self, statement: str, parameters: Any) -> Sequence[Any]:
        if self._watched:
            _deadlines()[self._watched] = time.monotonic() + DEADLINE
        try:
            rows = super()._send(statement, parameters)
        finally:
            # The watchdog removes the deadline when it shuts the socket down.
            if self._watched and _deadlines().pop(self._watched, None) is None:
                raise TimeoutError(f"no answer within {DEADLINE} s")
        self.used_at = time.monotonic()
        return rows


class _Pool:
    """One process's sessions. Callers that find them all in use are woken in the order they came.

    A signal's handler can run at almost any moment, and may raise or use the store itself. If that
    happened while its thread held the lock of a `queue.Queue`, every later call would wait for
    ever. So callers share no lock here, only two lists, whose methods need none.
    """

    def __init__(self, dialect: Dialect) -> None:
        self.idle = [_OwnSession(dialect) for _ in range(MOST_CONNECTIONS)]
        # A lock for each caller that is waiting. Releasing it wakes that caller.
        self._waiting: list[threading.Lock] = []

    def take(self) -> _OwnSession:
        """Take the session that was used last, so that the others connect only if need be."""
        give_up, has_waited = time.monotonic() + TIMEOUT, False
        while True:
            with suppress(IndexError):
                return self.idle.pop()
            if (seconds := give_up - time.monotonic()) <= 0:
                raise TimeoutError(f"all {MOST_CONNECTIONS} connections are waiting")
            # A caller that was woken, and found that a newcomer had been quicker, keeps its turn.
            self._wait(seconds, place=0 if has_waited else len(self._waiting))
            has_waited = True

    def give_back(self, session: _OwnSession) -> None:
        self.idle.append(session)
        with suppress(IndexError):
            self._waiting.pop(0).release()

    def _wait(self, seconds: float, place: int) -> None:
        lock = threading.Lock()
        lock.acquire()
        try:
            self._waiting.insert(place, lock)
            if not self.idle:  # A session may have come back before this caller was on the list.
                lock.acquire(timeout=seconds)
        finally:
            with suppress(ValueError):
                self._waiting.remove(lock)


def _close_pool(pools: dict[int, _Pool]) -> None:
    """Close the connections of this process that no thread is using."""
    with ExitStack() as taken, suppress(LookupError):
        while True:
            session = pools[os.getpid()].idle.pop()
            taken.callback(pools[os.getpid()].give_back, session)
            session.close()


# PostgreSQL's drivers would wait for ever on a silent server. So each process has a watchdog
# thread, which shuts a socket down at its deadline, and that wakes whatever is waiting on it.
_deadlines_by_process: dict[int, dict[Any, float]] = {}


def _deadlines() -> dict[Any, float]:
    """Return the deadline of each socket that this process is waiting on."""
    first: dict[Any, float] = {}
    deadlines = _deadlines_by_process.setdefault(os.getpid(), first)
    if deadlines is first:
        # A real thread, since a driver that waits in C stops every greenlet.
        unpatched("_thread", "start_new_thread")(_watchdog, (first,))
    return deadlines


def _watchdog(deadlines: dict[Any, float]) -> None:
    sleep = unpatched("time", "sleep")
    while True:
        sleep(0.2)
        for socket, deadline in deadlines.copy().items():
            if deadline <= time.monotonic() and deadlines.pop(socket, None) is not None:
                with suppress(OSError):
                    socket.shutdown(_socket.SHUT_RDWR)


# SQLite keeps a table of its file locks in the process's memory. A pool process that is forked in
# the middle of our statement inherits that table, and finds the database locked for as long as it
# lives. So a fork waits for the work that is going on, and no new work begins until it is done.
#
# Each side first enters itself in its own set, and then looks at the other's. A lock would not do:
# on Python 3.14, a signal's handler that raises just as `with` has taken a lock leaves it held.
_forking_threads: set[int] = set()
_sqlite_work: set[object] = set()
_thread_id = unpatched("_thread", "get_ident")


@contextmanager
def _no_fork() -> Iterator[None]:
    work = object()
    try:
        _sqlite_work.add(work)
        # A signal's handler may use the store in the forking thread, which cannot wait for itself.
        while _forking_threads - {_thread_id()}:
            _sqlite_work.discard(work)
            unpatched("time", "sleep")(0.001)
            _sqlite_work.add(work)
        yield
    finally:
        _sqlite_work.discard(work)


def _wait_for_sqlite() -> None:
    _forking_threads.add(_thread_id())
    while _sqlite_work:
        unpatched("time", "sleep")(0.001)


def _resume_in_parent() -> None:
    _forking_threads.discard(_thread_id())


def _resume_in_child() -> None:
    """The parent's other threads do not exist here, so they would never leave the sets."""
    _forking_threads.clear()
    _sqlite_work.clear()


if hasattr(os, "register_at_fork"):  # Windows does not fork.
    os.register_at_fork(
        before=_wait_for_sqlite, after_in_parent=_resume_in_parent, after_in_child=_resume_in_child
    )
