"""What a type checker accepts as an entry's task and trigger. Celery's classes have no types."""

from collections.abc import Mapping
from datetime import date, timedelta
from typing import Any, Protocol

from dateutil.relativedelta import relativedelta

from anchorbeat.declare.recurrence import OwnTrigger, Recurrence


class _Task(Protocol):
    @property
    def apply_async(self) -> Any: ...


class _TaskFunction(Protocol):
    """pyright sees the function under `@app.task`, and not the task that takes its place."""

    __name__: str

    def __call__(self, *args: Any, **kwargs: Any) -> Any: ...


class _CelerySchedule(Protocol):
    @property
    def is_due(self) -> Any: ...


TaskLike = str | _Task | _TaskFunction | Mapping[str, Any]
TriggerLike = (
    Recurrence | str | float | timedelta | relativedelta | date | OwnTrigger | _CelerySchedule
)
