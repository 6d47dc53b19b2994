"""Helper threads, so that slow user code holds up neither the loop nor the process's exit."""

import time
from collections import defaultdict, deque
from collections.abc import Callable, Hashable, Iterator
from contextlib import AbstractContextManager, nullcontext, suppress
from queue import SimpleQueue
from threading import Semaphore, Thread
from typing import Any, Generic, TypeVar

from anchorbeat.beat.context import Context
from anchorbeat.triggers.instants import MINUTE

# The most threads for each kind of job. There is a limit because each thread may hold one of the
# user's database connections.
MOST_THREADS = 32

_VALUES_AHEAD = 2000
_REST_SECONDS = 0.005

T = TypeVar("T")

_LONG_SILENCE = MINUTE


class Threads:
    """Each kind of job has a pool of its own, so that one that hangs starves no other."""

    def __init__(
        self, around_job: Callable[[], AbstractContextManager[object]] = nullcontext
    ) -> None:
        self._pools: dict[Hashable, _Pool] = defaultdict(lambda: _Pool(around_job))

    def offload(self, values: Iterator[Any], kind: Hashable = None) -> Iterator[Any]:
        """Yield the same values, and None whenever the next is not ready. Memory is bounded."""
        job = _Job(values)
        self._pools[kind].submit(job.produce)
        try:
            while True:
                is_done = job.is_done  # Read first: its last values are there by then.
                if job.ready:
                    yield job.ready.popleft()
                elif not is_done:
                    yield None
                elif job.error:
                    raise job.error
                else:
                    return
        finally:
            job.is_abandoned = True


class _Job:
    """One offloaded iterator. Each field has only one writing thread, so it needs no lock."""

    def __init__(self, values: Iterator[Any]) -> None:
        self._values = values
        self.ready: deque[Any] = deque()
        self.error: Exception | None = None
        self.is_done = self.is_abandoned = False

    def produce(self) -> None:
        try:
            for value in () if self.is_abandoned else self._values:
                while len(self.ready) >= _VALUES_AHEAD and not self.is_abandoned:
                    time.sleep(_REST_SECONDS)
                if self.is_abandoned:
                    break
                self.ready.append(value)
        except BaseException as error:
            self.error = error if isinstance(error, Exception) else RuntimeError(error)
        finally:
            self.is_done = True
            getattr(self._values, "close", lambda: None)()


class _Pool:
    """Daemon threads: the standard executor would make SIGTERM wait for its jobs."""

    def __init__(self, around_job: Callable[[], AbstractContextManager[object]]) -> None:
        self._around_job = around_job
        self._jobs: SimpleQueue[Callable[[], None]] = SimpleQueue()
        self._idle = Semaphore(0)
        self._started = 0

    def submit(self, job: Callable[[], None]) -> None:
        self._jobs.put(job)
        if self._started < MOST_THREADS and not self._idle.acquire(blocking=False):
            Thread(target=self._work, name="anchorbeat-helper", daemon=True).start()
            self._started += 1  # Not sooner: the system may refuse another thread.

    def _work(self) -> None:
        while True:
            job = self._jobs.get()
            with suppress(Exception), self._around_job():  # The job hands over its own error.
                job()
            if self._started < MOST_THREADS:
                self._idle.release()


class Call(Generic[T]):
    """A call to the user's code in a helper thread, which the loop polls for values."""

    def __init__(self, context: Context, values: Iterator[T], kind: Hashable) -> None:
        self._clock = context.clock
        self._values: Iterator[T | None] = context.offload(values, kind)
        # The uptime of its last answer, or None once its silence has been reported.
        self._heard_at: int | None = self._clock.uptime()

    def next(self) -> T | None:
        """Return its next value, or None if that is not ready. Raise what it raised."""
        if (value := next(self._values)) is not None:
            self._heard_at = self._clock.uptime()
        return value

    def has_just_gone_silent(self) -> bool:
        if self._heard_at is None or self._clock.uptime() - self._heard_at <= _LONG_SILENCE:
            return False
        self._heard_at = None
        return True
