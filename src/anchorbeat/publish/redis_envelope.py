"""On Redis, a message is one JSON text."""

import json
import re
from base64 import b64encode
from json.encoder import encode_basestring_ascii as quoted
from math import isfinite
from operator import itemgetter
from typing import Any, Self
from uuid import uuid4

from kombu.utils.json import JSONEncoder
from msgspec.json import Encoder

from anchorbeat.model.header import HEADER
from anchorbeat.publish import known_fields
from anchorbeat.publish.envelope import NAME_HEADER, Blanks, Envelope

# In the order in which `fill` lists them. The varying headers follow.
_HOLES = ("id", "tag", "header", "name", "argsrepr", "kwargsrepr", "body")
_encode = JSONEncoder().encode
# The hook is for subclasses of str, such as Django's SafeString.
_encode_quickly = Encoder(enc_hook=str.__str__).encode


class RedisEnvelope(Envelope):
    def __init__(self, key: str, text: str, order: list[int]) -> None:
        self._key, self._text, self._order = key, text, itemgetter(*order)

    @staticmethod
    def encode_fields(fields: dict[str, Any]) -> str:
        try:
            return _encode_quickly(fields).decode("ascii")[1:]
        except UnicodeError:  # Like kombu, escape all else.
            return json.dumps(fields)[1:]

    @staticmethod
    def encode_call(argsrepr: str, kwargsrepr: str, body: bytes) -> tuple[str, str, str]:
        return quoted(argsrepr), quoted(kwargsrepr), f'"{b64encode(body).decode()}"'

    @classmethod
    def learn(cls, recorded: tuple[str, str], blanks: Blanks, headers: set[str]) -> Self | None:
        key, payload = recorded
        original, message = json.loads(payload), json.loads(payload)
        if not (
            message.keys() <= known_fields.REDIS_PARTS
            and message["properties"].keys() <= known_fields.REDIS_PROPERTIES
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
        if NAME_HEADER in table:
            table[NAME_HEADER] = mark["name"]
        properties["delivery_tag"], message["body"] = mark["tag"], mark["body"]
        parts = re.split(rf'"{secret}(\d+)"', json.dumps(message).replace("%", "%%"))
        envelope = cls(key, "%s".join(parts[::2]), [int(index) for index in parts[1::2]])
        original["properties"]["delivery_tag"] = blanks.token
        return envelope if json.loads(envelope.fill(blanks)[1]) == original else None

    def fill(self, blanks: Blanks) -> tuple[str, str]:
        task_id, token, name, key, varying, fields, call = blanks
        name, key = quoted(name), "" if key is None else f', "key": {quoted(key)}'
        header = f'{{"entry": {name}, "id": "{task_id}", "token": "{token}"{key}, {fields}'
        holes = (f'"{task_id}"', f'"{token}"', header, name, *call)
        if varying:
            holes += tuple([quoted(v) if type(v) is str else _as_json(v) for v in varying.values()])
        return self._key, self._text % self._order(holes)


def _as_json(value: Any) -> str:
    """A number takes less time to write than the encoder takes to start."""
    is_number = type(value) is int or (type(value) is float and isfinite(value))
    return str(value) if is_number else _encode(value)
