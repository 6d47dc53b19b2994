"""Flower's application, with our routes, our templates and a tab in its navigation."""

from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path
from typing import Any

from flower.app import Flower, rewrite_handler
from tornado.template import Loader, Template
from tornado.web import url

from anchorbeat.console.operations import OPERATIONS
from anchorbeat.console.pages import PAGES
from anchorbeat.console.request import EXPECTED
from anchorbeat.control import Schedule
from anchorbeat.flower.handlers import Change, Json, Page

# An entry's name goes in the query: in a path, browsers and proxies would rewrite slashes and dots.
_PATHS = {
    **{page: f"/schedule/{page}" for page in PAGES},
    **{key: f"/schedule/entry/{key}" for key, each in OPERATIONS.items() if each.meaning},
    **{key: f"/schedule/{key}" for key in ("hold", "release")},
    "overview": "/schedule",
}
ROUTES = [
    *(
        url(path, Change if page in OPERATIONS else Page, {"page": page}, f"schedule-{page}")
        for page, path in _PATHS.items()
    ),
    *(
        url(f"/api{_PATHS[page]}", Json, {"page": page})
        for page in ("overview", "entry", "forecast")
    ),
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
        # The forecast and the next runs read thousands of entries. With one thread between them,
        # they leave room for the other pages however many people are looking.
        self.forecast_thread = ThreadPoolExecutor(1, "anchorbeat-forecast")

    def start(self) -> None:
        # Connect and import the code's entries before the first visitor, who is told any error.
        with suppress(*EXPECTED):
            self.schedule.counts()
        super().start()


class _Templates(Loader):
    def _create_template(self, name: str) -> Template:
        ours = _TEMPLATES / name
        source = (ours if ours.exists() else Path(self.root, name)).read_text("utf-8")
        if name == "navbar.html":
            source = source.replace("</ul>", '{% include "schedule_tab.html" %}</ul>', 1)
        # Before Flower 2.2, a page could not have a title of its own.
        source = source.replace("<title>Flower<", "<title>{% block title %}Flower{% end %}<")
        return Template(source, name=name, loader=self)
