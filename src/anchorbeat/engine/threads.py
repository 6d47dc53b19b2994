"""Spare threads, so that slow user code holds up neither the loop nor the process's exit."""

from collections.abc import Callable, Iterator
from contextlib import suppress
from queue import Empty, Full, Queue, SimpleQueue
from threading import Event, Semaphore, Thread
from typing import Any

# Each thread may hold a database connection of the user's.
MOST_THREADS = 32

_VALUES_AHEAD = 2000


class Threads:
    """A pool of daemon threads: the standard executor would make SIGTERM wait for its jobs."""

    def __init__(self, after_job: Callable[[], None]) -> None:
        self._after_job = after_job
        self._jobs: SimpleQueue[Callable[[], None]] = SimpleQueue()
        self._idle = Semaphore(0)
        self._started = 0

    def offload(self, values: Iterator[Any]) -> Iterator[Any]:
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
                if all(map(hand_over, values)):
                    hand_over(None, StopIteration())
            except BaseException as error:
                hand_over(None, error if isinstance(error, Exception) else RuntimeError(error))
            finally:
                getattr(values, "close", lambda: None)()

        self._submit(produce)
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

    def _submit(self, job: Callable[[], None]) -> None:
        self._jobs.put(job)
        if not self._idle.acquire(blocking=False) and self._started < MOST_THREADS:
            self._started += 1
            Thread(target=self._work, name="anchorbeat-helper", daemon=True).start()

    def _work(self) -> None:
        while True:
            job = self._jobs.get()
            with suppress(Exception):  # The job has handed over its own error.
                try:
                    job()
                finally:
                    self._after_job()
            self._idle.release()
