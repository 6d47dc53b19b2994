"""Catching what `apply_async` is about to publish, however it was called or overridden."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

from celery import Celery

Sender = Callable[[str, Any, dict[str, Any]], None]

_interceptor: ContextVar[Sender | None] = ContextVar("anchorbeat_sender", default=None)


class _SenderSwitch:
    """Stands in for `app.amqp.send_task_message`. Other threads pass straight through."""

    def __init__(self, send: Callable[..., Any]) -> None:
        self.send = send

    def __call__(self, producer: Any, name: str, message: Any, **options: Any) -> Any:
        interceptor = _interceptor.get()
        if interceptor is None:
            return self.send(producer, name, message, **options)
        # A signal receiver may send tasks of its own, which are none of our business.
        with _intercepted_by(None):
            return interceptor(name, message, options)


def celery_sender(app: Celery) -> Callable[..., Any]:
    """Return the function that fires the publish signals and hands a message to kombu."""
    send = app.amqp.send_task_message
    return send.send if isinstance(send, _SenderSwitch) else send


def intercept(app: Celery, sender: Sender, call: Callable[[], object]) -> None:
    """Make a call, and give `sender` each message that it would publish in this thread."""
    if not isinstance(app.amqp.send_task_message, _SenderSwitch):
        app.amqp.send_task_message = _SenderSwitch(app.amqp.send_task_message)
    with _intercepted_by(sender), _never_eager(app):
        call()


@contextmanager
def _intercepted_by(sender: Sender | None) -> Iterator[None]:
    token = _interceptor.set(sender)
    try:
        yield
    finally:
        _interceptor.reset(token)


@contextmanager
def _never_eager(app: Celery) -> Iterator[None]:
    """Turn off `task_always_eager`, under which `apply_async` would run the task right here."""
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
