"""What the pages and the API share: the request's arguments, and `Schedule` off the event loop."""

import asyncio
from collections.abc import Callable
from dataclasses import asdict
from functools import partial
from typing import Any, TypeVar, cast

from celery.exceptions import ImproperlyConfigured
from flower.views import BaseHandler
from tornado.web import HTTPError

from anchorbeat.control import Schedule
from anchorbeat.control.formatting import clean
from anchorbeat.control.read.forecast import Forecast
from anchorbeat.control.read.listing import Filter
from anchorbeat.control.views import Explanation
from anchorbeat.errors import (
    AnchorbeatError,
    BrokerUnavailable,
    InvalidSchedule,
    NotSent,
    StaleEdit,
    StoreUnavailable,
    UnknownEntry,
    shown,
)
from anchorbeat.model.history import DEFAULT_LENGTH

T = TypeVar("T")

EXPECTED = (AnchorbeatError, ImproperlyConfigured)

_PAGE, _LARGEST_PAGE = 50, 1000
_FAILURES: dict[type[Exception], tuple[int, str]] = {
    StoreUnavailable: (503, "Cannot use the store"),
    BrokerUnavailable: (503, "Cannot use the broker"),
    UnknownEntry: (404, "No such entry"),
    NotSent: (409, "The run was not sent"),
    StaleEdit: (409, "The entry has changed"),
    InvalidSchedule: (400, "Refused"),
    Exception: (500, "Cannot read the schedule"),
}


class Failure(HTTPError):
    """An error with words for the visitor."""

    def __init__(self, status: int, headline: str, detail: str) -> None:
        self.headline, self.detail = headline, clean(detail)
        super().__init__(status, "%s. %s", self.headline, self.detail)


class ScheduleHandler(BaseHandler):
    def text(self, name: str) -> str:
        """Return an argument as it was sent. Flower's own reader trims and escapes it."""
        return str(self.decode_argument(self.request.arguments.get(name, [b""])[-1], name))

    async def ask(self, question: Callable[[Schedule], T], threads: Any = None) -> T:
        application = self.application
        try:
            return await asyncio.get_running_loop().run_in_executor(
                threads or application.schedule_threads, question, application.schedule
            )
        except EXPECTED as error:
            status, headline = next(v for kind, v in _FAILURES.items() if isinstance(error, kind))
            raise Failure(status, headline, str(error)) from error

    def page_size(self) -> int:
        limit = self.text("limit") or str(_PAGE)
        if not (limit.isdecimal() and len(limit) < 9 and 1 <= int(limit) <= _LARGEST_PAGE):
            raise Failure(400, "Refused", f"limit is {shown(limit)}: use 1 to {_LARGEST_PAGE}")
        return int(limit)

    def chosen(self) -> Filter:
        health, state = (cast(Any, self.text(word) or None) for word in ("health", "state"))
        try:
            return Filter("", self.text("search").strip(), health, state)
        except InvalidSchedule as error:
            raise Failure(400, "Refused", str(error)) from error

    async def overview(self) -> dict[str, Any]:
        after = self.text("after") or None
        return await self.ask(partial(_overview, self.chosen(), after, self.page_size()))

    async def explanation(self) -> Explanation:
        name = self.text("name")
        return await self.ask(lambda it: it.explain(name, runs=10, outcomes=2 * DEFAULT_LENGTH))

    async def forecast(self) -> Forecast:
        return await self.ask(Schedule.forecast, self.application.forecast_thread)


def _overview(chosen: Filter, after: str | None, limit: int, schedule: Schedule) -> dict[str, Any]:
    entries = schedule.list(**asdict(chosen), after=after, limit=limit + 1)
    return {
        "status": schedule.status(),
        "counts": schedule.counts(),
        "entries": entries[:limit],
        "next_after": entries[limit - 1].name if len(entries) > limit else None,
    }
