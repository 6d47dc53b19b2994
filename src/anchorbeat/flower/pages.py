"""The pages, and the forms on them."""

from typing import Any
from urllib.parse import urlencode

from flower.api import BaseApiHandler
from flower.utils.tasks import get_task_by_id
from tornado.web import HTTPError, RequestHandler, authenticated

from anchorbeat.control import Schedule, formatting
from anchorbeat.control.pausing import LONGEST_NOTE
from anchorbeat.control.views import OutcomeView
from anchorbeat.flower.handler import Failure, ScheduleHandler

_DONE = {"pause": "Paused.", "resume": "Resumed.", "run": "One run has been sent."}
# As on Flower's own pages.
_BADGES = {
    "SUCCESS": "text-bg-success",
    "FAILURE": "text-bg-danger",
    "STARTED": "task-state-started",
    "RETRY": "text-bg-warning",
}


class _Page(ScheduleHandler):
    def get_template_namespace(self) -> dict[str, Any]:
        words = ("clean", "clock_time", "counted", "distance", "span")
        return {
            **super().get_template_namespace(),
            **{word: getattr(formatting, word) for word in words},
            "link": self.link,
            "task_of": self.task_of,
        }

    def link(self, route: str, *parts: str, **query: str | None) -> str:
        given = urlencode({key: value for key, value in query.items() if value})
        return f"{self.reverse_url(route, *parts)}{'?' * bool(given)}{given}"

    def task_of(self, outcome: OutcomeView) -> tuple[str | None, str, str | None]:
        """Return the state of a run's task, its badge, and its page if Flower has seen it."""
        task = get_task_by_id(self.application.events, outcome.task_id)
        # PENDING only says that nothing is known of it yet.
        stored = None if outcome.task_state == "PENDING" else outcome.task_state
        state = task.state if task else stored
        page = self.link("task", task.uuid) if task else None
        return state, _BADGES.get(state or "", "text-bg-secondary"), page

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

    def write_error(self, status_code: int, **details: Any) -> None:
        _, error, _ = details.get("exc_info", (None, None, None))
        if isinstance(error, Failure):
            self.show_failure(error)
        else:
            super().write_error(status_code, **details)

    def show_failure(self, failure: Failure) -> None:
        self.render("schedule_failure.html", failure=failure)


class Overview(_Page):
    @authenticated
    async def get(self) -> None:
        self.render("schedule.html", **await self.overview(), now=self.application.schedule.now())


class Picture(_Page):
    """The part of the overview that takes longest, and that the page therefore fetches."""

    @authenticated
    async def get(self) -> None:
        self.render("schedule_forecast.html", forecast=await self.forecast())

    def show_failure(self, failure: Failure) -> None:
        self.render("schedule_alert.html", failure=failure)


class Entry(_Page):
    @authenticated
    async def get(self) -> None:
        self.render(
            "schedule_entry.html",
            explanation=await self.explanation(),
            status=await self.ask(Schedule.status),
            now=self.application.schedule.now(),
            refusal=self.refusal(),
            done=_DONE.get(self.text("done")),
            longest_note=LONGEST_NOTE,
        )


class Change(_Page):
    def prepare(self) -> None:
        if refusal := self.refusal():
            raise refusal

    def check_xsrf_cookie(self) -> None:
        # Tornado calls this before all else, but a stranger should hear first about the login.
        if self.current_user:
            self.prepare()
        super().check_xsrf_cookie()
        # Flower asks for the token only under OAuth, and checks nothing when it has no login.
        RequestHandler.check_xsrf_cookie(self)

    @authenticated
    async def post(self, change: str) -> None:
        name, note = self.text("name"), self.text("note").strip()
        changes = {
            "pause": lambda schedule: schedule.pause(name, note),
            "resume": lambda schedule: schedule.resume(name),
            "run": lambda schedule: schedule.run_now(name),
        }
        await self.ask(changes[change])
        self.redirect(self.link("schedule-entry", name=name, done=change), status=303)
