"""An entry, its outcomes and its gaps, as `get`, `list`, `history` and `gaps` show them."""

from contextlib import suppress
from datetime import tzinfo
from functools import partial
from typing import Any

from anchorbeat.app.django import refuse_ambiguous
from anchorbeat.control.context import ControlContext, Damaged, Moment
from anchorbeat.control.read.snapshots import Past, Snapshot
from anchorbeat.control.views import (
    EntryView,
    FailureView,
    Gaps,
    GapView,
    HoldView,
    OutcomeView,
    PartView,
    PauseView,
    RetryView,
)
from anchorbeat.declare.keywords import DURATIONS
from anchorbeat.declare.mistakes import masks
from anchorbeat.declare.recurrence import Recurrence
from anchorbeat.declare.stored import rule_of, version_of
from anchorbeat.errors import InvalidSchedule
from anchorbeat.model import canvas
from anchorbeat.model.entry import Entry, Policy
from anchorbeat.model.health import failures, since_last_success
from anchorbeat.model.ledger import Gap, Ledger
from anchorbeat.model.masking import with_masked_signatures
from anchorbeat.model.outcome import Kind, Outcome
from anchorbeat.model.pause import Hold, Pause
from anchorbeat.model.record import part_of
from anchorbeat.model.run import run_id
from anchorbeat.store import END_OF_TIME
from anchorbeat.store.codec import unusual
from anchorbeat.triggers import rule_from_json
from anchorbeat.triggers.datetimes import read_end, read_instant
from anchorbeat.triggers.instants import SECOND, optional_datetime, to_datetime
from anchorbeat.triggers.kinds import OneOff

_RECENT = 10


def entry_view(context: ControlContext, snapshot: Snapshot) -> EntryView:
    entry, zone, health = snapshot.entry, snapshot.zone, snapshot.health()
    recent = tuple(outcome_view(context, o, zone) for o in snapshot.history.outcomes[:_RECENT])
    row_id = (entry.policy if isinstance(entry, Entry) else entry).periodic_task_id
    is_mirrored = row_id is not None and context.protects_mirrored
    view = partial(
        EntryView,
        name=entry.name,
        state=snapshot.state,
        next_run=optional_datetime(snapshot.next_run, zone),
        problem=snapshot.problem,
        pause=snapshot.pause and pause_view(snapshot.pause, zone),
        hold=snapshot.hold and hold_view(snapshot.hold, zone),
        health=health,
        failure=_failure_view(snapshot, zone),
        source="django-celery-beat" if is_mirrored else "stored" if snapshot.row else "code",
        periodic_task_id=row_id if is_mirrored else None,
        last=recent[0] if recent else None,
        recent=recent,
        overdue_key=_overdue_key(snapshot) if health == "overdue" else None,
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
        trigger=entry.trigger.describe(),
        description=entry.policy.description,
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
    return HoldView(
        to_datetime(hold.at, zone), hold.note, until, hold.by, prefix=hold.prefix, name=name
    )


def steps_of(entry: Entry) -> tuple[str, ...]:
    return tuple(step["task"] for step in canvas.tasks(entry.canvas)) if entry.canvas else ()


def _recurrence(entry: Entry, row: str | None, zone: tzinfo) -> Recurrence | None:
    trigger, rest = entry.trigger, (entry.policy, None, entry.args, entry.kwargs, entry.options)
    if row is not None:
        return Recurrence(rule_of(row, zone), *rest)
    if trigger.once and (planned := trigger.after(-(2**60))) is not None:
        return Recurrence(OneOff(to_datetime(planned, trigger.zone), trigger.zone), *rest)
    with suppress(InvalidSchedule):  # A user's own trigger has no form as data.
        return Recurrence(rule_from_json(trigger.outline()), *rest)
    return None


_WORDS: dict[Kind, str] = {
    "sent": "sent",
    "manual": "sent by hand",
    "backfill": "sent by a backfill or a repair",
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
        task_id=_task_id(context.settings.namespace, outcome),
        task_state=_TASK_STATES.get(state),
        task_error=outcome.first_error or None,
        state=state,
        started_at=optional_datetime(outcome.started_at, zone),
        finished_at=optional_datetime(outcome.finished_at, zone) if outcome.is_finished else None,
        worker=outcome.worker or None,
        error=outcome.first_error or None,
        counts=dict(outcome.counts or {}),
        parts=tuple(PartView(*part[:3], part.error or None) for part in outcome.parts),
        retries=tuple(RetryView(n, to_datetime(at, zone), why) for n, at, why in outcome.retries),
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


def _named(value: Any) -> Any:
    """Give a function, such as `for_each`, by its name: its repr holds only an address."""
    function = getattr(value, "__wrapped__", None)
    return getattr(function, "__qualname__", type(function).__name__) if function else value


def read_range(start: Moment | None, until: Moment | None, zone: tzinfo) -> tuple[int, int]:
    """Return a range of planned times as (after, until]. An end date is its whole day."""
    refuse_ambiguous(start, until, zone=zone)
    after = 0 if start is None else read_instant(start, zone, "start") - 1
    end = END_OF_TIME if until is None else read_end(until, zone)
    if end <= after:
        raise InvalidSchedule(f"The range ends ({until}) before it starts ({start})")
    return after, end


def gaps_view(
    context: ControlContext,
    entry: Entry,
    start: Moment | None = None,
    until: Moment | None = None,
    key: object = None,
) -> Gaps:
    zone, past = entry.trigger.zone, Past(context.repository, entry, context.clock.now())
    found = past.gaps(*read_range(start, until, zone))
    ledgers = [*past.key_ledgers.values()]
    if key is not None:
        # A run that was skipped as a whole is missing for this key too, unless it has it by now.
        own = past.key_ledgers.get(wanted := part_of(str(key))) or Ledger()
        own.rules |= past.ledger.rules
        ledgers, whole = [own], own.without([g for p, _, g in found if not p], entry.trigger)
        found = [each for each in found if each[0] == wanted] + [("", own, gap) for gap in whole]
        found.sort(key=lambda each: each[2].first)
    forgotten = max(each.forgotten for each in (past.ledger, *ledgers))
    since = past.ledger.since
    if forgotten and forgotten >= (since or 0):
        since = forgotten + 1
        with suppress(Exception):  # A user's own trigger.
            since = entry.trigger.after(forgotten) or since
    stretches = tuple(_gap_view(past, *each, zone) for each in found)
    return Gaps(
        entry.name,
        optional_datetime(since, zone),
        stretches,
        sum(each.runs for each in stretches),
        sum(each.runs for each in stretches if each.repairable),
    )


def _gap_view(past: Past, part: str, ledger: Ledger, gap: Gap, zone: tzinfo) -> GapView:
    is_pause = gap.reason == "paused"
    return GapView(
        first=to_datetime(gap.first, zone),
        last=to_datetime(gap.last, zone),
        runs=gap.runs,
        reason=gap.reason,
        # A key is known only by its digest until a worker has had one of its messages.
        key=None if not part else f"#{part}" if ledger.key is None else ledger.key,
        detail="" if is_pause else gap.detail,
        note=gap.detail if is_pause else "",
        by=gap.by,
        repairable=past.is_repairable(part, ledger, gap),
    )
