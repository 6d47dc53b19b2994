"""Sending the runs of one batch, each by the cheapest path that is right for it.

Every path ends in `Batch._hand_over`, but for an envelope, which goes straight to the connection.
"""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import cached_property, partial
from itertools import count
from typing import Any
from uuid import uuid4

from celery import Celery, signals
from celery.exceptions import QueueNotFound
from celery.utils.quorum_queues import detect_quorum_queues
from kombu import Producer
from kombu.exceptions import EncodeError, SerializerNotInstalled

from anchorbeat.app.task_locks import TaskCall, is_lock_refusal
from anchorbeat.errors import StoreUnavailable
from anchorbeat.model.canvas import Signature
from anchorbeat.model.header import (
    HEADER,
    Fields,
    labelled,
    own_fields,
    shared_fields,
    sharing_key,
    stamped,
    without_own,
)
from anchorbeat.model.message import OutgoingMessage, SendError, describe_error
from anchorbeat.publish.connection import UNSENDABLE, BrokerConnection, ConnectionLost, Refused
from anchorbeat.publish.envelope import NAME_HEADER, Blanks, Envelope, encode_fields
from anchorbeat.publish.intercept import intercept
from anchorbeat.publish.overrides import Overrides, fields_of, first_calls, overrides_apply_async
from anchorbeat.publish.prepared import OWN_NAME, PreparedCalls, arguments
from anchorbeat.publish.redis_connection import RedisConnection
from anchorbeat.publish.stock_hook import is_hooked, send_through_hook
from anchorbeat.publish.template import (
    BEAT_HEADER,
    CELERY_HEADERS,
    ROUTE_OPTIONS,
    Call,
    FixedRouter,
    apply_call,
    is_celerys_own,
    queue_of,
)

_PUBLISH_SIGNALS = (signals.before_task_publish, signals.after_task_publish, signals.task_sent)
_INVALID = (EncodeError, SerializerNotInstalled, QueueNotFound, *UNSENDABLE)
# Errors after which a run is not tried again.
_FINAL = ("invalid", "declined")
# A template has an envelope for each route, and a routing function may never give one twice.
_MOST_ENVELOPES = 1000


class Batch:
    def __init__(
        self,
        app: Celery,
        namespace: str,
        broker: BrokerConnection,
        calls: PreparedCalls | None,
        overrides: Overrides,
        store: str,
        now: int,
    ) -> None:
        """`calls` is None in a process that is shared with other work."""
        self._app, self._namespace, self._broker = app, namespace, broker
        self._calls, self._overrides = calls, overrides
        self._store, self._now = store, now
        # A token tells this sending of a run from any other. It is shaped like a UUID, because an
        # envelope also uses it as kombu's delivery tag.
        self._token_prefix, self._numbers = str(uuid4())[:-6], count()
        self._shared_fields: dict[object, tuple[Fields, str]] = {}
        self._store_outage: StoreUnavailable | None = None
        self._has_applied_canvas = False
        self._is_hooked = calls is not None and is_hooked()
        # An envelope passes by Celery's sender and kombu, so it is used only if nobody would miss
        # seeing the message there.
        is_watched = (
            any(signal.receivers for signal in _PUBLISH_SIGNALS)
            or getattr(app.amqp.send_task_message, "__module__", "") != "celery.app.amqp"
            or not is_celerys_own(Producer, "publish")
        )
        self._redis = broker if isinstance(broker, RedisConnection) and not is_watched else None

    def send_all(self, messages: Sequence[OutgoingMessage]) -> list[str | SendError]:
        broker, queues = self._broker, list[str]()
        errors = broker.errors = {}
        # Once a run is held back, the entry's later runs must not overtake it.
        held: dict[object, SendError] = {}
        try:
            for outgoing in messages:
                broker.current, queue = outgoing, ""
                if held and outgoing.entry in held:
                    errors[outgoing] = held[outgoing.entry]
                else:
                    queue = self._attempt(outgoing)
                # The exception itself may have been swallowed, as by an `apply_async` override.
                if broker.down:
                    raise broker.down
                if outgoing in errors and errors[outgoing].kind not in _FINAL and not outgoing.item:
                    held[outgoing.entry] = errors[outgoing]
                queues.append(queue)
            broker.end_batch()
        except (ConnectionLost, Refused) as error:
            broker.down = ConnectionLost(str(error))
            outage = SendError("outage", f"{broker.connection.as_uri()}: {error}")
            unsent = [*broker.in_doubt(), *messages[len(queues) :]]
            errors |= dict.fromkeys(unsent, outage)
        if self._has_applied_canvas and self._calls:
            # A group subscribes to its results whatever it is told, and beat never reads them.
            with suppress(Exception):
                self._app.backend.result_consumer.stop()
        return [errors.get(outgoing) or queues[n] for n, outgoing in enumerate(messages)]

    def _attempt(self, outgoing: OutgoingMessage) -> str:
        """Return the queue that the message was routed to, or "" if there is not just one."""
        try:
            return self._send(outgoing)
        except StoreUnavailable as outage:
            self._store_outage = outage
            self._broker.refuse(outgoing, str(outage))
        except Refused as refusal:
            self._broker.refuse(outgoing, str(refusal))
        except Exception as error:
            self._broker.errors[outgoing] = _send_error(error)
        return ""

    def _send(self, outgoing: OutgoingMessage) -> str:
        entry, task_id = outgoing.entry, outgoing.task_id(self._namespace)
        token = f"{self._token_prefix}{next(self._numbers):06x}"
        calls = self._calls.get(entry, outgoing.item) if self._calls and not self._is_hooked else ()
        if not calls or (entry.canvas and any(map(self._is_delayed_by_broker, calls))):
            apply = partial(self._apply, outgoing, task_id, token, *arguments(entry, outgoing.item))
            if self._is_hooked:
                return send_through_hook(self._app, entry, apply)
            return apply(entry.options)
        if entry.canvas:
            headers = self._headers(outgoing, task_id, token, entry.options)
            self._send_canvas(outgoing, calls, stamped(entry.canvas, task_id, headers), token)
            return ""
        [call] = calls
        template, kwargs = call.template, call.kwargs
        route, queue = template.fixed_route, template.fixed_queue
        if route is None:
            route = template.route(call.args, kwargs := dict(kwargs))
            queue = queue_of(route)
        if (
            route is not template.fixed_route
            and not (route.keys() <= ROUTE_OPTIONS and kwargs == call.kwargs)
        ) or (call.start and self._is_delayed_by_broker(call)):
            # `apply_async` is given the route that was already chosen. A routing function must be
            # asked only once for a message, since it may be alternating between queues.
            options = {**entry.options, "router": FixedRouter(route)}
            self._apply(outgoing, task_id, token, call.args, kwargs, options)
        else:
            self._send_call(outgoing, call, route, task_id, token, call.times())
        return queue

    def _is_delayed_by_broker(self, call: Call) -> bool:
        """With quorum queues, Celery may route a message by the time that it has to wait."""
        driver = self._broker.connection.transport.driver_type
        return bool(call.start and detect_quorum_queues(self._app, driver)[0])

    def _send_canvas(
        self, outgoing: OutgoingMessage, calls: Sequence[Call], whole: Signature, token: str
    ) -> None:
        """Send the first task of a chain, or every task of a group."""
        steps, is_group = whole["kwargs"]["tasks"], whole["subtask_type"] == "group"
        if not is_group:
            for step in steps[1:]:
                step["options"].setdefault("reply_to", self._app.thread_oid)
            calls = [replace(calls[0], chain=steps[:0:-1], encoded=None)]
        for index, call in enumerate(calls):
            fields, route = fields_of(steps[index]), call.template.fixed_route
            place = {"group": fields["run"], "group_index": index} if is_group else {}
            self._send_call(
                outgoing, call, route, fields["id"], token, call.times() | place, fields
            )

    def _send_call(
        self,
        outgoing: OutgoingMessage,
        call: Call,
        route: Any,
        task_id: str,
        token: str,
        varying: dict[str, Any],
        step: Fields | None = None,
    ) -> None:
        """Send by envelope, or else by template. In a canvas, `step` is our whole header."""
        template, envelopes = call.template, call.template.envelopes
        if redis := None if template.sends_event else self._redis:
            fields = encode_fields(without_own(step)) if step else self._shared(outgoing)[1]
            name, encoded = outgoing.entry.name, call.encoded or call.encode(route)
            blanks: Blanks = task_id, token, name, outgoing.item_key, fields, encoded, varying
            key = (route is template.fixed_route or repr(route), *varying)
            if envelope := envelopes.get(key):
                redis.push(*envelope.fill(blanks))
                return
        headers = self._headers(outgoing, task_id, token, route) | ({HEADER: step} if step else {})
        message, options = call.message(task_id, varying), {**route, "headers": headers}
        send = partial(self._hand_over, template.name, message, options)
        if redis and key not in envelopes and len(envelopes) < _MOST_ENVELOPES:
            pushed, known = redis.record(send), {*CELERY_HEADERS, *headers}
            envelopes[key] = pushed and Envelope.learn(pushed, blanks, known, self._has_name(route))
        else:
            send()

    def _apply(
        self,
        outgoing: OutgoingMessage,
        task_id: str,
        token: str,
        args: tuple[Any, ...],
        kwargs: Mapping[str, Any],
        options: Mapping[str, Any],
    ) -> str:
        """Send a run through `apply_async`, and whatever wraps or overrides it."""
        app, entry, queues = self._app, outgoing.entry, list[str]()

        def publish(name: str, message: Any, routed: dict[str, Any]) -> None:
            """Take a message from Celery. An override may send others besides the run's own."""
            is_the_run = name == entry.task or message.properties["correlation_id"] == task_id
            if is_the_run and not entry.canvas:
                # Our headers are added after routing, where they displace none of a route's.
                routed = {**routed, "headers": self._headers(outgoing, task_id, token, routed)}
            self._hand_over(name, message, routed)
            if is_the_run or HEADER in (routed.get("headers") or ()):
                queues.append("" if entry.canvas else queue_of(routed))

        headers = self._headers(outgoing, task_id, token, options)
        if entry.canvas:
            self._has_applied_canvas = True
            steps = stamped(entry.canvas, task_id, headers)
            calls = first_calls(app, steps, args, kwargs)
            rest = {name: value for name, value in options.items() if name != "headers"}
            apply = partial(app.signature(steps).apply_async, args, dict(kwargs), **rest)
        else:
            task = app.tasks.get(entry.task)
            calls = [(TaskCall(task, task_id, args, kwargs), headers[HEADER])]
            # An override may publish by a way of its own, so it is given our headers.
            given = {**options, "headers": headers} if overrides_apply_async(task) else options
            apply = apply_call(app, entry.task, args, kwargs, given, task_id)
        if not any(overrides_apply_async(call.task) for call, _ in calls):
            intercept(app, publish, apply)
        elif self._store_outage:
            # Overrides need the store, which has already failed once in this batch. Trying it
            # again for each message would take seconds every time.
            raise self._store_outage
        elif not self._overrides.send(self._broker, outgoing, calls, apply, publish):
            return ""
        if calls and not queues:
            declined = SendError("declined", "the task's apply_async published nothing")
            self._broker.errors.setdefault(outgoing, declined)
        return queues[-1] if queues else ""

    def _hand_over(self, name: str, message: Any, options: dict[str, Any]) -> None:
        """Have Celery's sender publish a message on our connection."""
        if message.sent_event and (header := (options.get("headers") or {}).get(HEADER)):
            message.sent_event["kwargs"] = labelled(message.sent_event["kwargs"], header)
        # kombu's own retry could deliver one token twice, and so run the task twice.
        options = {**options, "retry": False}
        self._app.amqp.send_task_message(self._broker.producer, name, message, **options)

    def _headers(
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


def _send_error(error: Exception) -> SendError:
    if is_lock_refusal(error):
        return SendError("declined", "the task is already queued or running")
    return SendError("invalid" if isinstance(error, _INVALID) else "failed", describe_error(error))
