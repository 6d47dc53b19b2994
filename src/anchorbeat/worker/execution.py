"""What happens around a scheduled task's body, in whichever process or thread runs it."""

import os
import sys
import time
from collections.abc import Callable
from contextlib import suppress
from contextvars import ContextVar, Token
from dataclasses import dataclass
from datetime import datetime
from functools import cache
from typing import Any
from uuid import uuid4

from celery import current_task, signals, states
from celery.exceptions import Ignore, Retry

from anchorbeat.model import canvas, header
from anchorbeat.model.clock import Clock
from anchorbeat.model.header import HEADER, Fields
from anchorbeat.model.message import describe_error
from anchorbeat.model.run import Run
from anchorbeat.runs import Ending
from anchorbeat.triggers.instants import SECOND, to_datetime, to_instant
from anchorbeat.worker.mailboxes import ANSWER, ARRIVAL, ENDING, Mailboxes

# The field, added to the header by the main process, that holds a slot and a delivery's id.
SLOT = "slot"
# After this long without an answer, the main process may be dead, so the task goes to the broker.
_PATIENCE_SECONDS = 60
_clock = Clock()


@dataclass(slots=True)
class _Execution:
    request: Any
    fields: Fields
    # The slot and the delivery's id.
    place: tuple[int, str] | None = None
    started_at: int | None = None
    had_chain: bool = False
    # Whether it has sent a retry or a replacement of itself, and a later step of its canvas.
    has_successor: bool = False
    has_sent_step: bool = False
    token: "Token[_Execution | None] | None" = None


_current: ContextVar[_Execution | None] = ContextVar("anchorbeat_execution", default=None)


def current_run() -> Run | None:
    """Return the run that the calling task belongs to, or None if it was not scheduled."""
    if current_task:
        fields = _fields(current_task.request)
    else:  # A thread or a coroutine that the task has started has only its context.
        fields = execution.fields if (execution := _current.get()) else None
    return header.run_of(fields) if fields else None


def is_executing(task_id: str) -> bool:
    """Whether the caller is within the scheduled task that has this id."""
    execution = _current.get()
    return execution is not None and execution.request.id == task_id


def add_hooks(task: Any, mailboxes: Mailboxes) -> None:
    is_hooked = "anchorbeat_mailboxes" in vars(task)  # By an earlier worker in this process.
    task.anchorbeat_mailboxes = mailboxes
    if is_hooked:
        return
    before_start: Callable[..., Any] = task.before_start

    def gated(task_id: str, args: Any, kwargs: Any) -> Any:
        _before(task)
        return before_start(task_id, args, kwargs)

    # Celery calls the instance's `before_start`, but only if its class has one of its own.
    type(task).before_start, task.before_start = type(task).before_start, gated
    _follow_replacements(task)
    signals.task_postrun.connect(_after)


def _before(task: Any) -> None:
    request = task.request
    if (fields := _fields(request)) is None:
        return
    _watch_publishing()
    execution = _Execution(request, fields, fields.pop(SLOT, None), had_chain=bool(request.chain))
    execution.token = _current.set(execution)
    if execution.place:
        last_success = _await_permission(task, *execution.place)
        fields["last_success_at"] = last_success and to_datetime(last_success).isoformat()
    execution.started_at = _clock.now()


@cache
def _watch_publishing() -> None:
    """Not before the first scheduled task: a receiver would slow down an embedded beat."""
    signals.before_task_publish.connect(_on_publish)


def _await_permission(task: Any, slot: int, delivery: str) -> int | None:
    """Return the last success once the store has the run as started, or else raise Ignore."""
    mailboxes, began, rest = task.anchorbeat_mailboxes, time.monotonic(), 0.0
    # The arrival is written first: the main process takes a permission back, then reads that.
    _report(task, (slot, delivery), ARRIVAL, (_clock.now(), os.getpid()))
    while True:
        owner, answer, last_success = mailboxes.read(slot, ANSWER) or (delivery, None, None)
        if owner != delivery or answer == "drop":
            raise Ignore
        if answer == "start":
            return int(last_success) if last_success else None
        is_late = answer == "give back" or time.monotonic() - began > _PATIENCE_SECONDS
        if is_late and _give_back(task):
            raise Ignore
        if not rest:
            mailboxes.doorbell.ring()
        rest = 1.0 if is_late else min(rest * 1.5 + 0.001, 0.02)
        # Woken at once: a kill between the record and the start would cost the run.
        mailboxes.bell_of(slot).wait_among_others(rest)


def _after(task: Any, state: str | None = None, retval: Any = None, **_: Any) -> None:
    execution, request = _current.get(), task.request
    if execution is not None and execution.request is request:
        assert execution.token is not None
        _current.reset(execution.token)
        if execution.place:
            _report(task, execution.place, ENDING, _ending(task, execution, state, retval))
    elif place := (_fields(request) or {}).pop(SLOT, None):
        # Celery has failed before it came to `before_start`.
        cause = retval if isinstance(retval, BaseException) else sys.exception()
        error = describe_error(cause) if cause else "It could not be started"
        _report(task, place, ENDING, Ending("failed", _clock.now(), error))


def _report(task: Any, place: tuple[int, str], what: int, value: Any) -> None:
    """Write to the delivery's slot, unless that has since gone to another."""
    (slot, delivery), mailboxes = place, task.anchorbeat_mailboxes
    answer = mailboxes.read(slot, ANSWER)
    if answer is None or answer[0] == delivery:
        mailboxes.write(slot, what, value)


def _ending(task: Any, execution: _Execution, state: str | None, result: Any) -> Ending:
    # A task can end its chain early, by clearing `request.chain`.
    continues = execution.has_sent_step or not execution.had_chain
    ending = Ending("succeeded", _clock.now(), "", execution.started_at, None, continues)
    if execution.started_at is None:
        return ending._replace(state="queued")
    if isinstance(result, Retry):
        error = describe_error(result.exc) if result.exc else ""
        return ending._replace(state="retrying", error=error, eta=_eta(result.when, ending.at))
    if execution.has_successor and state in (states.SUCCESS, states.IGNORED):
        return ending._replace(state="retrying")
    if state == states.SUCCESS:
        return ending
    if state == states.IGNORED:
        return ending._replace(state="revoked", error="The task raised Ignore")
    if state == states.REJECTED and result.requeue and task.acks_late:
        return ending._replace(state="queued")
    cause = result if state else sys.exception()
    cause = getattr(cause, "exc", None) or cause
    error = describe_error(cause) if isinstance(cause, BaseException) else ""
    # The green pools enforce a time limit with an exception of their own.
    has_failed = state or isinstance(cause, Exception) or type(cause).__name__ == "Timeout"
    if not has_failed:
        return ending._replace(state="interrupted", error=error)
    # SQS delivers a rejected message again, and so may a dead-letter queue.
    is_acknowledged = getattr(task, "acks_on_failure", task.acks_on_failure_or_timeout)
    is_rejected = task.acks_late and (state == states.REJECTED or not is_acknowledged)
    return ending._replace(state="failed", error=error, may_return=bool(is_rejected))


def _eta(when: object, now: int) -> int | None:
    if isinstance(when, datetime):
        return to_instant(when) if when.tzinfo else None
    return now + round(when * SECOND) if isinstance(when, int | float) else None


def _give_back(task: Any) -> bool:
    """Send the task again as it came, since Celery has acknowledged its message by now."""
    with suppress(Exception):
        signature = task.signature_from_request(task.request, retries=task.request.retries)
        # Not through the task's own `apply_async`, which may take it for a duplicate.
        options = {**signature.options, "countdown": 1, "task_type": task, "add_to_parent": False}
        task.app.send_task(task.name, signature.args, signature.kwargs, **options)
        return True
    return False


def _on_publish(headers: dict[str, Any], body: Any, **_: Any) -> None:
    """Keep a retry in its run, whatever headers the user gives it."""
    if (execution := _current.get()) is None:
        return
    request, message = execution.request, headers if "id" in headers else body
    if message["id"] == request.id and message.get("retries", 0) > request.retries:
        headers[HEADER], execution.has_successor = execution.fields, True
    elif isinstance(fields := headers.get(HEADER), dict) and header.is_for(fields, message["id"]):
        execution.has_sent_step = True


def _follow_replacements(task: Any) -> None:
    """Make what `task.replace()` sends belong to the same run: Celery would drop our header."""
    send: Callable[[Any], Any] = task.on_replace

    def on_replace(replacement: Any) -> Any:
        if fields := _fields(task.request):
            fields = {**fields, "id": task.request.id}
            # Random, since other steps of the run may be adding steps at the same time.
            first_number = uuid4().int >> 80
            canvas.stamp_replacement(replacement, fields, task.request.retries, first_number)
            if execution := _current.get():
                execution.has_successor = True
        return send(replacement)

    task.on_replace = on_replace


def _fields(request: Any) -> Fields | None:
    fields = request.get(HEADER) or (request.headers or {}).get(HEADER)
    return fields if isinstance(fields, dict) and header.is_for(fields, request.id) else None
