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
from typing import Self
from uuid import uuid4

from kombu.utils.encoding import str_to_bytes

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
_HOLES = ("id", "token", "name", "key", "fields", "argsrepr", "kwargsrepr", "body")

# The JSON for the last three holes, which is the same for every run of an entry.
EncodedCall = tuple[str, str, str]
# The values of one message: the task id, the token, the entry's name, the item's key, the rest of
# our header from `encode_fields`, the call, and the headers such as `eta` that are set each time.
Blanks = tuple[str, str, str, str | None, str, EncodedCall, dict[str, str | int]]


def encode_fields(fields: Fields) -> str:
    """Return the JSON of part of our header, without its opening brace."""
    return json.dumps(fields, separators=(",", ":"))[1:]


def encode_call(argsrepr: str, kwargsrepr: str, body: str | bytes) -> EncodedCall:
    return quoted(argsrepr), quoted(kwargsrepr), f'"{b64encode(str_to_bytes(body)).decode()}"'


class Envelope:
    def __init__(self, key: str, texts: list[str], holes: list[int]) -> None:
        """`key` is the Redis list. A hole, given by its number, lies between each two texts."""
        self._key, self._texts = key, tuple(texts)
        order = [0]
        for place, hole in enumerate(holes, 1):
            order += [len(texts) + hole, place]
        self._in_order = itemgetter(*order)

    @classmethod
    def learn(
        cls, recorded: tuple[str, str], blanks: Blanks, headers: set[str], has_name: bool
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
        # Each value is replaced by a mark, at which the JSON is then cut.
        (task_id, token, *_, varying), secret = blanks, uuid4().hex
        mark = {hole: f"{secret}{number}" for number, hole in enumerate((*_HOLES, *varying))}
        for part in (table, properties):
            part.update({name: mark["id"] for name in part if part[name] == task_id})
        table.update({name: mark[name] for name in ("argsrepr", "kwargsrepr", *varying)})
        table[HEADER] = secret
        if has_name:
            table[NAME_HEADER] = mark["name"]
        properties["delivery_tag"], message["body"] = mark["token"], mark["body"]
        header = '{{"entry":"{name}","id":"{id}","token":"{token}","{key}""{fields}"'.format(**mark)
        text = json.dumps(message, separators=(",", ":")).replace(f'"{secret}"', header)
        parts = re.split(rf'"{secret}(\d+)"', text)
        envelope = cls(key, parts[::2], [int(number) for number in parts[1::2]])
        original["properties"]["delivery_tag"] = token
        return envelope if json.loads(envelope.fill(blanks)[1]) == original else None

    def fill(self, blanks: Blanks) -> tuple[str, str]:
        """Return the Redis list, and the message to push onto it."""
        task_id, token, name, key, fields, call, varying = blanks
        key = "" if key is None else f'"key":{quoted(key)},'
        parts = self._texts + (f'"{task_id}"', f'"{token}"', quoted(name), key, fields) + call  # noqa: RUF005
        if varying:
            parts += tuple([quoted(v) if type(v) is str else str(v) for v in varying.values()])
        return self._key, "".join(self._in_order(parts))
