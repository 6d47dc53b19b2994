"""The pages' data as JSON, under the rules of Flower's own API."""

import json
from collections.abc import Awaitable, Callable

from flower.api import BaseApiHandler
from tornado.web import authenticated

from anchorbeat.control.views import View
from anchorbeat.flower.handler import ScheduleHandler


class Json(ScheduleHandler, BaseApiHandler):
    def initialize(self, data: Callable[[ScheduleHandler], Awaitable[object]]) -> None:
        self._data = data

    @authenticated
    async def get(self) -> None:
        answer = json.dumps(await self._data(self), default=View.to_json)
        self.set_header("Content-Type", "application/json; charset=UTF-8")
        self.finish(answer)
