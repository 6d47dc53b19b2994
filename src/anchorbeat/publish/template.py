"""What `apply_async` builds for one task with one set of options, worked out once."""

import inspect
from collections.abc import Mapping
from datetime import UTC, datetime, timedelta
from functools import cached_property, partial
from types import FunctionType
from typing import Any, NamedTuple

from celery import VERSION, Celery, Task
from celery.app.amqp import task_message
from celery.app.routes import MapRoute
from celery.utils.saferepr import saferepr
from kombu import compression, serialization

from anchorbeat.declare.stored import flat_json, is_flat
from anchorbeat.publish import known_fields
from anchorbeat.publish.intercept import (
    intercept,
    never_eager,
    overrides_send_task,
    switch_send_task,
    switch_sender,
)
from anchorbeat.publish.stand_ins import overlaid

BEAT_HEADER = "celery_beat_task"
# What `create_task_message` is given besides the route, by position and by keyword.
Inputs = tuple[tuple[Any, ...], dict[str, Any]]

_PROBE_ID = "anchorbeat-probe"
_IMMUTABLE = frozenset({str, int, float, bool, type(None)})


class Call(NamedTuple):
    args: tuple[Any, ...]
    kwargs: Mapping[str, Any]
    argsrepr: str
    kwargsrepr: str
    # The steps that follow it, last first.
    chain: list[Any] | None = None

    @property
    def is_immutable(self) -> bool:
        """Whether a wrapper that is shown the arguments cannot change them in place."""
        types = map(type, (*self.args, *self.kwargs.values(), self.chain))
        return _IMMUTABLE.issuperset(types)


def is_celerys_own(owner: object, method: str, *, unwrapped: bool = False) -> bool:
    """Whether a method is neither overridden nor wrapped, as tracing tools do."""
    function: Any = inspect.getattr_static(owner, method, None)
    function = inspect.unwrap(function) if unwrapped else function
    if type(function) is not FunctionType:
        return False
    return str(function.__globals__.get("__name__")).startswith(("celery.", "kombu."))


def _is_wrapped(task: Any) -> bool:
    """Whether code other than Celery's must see each call, be it a wrapper or an override."""
    is_own = not task or is_celerys_own(task, "apply_async")
    return not (is_own and is_celerys_own(Celery, "send_task"))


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
        inputs: Inputs,
        before_routing: dict[str, Any],
        after_routing: dict[str, Any],
        expires: float | None,
    ) -> None:
        """The two sets of options are what Celery asks its router about, and what it then adds."""
        self._app, self.name, self._task = app, name, app.tasks.get(name)
        self._message, self._before, self._after = message, before_routing, after_routing
        self._id_headers = [key for key, value in message.headers.items() if value == _PROBE_ID]
        self._expires = None if expires is None else timedelta(seconds=expires)
        self._amqp = app.amqp
        self._levels = app.conf.get("task_repr_maxlevels", 3)
        self.inputs, self.is_wrapped = inputs, _is_wrapped(self._task)
        is_checked = self._task and self._task.typing and not self.is_wrapped
        self._checks = getattr(self._task, "__header__", None) if is_checked else None
        self.sends_event = message.sent_event is not None
        self._serializer = app.conf.task_serializer
        self._compression = app.conf.task_compression
        # Set if it is the same for every call, and needs no `apply_async`.
        self.fixed_route: dict[str, Any] | None = None
        router = app.amqp.router
        if is_celerys_own(router, "route") and all(type(r) is MapRoute for r in router.routes):
            route = self.route((), {})
            self.fixed_route = route if route.keys() <= known_fields.ROUTE else None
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
            or not options.keys() <= known_fields.OPTIONS
            or not isinstance(expires, int | float | None)
            or (expires or 0) < 0
            or overrides_send_task(app)
            or not is_celerys_own(Celery, "send_task", unwrapped=True)
            or not is_celerys_own(Task, "apply_async", unwrapped=True)
            or not is_celerys_own(app.amqp, "as_task_v2")
            or (task and not is_celerys_own(task, "shadow_name"))
            or getattr(task, "_dump_pydantic_arguments", None)
        ):
            return None
        router = FixedRouter({})
        try:
            inputs, message, added = _probe(app, name, args, kwargs, {**options, "router": router})
        except Exception:
            if _is_wrapped(task):  # Celery may only take the call as the wrapper changes it.
                return None
            raise
        if not known_fields.cover(message, added):
            return None
        expires = expires if message.headers["expires"] else None
        template = cls(app, name, message, inputs, router.options, added, expires)
        call = template.call(args, kwargs)
        reprs = (message.headers["argsrepr"], message.headers["kwargsrepr"])
        return template if reprs == (call.argsrepr, call.kwargsrepr) else None

    def call(self, args: tuple[Any, ...], kwargs: Mapping[str, Any]) -> Call:
        if self._checks:
            self._checks(*args, **kwargs)
        argsrepr = self._shown(args, self._amqp.argsrepr_maxsize) if args else "()"
        kwargsrepr = self._shown(dict(kwargs), self._amqp.kwargsrepr_maxsize) if kwargs else "{}"
        return Call(args, kwargs, argsrepr, kwargsrepr)

    def route(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> dict[str, Any]:
        """Ask the app's routers, which are free to change the headers and `kwargs`."""
        options = dict(self._before)
        if options.get("headers") is not None:
            options["headers"] = dict(options["headers"])
        route = self._app.amqp.router.route(options, self.name, args, kwargs, self._task)
        return {**route, **self._after}

    def times(self, start: timedelta | str | None) -> dict[str, Any]:
        """Return those of the headers `eta` and `expires` that a message sent now has."""
        times = {}
        if start:
            times["eta"] = start if isinstance(start, str) else self._after_now(start)
        if self._expires is not None:
            times["expires"] = self._after_now(self._expires)
        return times

    def message(self, task_id: str, call: Call, varying: Mapping[str, Any]) -> Any:
        """Return a message whose parts signal receivers are free to change."""
        headers, properties, _, event = self._message
        own = dict.fromkeys(self._id_headers, task_id)
        headers = {
            **headers,
            **own,
            "argsrepr": call.argsrepr,
            "kwargsrepr": call.kwargsrepr,
            **varying,
            "timelimit": list(headers["timelimit"]),
            "stamps": dict(headers["stamps"] or {}),
        }
        if event:
            ids = {"uuid": task_id, "root_id": headers["root_id"]}
            event = {
                **event,
                **ids,
                "args": call.argsrepr,
                "kwargs": call.kwargsrepr,
                "eta": headers["eta"],
                "expires": headers["expires"],
            }
        return task_message(
            headers, {**properties, "correlation_id": task_id}, self._body(call), event
        )

    def serialized(self, call: Call, route: Mapping[str, Any]) -> bytes:
        serializer = route.get("serializer") or self._serializer
        has_only_args = not (call.kwargs or call.chain)
        if serializer == "json" and has_only_args and is_flat(call.args) and self._after_args:
            body = f"[{flat_json(call.args, ', ')}{self._after_args}"
        else:
            body = serialization.dumps(self._body(call), serializer)[2]
        if method := route.get("compression") or self._compression:
            body = compression.compress(body, method)[0]
        return body.encode() if isinstance(body, str) else bytes(body)

    @cached_property
    def _after_args(self) -> str:
        """The rest of a JSON body with no kwargs, or "" if the app's encoder has its own ways."""
        body = serialization.dumps(self._body(Call((1, "é"), {}, "", "")), "json")[2]
        start = '[[1, "\\u00e9"]'
        return body.removeprefix(start) if isinstance(body, str) and body.startswith(start) else ""

    def _shown(self, values: tuple[Any, ...] | dict[str, Any], longest: int | None) -> str:
        """For a few numbers and plain texts, `saferepr` gives what `repr` does, but slowly."""
        if longest and is_flat(values.values() if isinstance(values, dict) else values):
            text = repr(values)
            if len(text) < longest and "\\" not in text and '"' not in text:
                return text
        return str(saferepr(values, longest, self._levels))

    def _after_now(self, length: timedelta) -> str:
        return (datetime.now(UTC) + length).astimezone(self._app.timezone).isoformat()

    def _body(self, call: Call) -> tuple[Any, ...]:
        return call.args, dict(call.kwargs), {**self._message.body[2], "chain": call.chain}


def queue_of(route: Mapping[str, Any]) -> str:
    """Return the name of the queue that a route leads to, or else its routing key."""
    queue, key = route.get("queue"), route.get("routing_key")
    # Celery adds the default queue even to a route that has an exchange and a key of its own.
    if route.get("exchange") and key and key != getattr(queue, "routing_key", None):
        return str(key)
    return str(getattr(queue, "name", queue) or key or "")


def _probe(
    app: Celery, name: str, args: Any, kwargs: Any, options: Mapping[str, Any]
) -> tuple[Inputs, Any, dict[str, Any]]:
    """Build a message, unseen by any wrapper. Return its inputs, itself, and its options."""
    caught: list[Any] = []

    def create(*inputs: Any, **routed: Any) -> Any:
        caught.extend((inputs, routed))
        return app.amqp.create_task_message(*inputs, **routed)

    watched = overlaid(app, amqp=overlaid(app.amqp, create_task_message=create))
    send_task = partial(inspect.unwrap(Celery.send_task), watched)
    task = app.tasks.get(name)
    send = partial(inspect.unwrap(Task.apply_async), task) if task else partial(send_task, name)
    call = partial(send, args, dict(kwargs), **beats_options(options, _PROBE_ID))
    switch_sender(app)
    switch_send_task(app)
    with never_eager(app):
        intercept(lambda *sent: caught.extend(sent), call, lambda a, k: send_task(*a, **k))
    inputs, routed, _, message, added = caught
    return (inputs, {k: v for k, v in routed.items() if k not in added}), message, added


def beats_options(options: Mapping[str, Any], task_id: str) -> dict[str, Any]:
    options = {**options, "task_id": task_id, "add_to_parent": False}
    # Celery's beat adds this header from 5.7 on. Routers see it, and it displaces a route's own.
    if VERSION >= (5, 7):
        options["headers"] = {**(options.get("headers") or {}), BEAT_HEADER: True}
    elif options.get("headers"):  # A wrapper may change them in place.
        options["headers"] = dict(options["headers"])
    return options
