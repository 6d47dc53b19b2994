"""Running the wrappers that tools such as Sentry put around Celery's and kombu's methods.

A wrapper ends by calling the method that it wraps, which is slow. So it is called on a stand-in
for the app or the producer, where that method has nothing to do but tell us what it was given.
"""

from collections.abc import Callable
from contextlib import nullcontext
from copy import copy
from functools import partial
from typing import Any, NamedTuple

from celery import Celery
from celery.app.routes import Router
from celery.local import Proxy
from kombu import Producer

from anchorbeat.publish.intercept import switch_send_task, switch_sender


def overlaid(target: Any, **attributes: Any) -> Any:
    """Return a proxy that is the target in all but these attributes."""
    proxy = Proxy(lambda: target)
    for name, value in attributes.items():
        object.__setattr__(proxy, name, value)
    return proxy


class AppStandIn:
    """For one batch. What `send_task` would look up for each message is looked up once."""

    def __init__(self, app: Celery, producer: Producer, create: Callable[..., Any]) -> None:
        """`create` takes the place of `create_task_message`."""
        self.is_result_read = True
        switch_send_task(app)
        settings = {name: app.conf[name] for name in ("task_send_sent_event", "task_default_queue")}
        conf = overlaid(app.conf, task_always_eager=False, **settings)
        if type(router := app.amqp.router) is Router:
            router = copy(router)
            router.app = overlaid(app, conf=conf)
        amqp = overlaid(
            app.amqp,
            router=router,
            create_task_message=create,
            send_task_message=switch_sender(app),
        )
        self._app = overlaid(
            app,
            amqp=amqp,
            conf=conf,
            producer_or_acquire=lambda *_, **__: nullcontext(producer),
            backend=app.backend,
            thread_oid=app.thread_oid,
            current_worker_task=app.current_worker_task,
        )

    def send_task(self, call: tuple[Any, ...], options: dict[str, Any]) -> Any:
        if not self.is_result_read:
            make = options.get("result_cls") or self._app.AsyncResult
            options["result_cls"] = partial(_LazyResult, make)
        return Celery.send_task(self._app, *call, **options)


class _LazyResult:
    """An `AsyncResult` is slow to make and to drop, and few wrappers look at it."""

    def __init__(self, make: Callable[[str], Any], task_id: str) -> None:
        self._make, self.id = make, task_id

    def __getattr__(self, name: str) -> Any:
        return getattr(self._make(self.id), name)


class PublishCall(NamedTuple):
    """What kombu's `publish` was given for a message, and how it was then going to deliver it."""

    options: dict[str, Any]
    delivery: tuple[Any, ...]


_Repeating = tuple[PublishCall, Callable[[], None]]


class ProducerStandIn(Producer):
    """Serializes and sends through the real producer, unless an envelope can do that."""

    def __init__(self, producer: Producer) -> None:
        super().__init__(producer.channel, auto_declare=False)
        self._producer = producer
        # The body, headers and task id of the message under way, before any wrapper saw them.
        self._given: tuple[Any, ...] | None = None
        # None if a wrapper has changed the latest message.
        self.latest: PublishCall | None = None

    def repeat(self, call: PublishCall, message: Any, push: Callable[[], None]) -> None:
        """Call `push` inside the wrappers, if they leave the message as the envelope has it."""
        options = {**call.options, **message.properties, "headers": message.headers}
        self._show(message.body, options, (call, push))

    def publish(self, body: Any, *more: Any, **options: Any) -> Any:
        if self._given:  # A wrapper is sending a message of its own.
            return self._producer.publish(body, *more, **options)
        return self._show(body, options, None)

    def _show(self, body: Any, options: dict[str, Any], repeating: _Repeating | None) -> Any:
        (args, kwargs, canvas), headers = body, options["headers"]
        self._given = (args, {**kwargs}, {**canvas}), {**headers}, options["correlation_id"]
        self._options, self._repeating, self.latest = options, repeating, None
        try:
            return super().publish(body, **options)
        finally:
            self._given = None

    def _prepare(self, *unserialized: Any) -> Any:
        return unserialized, None, None

    def _publish(self, unserialized: Any, priority: Any, _: Any, __: Any, *rest: Any) -> Any:
        (body, *serialization, _), (headers, properties, *address) = unserialized, rest
        properties = {**properties}
        if (body, headers, properties.pop("correlation_id", None)) == self._given:
            delivery = (serialization, priority, properties, address)
            if self._repeating and delivery == self._repeating[0].delivery:
                return self._repeating[1]()
            self.latest = PublishCall(self._options, delivery)
        body, *content = self._producer._prepare(*unserialized)
        return self._producer._publish(body, priority, *content, *rest)
