"""Sending each message of one batch by the cheapest path that is right for it."""

from collections.abc import Mapping
from contextlib import suppress
from functools import partial
from itertools import count
from typing import Any
from uuid import uuid4

from celery import Celery, signals
from kombu import Producer

from anchorbeat.core import canvas
from anchorbeat.core.run import HEADER, header_times, labelled
from anchorbeat.core.send import Send
from anchorbeat.publishing.diversion import celery_sender, diverted
from anchorbeat.publishing.envelope import NAME_HEADER, Blanks, Envelope
from anchorbeat.publishing.plans import Plan, Plans, arguments
from anchorbeat.publishing.shape import apply, is_celerys_own
from anchorbeat.publishing.stock_hook import is_hooked, send_through_hook
from anchorbeat.publishing.wire import Refused, Wire, refuse

# By shape and route. None where kombu does more than send one message.
Envelopes = dict[Any, Envelope | None]

_PUBLISH_SIGNALS = (signals.before_task_publish, signals.after_task_publish, signals.task_sent)


class Batch:
    def __init__(
        self, app: Celery, namespace: str, wire: Wire, plans: Plans | None, envelopes: Envelopes
    ) -> None:
        self._app, self._namespace, self._wire = app, namespace, wire
        self._plans, self._envelopes = plans, envelopes
        self._celery_sender = celery_sender(app)
        self._times: dict[tuple[int, int, str], tuple[dict[str, Any], Any]] = {}
        # Tokens look like UUIDs, because in an envelope they are also the delivery tag.
        self._token_prefix, self._numbers = str(uuid4())[:-6], count()
        self._sent_canvas = False
        self._is_hooked = plans is not None and is_hooked()
        self._names_results = app.conf.result_backend == "django-db"
        is_watched = (
            any(signal.receivers for signal in _PUBLISH_SIGNALS)
            or not is_celerys_own(Producer, "publish")
            or getattr(self._celery_sender, "__module__", "") != "celery.app.amqp"
        )
        self._envelope_kind = None if is_watched else wire.envelope_kind

    def send(self, send: Send) -> None:
        task_id = send.task_id(self._namespace)
        token = f"{self._token_prefix}{next(self._numbers):06x}"
        if self._is_hooked:
            send_through_hook(self._app, send.entry, partial(self._apply, send, task_id, token))
            return
        plan = self._plans.get(send.entry, send.item) if self._plans else None
        if plan is None:
            self._apply(send, task_id, token, send.entry.options)
            return
        shape = plan.shape
        route, expiry = shape.route(plan.call), shape.expiry()
        kind = None if shape.sends_event else self._envelope_kind
        if kind is None:
            self._send_planned(send, plan, route, task_id, token, expiry)
            return
        fields, call = self._shared(send)[1], plan.encoded(route, kind)
        blanks = Blanks(task_id, token, send.entry.name, send.key, expiry, fields, call)
        key = shape if shape.fixed_route is not None else (shape, repr(route))
        if envelope := self._envelopes.get(key):
            self._wire.push(*envelope.fill(blanks))
            return
        self._wire.recorded = recorded = list[tuple[Any, ...]]()
        try:
            self._send_planned(send, plan, route, task_id, token, expiry)
        finally:
            self._wire.recorded = None
        if key not in self._envelopes:
            self._envelopes[key] = kind.learn(recorded[0], blanks) if len(recorded) == 1 else None

    def finish(self) -> None:
        if self._sent_canvas and self._plans:
            # A group subscribes to its results whatever it is told, and beat never reads them.
            with suppress(Exception):
                self._app.backend.result_consumer.stop()

    def _send_planned(
        self, send: Send, plan: Plan, route: Any, task_id: str, token: str, expiry: str | None
    ) -> None:
        message = plan.shape.message(task_id, plan.call, expiry)
        headers = self._headers(send, token, route.get("headers"))
        self._hand_over(plan.shape.name, message, {**route, "headers": headers})

    def _apply(self, send: Send, task_id: str, token: str, options: Mapping[str, Any]) -> None:
        entry = send.entry
        args, kwargs = arguments(entry, send.item)
        headers = self._headers(send, token, options.get("headers"))
        with diverted(self._app, self._hand_over):
            if entry.canvas is None:
                apply(self._app, entry.task, args, kwargs, {**options, "headers": headers}, task_id)
                return
            self._sent_canvas = True
            options = {name: value for name, value in options.items() if name != "headers"}
            steps = canvas.stamped(entry.canvas, task_id, headers)
            self._app.signature(steps).apply_async(args, dict(kwargs), **options)

    def _hand_over(self, name: str, message: Any, options: dict[str, Any]) -> None:
        if message.sent_event and (header := (options.get("headers") or {}).get(HEADER)):
            message.sent_event["kwargs"] = labelled(message.sent_event["kwargs"], header)
        try:
            # kombu's own retry could deliver one token twice, and so run the task twice.
            self._celery_sender(self._wire.producer, name, message, **{**options, "retry": False})
        except Refused as refusal:
            refuse(self._wire.current, str(refusal))  # An override may swallow the exception.
            raise

    def _headers(self, send: Send, token: str, own: dict[str, Any] | None) -> dict[str, Any]:
        header = {"entry": send.entry.name, "token": token, **self._shared(send)[0]}
        if send.item:
            header["key"] = send.item.key
        headers = {**(own or {}), "celery_beat_task": True, HEADER: header}
        if self._names_results:
            headers[NAME_HEADER] = send.entry.name
        return headers

    def _shared(self, send: Send) -> tuple[dict[str, Any], Any]:
        """Return the part of the header that many runs of a batch share, also encoded."""
        entry = send.entry
        key = (id(entry.trigger), send.planned, entry.policy.overlap)
        shared = self._times.get(key)
        if shared is None:
            fields = {**header_times(entry.trigger, send.planned), "overlap": entry.policy.overlap}
            kind = self._envelope_kind
            shared = self._times[key] = (fields, kind.encode_fields(fields) if kind else None)
        return shared
