"""Sending each message of one batch by the cheapest path that is right for it."""

from collections.abc import Mapping
from contextlib import suppress
from functools import cached_property, partial
from itertools import count
from typing import Any
from uuid import uuid4

from celery import Celery, signals
from celery.utils.quorum_queues import detect_quorum_queues
from kombu import Producer

from anchorbeat.errors import StoreUnavailable
from anchorbeat.integration.publish import flat_canvas, known_fields
from anchorbeat.integration.publish.connection import BrokerConnection, Refused
from anchorbeat.integration.publish.envelope import NAME_HEADER, Blanks, Envelope
from anchorbeat.integration.publish.intercept import Sender, celery_sender, intercepted
from anchorbeat.integration.publish.overrides import (
    AlreadyReceived,
    Overrides,
    overrides_apply_async,
)
from anchorbeat.integration.publish.prepared import Prepared, PreparedCall, PreparedCalls, arguments
from anchorbeat.integration.publish.stock_hook import is_hooked, send_through_hook
from anchorbeat.integration.publish.template import (
    BEAT_HEADER,
    FixedRouter,
    apply,
    is_celerys_own,
    queue_of,
)
from anchorbeat.integration.task_locks import TaskCall
from anchorbeat.model import canvas
from anchorbeat.model.header import (
    HEADER,
    Fields,
    labelled,
    own_fields,
    shared_fields,
    sharing_key,
    without_own,
)
from anchorbeat.model.message import OutgoingMessage, SendError

# By template and route. None where kombu does more than send one message of known fields.
Envelopes = dict[Any, Envelope | None]

_PUBLISH_SIGNALS = (signals.before_task_publish, signals.after_task_publish, signals.task_sent)


class Batch:
    def __init__(
        self,
        app: Celery,
        namespace: str,
        broker: BrokerConnection,
        calls: PreparedCalls | None,
        envelopes: Envelopes,
        overrides: Overrides,
        store: str,
        now: int,
    ) -> None:
        self._app, self._namespace, self._broker = app, namespace, broker
        self._calls, self._envelopes, self._overrides = calls, envelopes, overrides
        self._celery_sender = celery_sender(app)
        self._store, self._now = store, now
        self._shared_fields: dict[object, tuple[Fields, Any]] = {}
        # Tokens look like UUIDs, because in an envelope they are also the delivery tag.
        self._token_prefix, self._numbers = str(uuid4())[:-6], count()
        self._sent_canvas = False
        # The queue that the latest `apply_async` chose.
        self._applied_to = ""
        self._is_hooked = calls is not None and is_hooked()
        self._store_outage: StoreUnavailable | None = None
        is_watched = (
            any(signal.receivers for signal in _PUBLISH_SIGNALS)
            or not is_celerys_own(Producer, "publish")
            or getattr(self._celery_sender, "__module__", "") != "celery.app.amqp"
        )
        self._envelope_kind = None if is_watched else broker.envelope_kind

    def send(self, outgoing: OutgoingMessage) -> str:
        """Return the queue that the message was routed to, or "" if there is not just one."""
        task_id = outgoing.task_id(self._namespace)
        token = f"{self._token_prefix}{next(self._numbers):06x}"
        entry = outgoing.entry
        calls = None if self._is_hooked else self._calls
        prepared = calls.get(entry, outgoing.item) if calls else ()
        if not prepared or (entry.canvas and any(map(self._is_delayed_by_broker, prepared))):
            self._applied_to = ""
            given = arguments(entry, outgoing.item)
            send_with = partial(self._apply, outgoing, task_id, token, *given)
            if self._is_hooked:
                send_through_hook(self._app, entry, send_with)
            else:
                send_with(entry.options)
            return self._applied_to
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
            self._apply(outgoing, task_id, token, args, kwargs, options)
        else:
            self._send_call(outgoing, first, route, task_id, token, template.times(first.start))
        return queue

    def finish(self) -> None:
        if self._sent_canvas and self._calls:
            # A group subscribes to its results whatever it is told, and beat never reads them.
            with suppress(Exception):
                self._app.backend.result_consumer.stop()

    def _is_delayed_by_broker(self, prepared: PreparedCall) -> bool:
        """With quorum queues, Celery may route a message by the time that it has to wait."""
        driver = self._broker.connection.transport.driver_type
        return bool(prepared.start and detect_quorum_queues(self._app, driver)[0])

    def _send_canvas(
        self, outgoing: OutgoingMessage, prepared: Prepared, task_id: str, token: str
    ) -> None:
        headers = self._headers(outgoing, task_id, token, outgoing.entry.options)
        starts = flat_canvas.starts(outgoing.entry, task_id, headers, self._app.thread_oid)
        for first, (step, group, chain) in zip(prepared, starts, strict=True):
            template, route = first.template, first.template.fixed_route
            if chain:
                first = PreparedCall(template, first.call._replace(chain=chain), first.start)
            varying = template.times(first.start) | group
            self._send_call(outgoing, first, route, step["id"], token, varying, step)

    def _send_call(
        self,
        outgoing: OutgoingMessage,
        prepared: PreparedCall,
        route: Any,
        task_id: str,
        token: str,
        varying: dict[str, Any],
        step: Fields | None = None,
    ) -> None:
        """`step` is our whole header, for a task of a canvas."""
        template = prepared.template
        kind = None if template.sends_event else self._envelope_kind
        if kind:
            fields = kind.encode_fields(without_own(step)) if step else self._shared(outgoing)[1]
            name, call = outgoing.entry.name, prepared.encoded(route, kind)
            blanks = Blanks(task_id, token, name, outgoing.item_key, varying, fields, call)
            key = (template, route is template.fixed_route or repr(route), *varying)
            if envelope := self._envelopes.get(key):
                self._broker.push(*envelope.fill(blanks))
                return
        message = template.message(task_id, prepared.call, varying)
        headers = self._headers(outgoing, task_id, token, route) | ({HEADER: step} if step else {})
        self._broker.recorded = recorded = list[tuple[Any, ...]]()
        try:
            self._hand_over(template.name, message, {**route, "headers": headers})
        finally:
            self._broker.recorded = None
        if kind and key not in self._envelopes:
            known = {*known_fields.HEADERS, *headers}
            is_single = len(recorded) == 1
            self._envelopes[key] = kind.learn(recorded[0], blanks, known) if is_single else None

    def _apply(
        self,
        outgoing: OutgoingMessage,
        task_id: str,
        token: str,
        args: tuple[Any, ...],
        kwargs: Mapping[str, Any],
        options: Mapping[str, Any],
    ) -> None:
        app, entry = self._app, outgoing.entry
        headers = self._headers(outgoing, task_id, token, options)
        steps = canvas.stamped(entry.canvas, task_id, headers) if entry.canvas else None
        calls = (
            _first_calls(app, steps, args, kwargs)
            if steps
            else [(TaskCall(app.tasks.get(entry.task), task_id, args, kwargs), headers[HEADER])]
        )
        is_overridden = any(overrides_apply_async(call.task) for call, _ in calls)
        is_published = False

        def call_celery(sender: Sender) -> None:
            with intercepted(app, sender):
                if steps:
                    self._sent_canvas = True
                    rest = {name: value for name, value in options.items() if name != "headers"}
                    app.signature(steps).apply_async(args, dict(kwargs), **rest)
                else:
                    # Our headers are added after routing, where they displace none of a route's.
                    # But an override may publish by a way of its own.
                    given = {**options, "headers": headers} if is_overridden else options
                    apply(app, entry.task, args, kwargs, given, task_id)

        def publish(name: str, message: Any, routed: dict[str, Any]) -> None:
            nonlocal is_published
            is_the_run = name == entry.task or message.properties["correlation_id"] == task_id
            if is_the_run and not steps:
                routed = {**routed, "headers": self._headers(outgoing, task_id, token, routed)}
                self._applied_to = queue_of(routed)
            self._hand_over(name, message, routed)
            is_published |= is_the_run or HEADER in (routed.get("headers") or ())

        if not is_overridden:
            call_celery(publish)
        elif self._store_outage:  # Each wait for the store would take seconds.
            raise self._store_outage
        else:
            try:
                self._overrides.send(self._broker, outgoing, calls, call_celery, publish)
            except AlreadyReceived:
                return
            except StoreUnavailable as error:
                self._store_outage = error
                raise
        if calls and not is_published:
            declined = SendError("declined", "the task's apply_async published nothing")
            self._broker.errors.setdefault(outgoing, declined)

    def _hand_over(self, name: str, message: Any, options: dict[str, Any]) -> None:
        if message.sent_event and (header := (options.get("headers") or {}).get(HEADER)):
            message.sent_event["kwargs"] = labelled(message.sent_event["kwargs"], header)
        try:
            # kombu's own retry could deliver one token twice, and so run the task twice.
            self._celery_sender(self._broker.producer, name, message, **{**options, "retry": False})
        except Refused as refusal:
            # An override may swallow the exception.
            self._broker.refuse(self._broker.current, str(refusal))
            raise

    def _headers(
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


def _first_calls(
    app: Celery, steps: canvas.Signature, args: tuple[Any, ...], kwargs: Mapping[str, Any]
) -> list[tuple[TaskCall, Fields]]:
    """Return the calls that start a canvas, each with our header. Workers send the rest."""
    headers = [step["options"]["headers"][HEADER] for step in canvas.tasks(steps)]
    waiting = {number for header in headers for number in header["later"]}
    return [
        (
            TaskCall(
                app.tasks.get(step["task"]),
                step["options"]["task_id"],
                (*before, *step["args"]),
                step["kwargs"] if step.get("immutable") else {**step["kwargs"], **kwargs},
            ),
            step["options"]["headers"][HEADER],
        )
        for step, before in canvas.inputs(steps, args)
        if step["options"]["headers"][HEADER]["step"] not in waiting
    ]
