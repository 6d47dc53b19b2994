"""Catching what `apply_async` is about to publish, however it was called or overridden."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

from celery import Celery

Sender = Callable[[str, Any, dict[str, Any]], None]
SendTask = Callable[[tuple[Any, ...], dict[str, Any]], Any]
# Where messages go, and what to call for `send_task`.
_Interceptor = tuple[Sender, SendTask | None]

_interceptor: ContextVar[_Interceptor | None] = ContextVar("anchorbeat_sender", default=None)


class _SenderSwitch:
    """Stands in for `app.amqp.send_task_message`. Other threads pass straight through."""

    def __init__(self, send: Callable[..., Any]) -> None:
        self.send = send

    def __call__(self, producer: Any, name: str, message: Any, **options: Any) -> Any:
        interceptor = _interceptor.get()
        if interceptor is None:
            return self.send(producer, name, message, **options)
        # A signal receiver may send tasks of its own, which are none of our business.
        token = _interceptor.set(None)
        try:
            return interceptor[0](name, message, options)
        finally:
            _interceptor.reset(token)


class _SendTaskSwitch:
    """The same for `app.send_task`."""

    def __init__(self, app: Celery) -> None:
        self._app = app

    def __call__(self, *call: Any, **options: Any) -> Any:
        interceptor = _interceptor.get()
        if interceptor and (send_task := interceptor[1]):
            return send_task(call, options)
        return type(self._app).send_task(self._app, *call, **options)


def celery_sender(app: Celery) -> Callable[..., Any]:
    """Return the function that fires the publish signals and hands a message to kombu."""
    send = app.amqp.send_task_message
    return send.send if isinstance(send, _SenderSwitch) else send


def switch_sender(app: Celery) -> Callable[..., Any]:
    """Put the switch in place, unless it is there already, and return it."""
    amqp = app.amqp
    if not isinstance(send := amqp.send_task_message, _SenderSwitch):
        send = amqp.send_task_message = _SenderSwitch(send)
    return send


def overrides_send_task(app: Celery) -> bool:
    """Tracing tools wrap the method on `Celery` itself, which does not count."""
    classes = type(app).__mro__
    owners = (app, *classes[: classes.index(Celery)])
    return any(not isinstance(vars(o).get("send_task"), _SendTaskSwitch | None) for o in owners)


def switch_send_task(app: Celery) -> None:
    if "send_task" not in vars(app):
        app.send_task = _SendTaskSwitch(app)


def intercept(sender: Sender, call: Callable[[], object], send_task: SendTask | None) -> None:
    """Give `sender` each message that the call sends in this thread, through a switch.

    `send_task` is given the arguments and options of each call of the app's method instead.
    """
    token = _interceptor.set((sender, send_task))
    try:
        call()
    finally:
        _interceptor.reset(token)


@contextmanager
def never_eager(app: Celery) -> Iterator[None]:
    if not app.conf.task_always_eager:
        yield
        return
    # Under a namespace the prefixed spelling is looked up first, so that is the one to mask.
    key = app.conf._to_keys("task_always_eager")[0]
    app.conf.maps.insert(0, mask := {key: False})
    try:
        yield
    finally:
        app.conf.maps.remove(mask)


@contextmanager
def remembering_eager(app: Celery) -> Iterator[None]:
    """`apply_async` asks for each message, and finds an attribute much sooner than a setting."""
    vars(app.conf)["task_always_eager"] = app.conf.task_always_eager
    try:
        yield
    finally:
        vars(app.conf).pop("task_always_eager", None)
