"""Putting our headers on the messages of one batch, and giving those to the connection."""

from collections.abc import Mapping
from functools import cached_property, partial
from typing import Any

from celery import Celery, signals
from kombu import Producer

from anchorbeat.model.header import (
    HEADER,
    Fields,
    labelled,
    own_fields,
    shared_fields,
    sharing_key,
    without_own,
)
from anchorbeat.model.message import OutgoingMessage
from anchorbeat.publish.connection import BrokerConnection
from anchorbeat.publish.envelope import NAME_HEADER, Blanks, Envelope, encode_fields
from anchorbeat.publish.intercept import celery_sender
from anchorbeat.publish.prepared import OWN_NAME, PreparedCall
from anchorbeat.publish.redis_connection import RedisConnection
from anchorbeat.publish.template import BEAT_HEADER, CELERY_HEADERS, is_celerys_own

# By template and route. None where kombu does more than send one message of known fields.
Envelopes = dict[Any, Envelope | None]

_PUBLISH_SIGNALS = (signals.before_task_publish, signals.after_task_publish, signals.task_sent)


class MessageSender:
    def __init__(
        self, app: Celery, broker: BrokerConnection, envelopes: Envelopes, store: str, now: int
    ) -> None:
        self._app, self._broker, self._envelopes = app, broker, envelopes
        self._store, self._now = store, now
        self._celery_sender = celery_sender(app)
        self._shared_fields: dict[object, tuple[Fields, str]] = {}
        # An envelope passes by Celery's sender and kombu, so it is used only if nobody would miss
        # seeing the message there.
        is_watched = (
            any(signal.receivers for signal in _PUBLISH_SIGNALS)
            or getattr(self._celery_sender, "__module__", "") != "celery.app.amqp"
            or not is_celerys_own(Producer, "publish")
        )
        self._redis = broker if isinstance(broker, RedisConnection) and not is_watched else None

    def send_call(
        self,
        outgoing: OutgoingMessage,
        prepared: PreparedCall,
        route: Any,
        task_id: str,
        token: str,
        varying: dict[str, Any],
        step: Fields | None = None,
    ) -> None:
        """Send by envelope, or else by template. In a canvas, `step` is our whole header."""
        template = prepared.template
        if redis := None if template.sends_event else self._redis:
            fields = encode_fields(without_own(step)) if step else self._shared(outgoing)[1]
            name, call = outgoing.entry.name, prepared.encoded(route)
            blanks: Blanks = task_id, token, name, outgoing.item_key, fields, call, varying
            key = (template, route is template.fixed_route or repr(route), *varying)
            if envelope := self._envelopes.get(key):
                redis.push(*envelope.fill(blanks))
                return
        message = template.message(task_id, prepared.call, varying)
        headers = self.headers(outgoing, task_id, token, route)
        if step:
            headers[HEADER] = step
        send = partial(self.hand_over, template.name, message, {**route, "headers": headers})
        if not redis or key in self._envelopes:
            send()
            return
        pushed, known, envelope = redis.record(send), {*CELERY_HEADERS, *headers}, None
        if len(pushed) == 1:
            envelope = Envelope.learn(pushed[0], blanks, known, has_name=self._has_name(route))
        self._envelopes[key] = envelope

    def hand_over(self, name: str, message: Any, options: dict[str, Any]) -> None:
        """Have Celery's sender publish a message on our connection."""
        if message.sent_event and (header := (options.get("headers") or {}).get(HEADER)):
            message.sent_event["kwargs"] = labelled(message.sent_event["kwargs"], header)
        # kombu's own retry could deliver one token twice, and so run the task twice.
        options = {**options, "retry": False}
        self._celery_sender(self._broker.producer, name, message, **options)

    def headers(
        self, outgoing: OutgoingMessage, task_id: str, token: str, options: Mapping[str, Any]
    ) -> dict[str, Any]:
        header = {**own_fields(outgoing, task_id, token), **self._shared(outgoing)[0]}
        headers = {**(options.get("headers") or {}), BEAT_HEADER: True, HEADER: header}
        if self._has_name(options):
            headers[NAME_HEADER] = outgoing.entry.name
        return headers

    def _has_name(self, options: Mapping[str, Any]) -> bool:
        """Whether the message is to have its entry's name in django-celery-results' header."""
        return self._names_results or (options.get("headers") or {}).get(NAME_HEADER) == OWN_NAME

    @cached_property
    def _names_results(self) -> bool:
        """Whether django-celery-results keeps the results, however the backend was named."""
        modules = {base.__module__ for base in type(self._app.backend).__mro__}
        return "django_celery_results.backends.database" in modules

    def _shared(self, outgoing: OutgoingMessage) -> tuple[Fields, str]:
        """Return the part of the header that many runs of a batch share, also encoded."""
        key = sharing_key(outgoing)
        shared = self._shared_fields.get(key)
        if shared is None:
            fields = shared_fields(outgoing, self._store, self._now)
            shared = self._shared_fields[key] = fields, encode_fields(fields)
        return shared
