"""Sending the runs of one batch through `apply_async`, and whatever wraps or overrides it."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import cache, partial
from typing import Any

from celery import Celery

from anchorbeat.app.task_locks import TaskCall
from anchorbeat.errors import StoreUnavailable
from anchorbeat.model import canvas
from anchorbeat.model.header import HEADER
from anchorbeat.model.message import OutgoingMessage, SendError
from anchorbeat.publish.connection import BrokerConnection, Refused
from anchorbeat.publish.intercept import Sender, intercept
from anchorbeat.publish.overrides import (
    AlreadyReceived,
    Overrides,
    first_calls,
    overrides_apply_async,
)
from anchorbeat.publish.sender import MessageSender
from anchorbeat.publish.template import apply_call, queue_of


@dataclass(slots=True)
class Sending:
    """One run on its way through `apply_async`."""

    outgoing: OutgoingMessage
    task_id: str
    token: str
    args: tuple[Any, ...]
    kwargs: Mapping[str, Any]
    is_published: bool = False
    queue: str = ""


class Applier:
    _sending: Sending

    def __init__(
        self, app: Celery, broker: BrokerConnection, sender: MessageSender, overrides: Overrides
    ) -> None:
        self._app, self._broker, self._sender, self._overrides = app, broker, sender, overrides
        self._tasks, self._is_overridden = app.tasks, cache(overrides_apply_async)
        self._store_outage: StoreUnavailable | None = None
        self.sent_canvas = False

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
            if not any(self._is_overridden(each.task) for each, _ in calls):
                call(self._publish)
            elif self._store_outage:
                # Overrides need the store, which has already failed once in this batch. Trying it
                # again for each message would take seconds every time.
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
        args, kwargs = sending.args, sending.kwargs
        call: Callable[[], object]
        if steps:
            self.sent_canvas = True
            rest = {name: value for name, value in options.items() if name != "headers"}
            call = partial(app.signature(steps).apply_async, args, dict(kwargs), **rest)
        else:
            name = sending.outgoing.entry.task
            call = apply_call(app, name, args, kwargs, options, sending.task_id)
        intercept(app, sender, call)

    def _publish(self, name: str, message: Any, routed: dict[str, Any]) -> None:
        try:
            self._hand_over(name, message, routed)
        except Refused as refusal:
            # The refusal is noted here, because an override may swallow the exception.
            self._broker.refuse(self._broker.current, str(refusal))
            raise

    def _hand_over(self, name: str, message: Any, routed: dict[str, Any]) -> None:
        sending, sender = self._sending, self._sender
        outgoing, task_id, token = sending.outgoing, sending.task_id, sending.token
        is_the_run = name == outgoing.entry.task or message.properties["correlation_id"] == task_id
        if is_the_run and not outgoing.entry.canvas:
            routed = {**routed, "headers": sender.headers(outgoing, task_id, token, routed)}
            sending.queue = queue_of(routed)
        sender.hand_over(name, message, routed)
        sending.is_published |= is_the_run or HEADER in (routed.get("headers") or ())
