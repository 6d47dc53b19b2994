"""Bad declarations in `on_after_configure` and `on_after_finalize` handlers.

Celery logs what a signal handler raises and carries on, so beat would start without the entry.
The log record is the only trace, and is caught here on its way.
"""

import logging

from celery import Celery
from celery.utils.dispatch import signal

from anchorbeat.errors import InvalidSchedule

_REFUSALS = "_anchorbeat_refusals"


def swallowed_refusals(app: Celery) -> list[str]:
    return list(vars(app).get(_REFUSALS, ()))


def _note_refusal(record: logging.LogRecord) -> bool:
    _, error, traceback = record.exc_info or (None, None, None)
    if isinstance(error, InvalidSchedule) and traceback:
        sending = traceback.tb_frame.f_locals  # Those of `Signal.send`.
        if isinstance(app := sending.get("sender"), Celery):
            handler = getattr(sending.get("receiver"), "__qualname__", "")
            vars(app).setdefault(_REFUSALS, []).append(f"In the handler {handler}: {error}")
    return True


signal.logger.addFilter(_note_refusal)
