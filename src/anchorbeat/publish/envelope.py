"""The fastest path: on Redis a message is one JSON text, which can be filled in like a form.

An envelope is learnt from a message that went the ordinary way, by cutting out the values that
differ from run to run. It is kept only if filling it in gives that very message back, and if the
message has no unknown field, which might differ in the next one.
"""

import json
import re
from base64 import b64encode
from json.encoder import encode_basestring_ascii as quoted
from operator import itemgetter
from typing import NamedTuple, Self
from uuid import uuid4

from anchorbeat.model.header import HEADER, Fields

# django-celery-results has a column for the entry's name, and fills it from this header.
NAME_HEADER = "periodic_task_name"

# What kombu is known to put in a message.
_PARTS = {"body", "content-encoding", "content-type", "headers", "properties"}
_PROPERTIES = {
    *("correlation_id", "reply_to", "delivery_mode", "priority", "expiration"),
    *("body_encoding", "delivery_info", "delivery_tag"),
}
# In the order in which `fill` lists them. The varying headers follow.
_HOLES = ("id", "tag", "header", "name", "argsrepr", "kwargsrepr", "body")

# The JSON for the last three holes, which is the same for every run of an entry.
EncodedCall = tuple[str, str, str]


class Blanks(NamedTuple):
    """The values of one message."""

    task_id: str
    token: str
    name: str
    key: str | None
    # Those of Celery's headers that are set for each message, such as `eta`.
    varying: dict[str, str | int]
    # From `encode_fields`: the rest of our header, which many runs of a batch share.
    fields: str
    call: EncodedCall


def encode_fields(fields: Fields) -> str:
    """Return the JSON of part of our header, without its opening brace."""
    return json.dumps(fields, separators=(",", ":"))[1:]


def encode_call(argsrepr: str, kwargsrepr: str, body: bytes) -> EncodedCall:
    return quoted(argsrepr), quoted(kwargsrepr), f'"{b64encode(body).decode()}"'


class Envelope:
    def __init__(self, key: str, text: str, order: list[int]) -> None:
        """`key` is the Redis list. `text` has a `%s` for each hole, and `order` says which."""
        self._key, self._text, self._order = key, text, itemgetter(*order)

    @classmethod
    def learn(
        cls, recorded: tuple[str, str], blanks: Blanks, headers: set[str], *, has_name: bool
    ) -> Self | None:
        """Return the envelope of what kombu pushed, unless it has more than the known headers."""
        key, payload = recorded
        original, message = json.loads(payload), json.loads(payload)
        if not (
            message.keys() <= _PARTS
            and message["properties"].keys() <= _PROPERTIES
            and message["headers"].keys() <= headers
        ):
            return None
        table, properties = message["headers"], message["properties"]
        # A named exchange has bindings, which may change at any time.
        if properties["delivery_info"]["exchange"]:
            return None
        secret = uuid4().hex
        mark = {hole: f"{secret}{index}" for index, hole in enumerate((*_HOLES, *blanks.varying))}
        for part in (table, properties):
            part.update({name: mark["id"] for name in part if part[name] == blanks.task_id})
        table.update({name: mark[name] for name in ("argsrepr", "kwargsrepr", *blanks.varying)})
        table[HEADER] = mark["header"]
        if has_name:
            table[NAME_HEADER] = mark["name"]
        properties["delivery_tag"], message["body"] = mark["tag"], mark["body"]
        parts = re.split(rf'"{secret}(\d+)"', json.dumps(message).replace("%", "%%"))
        envelope = cls(key, "%s".join(parts[::2]), [int(index) for index in parts[1::2]])
        original["properties"]["delivery_tag"] = blanks.token
        return envelope if json.loads(envelope.fill(blanks)[1]) == original else None

    def fill(self, blanks: Blanks) -> tuple[str, str]:
        """Return the Redis list, and the message to push onto it."""
        task_id, token, name, key, varying, fields, call = blanks
        name, key = quoted(name), "" if key is None else f', "key": {quoted(key)}'
        header = f'{{"entry": {name}, "id": "{task_id}", "token": "{token}"{key}, {fields}'
        holes: tuple[str, ...] = (f'"{task_id}"', f'"{token}"', header, name, *call)
        if varying:
            holes += tuple([quoted(v) if type(v) is str else str(v) for v in varying.values()])
        return self._key, self._text % self._order(holes)
