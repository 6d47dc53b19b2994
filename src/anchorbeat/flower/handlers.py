"""Flower's side of the console: its login, its threads, its task pages and the JSON API."""

import asyncio
import json
from base64 import b64decode
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any
from urllib.parse import urlencode

from flower.api import BaseApiHandler
from flower.utils.tasks import get_task_by_id
from flower.views import BaseHandler
from tornado.web import HTTPError, RequestHandler, authenticated

from anchorbeat.console import pages
from anchorbeat.console.operations import OPERATIONS
from anchorbeat.console.request import EXPECTED, Failure, Request
from anchorbeat.control.formatting import clean
from anchorbeat.control.views import View
from anchorbeat.model.stdlib import T


@dataclass(kw_only=True)
class _Request(Request):
    application: Any

    def address(self, page: str, query: dict[str, Any]) -> str:
        return f"{self.application.reverse_url(f'schedule-{page}')}?{urlencode(query)}".rstrip("?")

    def task_page(self, task_id: str) -> str | None:
        """Flower has a page only for the tasks that it has seen and still remembers."""
        task = get_task_by_id(self.application.events, task_id)
        return self.application.reverse_url("task", task.uuid) if task else None


class _Handler(BaseHandler):
    def initialize(self, page: str) -> None:
        self.page = page

    async def ask(self, question: Callable[[Request], T]) -> T:
        """Ask in a thread, since reading the store would hold up Flower's event loop."""
        application, refusal = self.application, self._refusal()
        request = _Request(
            "Flower",
            application.schedule,
            self._decoded(self.request.query_arguments),
            self._decoded(self.request.body_arguments),
            is_post=self.request.method == "POST",
            user=self._login(),
            permissions={"view", *(each.permission for each in OPERATIONS.values() if not refusal)},
            csrf_input=self.xsrf_form_html(),
            refusal=refusal,
            refreshes=application.options.auto_refresh,
            application=application,
        )
        is_heavy = self.page in ("forecast", "next")
        threads = application.forecast_thread if is_heavy else application.schedule_threads
        return await asyncio.get_running_loop().run_in_executor(threads, question, request)

    def _decoded(self, arguments: Mapping[str, list[bytes]]) -> dict[str, list[str]]:
        """Flower's own reader would trim and escape the values."""
        return {
            key: [self.decode_argument(v, key) for v in some] for key, some in arguments.items()
        }

    def _login(self) -> str:
        """Under OAuth Flower knows the user. Under basic auth it only knows that there is one."""
        if isinstance(self.current_user, str):
            return self.current_user
        if not self.application.options.basic_auth:
            return ""
        credentials = b64decode(self.request.headers["Authorization"].split()[1])
        return credentials.decode().partition(":")[0]

    def _refusal(self) -> Failure | None:
        """Return why Flower would refuse a change through its own API, if it would."""
        try:
            BaseApiHandler.prepare(self)
        except HTTPError as error:
            remedy = "Start it with --basic-auth or --auth, or set FLOWER_UNAUTHENTICATED_API=true."
            return Failure(error.status_code, "Changes are off", f"Flower has no login. {remedy}")
        if getattr(self.application.options, "read_only", False):  # New in Flower 2.2.
            return Failure(403, "Changes are off", "Flower is in read-only mode.")
        return None


class Page(_Handler):
    @authenticated
    async def get(self) -> None:
        response = await self.ask(partial(pages.respond, page=self.page))
        self.set_status(response.status)
        for header, value in response.headers.items():
            self.set_header(header, value)
        if response.title:
            self.render("schedule.html", response=response)
        else:
            self.finish(response.body)


class Change(Page):
    """An operation's page, whose form is sent back to the same address."""

    post = Page.get

    def prepare(self) -> None:
        # Tornado makes this check by itself only if the application asks, as Flower does from 2.2.
        if self.request.method == "POST":
            self.check_xsrf_cookie()

    def check_xsrf_cookie(self) -> None:
        # Tornado calls this before all else, but a stranger should hear first about the login,
        # and someone who may change nothing about that.
        if self.current_user and not self._refusal():
            super().check_xsrf_cookie()
            # Flower asks for the token only under OAuth, and checks nothing when it has no login.
            RequestHandler.check_xsrf_cookie(self)


def _overview(request: Request) -> dict[str, Any]:
    schedule, page = request.schedule, pages.list_page(request)
    return {
        "status": schedule.status(),
        "counts": schedule.counts(),
        "entries": page.entries,
        "total": page.total,
        "is_total_exact": page.is_total_exact,
        "next_after": page.entries[-1].name if page.has_next else None,
    }


class Json(_Handler, BaseApiHandler):
    """The pages' data, under the rules of Flower's own API."""

    @authenticated
    async def get(self) -> None:
        questions: dict[str, Callable[[Request], object]] = {
            "overview": _overview,
            "entry": pages.explanation_of,
            "forecast": lambda request: request.schedule.forecast(),
        }
        try:
            found = await self.ask(questions[self.page])
            kind, answer = "application/json", json.dumps(found, default=View.to_json)
        except EXPECTED as error:
            failure = Failure.of(error)
            self.set_status(failure.status)
            kind, answer = "text/plain", clean(f"{failure.headline}. {failure.detail}")
        self.set_header("Content-Type", f"{kind}; charset=UTF-8")
        self.finish(answer)
