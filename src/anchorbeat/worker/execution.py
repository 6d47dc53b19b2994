"""What happens around a scheduled task's body, in whichever process or thread runs it."""

from collections.abc import Callable
from contextvars import ContextVar
from dataclasses import dataclass
from datetime import datetime
from functools import cache
from types import AsyncGeneratorType, CoroutineType
from typing import Any
from uuid import uuid4

from celery import current_app, current_task, signals, states
from celery.app.trace import _localized, fast_trace_task
from celery.exceptions import Retry, TaskError

from anchorbeat.declare.mistakes import unawaited_problem
from anchorbeat.model import header
from anchorbeat.model.alerts import logger
from anchorbeat.model.clock import Clock
from anchorbeat.model.header import HEADER, Fields
from anchorbeat.model.message import describe_error
from anchorbeat.model.run import Run
from anchorbeat.runs.rules import Ending
from anchorbeat.triggers.instants import SECOND, to_datetime, to_instant
from anchorbeat.worker import channel

# Where to ask for permission, for which delivery, and how many seconds to wait for the answer.
Permit = tuple[channel.Address, str, float]

_UNAWAITED = CoroutineType, AsyncGeneratorType
_clock = Clock()


@dataclass(slots=True)
class _Execution:
    # What Celery makes `task.request` from. Its tracer adds the message's chain and chord.
    request: dict[str, Any]
    fields: Fields
    started_at: int
    task: Any = None
    # Whether it has sent a retry or a replacement of itself, and a later step of its canvas.
    has_successor: bool = False
    has_sent_step: bool = False
    # The numbers of the steps that it has added to its run.
    added: tuple[int, ...] = ()
    # Celery's state for the task's body, and what that returned or raised.
    state: str | None = None
    result: Any = None
    # The same, as last written to the result backend. A task may write there itself.
    stored: tuple[str | None, Any] = None, None
    # What Celery has tried to store there as the result of a success.
    returned: Any = None


_current: ContextVar[_Execution | None] = ContextVar("anchorbeat_execution", default=None)


def current_run() -> Run | None:
    """Return the run that the calling task belongs to, or None if it was not scheduled."""
    # A task that is called as a function, as each item of a chunk is, works for its caller's run.
    if current_task and not current_task.request.called_directly:
        fields = fields_of(current_task.request)
    else:  # A thread or a coroutine that the task has started has only its context.
        fields = execution.fields if (execution := _current.get()) else None
    return header.run_of(fields) if fields else None


def is_executing(task_id: str) -> bool:
    """Whether the caller is within the scheduled task that has this id."""
    execution = _current.get()
    return execution is not None and execution.request["id"] == task_id


def execute(permit: Permit | None, trace: Callable[..., Any], *arguments: Any) -> Any:
    """Ask for permission, run Celery's tracer, and report the ending.

    The pool is given this function in the tracer's place. It travels by name, so a spawned process
    imports it by itself. A task that may not start has touched no result and fired no signal, and
    this then returns a string, "drop" or "give back". A worker with no store gives no permit.
    """
    name, _, request = arguments[:3]
    fields = fields_of(request) or {}
    if permit:
        address, delivery_id, patience = permit
        reply = channel.send(address, (delivery_id, None), patience, has_reply=True)
        answer, last_success = reply or ("give back", None)
        if answer != "start":
            return answer
        fields["last_success_at"] = last_success and to_datetime(last_success).isoformat()
    execution = _Execution(request, fields, _clock.now())
    token = _current.set(execution)
    try:
        # Each of Celery's two tracers has its own way to find the task. A `task_prerun` receiver
        # would be told it, but would cost every task of the worker, scheduled or not.
        execution.task = (_localized[0] if trace is fast_trace_task else current_app.tasks)[name]
        _follow(execution.task)
        outcome = has_failed, value, _ = trace(*arguments)
        if execution.state is None:
            # Celery failed before it came to the body, or knows that the task has succeeded before.
            execution.state = states.FAILURE if has_failed else states.SUCCESS
            execution.result = getattr(value, "exception", None)
            # The attempt that succeeded has sent the next step, which must still be expected.
            execution.has_sent_step = not has_failed
        return outcome
    except BaseException as error:
        if execution.state is None:
            execution.result = error
        raise
    finally:
        _current.reset(token)
        if permit:
            channel.send(address, (delivery_id, _ending(execution)), patience)


@cache
def _follow(task: Any) -> None:
    """Put our hooks on a task when it first runs as a scheduled one, since they cost a little."""
    signals.task_postrun.connect(_on_postrun, weak=False)
    signals.before_task_publish.connect(_on_publish, weak=False)
    _follow_replacements(task)
    _follow_results(task.backend.__class__)


def _on_postrun(task_id: str, state: str | None = None, retval: Any = None, **_: Any) -> None:
    # The tracer's own result would call a task failed whose result could not be stored. The signal
    # also comes for each task that this one calls with `apply()`.
    if (execution := _current.get()) and execution.request["id"] == task_id:
        execution.state, execution.result = state, retval


def _ending(execution: _Execution) -> Ending:
    task, state, result = execution.task, execution.state, execution.result
    # A task can end its chain early, by clearing `request.chain`. A member of a chord may send
    # nothing either, but that is because the last one to end sends the body.
    continues = execution.has_sent_step or bool(execution.request.get("chord"))
    ending = Ending(
        "succeeded", _clock.now(), "", execution.started_at, None, continues, False, execution.added
    )
    if isinstance(result, Retry):
        error = describe_error(result.exc) if result.exc else ""
        return ending._replace(state="retrying", error=error, eta=_eta(result.when, ending.at))
    if execution.has_successor and state in (states.SUCCESS, states.IGNORED):
        return ending._replace(state="retrying")
    # No line of an `async def` has run if its result is still to be awaited. Only the result tells,
    # since a decorator or the pool may have awaited it. If results are kept, Celery has failed to
    # serialize that by now, and `returned` has it.
    if isinstance(result, _UNAWAITED) or isinstance(execution.returned, _UNAWAITED):
        logger.error("%s", unawaited_problem(task))
        return ending._replace(state="failed", error=unawaited_problem(task))
    if state == states.SUCCESS:
        return ending
    if state == states.IGNORED:
        return _ending_by_ignore(ending, *execution.stored)
    if state == states.REJECTED and result.requeue and task.acks_late:
        return ending._replace(state="queued")
    cause = getattr(result, "exc", None) or result
    error = describe_error(cause) if isinstance(cause, BaseException) else ""
    # The green pools enforce a time limit with an exception of their own.
    has_failed = state or isinstance(cause, Exception) or type(cause).__name__ == "Timeout"
    if not has_failed:
        return ending._replace(state="interrupted", error=error)
    # SQS delivers a rejected message again, and so may a dead-letter queue.
    is_acknowledged = task and getattr(task, "acks_on_failure", task.acks_on_failure_or_timeout)
    is_rejected = task and task.acks_late and (state == states.REJECTED or not is_acknowledged)
    return ending._replace(state="failed", error=error, may_return=bool(is_rejected))


def _ending_by_ignore(ending: Ending, state: str | None, result: Any) -> Ending:
    """A task raises Ignore to keep Celery from overwriting a state that it has stored itself."""
    if state == states.SUCCESS:
        return ending._replace(continues=False)
    if state == states.FAILURE:
        cause = result if isinstance(result, BaseException) else TaskError(result or state)
        return ending._replace(state="failed", error=describe_error(cause))
    return ending._replace(state="revoked", error="The task raised Ignore")


def _eta(when: object, now: int) -> int | None:
    if isinstance(when, datetime):
        return to_instant(when) if when.tzinfo else None
    return now + round(when * SECOND) if isinstance(when, int | float) else None


def _on_publish(headers: dict[str, Any], body: Any, **_: Any) -> None:
    """Keep a retry in its run, whatever headers the user gives it, and note what else is sent."""
    if (execution := _current.get()) is None:
        return
    request, message = execution.request, headers if "id" in headers else body
    is_chunk = request.get("task") == "celery.chunks"
    if message["id"] == request["id"] and message.get("retries", 0) > request.get("retries", 0):
        headers[HEADER], execution.has_successor = execution.fields, True
    elif isinstance(fields := headers.get(HEADER), dict) and header.is_for(fields, message["id"]):
        execution.has_sent_step = True
    elif is_chunk or (request.get("chord") and request.get("group") == message.get("group")):
        # This is a chunk, or a member from `add_to_chord()`, whose failure must fail the run. The
        # rest of a chord waits for the new member, but nothing waits for a chunk.
        number, fields = _new_step_number(), execution.fields
        later = [] if is_chunk else fields.get("later", [])
        added = range(number, number + 1)
        headers[HEADER] = header.for_added_step(fields, message["id"], number, added, later)
        execution.added += (number,)


def _new_step_number() -> int:
    """It is random, since other steps of the run may be adding steps at the same time."""
    return uuid4().int >> 80


def _follow_replacements(task: Any) -> None:
    """Make what `task.replace()` sends belong to the same run: Celery would drop our header."""
    send: Callable[[Any], Any] = task.on_replace

    def on_replace(replacement: Any) -> Any:
        if fields := fields_of(task.request):
            fields = {**fields, "id": task.request.id}
            header.stamp_replacement(replacement, fields, task.request.retries, _new_step_number())
            if execution := _current.get():
                execution.has_successor = True
        return send(replacement)

    task.on_replace = on_replace


@cache
def _follow_results(kind: Any) -> None:
    """See what a scheduled task stores as its state. Reading it back could find an older run's."""
    store: Callable[..., Any] = kind.store_result

    def store_result(backend: Any, task_id: str, result: Any, state: str, *a: Any, **k: Any) -> Any:
        if (execution := _current.get()) and execution.request["id"] == task_id:
            execution.stored = state, result
            if state == states.SUCCESS:
                execution.returned = result
        return store(backend, task_id, result, state, *a, **k)

    kind.store_result = store_result


def fields_of(request: Any) -> Fields | None:
    """Return our header from a task's request, or from the dictionary that it is made of."""
    fields = request.get(HEADER) or (request.get("headers") or {}).get(HEADER)
    return fields if isinstance(fields, dict) and header.is_for(fields, request.get("id")) else None
