"""The publisher for a real broker. Start reading at `CeleryPublisher.publish`."""

import time
from collections.abc import Mapping, Sequence
from contextlib import ExitStack, suppress
from functools import partial
from itertools import count
from typing import Any
from uuid import uuid4

from celery import Celery
from celery.exceptions import QueueNotFound
from celery.result import denied_join_result
from celery.utils.quorum_queues import detect_quorum_queues
from kombu.exceptions import EncodeError, SerializerNotInstalled

from anchorbeat.app.task_locks import is_lock_refusal
from anchorbeat.errors import BrokerUnavailable, StoreUnavailable
from anchorbeat.model.entry import Entry
from anchorbeat.model.message import OutgoingMessage, SendError, describe_error
from anchorbeat.publish.applier import Applier, Sending
from anchorbeat.publish.connect import open_connection
from anchorbeat.publish.connection import (
    UNSENDABLE,
    BrokerConnection,
    ConnectionLost,
    Refused,
)
from anchorbeat.publish.intercept import never_eager
from anchorbeat.publish.overrides import Overrides
from anchorbeat.publish.prepared import (
    Prepared,
    PreparedCall,
    PreparedCalls,
    arguments,
    canvas_starts,
)
from anchorbeat.publish.redis_connection import RedisConnection
from anchorbeat.publish.sender import Envelopes, MessageSender
from anchorbeat.publish.stock_hook import is_hooked, send_through_hook
from anchorbeat.publish.template import ROUTE_OPTIONS, FixedRouter, queue_of

_INVALID = (EncodeError, SerializerNotInstalled, QueueNotFound, *UNSENDABLE)
# Errors after which a run is not tried again.
_FINAL = ("invalid", "declined")
# Load balancers and firewalls drop a connection that has been silent for a minute or so.
_IDLE_SECONDS = 10


class CeleryPublisher:
    def __init__(self, app: Celery, namespace: str, *, shares_process: bool = False) -> None:
        """In a process shared with other work, take the plain path and set nothing global."""
        self._app, self._namespace = app, namespace
        self._calls = None if shares_process else PreparedCalls(app)
        self._envelopes: Envelopes = {}
        self._overrides = Overrides(app, namespace)
        self._broker: BrokerConnection | None = None
        self._used_at = 0.0

    def connect(self) -> None:
        if self._broker is not None:
            if time.monotonic() - self._used_at < _IDLE_SECONDS:
                return
            if not self._broker.answers():
                self.close()
        self._broker = self._broker or open_connection(self._app)
        self._used_at = time.monotonic()

    def close(self) -> None:
        broker, self._broker = self._broker, None
        self._envelopes.clear()
        self._overrides.close()
        if broker is not None:
            broker.close()

    def prepare(self, entry: Entry) -> None:
        if self._calls is not None:
            # Whatever is wrong with the entry is met again, and reported, when it is sent.
            with suppress(Exception), denied_join_result():
                self._calls.prepare(entry, for_envelope=isinstance(self._broker, RedisConnection))

    def publish(
        self, messages: Sequence[OutgoingMessage], store: str, now: int
    ) -> list[str | SendError]:
        try:
            self.connect()
        except BrokerUnavailable as error:
            return [SendError("outage", str(error))] * len(messages)
        assert self._broker is not None
        with ExitStack() as stack:
            if self._calls is not None:
                if self._calls.age():
                    self._envelopes.clear()
                # Without this, Redis's result backend would subscribe to every result.
                stack.enter_context(denied_join_result())
            return self._publish(self._broker, messages, store, now)

    def _publish(
        self, broker: BrokerConnection, messages: Sequence[OutgoingMessage], store: str, now: int
    ) -> list[str | SendError]:
        sender = MessageSender(self._app, broker, self._envelopes, store, now)
        batch = Batch(self._app, self._namespace, broker, self._calls, self._overrides, sender)
        # Once a run is held back, the entry's later runs must not overtake it.
        held: dict[Entry, SendError] = {}
        errors = broker.errors = {}
        queues: list[str] = []
        try:
            for outgoing in messages:
                queue = ""
                if held and outgoing.entry in held:
                    errors[outgoing] = held[outgoing.entry]
                else:
                    broker.current = outgoing
                    queue = _attempt(batch, broker, outgoing)
                    if broker.down:  # Also when an `apply_async` override has swallowed it.
                        raise broker.down
                    failure = errors.get(outgoing)
                    if failure and failure.kind not in _FINAL and not outgoing.item:
                        held[outgoing.entry] = failure
                queues.append(queue)
            broker.end_batch()
            self._used_at = time.monotonic()
        except (ConnectionLost, Refused) as error:
            broker.down = ConnectionLost(str(error))
            outage = SendError("outage", f"{broker.connection.as_uri()}: {error}")
            unsent = [*filter(None, broker.in_doubt()), *messages[len(queues) :]]
            errors |= dict.fromkeys(unsent, outage)
            self.close()
        finally:
            batch.finish()
        return [errors.get(outgoing) or queues[n] for n, outgoing in enumerate(messages)]


def _attempt(batch: "Batch", broker: BrokerConnection, outgoing: OutgoingMessage) -> str:
    try:
        return batch.send(outgoing)
    except ConnectionLost:
        raise
    except (Refused, StoreUnavailable) as refusal:
        broker.refuse(outgoing, str(refusal))
    except Exception as error:
        if is_lock_refusal(error):
            broker.errors[outgoing] = SendError("declined", "the task is already queued or running")
        else:
            detail, is_invalid = describe_error(error), isinstance(error, _INVALID)
            broker.errors[outgoing] = SendError("invalid" if is_invalid else "failed", detail)
    return ""


class Batch:
    """Sends each message of one batch by the cheapest path that is right for it."""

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
        # A token tells this sending of a run from any other. It is shaped like a UUID, because an
        # envelope also uses it as kombu's delivery tag.
        self._token_prefix, self._numbers = str(uuid4())[:-6], count()
        self._is_hooked = calls is not None and is_hooked()
        self._applier: Applier | None = None
        self._until_finished = ExitStack()

    def send(self, outgoing: OutgoingMessage) -> str:
        """Return the queue that the message was routed to, or "" if there is not just one."""
        task_id = outgoing.task_id(self._namespace)
        token = f"{self._token_prefix}{next(self._numbers):06x}"
        entry = outgoing.entry
        calls = None if self._is_hooked else self._calls
        prepared = calls.get(entry, outgoing.item) if calls else ()
        if not prepared or (entry.canvas and any(map(self._is_delayed_by_broker, prepared))):
            sending = Sending(outgoing, task_id, token, *arguments(entry, outgoing.item))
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
            and not (route.keys() <= ROUTE_OPTIONS and kwargs == first.call.kwargs)
        ) or (first.start and self._is_delayed_by_broker(first)):
            # `apply_async` is given the route that was already chosen. A routing function must be
            # asked only once for a message, since it may be alternating between queues.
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
        self._applier.send(sending, options)

    def _is_delayed_by_broker(self, prepared: PreparedCall) -> bool:
        """With quorum queues, Celery may route a message by the time that it has to wait."""
        driver = self._broker.connection.transport.driver_type
        return bool(prepared.start and detect_quorum_queues(self._app, driver)[0])

    def _send_canvas(
        self, outgoing: OutgoingMessage, prepared: Prepared, task_id: str, token: str
    ) -> None:
        headers = self._sender.headers(outgoing, task_id, token, outgoing.entry.options)
        starts = canvas_starts(outgoing.entry, task_id, headers, self._app.thread_oid)
        for first, (step, group, chain) in zip(prepared, starts, strict=True):
            template, route = first.template, first.template.fixed_route
            if chain:
                first = PreparedCall(template, first.call._replace(chain=chain), first.start)
            varying = template.times(first.start) | group
            self._sender.send_call(outgoing, first, route, step["id"], token, varying, step)
