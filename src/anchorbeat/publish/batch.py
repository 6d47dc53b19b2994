"""Sending each message of one batch by the cheapest path that is right for it."""

from collections.abc import Mapping
from contextlib import ExitStack, suppress
from functools import partial
from itertools import count
from typing import Any
from uuid import uuid4

from celery import Celery
from celery.utils.quorum_queues import detect_quorum_queues

from anchorbeat.model.message import OutgoingMessage
from anchorbeat.publish import flat_canvas, known_fields
from anchorbeat.publish.applier import Applier, Sending
from anchorbeat.publish.connection import BrokerConnection
from anchorbeat.publish.intercept import never_eager, remembering_eager
from anchorbeat.publish.overrides import Overrides
from anchorbeat.publish.prepared import Prepared, PreparedCall, PreparedCalls, arguments
from anchorbeat.publish.sender import MessageSender
from anchorbeat.publish.stock_hook import is_hooked, send_through_hook
from anchorbeat.publish.template import FixedRouter, queue_of


class Batch:
    def __init__(
        self,
        app: Celery,
        namespace: str,
        broker: BrokerConnection,
        calls: PreparedCalls | None,
        overrides: Overrides,
        sender: MessageSender,
    ) -> None:
        self._app, self._namespace, self._broker = app, namespace, broker
        self._calls, self._overrides, self._sender = calls, overrides, sender
        # Tokens look like UUIDs, because in an envelope they are also the delivery tag.
        self._token_prefix, self._numbers = str(uuid4())[:-6], count()
        self._is_hooked = calls is not None and is_hooked()
        self._applier: Applier | None = None
        self._until_finished = ExitStack()

    def send(self, outgoing: OutgoingMessage) -> str:
        """Return the queue that the message was routed to, or "" if there is not just one."""
        task_id = outgoing.task_id(self._namespace)
        token = f"{self._token_prefix}{next(self._numbers):06x}"
        entry = outgoing.entry
        prepared = self._calls.get(entry, outgoing.item) if self._calls else ()
        if (
            not prepared
            or self._is_hooked
            or prepared[0].template.is_wrapped
            or (entry.canvas and any(map(self._is_delayed_by_broker, prepared)))
        ):
            expected = prepared[0] if prepared and not entry.canvas else None
            args, kwargs = expected.call[:2] if expected else arguments(entry, outgoing.item)
            sending = Sending(outgoing, task_id, token, args, kwargs, expected)
            if self._is_hooked:
                send_through_hook(self._app, entry, partial(self._apply, sending))
            else:
                self._apply(sending, entry.options)
            return sending.queue
        if entry.canvas:
            self._send_canvas(outgoing, prepared, task_id, token)
            return ""
        [first] = prepared
        template, args, kwargs = first.template, first.call.args, first.call.kwargs
        route, queue = template.fixed_route, template.fixed_queue
        if route is None:
            route = template.route(args, kwargs := dict(kwargs))
            queue = queue_of(route)
        if (
            route is not template.fixed_route
            and not (route.keys() <= known_fields.ROUTE and kwargs == first.call.kwargs)
        ) or (first.start and self._is_delayed_by_broker(first)):
            # Routers are not asked twice: one may be taking turns between queues.
            options = {**entry.options, "router": FixedRouter(route)}
            self._apply(Sending(outgoing, task_id, token, args, kwargs), options)
        else:
            times = template.times(first.start)
            self._sender.send_call(outgoing, first, route, task_id, token, times)
        return queue

    def finish(self) -> None:
        self._until_finished.close()
        if self._applier and self._applier.sent_canvas and self._calls:
            # A group subscribes to its results whatever it is told, and beat never reads them.
            with suppress(Exception):
                self._app.backend.result_consumer.stop()

    def _apply(self, sending: Sending, options: Mapping[str, Any]) -> None:
        if self._applier is None:
            self._applier = Applier(self._app, self._broker, self._sender, self._overrides)
            self._until_finished.enter_context(never_eager(self._app))
            if self._calls:
                self._until_finished.enter_context(remembering_eager(self._app))
        self._applier.send(sending, options)

    def _is_delayed_by_broker(self, prepared: PreparedCall) -> bool:
        """With quorum queues, Celery may route a message by the time that it has to wait."""
        driver = self._broker.connection.transport.driver_type
        return bool(prepared.start and detect_quorum_queues(self._app, driver)[0])

    def _send_canvas(
        self, outgoing: OutgoingMessage, prepared: Prepared, task_id: str, token: str
    ) -> None:
        headers = self._sender.headers(outgoing, task_id, token, outgoing.entry.options)
        starts = flat_canvas.starts(outgoing.entry, task_id, headers, self._app.thread_oid)
        for first, (step, group, chain) in zip(prepared, starts, strict=True):
            template, route = first.template, first.template.fixed_route
            if chain:
                first = PreparedCall(template, first.call._replace(chain=chain), first.start)
            varying = template.times(first.start) | group
            self._sender.send_call(outgoing, first, route, step["id"], token, varying, step)
