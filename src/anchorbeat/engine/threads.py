"""Spare threads, so that slow user code holds up neither the loop nor the process's exit."""

from collections import defaultdict
from collections.abc import Callable, Hashable, Iterator
from contextlib import AbstractContextManager, nullcontext, suppress
from queue import Empty, Full, Queue, SimpleQueue
from threading import Event, Semaphore, Thread
from typing import Any

# For each kind of job. Each thread may hold a database connection of the user's.
MOST_THREADS = 32

_VALUES_AHEAD = 2000


class Threads:
    """Each kind of job has a pool of its own, so that one that hangs starves no other."""

    def __init__(
        self, around_job: Callable[[], AbstractContextManager[object]] = nullcontext
    ) -> None:
        self._pools: dict[Hashable, _Pool] = defaultdict(lambda: _Pool(around_job))

    def offload(self, values: Iterator[Any], kind: Hashable = None) -> Iterator[Any]:
        """Yield the same values, and None whenever the next is not ready. Memory is bounded."""
        ready: Queue[tuple[Any, BaseException | None]] = Queue(_VALUES_AHEAD)
        abandoned = Event()

        def hand_over(value: Any, error: BaseException | None = None) -> bool:
            while not abandoned.is_set():
                with suppress(Full):
                    ready.put((value, error), timeout=1)
                    return True
            return False

        def produce() -> None:
            try:
                if not abandoned.is_set() and all(map(hand_over, values)):
                    hand_over(None, StopIteration())
            except BaseException as error:
                hand_over(None, error if isinstance(error, Exception) else RuntimeError(error))
            finally:
                getattr(values, "close", lambda: None)()

        self._pools[kind].submit(produce)
        try:
            while True:
                try:
                    value, error = ready.get_nowait()
                except Empty:
                    value = error = None
                if isinstance(error, StopIteration):
                    return
                if error:
                    raise error
                yield value
        finally:
            abandoned.set()


class _Pool:
    """Daemon threads: the standard executor would make SIGTERM wait for its jobs."""

    def __init__(self, around_job: Callable[[], AbstractContextManager[object]]) -> None:
        self._around_job = around_job
        self._jobs: SimpleQueue[Callable[[], None]] = SimpleQueue()
        self._idle = Semaphore(0)
        self._started = 0

    def submit(self, job: Callable[[], None]) -> None:
        self._jobs.put(job)
        if not self._idle.acquire(blocking=False) and self._started < MOST_THREADS:
            self._started += 1
            Thread(target=self._work, name="anchorbeat-helper", daemon=True).start()

    def _work(self) -> None:
        while True:
            job = self._jobs.get()
            with suppress(Exception), self._around_job():  # The job hands over its own error.
                job()
            self._idle.release()
