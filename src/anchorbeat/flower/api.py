"""The pages' data as JSON, under the rules of Flower's own API."""

import json

from flower.api import BaseApiHandler
from tornado.web import authenticated

from anchorbeat.control.views import View
from anchorbeat.flower.handler import ScheduleHandler


class _Json(ScheduleHandler, BaseApiHandler):
    def answer(self, data: object) -> None:
        self.set_header("Content-Type", "application/json; charset=UTF-8")
        self.finish(json.dumps(data, default=View.to_json))


class Overview(_Json):
    @authenticated
    async def get(self) -> None:
        self.answer(await self.overview())


class Entry(_Json):
    @authenticated
    async def get(self) -> None:
        self.answer(await self.explanation())


class Forecast(_Json):
    @authenticated
    async def get(self) -> None:
        self.answer(await self.forecast())
