"""What the stores with a server share: a pool of connections, and errors safe to print."""

import os
import queue
import time
import weakref
from collections.abc import Callable, Iterable
from contextlib import suppress
from typing import Generic, TypeVar

from anchorbeat.errors import StoreUnavailable
from anchorbeat.model.masking import without_passwords
from anchorbeat.store.drivers.base import TIMEOUT

Connection = TypeVar("Connection")

# A gevent worker may run thousands of tasks at once. They must not open a connection each.
_MOST_CONNECTIONS = 8
# Seconds. Firewalls and load balancers forget quiet connections without telling either end.
_LONGEST_IDLE = 60


class Pool(Generic[Connection]):
    """Lends connections to the threads of one process. It takes no lock, so signals are safe."""

    def __init__(self, disconnect: Callable[[Connection], object]) -> None:
        self._disconnect = disconnect
        self._idle: list[tuple[Connection, float]] = []
        self._turns: queue.SimpleQueue[None] = queue.SimpleQueue()
        for _ in range(_MOST_CONNECTIONS):
            self._turns.put(None)

    def take(self) -> Connection | None:
        """Wait for a turn, which `give` ends. Return an idle connection, if there is one."""
        try:
            self._turns.get(timeout=TIMEOUT)
        except queue.Empty:
            raise TimeoutError(f"all {_MOST_CONNECTIONS} connections are waiting") from None
        try:
            connection, since = self._idle.pop()
        except IndexError:
            return None
        if time.monotonic() - since < _LONGEST_IDLE:
            return connection
        self.discard(connection)
        return None

    def give(self, connection: Connection | None) -> None:
        if connection is not None:
            self._idle.append((connection, time.monotonic()))
        self._turns.put(None)

    def discard(self, connection: Connection) -> None:
        with suppress(Exception):
            self._disconnect(connection)

    def close(self) -> None:
        with suppress(IndexError):
            while True:
                self.discard(self._idle.pop()[0])


class Pools(Generic[Connection]):
    """A pool for each process. A child keeps its parent's, because closing it would hang up."""

    def __init__(self, disconnect: Callable[[Connection], object]) -> None:
        self._disconnect = disconnect
        self._by_process: dict[int, Pool[Connection]] = {}
        weakref.finalize(self, _close_own, self._by_process)

    def current(self) -> Pool[Connection]:
        pid = os.getpid()
        return self._by_process.get(pid) or self._by_process.setdefault(pid, Pool(self._disconnect))


def _close_own(pools: dict[int, Pool[Connection]]) -> None:
    if pool := pools.get(os.getpid()):
        pool.close()


def unavailable(location: str, error: BaseException, secrets: Iterable[object]) -> StoreUnavailable:
    """Describe a failure in one line. Raise it outside `except`, so nothing is chained to it."""
    cause = without_passwords(str(error).strip() or type(error).__name__, secrets)
    return StoreUnavailable(f"{location}: {cause.splitlines()[0][:300]}")
