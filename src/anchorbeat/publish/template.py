"""What `apply_async` builds for one task with one set of options, worked out once.

Celery is asked to build one message, which is caught before it is sent. Later messages are copies
of it with their own id, arguments and times.
"""

import inspect
from collections.abc import Mapping
from dataclasses import dataclass
from datetime import UTC, datetime, timedelta
from functools import partial
from types import FunctionType
from typing import Any

from celery import VERSION, Celery
from celery.app.amqp import task_message
from celery.app.routes import MapRoute
from celery.utils.saferepr import saferepr
from kombu import Exchange, Queue, compression, serialization

from anchorbeat.publish.envelope import EncodedCall, Envelope, encode_call
from anchorbeat.publish.intercept import intercept

# The options and message fields that a template is known to get right: each is either the same
# for every run, or is filled in. A field that a later Celery adds might differ from one message to
# the next, so anything that is not listed here sends the entry through `apply_async`.
#
# Options that only Celery's sender and kombu read, and so that a router may give.
ROUTE_OPTIONS = {
    *("queue", "exchange", "exchange_type", "routing_key", "priority", "delivery_mode"),
    *("mandatory", "immediate", "retry", "retry_policy", "serializer", "compression"),
    *("expiration", "headers"),
}
# An entry's options.
_ENTRY_OPTIONS = {
    *ROUTE_OPTIONS,
    *("expires", "time_limit", "soft_time_limit", "ignore_result", "shadow", "link", "link_error"),
}

# What Celery puts in a message. kombu adds the header "compression".
CELERY_HEADERS = {
    *("lang", "task", "id", "root_id", "parent_id", "group", "group_index", "shadow", "origin"),
    *("eta", "expires", "retries", "timelimit", "ignore_result", "replaced_task_nesting"),
    *("argsrepr", "kwargsrepr", "stamped_headers", "stamps", "compression"),
}
_EVENT = {"uuid", "root_id", "parent_id", "name", "args", "kwargs", "retries", "eta", "expires"}

BEAT_HEADER = "celery_beat_task"

_PROBE_ID = "anchorbeat-probe"


def _has_known_fields(message: Any, options: Mapping[str, Any]) -> bool:
    """Whether all is known that Celery has built, and is about to hand to its sender."""
    headers, properties, (_, _, canvas, *more), event = message
    parts = [
        (options, ROUTE_OPTIONS),
        (headers, CELERY_HEADERS),
        (properties, {"correlation_id", "reply_to"}),
        (canvas, {"callbacks", "errbacks", "chain", "chord"}),
        (event or {}, _EVENT),
    ]
    return not more and all(part.keys() <= known for part, known in parts)


def is_celerys_own(owner: object, method: str) -> bool:
    """Whether a method is neither overridden nor wrapped, as tracing tools do."""
    function: Any = inspect.getattr_static(owner, method, None)
    if type(function) is not FunctionType:
        return False
    return str(function.__globals__.get("__name__")).startswith(("celery.", "kombu."))


class FixedRouter:
    """Stands in for Celery's router. It keeps the options that it is asked about."""

    def __init__(self, answer: Mapping[str, Any]) -> None:
        self._answer = answer
        self.options: dict[str, Any] = {}

    def route(self, options: dict[str, Any], *_: Any) -> dict[str, Any]:
        self.options = options
        return dict(self._answer)


class TaskTemplate:
    def __init__(
        self,
        app: Celery,
        name: str,
        message: Any,
        before_routing: dict[str, Any],
        after_routing: dict[str, Any],
        expires: float | None,
    ) -> None:
        """The two sets of options are what Celery asks its router about, and what it then adds."""
        self.app, self.name, self._task = app, name, app.tasks.get(name)
        self.message, self._before, self._after = message, before_routing, after_routing
        self.id_headers = [key for key, value in message.headers.items() if value == _PROBE_ID]
        self.expires = None if expires is None else timedelta(seconds=expires)
        self._levels = app.conf.get("task_repr_maxlevels", 3)
        is_checked = self._task and self._task.typing
        self._checks = getattr(self._task, "__header__", None) if is_checked else None
        self.sends_event = message.sent_event is not None
        self.serializer = app.conf.task_serializer
        self.compression = app.conf.task_compression
        # By route and varying headers. None where kombu does more than send one known message.
        self.envelopes: dict[object, Envelope | None] = {}
        # The route, if it is the same for every call. With a routing function this is None, and the
        # function is asked about each message.
        self.fixed_route: dict[str, Any] | None = None
        router = app.amqp.router
        if is_celerys_own(router, "route") and all(type(r) is MapRoute for r in router.routes):
            route = self.route((), {})
            self.fixed_route = route if route.keys() <= ROUTE_OPTIONS else None
        self.fixed_queue = queue_of(self.fixed_route or {})

    @classmethod
    def of(
        cls, app: Celery, name: str, options: Mapping[str, Any], args: Any, kwargs: Any
    ) -> "TaskTemplate | None":
        """Learn a template from one call, which is not sent. None means: use `apply_async`."""
        task = app.tasks.get(name)
        expires = options.get("expires", getattr(task, "expires", None))
        if (
            app.conf.task_protocol != 2
            or not options.keys() <= _ENTRY_OPTIONS
            or not isinstance(expires, int | float | None)
            or (expires or 0) < 0
            or not is_celerys_own(app, "send_task")
            or (task and not is_celerys_own(task, "apply_async"))
            or not is_celerys_own(app.amqp, "as_task_v2")
            or (task and not is_celerys_own(task, "shadow_name"))
            or getattr(task, "_dump_pydantic_arguments", None)
        ):
            return None
        # The real route is filled in later. But with quorum queues, Celery 5.5.0 looks at the
        # exchange of every route's queue, so the probe needs one.
        router = FixedRouter({"queue": Queue(_PROBE_ID, Exchange(_PROBE_ID, "topic"))})
        caught: list[tuple[Any, dict[str, Any]]] = []
        probe = apply_call(app, name, args, kwargs, {**options, "router": router}, _PROBE_ID)
        intercept(app, lambda _, message, added: caught.append((message, added)), probe)
        message, added = caught[0]
        del added["queue"]
        if not _has_known_fields(message, added):
            return None
        expires = expires if message.headers["expires"] else None
        template = cls(app, name, message, router.options, added, expires)
        call = template.call(args, kwargs, None)
        reprs = (message.headers["argsrepr"], message.headers["kwargsrepr"])
        return template if reprs == (call.argsrepr, call.kwargsrepr) else None

    def call(
        self, args: tuple[Any, ...], kwargs: Mapping[str, Any], start: timedelta | str | None
    ) -> "Call":
        if self._checks:
            self._checks(*args, **kwargs)
        amqp, levels = self.app.amqp, self._levels
        argsrepr = saferepr(args, amqp.argsrepr_maxsize, levels) if args else "()"
        kwargsrepr = saferepr(dict(kwargs), amqp.kwargsrepr_maxsize, levels) if kwargs else "{}"
        return Call(self, args, kwargs, argsrepr, kwargsrepr, start)

    def route(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> dict[str, Any]:
        """Ask the app's routers, which are free to change the headers and `kwargs`."""
        options = dict(self._before)
        if options.get("headers") is not None:
            options["headers"] = dict(options["headers"])
        route = self.app.amqp.router.route(options, self.name, args, kwargs, self._task)
        return {**route, **self._after}


@dataclass(slots=True)
class Call:
    """A template with one entry's arguments. Only ids and times differ between its messages."""

    template: TaskTemplate
    args: tuple[Any, ...]
    kwargs: Mapping[str, Any]
    # The text for the arguments that Celery puts in the message's headers.
    argsrepr: str
    kwargsrepr: str
    # Its `countdown`, or its `eta` as a header has it.
    start: timedelta | str | None
    # The steps that follow it, last first.
    chain: list[Any] | None = None
    # What `encode` has returned, if that is the same every time.
    encoded: EncodedCall | None = None

    def times(self) -> dict[str, Any]:
        """Return those of the headers `eta` and `expires` that a message sent now has."""
        times = {}
        if start := self.start:
            times["eta"] = start if isinstance(start, str) else self._after_now(start)
        if self.template.expires is not None:
            times["expires"] = self._after_now(self.template.expires)
        return times

    def message(self, task_id: str, varying: Mapping[str, Any]) -> Any:
        """Return a message whose parts signal receivers are free to change."""
        headers, properties, _, event = self.template.message
        headers = {
            **headers,
            **dict.fromkeys(self.template.id_headers, task_id),
            "argsrepr": self.argsrepr,
            "kwargsrepr": self.kwargsrepr,
            **varying,
            "timelimit": list(headers["timelimit"]),
            "stamps": dict(headers["stamps"] or {}),
        }
        if event:
            event = {
                **event,
                "uuid": task_id,
                "root_id": headers["root_id"],
                "args": self.argsrepr,
                "kwargs": self.kwargsrepr,
                "eta": headers["eta"],
                "expires": headers["expires"],
            }
        return task_message(headers, {**properties, "correlation_id": task_id}, self._body(), event)

    def encode(self, route: Mapping[str, Any]) -> EncodedCall:
        """Return the arguments as an envelope takes them."""
        template = self.template
        body = serialization.dumps(self._body(), route.get("serializer") or template.serializer)[2]
        if method := route.get("compression") or template.compression:
            body = compression.compress(body, method)[0]
        encoded = encode_call(self.argsrepr, self.kwargsrepr, body)
        if template.fixed_route is not None:  # A routing function may choose another serializer.
            self.encoded = encoded
        return encoded

    def _after_now(self, length: timedelta) -> str:
        return (datetime.now(UTC) + length).astimezone(self.template.app.timezone).isoformat()

    def _body(self) -> tuple[Any, ...]:
        return self.args, dict(self.kwargs), {**self.template.message.body[2], "chain": self.chain}


def queue_of(route: Mapping[str, Any]) -> str:
    """Return the name of the queue that a route leads to, or else its routing key."""
    queue, key = route.get("queue"), route.get("routing_key")
    # Celery adds the default queue even to a route that has an exchange and a key of its own.
    if route.get("exchange") and key and key != getattr(queue, "routing_key", None):
        return str(key)
    return str(getattr(queue, "name", queue) or key or "")


def apply_call(
    app: Celery, name: str, args: Any, kwargs: Any, options: Mapping[str, Any], task_id: str
) -> partial[object]:
    """Return the call that stock beat would make: through the task if known here, else by name."""
    options = {**options, "task_id": task_id, "add_to_parent": False}
    # Celery's beat adds this header from 5.7 on. Routers see it, and it displaces a route's own.
    if VERSION >= (5, 7):
        options["headers"] = {**(options.get("headers") or {}), BEAT_HEADER: True}
    elif options.get("headers"):  # A wrapper may change them in place.
        options["headers"] = dict(options["headers"])
    task = app.tasks.get(name)
    send = task.apply_async if task else partial(app.send_task, name)
    return partial(send, args, dict(kwargs), **options)
