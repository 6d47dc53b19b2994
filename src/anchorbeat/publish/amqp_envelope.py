"""In AMQP a message's properties are packed in a row, and its headers are a table among them."""

from functools import cache
from typing import Any, NamedTuple, Self
from uuid import uuid4

from amqp import Message
from amqp.serialization import decode_properties_basic, dumps

from anchorbeat.model.header import HEADER
from anchorbeat.publish import known_fields
from anchorbeat.publish.envelope import NAME_HEADER, Blanks, Envelope

_OWN_HEADERS = {HEADER, NAME_HEADER, "argsrepr", "kwargsrepr"}


class _Packed(NamedTuple):
    """All that py-amqp's frame writer asks of a message."""

    packed_properties: bytes
    body: bytes

    def _serialize_properties(self) -> bytes:
        return self.packed_properties


class AmqpEnvelope(Envelope):
    def __init__(self, message: Any, address: tuple[Any, ...], blanks: Blanks) -> None:
        self._address, task_id = address, blanks.task_id
        headers = message.properties["application_headers"]
        self._has_name = NAME_HEADER in headers
        # Task ids are UUIDs, so another takes the place of this one without moving any length.
        own = {*_OWN_HEADERS, *blanks.varying}
        constant = {name: value for name, value in headers.items() if name not in own}
        self._rows = _rows(constant).split(task_id.encode())
        mark = {uuid4().hex: None}
        marked = Message(**{**message.properties, "application_headers": mark})
        self._front, back = marked._serialize_properties().split(dumps("F", [mark]))
        self._back = back.split(task_id.encode())

    @staticmethod
    def encode_fields(fields: dict[str, Any]) -> bytes:
        return _rows(fields)

    @staticmethod
    def encode_call(argsrepr: str, kwargsrepr: str, body: bytes) -> tuple[bytes, bytes]:
        return _text_row("argsrepr", argsrepr) + _text_row("kwargsrepr", kwargsrepr), body

    @classmethod
    def learn(cls, recorded: tuple[Any, ...], blanks: Blanks, headers: set[str]) -> Self | None:
        message, *address = recorded
        if not (
            message.properties.keys() <= known_fields.AMQP_PROPERTIES
            and message.properties["application_headers"].keys() <= headers
        ):
            return None
        envelope = cls(message, tuple(address), blanks)
        body = message.body.encode() if isinstance(message.body, str) else message.body
        packed, again = envelope.fill(blanks)[0]
        ours, theirs = (
            decode_properties_basic(each, 0)[0]
            for each in (packed, message._serialize_properties())
        )
        return envelope if (ours, again) == (theirs, body) else None

    def fill(self, blanks: Blanks) -> tuple[Any, ...]:
        task_id, token, name, key, varying, fields, (reprs, body) = blanks
        own = _text_row("entry", name) + _text_row("id", task_id) + _text_row("token", token)
        own += fields
        if key is not None:
            own += _text_row("key", key)
        new_id = task_id.encode()
        rows = [new_id.join(self._rows), reprs, _label(HEADER), b"F", len(own).to_bytes(4), own]
        for label, value in varying.items():
            rows.append(_text_row(label, value) if type(value) is str else _rows({label: value}))
        if self._has_name:
            rows.append(_text_row(NAME_HEADER, name))
        table = b"".join(rows)
        packed = b"".join((self._front, len(table).to_bytes(4), table, new_id.join(self._back)))
        return _Packed(packed, body), *self._address


def _rows(fields: dict[str, Any]) -> bytes:
    """Return a table without the length that it starts with."""
    return bytes(dumps("F", [fields])[4:])


def _text_row(name: str, text: str) -> bytes:
    value = text.encode(errors="surrogatepass")
    return b"%bS%b%b" % (_label(name), len(value).to_bytes(4), value)


@cache
def _label(name: str) -> bytes:
    return bytes(dumps("s", [name]))
