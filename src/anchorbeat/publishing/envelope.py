"""The text that kombu wrote to Redis for one message, with blanks for what differs in the next."""

import json
import re
from operator import itemgetter
from typing import NamedTuple
from uuid import uuid4

from anchorbeat.core.run import HEADER

NAME_HEADER = "periodic_task_name"


class Blanks(NamedTuple):
    """Each is a piece of JSON."""

    task_id: str
    delivery_tag: str
    header: str
    expires: str
    name: str
    argsrepr: str
    kwargsrepr: str
    body: str


class Envelope:
    def __init__(self, key: str, text: str, order: list[int]) -> None:
        self.key, self._text, self._order = key, text, itemgetter(*order)

    @classmethod
    def learn(cls, pushed: list[tuple[str, str]], blanks: Blanks) -> "Envelope | None":
        """Return an envelope, provided that filling it in gives back the message it came from."""
        if len(pushed) != 1:
            return None
        [(key, payload)] = pushed
        original, message = json.loads(payload), json.loads(payload)
        headers, properties = message["headers"], message["properties"]
        # A named exchange has bindings, which may change at any time.
        if properties["delivery_info"]["exchange"]:
            return None
        secret, task_id = uuid4().hex, headers["id"]
        mark = Blanks(*(f"{secret}{index}" for index in range(len(Blanks._fields))))
        for fields in (headers, properties):
            fields.update(
                {name: mark.task_id for name, value in fields.items() if value == task_id}
            )
        headers.update(argsrepr=mark.argsrepr, kwargsrepr=mark.kwargsrepr, expires=mark.expires)
        headers[HEADER] = mark.header
        if NAME_HEADER in headers:
            headers[NAME_HEADER] = mark.name
        properties["delivery_tag"], message["body"] = mark.delivery_tag, mark.body
        parts = re.split(rf'"{secret}(\d)"', json.dumps(message).replace("%", "%%"))
        envelope = cls(key, "%s".join(parts[::2]), [int(index) for index in parts[1::2]])
        tag = json.dumps(original["properties"]["delivery_tag"])
        again = envelope.fill(blanks._replace(delivery_tag=tag))
        return envelope if json.loads(again) == original else None

    def fill(self, blanks: tuple[str, ...]) -> str:
        text: str = self._text % self._order(blanks)
        return text
