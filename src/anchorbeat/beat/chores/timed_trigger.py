"""A user's own trigger, for a chore that serves all entries and so cannot wait for one."""

from collections.abc import Callable, Iterator
from concurrent.futures import Future
from dataclasses import dataclass, replace
from datetime import tzinfo
from typing import TypeVar

from anchorbeat.beat.context import Context
from anchorbeat.model.entry import Entry, Polled
from anchorbeat.triggers.base import Trigger

T = TypeVar("T")

_TIMEOUT_SECONDS = 1.0


def with_timeout(context: Context, entry: Entry | None) -> Entry | None:
    """Return the entry with a trigger that raises TimeoutError where its own would hang."""
    if entry is None or not entry.has_own_trigger or isinstance(entry.trigger, Polled):
        return entry
    return replace(entry, trigger=_Timed(context, entry.trigger))


@dataclass(frozen=True, slots=True, eq=False)
class _Timed(Trigger):
    context: Context
    own: Trigger

    @property
    def zone(self) -> tzinfo:
        return self.own.zone

    @property
    def fingerprint(self) -> str:
        return self.own.fingerprint

    def describe(self) -> str:
        return self._ask(self.own.describe)

    def after(self, instant: int) -> int | None:
        return self._ask(lambda: self.own.after(instant))

    def before(self, instant: int) -> int | None:
        return self._ask(lambda: self.own.before(instant))

    def count(self, after: int, until: int) -> int:
        return self._ask(lambda: self.own.count(after, until))

    def _ask(self, question: Callable[[], T]) -> T:
        """Triggers of one class are not asked again while one of them has not answered."""
        kind, unanswered = self.fingerprint, self.context.unanswered
        if kind in unanswered:
            raise TimeoutError
        answer: Future[T] = Future()

        def ask() -> Iterator[None]:
            try:
                try:
                    value = question()
                finally:
                    del unanswered[kind]
                answer.set_result(value)
            except Exception as error:
                answer.set_exception(error)
            yield from ()

        unanswered[kind] = job = self.context.offload(ask(), (_Timed, kind))
        next(job, None)
        return answer.result(_TIMEOUT_SECONDS)
