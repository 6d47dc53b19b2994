"""What a timeline shows, and how to call a task as if it had been scheduled."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from datetime import datetime
from functools import cached_property
from typing import Any

from anchorbeat.model.header import HEADER, for_run
from anchorbeat.model.message import OutgoingMessage
from anchorbeat.model.run import Run
from anchorbeat.publish.prepared import arguments
from anchorbeat.triggers.instants import optional_datetime, to_datetime


class SentRun:
    """One message. Its costly fields are worked out when asked for, as a year has very many."""

    def __init__(self, message: OutgoingMessage, sent_at: int) -> None:
        self.name = message.entry.name
        self.task = message.entry.task
        self.key = message.item_key
        self._message, self._sent_at = message, sent_at
        self._last_success: int | None = None

    @property
    def args(self) -> tuple[Any, ...]:
        return tuple(self._arguments[0])

    @property
    def kwargs(self) -> dict[str, Any]:
        return dict(self._arguments[1])

    @property
    def options(self) -> dict[str, Any]:
        return dict(self._message.entry.options)

    @property
    def scheduled_at(self) -> datetime:
        return to_datetime(self._message.planned, self._message.entry.trigger.zone)

    @property
    def previous_at(self) -> datetime | None:
        return self._message.run.previous_at

    @property
    def next_at(self) -> datetime | None:
        return self._message.run.next_at

    @property
    def last_success_at(self) -> datetime | None:
        """As its task sees it. None until the run has started."""
        return optional_datetime(self._last_success, self._message.entry.trigger.zone)

    @property
    def sent_at(self) -> datetime:
        return to_datetime(self._sent_at, self._message.entry.trigger.zone)

    def __repr__(self) -> str:
        key = "" if self.key is None else f" [{self.key!r}]"
        return f"<SentRun {self.name!r}{key} for {self.scheduled_at}, sent {self.sent_at}>"

    @cached_property
    def _arguments(self) -> tuple[Sequence[Any], Mapping[str, Any]]:
        return arguments(self._message.entry, self._message.item)


@dataclass(frozen=True, slots=True)
class Skip:
    """An entry's runs from `first` to `last`, none of which was sent."""

    name: str
    reason: str
    first: datetime
    last: datetime
    count: int
    detail: str


def call_task(
    task: Any,
    run: Run | SentRun,
    args: Sequence[Any] | None = None,
    kwargs: Mapping[str, Any] | None = None,
) -> Any:
    """Call a task here and now, with `current_run()` giving `run`, and return its result.

    A run from a timeline brings its own arguments, unless others are given.
    """
    if isinstance(run, SentRun):
        args, kwargs = run.args if args is None else args, run.kwargs if kwargs is None else kwargs
        run = replace(run._message.run, last_success_at=run.last_success_at)
    return task.apply(args, kwargs, headers={HEADER: for_run(run)}, throw=True).result
