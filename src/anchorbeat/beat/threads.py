"""Helper threads, so that slow user code holds up neither the loop nor the process's exit."""

from collections import defaultdict, deque
from collections.abc import Callable, Hashable, Iterator
from contextlib import AbstractContextManager, nullcontext, suppress
from functools import partial
from queue import SimpleQueue
from threading import Event, Semaphore, Thread
from typing import Any, Generic

from anchorbeat.beat.context import Context
from anchorbeat.model.message import describe_error
from anchorbeat.model.stdlib import T
from anchorbeat.triggers.instants import MINUTE

# The most threads for each kind of job. There is a limit because each thread may hold one of the
# user's database connections.
MOST_THREADS = 32

_VALUES_AHEAD = 2000
_REST_SECONDS = 0.005


class Threads:
    """Each kind of job has a pool of its own, so that one that hangs starves no other."""

    def __init__(
        self, around_job: Callable[[], AbstractContextManager[object]] = nullcontext
    ) -> None:
        self._pools: dict[Hashable, _Pool] = defaultdict(lambda: _Pool(around_job))

    def offload(self, values: Iterator[Any], kind: Hashable = None) -> Iterator[Any]:
        """Yield the same values, and None whenever the next is not ready. Memory is bounded."""
        ready, abandoned = deque[Any](), Event()
        self._pools[kind].submit(partial(_produce, values, ready, abandoned))
        try:
            while True:
                value = ready.popleft() if ready else None
                if isinstance(value, StopIteration):
                    return
                if isinstance(value, Exception):
                    raise value
                yield value
        finally:
            abandoned.set()


def _produce(values: Iterator[Any], ready: deque[Any], abandoned: Event) -> None:
    """Append an iterator's values, and then what it raises, which at its end is StopIteration."""
    try:
        while not abandoned.is_set():
            if len(ready) < _VALUES_AHEAD:
                ready.append(next(values))
            else:
                abandoned.wait(_REST_SECONDS)
    except BaseException as error:
        ready.append(as_ordinary(error))
    finally:
        getattr(values, "close", lambda: None)()


def as_ordinary(error: BaseException) -> Exception:
    """Make an error that user code raised in a helper thread safe to raise in another thread.

    There a `SystemExit`, or asyncio's `CancelledError`, would pass every handler and end it.
    """
    return error if isinstance(error, Exception) else RuntimeError(describe_error(error))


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
        """Return True, once, when it has not answered for a minute."""
        if self._heard_at is None or self._clock.uptime() - self._heard_at <= MINUTE:
            return False
        self._heard_at = None
        return True
