"""An entry and its outcomes, as `get`, `list` and `history` show them."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from datetime import datetime, tzinfo
from functools import partial
from threading import Thread
from typing import Any, NamedTuple

from celery import Celery

from anchorbeat.control.context import ControlContext, Damaged
from anchorbeat.control.read.snapshots import Snapshot
from anchorbeat.control.views import (
    EntryView,
    FailureView,
    Health,
    HoldView,
    OutcomeView,
    PartView,
    PauseView,
    State,
)
from anchorbeat.declare.keywords import DURATIONS
from anchorbeat.declare.mistakes import masks
from anchorbeat.declare.recurrence import Recurrence
from anchorbeat.declare.stored import rule_of, version_of
from anchorbeat.errors import InvalidSchedule
from anchorbeat.model import canvas
from anchorbeat.model.entry import USUAL_POLICY, Entry, Policy, Polled
from anchorbeat.model.health import failures, since_last_success
from anchorbeat.model.masking import with_masked_signatures
from anchorbeat.model.message import describe_error
from anchorbeat.model.outcome import Kind, Outcome
from anchorbeat.model.pause import Hold, Pause
from anchorbeat.model.run import run_id
from anchorbeat.store.codec import unusual
from anchorbeat.triggers import rule_from_json
from anchorbeat.triggers.instants import SECOND, optional_datetime, to_datetime
from anchorbeat.triggers.kinds import OneOff

_RECENT = 10


class EntrySummary(NamedTuple):
    """The fields of an `EntryView` that fit in a line of a table.

    They take a fraction of the time of the whole, which also has the arguments and recent runs.
    """

    name: str
    state: State
    trigger: str
    description: str
    next_run: datetime | None
    problem: str | None
    pause: PauseView | None
    hold: HoldView | None
    last: OutcomeView | None
    health: Health
    failure: FailureView | None


def entry_summary(context: ControlContext, snapshot: Snapshot, at: int | None) -> EntrySummary:
    """`at` is the time to look ahead from."""
    entry, pause, hold = snapshot.entry, snapshot.pause, snapshot.hold
    zone = entry.trigger.zone if isinstance(entry, Entry) else context.zone
    outcomes, health = snapshot.history.outcomes, snapshot.health()
    last = outcome_view(context, outcomes[0], zone) if outcomes else None
    failure = _failure_view(snapshot, zone) if health in ("failing", "overdue") else None
    rest = pause and pause_view(pause, zone), hold and hold_view(hold, zone), last, health, failure
    if isinstance(entry, Damaged):
        return EntrySummary(entry.name, "broken", "", "", None, entry.problem, *rest)
    planned, after_pause, problem = None, None, None
    try:
        planned = _next_run(entry, snapshot, snapshot.now if at is None else at)
        if planned is not None and pause and pause.until:
            # A one-off waits for the end of a pause. Other runs inside it are skipped.
            is_kept = entry.trigger.once or planned > pause.until
            after_pause = planned if is_kept else entry.trigger.after(pause.until)
    except Exception as raised:
        problem = f"its trigger raised {describe_error(raised)}"
    state = "broken" if problem else _state(entry, snapshot, planned)
    next_run = optional_datetime(after_pause if pause else planned, zone)
    return EntrySummary(
        entry.name,
        state,
        entry.trigger.describe(),
        entry.policy.description,
        next_run,
        problem,
        *rest,
    )


def entry_view(context: ControlContext, snapshot: Snapshot, at: int | None = None) -> EntryView:
    entry, summary = snapshot.entry, entry_summary(context, snapshot, at)
    zone = entry.trigger.zone if isinstance(entry, Entry) else context.zone
    row_id = (entry.policy if isinstance(entry, Entry) else entry).periodic_task_id
    is_mirrored = row_id is not None and context.protects_mirrored
    view = partial(
        EntryView,
        **summary._asdict(),
        source="django-celery-beat" if is_mirrored else "stored" if snapshot.row else "code",
        periodic_task_id=row_id if is_mirrored else None,
        recent=tuple(outcome_view(context, o, zone) for o in snapshot.history.outcomes[:_RECENT]),
        overdue_key=_overdue_key(snapshot) if summary.health == "overdue" else None,
        failures=failures(snapshot.ledger),
        last_success_at=optional_datetime(snapshot.ledger.last_success, zone),
    )
    if isinstance(entry, Damaged):
        return view(version="")
    masked = masks(context.app, entry) if entry.args or entry.kwargs or entry.canvas else {}
    # The name that `add_periodic_task` once made up for the entry spells out its arguments.
    left_out = ("description", "renamed_from") if masked else ("description",)
    return view(
        task=entry.task,
        steps=steps_of(entry),
        zone=str(zone),
        schedule=entry.policy.schedule,
        args=entry.args,
        kwargs=dict(entry.kwargs),
        options=with_masked_signatures(dict(entry.options)),
        argsrepr=masked.get("argsrepr"),
        kwargsrepr=masked.get("kwargsrepr"),
        keywords={k: v for k, v in keywords(entry.policy).items() if k not in left_out},
        recurrence=_recurrence(entry, snapshot.row, context.zone),
        version=snapshot.row and version_of(snapshot.row),
    )


def _failure_view(snapshot: Snapshot, zone: tzinfo) -> FailureView | None:
    if not (troubles := snapshot.troubles()):
        return None
    gap = troubles[-1]
    since, planned = to_datetime(troubles[0].first, zone), to_datetime(gap.last, zone)
    return FailureView(since, planned, gap.reason, gap.key or None, gap.step or None, gap.detail)


def _overdue_key(snapshot: Snapshot) -> str | None:
    """Name the key whose task has been going for longest, or else the last that went wrong."""
    if not (isinstance(snapshot.entry, Entry) and snapshot.entry.policy.for_each):
        return None
    parts = (part for outcome in snapshot.history.sent for part in outcome.parts)
    busy = [part.label for part in parts if part.state in ("running", "retrying")]
    wrong = [gap.key for gap in reversed(since_last_success(snapshot.ledger))]
    return next(filter(None, [*busy, *wrong]), None)


def keywords(policy: Policy) -> dict[str, Any]:
    """Return the keywords that would declare a policy. Durations are in seconds."""
    if policy is USUAL_POLICY:
        return {}
    return {
        word: value / SECOND if word in DURATIONS else _named(value)
        for word, value in unusual(policy).items()
        if word != "periodic_task_id"
    }


def pause_view(pause: Pause, zone: tzinfo) -> PauseView:
    until = optional_datetime(pause.until, zone)
    return PauseView(to_datetime(pause.at, zone), pause.note, until, pause.by)


def hold_view(hold: Hold, zone: tzinfo) -> HoldView:
    until, name = optional_datetime(hold.until, zone), hold.prefix if hold.is_exact else None
    return HoldView(hold.prefix, to_datetime(hold.at, zone), hold.note, until, hold.by, name)


def steps_of(entry: Entry) -> tuple[str, ...]:
    return tuple(step["task"] for step in canvas.tasks(entry.canvas)) if entry.canvas else ()


def _next_run(entry: Entry, snapshot: Snapshot, after: int) -> int | None:
    """A one-off is still to come until it has been sent, even if its time has passed."""
    if entry.trigger.once and snapshot.progress and after <= snapshot.now:
        after = min(after, snapshot.progress.owed_after(entry))
    return entry.trigger.after(after)


def _state(entry: Entry, snapshot: Snapshot, planned: int | None) -> State:
    if planned is None and not isinstance(entry.trigger, Polled):
        is_over = all(each.is_finished for each in snapshot.history.sent)
        return "finished" if is_over else "finishing"
    return "paused" if snapshot.pause else "held" if snapshot.hold else "active"


def _recurrence(entry: Entry, row: str | None, zone: tzinfo) -> Recurrence | None:
    trigger, rest = entry.trigger, (entry.policy, None, entry.args, entry.kwargs, entry.options)
    if row is not None:
        return Recurrence(rule_of(row, zone), *rest)
    if trigger.once and (planned := trigger.after(-(2**60))) is not None:
        return Recurrence(OneOff(to_datetime(planned, trigger.zone), trigger.zone), *rest)
    with suppress(InvalidSchedule):  # A user's own trigger has no form as data.
        return Recurrence(rule_from_json(trigger.outline()), *rest)
    return None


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
        "skipped: the entry was edited"
        if kind == "edited" and outcome.runs
        else "in trouble"
        if kind == "error" and not outcome.runs
        else _WORDS.get(kind)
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
    # A fan-out's detail counts its messages, and a single run's names its attempt.
    return derived if is_one and outcome.detail.partition(" ")[0] in ("", "attempt") else None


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


def _named(value: Any) -> Any:
    """Give a function, such as `for_each`, by its name: its repr holds only an address."""
    function = getattr(value, "__wrapped__", None)
    return getattr(function, "__qualname__", type(function).__name__) if function else value
