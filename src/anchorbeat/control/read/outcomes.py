"""Outcomes in words, and what the result backend knows of those that no worker reported."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from datetime import tzinfo
from threading import Thread
from typing import Any

from celery import Celery

from anchorbeat.control.context import ControlContext
from anchorbeat.control.views import OutcomeView, PartView
from anchorbeat.model.message import describe_error
from anchorbeat.model.outcome import Kind, Outcome
from anchorbeat.model.run import run_id
from anchorbeat.triggers.instants import optional_datetime, to_datetime

# Seconds that the result backend gets to answer.
TIMEOUT = 2.0

_WORDS: dict[Kind, str] = {
    "sent": "sent",
    "manual": "sent by hand",
    "backfill": "sent by a backfill",
    "rerun": "sent again by hand",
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
    "cancelled": "skipped: it was cancelled",
    "covered": "skipped: a success had already covered its time",
    "absent": "skipped: the entry was missing from the code",
}
# Celery's name for each state.
_TASK_STATES: dict[str | None, str] = {
    "queued": "PENDING",
    "running": "STARTED",
    "retrying": "RETRY",
    "succeeded": "SUCCESS",
    **dict.fromkeys(("failed", "interrupted", "lost"), "FAILURE"),
    **dict.fromkeys(("revoked", "expired"), "REVOKED"),
}


def outcome_view(context: ControlContext, outcome: Outcome, zone: tzinfo) -> OutcomeView:
    kind, detail, state = outcome.kind, outcome.detail, outcome.state
    words = (
        "skipped: the entry was edited" if kind == "edited" and outcome.runs else _WORDS.get(kind)
    )
    return OutcomeView(
        name=outcome.name,
        kind=kind,
        first=to_datetime(outcome.first, zone),
        last=to_datetime(outcome.last, zone),
        runs=outcome.runs,
        at=to_datetime(outcome.at, zone),
        detail=detail,
        summary=f"{words or kind} ({detail})" if detail else words or kind,
        task_id=_task_id(context.namespace, outcome),
        task_state=_TASK_STATES.get(state),
        task_error=outcome.first_error or None,
        state=state,
        started_at=optional_datetime(outcome.started_at, zone),
        finished_at=optional_datetime(outcome.finished_at, zone) if outcome.is_finished else None,
        worker=outcome.worker or None,
        error=outcome.first_error or None,
        counts=dict(outcome.counts or {}),
        parts=tuple(PartView(*part[:3], part.error or None) for part in outcome.parts),
    )


def _task_id(namespace: str, outcome: Outcome) -> str | None:
    if outcome.task_id or outcome.kind != "sent":
        return outcome.task_id
    derived = run_id(namespace, outcome.name, outcome.position or outcome.last)
    # Each message of a fan-out has an id of its own. Only a canvas has counts and a worker.
    is_one = (
        outcome.counts is None or outcome.worker or derived in (p.task_id for p in outcome.parts)
    )
    return derived if is_one and not outcome.detail else None


def with_task_states(app: Celery, outcomes: Sequence[OutcomeView]) -> list[OutcomeView]:
    """Ask the backend of untracked runs, for a short time: its own timeouts run to minutes."""
    sent = [each.task_id for each in outcomes if each.task_id and each.state == "untracked"]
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
    if answer is None or outcome.state != "untracked":
        return outcome
    result = answer.get("result")
    error = describe_error(result) if isinstance(result, BaseException) else None
    return replace(outcome, task_state=answer["status"], task_error=error)
