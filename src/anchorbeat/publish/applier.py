"""Sending the runs of one batch through `apply_async`, and whatever wraps or overrides it."""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import cache, cached_property, partial
from typing import Any

from celery import Celery

from anchorbeat.app.task_locks import TaskCall
from anchorbeat.errors import StoreUnavailable
from anchorbeat.model import canvas
from anchorbeat.model.header import HEADER
from anchorbeat.model.message import OutgoingMessage, SendError
from anchorbeat.publish.connection import BrokerConnection, Refused
from anchorbeat.publish.intercept import Sender, intercept, switch_sender
from anchorbeat.publish.overrides import (
    AlreadyReceived,
    Overrides,
    first_calls,
    overrides_apply_async,
)
from anchorbeat.publish.prepared import PreparedCall
from anchorbeat.publish.sender import MessageSender
from anchorbeat.publish.stand_ins import AppStandIn
from anchorbeat.publish.template import beats_options, queue_of


@dataclass(slots=True)
class Sending:
    """One run on its way through `apply_async`."""

    outgoing: OutgoingMessage
    task_id: str
    token: str
    args: tuple[Any, ...]
    kwargs: Mapping[str, Any]
    # What Celery is spared building, if the wrappers change only its headers.
    expected: PreparedCall | None = None
    is_overridden: bool = False
    is_published: bool = False
    queue: str = ""


@dataclass(slots=True)
class _Expected:
    """What Celery is given in place of the expected message. It only passes it on."""

    call: PreparedCall
    route: Mapping[str, Any]


class Applier:
    _sending: Sending

    def __init__(
        self, app: Celery, broker: BrokerConnection, sender: MessageSender, overrides: Overrides
    ) -> None:
        self._app, self._broker, self._sender, self._overrides = app, broker, sender, overrides
        self._tasks, self._is_overridden = app.tasks, cache(overrides_apply_async)
        self._store_outage: StoreUnavailable | None = None
        self.sent_canvas = False
        switch_sender(app)

    def send(self, sending: Sending, options: Mapping[str, Any]) -> None:
        self._sending, outgoing, entry = sending, sending.outgoing, sending.outgoing.entry
        task, args, kwargs = self._tasks.get(entry.task), sending.args, sending.kwargs
        if not (entry.canvas or self._is_overridden(task)):
            # Our headers are added after routing, where they displace none of a route's.
            self._apply(options, None, self._publish)
        else:
            headers = self._sender.headers(outgoing, sending.task_id, sending.token, options)
            steps = canvas.stamped(entry.canvas, sending.task_id, headers) if entry.canvas else None
            calls = (
                first_calls(self._app, steps, args, kwargs)
                if steps
                else [(TaskCall(task, sending.task_id, args, kwargs), headers[HEADER])]
            )
            # An override may publish by a way of its own, so it is given our headers.
            call = partial(self._apply, {**options, "headers": headers}, steps)
            sending.is_overridden = any(self._is_overridden(each.task) for each, _ in calls)
            if not sending.is_overridden:
                call(self._publish)
            elif self._store_outage:  # Each wait for the store would take seconds.
                raise self._store_outage
            else:
                try:
                    self._overrides.send(self._broker, outgoing, calls, call, self._publish)
                except AlreadyReceived:
                    return
                except StoreUnavailable as error:
                    self._store_outage = error
                    raise
            if not calls:
                return
        if not sending.is_published:
            declined = SendError("declined", "the task's apply_async published nothing")
            self._broker.errors.setdefault(outgoing, declined)

    def _apply(
        self, options: Mapping[str, Any], steps: canvas.Signature | None, sender: Sender
    ) -> None:
        app, sending = self._app, self._sending
        args, kwargs, send_task = sending.args, sending.kwargs, None
        if sending.expected:
            send_task = self._stand_in.send_task
            self._stand_in.is_result_read = sending.is_overridden
        if steps:
            self.sent_canvas = True
            rest = {name: value for name, value in options.items() if name != "headers"}
            call = partial(app.signature(steps).apply_async, args, dict(kwargs), **rest)
        else:
            # As in stock beat: through the task if it is known here, else by name.
            task = self._tasks.get(name := sending.outgoing.entry.task)
            send = task.apply_async if task else partial(app.send_task, name)
            call = partial(send, args, dict(kwargs), **beats_options(options, sending.task_id))
        intercept(sender, call, send_task)

    @cached_property
    def _stand_in(self) -> AppStandIn:
        return AppStandIn(self._app, self._broker.producer, self._create)

    def _create(self, *inputs: Any, **routed: Any) -> Any:
        """Stands in for `create_task_message`."""
        sending, expected = self._sending, self._sending.expected
        entry = sending.outgoing.entry
        route = expected.route_of(entry, sending.task_id, inputs, routed) if expected else None
        if expected is None or route is None:
            return self._app.amqp.create_task_message(*inputs, **routed)
        if not sending.is_overridden and expected.call.is_immutable:
            return _Expected(expected, route)
        # An override or a wrapper may have changed the arguments in place.
        template = expected.template
        call = template.call(*inputs[2:4])
        return template.message(sending.task_id, call, template.times(expected.start))

    def _publish(self, name: str, message: Any, routed: dict[str, Any]) -> None:
        try:
            self._hand_over(name, message, routed)
        except Refused as refusal:
            # An override may swallow the exception.
            self._broker.refuse(self._broker.current, str(refusal))
            raise

    def _hand_over(self, name: str, message: Any, routed: dict[str, Any]) -> None:
        sending, sender = self._sending, self._sender
        outgoing, task_id, token = sending.outgoing, sending.task_id, sending.token
        if isinstance(message, _Expected):
            call, route, given = message.call, message.route, routed.get("headers") or {}
            times = call.template.times(call.start)
            sender.send_call(outgoing, call, route, task_id, token, times, given=given)
            sending.queue, sending.is_published = queue_of(route), True
            return
        is_the_run = name == outgoing.entry.task or message.properties["correlation_id"] == task_id
        if is_the_run and not outgoing.entry.canvas:
            routed = {**routed, "headers": sender.headers(outgoing, task_id, token, routed)}
            sending.queue = queue_of(routed)
        sender.hand_over(name, message, routed)
        sending.is_published |= is_the_run or HEADER in (routed.get("headers") or ())
