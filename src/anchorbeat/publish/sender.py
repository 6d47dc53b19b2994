"""Putting our headers on the messages of one batch, and giving those to the connection."""

from collections.abc import Mapping
from functools import cached_property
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
from anchorbeat.publish import known_fields
from anchorbeat.publish.connection import BrokerConnection
from anchorbeat.publish.envelope import NAME_HEADER, Blanks, Envelope
from anchorbeat.publish.intercept import celery_sender
from anchorbeat.publish.prepared import PreparedCall
from anchorbeat.publish.stand_ins import ProducerStandIn
from anchorbeat.publish.template import BEAT_HEADER, is_celerys_own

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
        self._shared_fields: dict[object, tuple[Fields, Any]] = {}
        is_watched = (
            any(signal.receivers for signal in _PUBLISH_SIGNALS)
            or getattr(self._celery_sender, "__module__", "") != "celery.app.amqp"
        )
        self._envelope_kind = None if is_watched else broker.envelope_kind
        is_wrapped = self._envelope_kind and not is_celerys_own(Producer, "publish")
        self._stand_in = ProducerStandIn(broker.producer) if is_wrapped else None

    def send_call(
        self,
        outgoing: OutgoingMessage,
        prepared: PreparedCall,
        route: Any,
        task_id: str,
        token: str,
        varying: dict[str, Any],
        step: Fields | None = None,
        given: Mapping[str, Any] | None = None,
    ) -> None:
        """`step` is our whole header, in a canvas. `given` takes the place of a route's headers."""
        template, stand_in = prepared.template, None
        may_change = self._stand_in and not prepared.call.is_immutable
        if kind := None if template.sends_event or may_change else self._envelope_kind:
            fields = kind.encode_fields(without_own(step)) if step else self._shared(outgoing)[1]
            filled = varying
            if given:
                filled = {**varying, **given}
                filled.pop(BEAT_HEADER, None)
            name, call = outgoing.entry.name, prepared.encoded(route, kind)
            blanks = Blanks(task_id, token, name, outgoing.item_key, filled, fields, call)
            key = (template, route is template.fixed_route or repr(route), *filled)
            envelope, stand_in = self._envelopes.get(key), self._stand_in
            if envelope and not stand_in:
                self._broker.push(*envelope.fill(blanks))
                return
        message = template.message(task_id, prepared.call, varying)
        options = route if given is None else {"headers": given}
        headers = self.headers(outgoing, task_id, token, options)
        if step:
            headers[HEADER] = step
        if stand_in and envelope and envelope.publish_call:
            message.headers.update(headers)
            push, fill = self._broker.push, envelope.fill
            stand_in.repeat(envelope.publish_call, message, lambda: push(*fill(blanks)))
            return
        self._broker.recorded = recorded = list[tuple[Any, ...]]()
        try:
            self.hand_over(template.name, message, {**route, "headers": headers}, stand_in)
        finally:
            self._broker.recorded = None
        if kind and key not in self._envelopes:
            known = {*known_fields.HEADERS, *headers}
            envelope = kind.learn(recorded[0], blanks, known) if len(recorded) == 1 else None
            if envelope and stand_in:
                envelope.publish_call = stand_in.latest
                envelope = envelope if stand_in.latest else None
            self._envelopes[key] = envelope

    def hand_over(
        self, name: str, message: Any, options: dict[str, Any], producer: Producer | None = None
    ) -> None:
        if message.sent_event and (header := (options.get("headers") or {}).get(HEADER)):
            message.sent_event["kwargs"] = labelled(message.sent_event["kwargs"], header)
        # kombu's own retry could deliver one token twice, and so run the task twice.
        options = {**options, "retry": False}
        self._celery_sender(producer or self._broker.producer, name, message, **options)

    def headers(
        self, outgoing: OutgoingMessage, task_id: str, token: str, options: Mapping[str, Any]
    ) -> dict[str, Any]:
        header = {**own_fields(outgoing, task_id, token), **self._shared(outgoing)[0]}
        headers = {**(options.get("headers") or {}), BEAT_HEADER: True, HEADER: header}
        if self._names_results:
            headers[NAME_HEADER] = outgoing.entry.name
        return headers

    @cached_property
    def _names_results(self) -> bool:
        """Whether django-celery-results keeps the results, however the backend was named."""
        modules = {base.__module__ for base in type(self._app.backend).__mro__}
        return "django_celery_results.backends.database" in modules

    def _shared(self, outgoing: OutgoingMessage) -> tuple[dict[str, Any], Any]:
        """Return the part of the header that many runs of a batch share, also encoded."""
        key = sharing_key(outgoing)
        shared = self._shared_fields.get(key)
        if shared is None:
            fields, kind = shared_fields(outgoing, self._store, self._now), self._envelope_kind
            shared = (fields, kind.encode_fields(fields) if kind else None)
            self._shared_fields[key] = shared
        return shared
