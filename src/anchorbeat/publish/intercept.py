"""Catching what `apply_async` is about to publish, however it was called or overridden."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from contextvars import ContextVar
from functools import partial, update_wrapper
from typing import Any

from celery import Celery

Sender = Callable[[str, Any, dict[str, Any]], None]

_interceptor: ContextVar[Sender | None] = ContextVar("anchorbeat_sender", default=None)


def _switch(
    send: Callable[..., Any], /, producer: Any, name: str, message: Any, **options: Any
) -> Any:
    """Stands in for `app.amqp.send_task_message`, which is `send`. Other threads pass through."""
    interceptor = _interceptor.get()
    if interceptor is None:
        return send(producer, name, message, **options)
    # The interceptor itself goes on to the real sender, and so does a signal receiver that sends
    # tasks of its own.
    with _intercepted_by(None):
        return interceptor(name, message, options)


def intercept(app: Celery, sender: Sender, call: Callable[[], object]) -> None:
    """Make a call, and give `sender` each message that it would publish in this thread."""
    send = app.amqp.send_task_message
    if getattr(send, "func", None) is not _switch:
        # It takes the sender's `__module__`, by which a batch tells whether that is Celery's own.
        app.amqp.send_task_message = update_wrapper(partial(_switch, send), send, updated=())
    with _intercepted_by(sender), ExitStack() as undo:
        if app.conf.task_always_eager:
            # `apply_async` would run the task right here, so the setting is masked for the call.
            # Under a namespace Celery looks the prefixed spelling up first, so that one is masked.
            mask = {app.conf._to_keys("task_always_eager")[0]: False}
            app.conf.maps.insert(0, mask)
            undo.callback(app.conf.maps.remove, mask)
        call()


@contextmanager
def _intercepted_by(sender: Sender | None) -> Iterator[None]:
    token = _interceptor.set(sender)
    try:
        yield
    finally:
        _interceptor.reset(token)
