"""A call to the store that the loop starts now, and needs the answer to a little later."""

from collections.abc import Callable, Hashable, Iterator
from concurrent.futures import Future
from typing import Generic, TypeVar

from anchorbeat.beat.context import Context

T = TypeVar("T")


class Aside(Generic[T]):
    def __init__(self, context: Context, call: Callable[[], T], kind: Hashable) -> None:
        self._answer: Future[T] = Future()
        job = answering(self._answer, call)
        # A thread that takes turns with the loop would keep SQLite locked three times as long.
        # The job is kept here, since one that is let go before it has started never does.
        self._job = job if context.repository.has_one_writer else context.offload(job, kind)

    def start(self) -> "Aside[T]":
        next(self._job, None)
        return self

    def result(self) -> T:
        """Wait for the call, and return or raise what it did."""
        return self._answer.result()


def answering(answer: "Future[T]", call: Callable[[], T]) -> Iterator[None]:
    """Return a job to offload, which hands over what the call returns or raises."""
    try:
        answer.set_result(call())
    except Exception as error:
        answer.set_exception(error)
    yield from ()
