"""Bad declarations in `on_after_configure` and `on_after_finalize` handlers.

Celery logs what a signal handler raises and carries on, so beat would start without the entry.
Each refusal is therefore noted on the app as it is raised.
"""

import inspect
from collections.abc import Callable
from functools import wraps
from traceback import walk_stack
from typing import ParamSpec

from celery import Celery
from celery.utils.dispatch import Signal

from anchorbeat.errors import InvalidSchedule
from anchorbeat.model.stdlib import T

P = ParamSpec("P")

_REFUSALS = "_anchorbeat_refusals"


def noting_refusals(declare: Callable[P, T]) -> Callable[P, T]:
    """Decorates each function that users call to declare an entry."""

    @wraps(declare)
    def noting(*args: P.args, **kwargs: P.kwargs) -> T:
        try:
            return declare(*args, **kwargs)
        except InvalidSchedule as error:
            _note(error)
            raise

    return noting


def _note(error: InvalidSchedule) -> None:
    for frame, _ in walk_stack(inspect.currentframe()):
        if frame.f_code.co_name == "send" and frame.f_globals["__name__"] == Signal.__module__:
            if isinstance(app := frame.f_locals.get("sender"), Celery):
                handler = getattr(frame.f_locals.get("receiver"), "__qualname__", "")
                vars(app).setdefault(_REFUSALS, {})[error] = handler, frame
            return


def swallowed_refusals(app: Celery) -> list[str]:
    # A traceback begins where its error was caught. The handler may have dealt with it itself.
    return [
        f"In the handler {handler}: {error}"
        for error, (handler, sending) in vars(app).get(_REFUSALS, {}).items()
        if error.__traceback__ and error.__traceback__.tb_frame is sending
    ]
