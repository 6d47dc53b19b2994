"""Flower's application, with our routes, our templates and a tab in its navigation."""

from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path
from typing import Any

from flower.app import Flower, rewrite_handler
from tornado.template import Loader, Template
from tornado.web import url

from anchorbeat.control import Schedule
from anchorbeat.flower import api, changes, pages
from anchorbeat.flower.handler import EXPECTED, ScheduleHandler

_ACTS = "pause|resume|run|rerun|cancel|remove"
# A name goes in the query: in a path, browsers and proxies would rewrite its slashes and dots.
ROUTES = [
    url("/schedule", pages.Overview, name="schedule"),
    url("/schedule/forecast", pages.Picture, name="schedule-forecast"),
    url("/schedule/entry", pages.Entry, name="schedule-entry"),
    url("/schedule/next", pages.NextRuns, name="schedule-next"),
    url(f"/schedule/entry/({_ACTS})", changes.Act, name="schedule-change"),
    url("/schedule/edit", changes.Edit, name="schedule-edit"),
    url("/schedule/preview", changes.Preview, name="schedule-preview"),
    url("/schedule/hold", changes.Hold, name="schedule-hold"),
    url("/schedule/release", changes.Release, name="schedule-release"),
    url("/api/schedule", api.Json, {"data": ScheduleHandler.overview}),
    url("/api/schedule/forecast", api.Json, {"data": ScheduleHandler.forecast}),
    url("/api/schedule/entry", api.Json, {"data": ScheduleHandler.explanation}),
]

_TEMPLATES = Path(__file__).with_name("templates")


class FlowerWithSchedule(Flower):
    def __init__(self, **settings: Any) -> None:
        super().__init__(**settings, template_loader=_Templates(settings["template_path"]))
        prefix = self.options.url_prefix
        self.add_handlers(".*", [rewrite_handler(r, prefix) if prefix else r for r in ROUTES])
        self.schedule = Schedule(self.capp)
        # Threads of our own, so that a store that hangs takes none from Flower's other pages.
        self.schedule_threads = ThreadPoolExecutor(8, "anchorbeat-page")
        # One, so that the forecast leaves room for the pages however many people are looking.
        self.forecast_thread = ThreadPoolExecutor(1, "anchorbeat-forecast")

    def start_http_server(self) -> Any:
        # Connect and import the code's entries before the first visitor, who is told any error.
        with suppress(*EXPECTED):
            self.schedule.counts()
        return super().start_http_server()


class _Templates(Loader):
    def _create_template(self, name: str) -> Template:
        ours = _TEMPLATES / name
        source = (ours if ours.exists() else Path(self.root, name)).read_text("utf-8")
        if name == "navbar.html":
            source = source.replace("</ul>", '{% include "schedule_tab.html" %}</ul>', 1)
        return Template(source, name=name, loader=self)
