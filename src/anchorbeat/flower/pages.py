"""The pages that only read."""

from datetime import datetime, timedelta
from typing import Any
from urllib.parse import urlencode

from flower.api import BaseApiHandler
from flower.utils.tasks import get_task_by_id
from tornado.web import HTTPError, authenticated

from anchorbeat.console.paging import after_for_page_before
from anchorbeat.control import Schedule, formatting
from anchorbeat.control.edit.pausing import LONGEST_NOTE
from anchorbeat.control.read.explaining import hold_in_words
from anchorbeat.control.views import EntryView, Status
from anchorbeat.errors import shown
from anchorbeat.flower import display
from anchorbeat.flower.handler import Failure, ScheduleHandler

# What a page says after a change. The address holds only the key, so a link cannot put words here.
_DONE = {
    "pause": "Paused.",
    "resume": "Resumed.",
    "run": "One run has been sent.",
    "rerun": "The run has been sent again.",
    "cancel": "Its owed and unfinished runs are cancelled.",
    "remove": "The entry has been removed.",
    "hold": "Held.",
    "release": "Released.",
    "added": "Added.",
    "updated": "Saved.",
    "unchanged": "Nothing was changed: it was so already.",
}
_MOST_COUNTED = 1000
_MOST_IN_TROUBLE = 5
_QUARTER = timedelta(minutes=15)


class Page(ScheduleHandler):
    failure_template = "schedule_failure.html"

    def get_template_namespace(self) -> dict[str, Any]:
        words = ("clean", "clock_time", "counted", "dated", "distance", "span")
        return {
            **super().get_template_namespace(),
            **{word: getattr(formatting, word) for word in words},
            "display": display,
            "hold_in_words": hold_in_words,
            "link": self.link,
            "task_page": self.task_page,
            "refusal": self.refusal(),
            "done": _DONE.get(self.text("done")),
            "longest_note": LONGEST_NOTE,
        }

    def link(self, route: str, *parts: str, **query: str | None) -> str:
        given = urlencode({key: value for key, value in query.items() if value})
        return f"{self.reverse_url(route, *parts)}{'?' * bool(given)}{given}"

    def task_page(self, task_id: str | None) -> str | None:
        """Flower has a page only for the tasks that it has seen and still remembers."""
        task = get_task_by_id(self.application.events, task_id)
        return self.link("task", task.uuid) if task else None

    def refusal(self) -> Failure | None:
        """Return why Flower would refuse a change through its own API, if it would."""
        try:
            BaseApiHandler.prepare(self)
        except HTTPError as error:
            remedy = "Start it with --basic-auth or --auth, or set FLOWER_UNAUTHENTICATED_API=true."
            return Failure(error.status_code, "Changes are off", f"Flower has no login. {remedy}")
        if self.application.options.read_only:
            return Failure(403, "Changes are off", "Flower is in read-only mode.")
        return None

    def show(self, template: str, **values: Any) -> None:
        # A page that the browser had kept would pass for a fresh one.
        self.set_header("Cache-Control", "no-store")
        self.render(template, **values, now=self.application.schedule.now())

    def write_error(self, status_code: int, **details: Any) -> None:
        _, error, _ = details.get("exc_info", (None, None, None))
        if isinstance(error, Failure):
            self.show_failure(error)
        else:
            super().write_error(status_code, **details)

    def show_failure(self, failure: Failure) -> None:
        self.render(self.failure_template, failure=failure)


class Overview(Page):
    @authenticated
    async def get(self) -> None:
        query = {word: self.text(word) for word in ("search", "health", "state", "limit")}
        chosen, limit = self.chosen(), self.page_size()
        if before := self.text("before"):
            after = await self.ask(lambda it: after_for_page_before(it, chosen, before, limit))
            self.redirect(self.link("schedule", **query, after=after, show="list"))
            return
        overview = await self.overview()
        self.show(
            "schedule.html",
            **overview,
            query=query,
            matches=await self._matches(overview),
            troubled=await self.ask(lambda it: _in_trouble(it, overview["status"])),
        )

    async def _matches(self, overview: dict[str, Any]) -> str:
        """Say how many entries pass the filter. Counting a common word stops early."""
        chosen, counts = self.chosen(), overview["counts"]
        words = [word for word in (chosen.health, chosen.state) if word]
        if not (words or chosen.search):
            return ""
        if not (self.text("after") or overview["next_after"]):
            number = len(overview["entries"])
        elif len(words) == 1 and not chosen.search and hasattr(counts, words[0]):
            number = getattr(counts, words[0])
        else:
            number = await self.ask(
                lambda it: it.count(
                    search=chosen.search,
                    health=chosen.health,
                    state=chosen.state,
                    limit=_MOST_COUNTED + 1,
                )
            )
            if number > _MOST_COUNTED:
                return f"More than {_MOST_COUNTED:,} matches"
        return formatting.counted(number, "match", "matches")


def _in_trouble(schedule: Schedule, status: Status) -> list[EntryView]:
    names = [*dict.fromkeys([*status.overdue_names, *status.failing_names])]
    return [entry for entry in map(schedule.get, names[:_MOST_IN_TROUBLE]) if entry]


class Picture(Page):
    """The part of the overview that takes longest, and that the page therefore fetches."""

    failure_template = "schedule_alert.html"

    @authenticated
    async def get(self) -> None:
        self.show("schedule_forecast.html", forecast=await self.forecast())


class NextRuns(Page):
    """What runs next or, given `at`, the entries in that bar of the forecast."""

    @authenticated
    async def get(self) -> None:
        limit, slot, is_complete = self.page_size(), None, True
        if self.text("at"):
            slot = start, end = self._quarter()
            now = self.application.schedule.now()
            found = await self.ask(lambda it: it.slot(max(start, now), end, limit=limit))
            runs, is_complete = list(found.runs), found.is_complete
        else:
            runs = await self.ask(lambda it: it.upcoming(limit))
        status = await self.ask(Schedule.status)
        self.show(
            "schedule_next.html", runs=runs, slot=slot, is_complete=is_complete, status=status
        )

    def _quarter(self) -> tuple[datetime, datetime]:
        at, length = self.text("at"), int(_QUARTER.total_seconds())
        if not (at.isdecimal() and len(at) <= 10):
            raise Failure(400, "Refused", f"at is {shown(at)}: use seconds since 1970")
        start, zone = int(at) // length * length, self.application.schedule.now().tzinfo
        return datetime.fromtimestamp(start, zone), datetime.fromtimestamp(start + length, zone)


class Entry(Page):
    @authenticated
    async def get(self) -> None:
        explanation = await self.explanation()
        status = await self.ask(Schedule.status)
        self.show("schedule_entry.html", explanation=explanation, status=status)
