"""Outcomes in words, and what the result backend knows of their tasks."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from datetime import tzinfo
from threading import Thread
from typing import Any

from celery import Celery

from anchorbeat.control.context import ControlContext
from anchorbeat.control.health import leader_and_cursor
from anchorbeat.control.views import OutcomeView
from anchorbeat.errors import StoreUnavailable
from anchorbeat.model.entry import DEFAULT_SCHEDULE
from anchorbeat.model.message import describe_error
from anchorbeat.model.outcome import Kind, Outcome
from anchorbeat.model.run import run_id
from anchorbeat.repository import journal
from anchorbeat.triggers.instants import to_datetime

_MOST_UNFOLDED = 500
# Seconds that the result backend gets to answer.
TIMEOUT = 2.0

_WORDS: dict[Kind, str] = {
    "sent": "sent",
    "manual": "sent by hand",
    "backfill": "sent by a backfill",
    "delayed": "held back, and still owed",
    "edited": "entry edited",
    "removed": "entry removed",
    "missed": "skipped: no scheduler could send it in time",
    "limit": "skipped: too many runs were missed",
    "paused": "skipped: the entry was paused",
    "overlap": "skipped: the run before had not finished",
    "veto": "skipped: its `when` said no",
    "declined": "skipped: the task's own `apply_async` did not send it",
    "error": "skipped: it could not be sent",
}


def record(context: ControlContext, outcome: Outcome) -> None:
    journal.append(context.repository, [outcome])
    keep_bounded(context)


def keep_bounded(context: ControlContext) -> None:
    """Fold the journal, which only that shortens, if it has grown and no leader is there to."""
    repository = context.repository
    with suppress(StoreUnavailable):  # What the caller asked for has been done.
        unfolded = journal.unfolded(repository)
        if unfolded > _MOST_UNFOLDED and leader_and_cursor(context, DEFAULT_SCHEDULE)[0] is None:
            journal.fold(repository)


def outcome_view(context: ControlContext, outcome: Outcome, zone: tzinfo) -> OutcomeView:
    name, kind, first, last, runs, at, detail, task_id = outcome
    # A fan-out says how many messages it sent, and each has an id of its own.
    if kind == "sent" and not (task_id or detail):
        task_id = run_id(context.namespace, name, last)
    summary = f"{_WORDS.get(kind, kind)} ({detail})" if detail else _WORDS.get(kind, kind)
    began, ended, decided = (to_datetime(instant, zone) for instant in (first, last, at))
    return OutcomeView(name, kind, began, ended, runs, decided, detail, summary, task_id)


def with_task_states(app: Celery, outcomes: Sequence[OutcomeView]) -> list[OutcomeView]:
    """Add what the backend says in a short time: its own timeouts run to minutes."""
    sent = [each.task_id for each in outcomes if each.task_id and each.kind != "overlap"]
    answers: dict[str | None, dict[str, Any]] = {}

    def ask() -> None:
        with suppress(Exception):
            # Asking an `rpc://` backend would only create a queue.
            if app.backend.persistent:
                for task_id in sent:
                    answers[task_id] = app.backend.get_task_meta(task_id, cache=False)

    if sent:
        asking = Thread(target=ask, name="anchorbeat-results", daemon=True)
        asking.start()
        asking.join(TIMEOUT)
    return [_with_state(each, answers.get(each.task_id)) for each in outcomes]


def _with_state(outcome: OutcomeView, answer: dict[str, Any] | None) -> OutcomeView:
    if answer is None:
        return outcome
    result = answer.get("result")
    error = describe_error(result) if isinstance(result, BaseException) else None
    return replace(outcome, task_state=answer["status"], task_error=error)
