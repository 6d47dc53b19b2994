"""The answer to "why did it not run last night?"."""

from collections.abc import Iterator, Sequence
from datetime import datetime
from itertools import islice

from anchorbeat.control import health, listing
from anchorbeat.control.context import ControlContext
from anchorbeat.control.outcomes import outcome_view, with_task_states
from anchorbeat.control.views import EntryView, Explanation, OutcomeView
from anchorbeat.model.entry import Entry
from anchorbeat.model.records import Cursor, gaps_table
from anchorbeat.repository import journal
from anchorbeat.triggers.instants import SECOND, to_datetime, to_instant

# A healthy leader's checkpoint is about a second old.
_IN_HAND = 2 * SECOND

_TASK_STATES = {
    "SUCCESS": "Its task succeeded.",
    "FAILURE": "Its task failed.",
    "PENDING": "The backend has no result for it: it has not finished, or its result is not kept.",
}


def explain(context: ControlContext, name: str, runs: int, outcomes: int) -> Explanation:
    entry, now = context.find(name), context.clock.now()
    zone = entry.trigger.zone if isinstance(entry, Entry) else context.zone
    recorded = journal.history_of(context.repository, name)
    known = [outcome_view(context, each, zone) for each in recorded]
    if entry is None and not known:
        raise context.unknown(name)
    history = with_task_states(context.app, known[:outcomes])
    view = next(listing.views(context, [entry], now, 1)) if entry else None
    coming: list[datetime] = []
    if view is None:
        findings = ["The entry no longer exists. A one-off is deleted after its run."]
    elif view.problem or not isinstance(entry, Entry):
        findings = [f"It cannot run, as {view.problem}."]
    else:
        findings = list(_findings(context, entry, view, history + known[outcomes:], now))
        if view.next_run:
            planned = listing.planned_runs(entry.trigger, to_instant(view.next_run) - 1)
            coming = [to_datetime(instant, zone) for instant in islice(planned, runs)]
    return Explanation(name, view, tuple(findings), tuple(coming), tuple(history))


def _findings(
    context: ControlContext, entry: Entry, view: EntryView, history: Sequence[OutcomeView], now: int
) -> Iterator[str]:
    schedule = entry.policy.schedule
    leader, cursor = health.leader_and_cursor(context, schedule)
    since = _since(context, entry)
    if view.pause:
        note = f": {view.pause.note}" if view.pause.note else "."
        yield f"It has been paused since {_time(view.pause.at)}{note}"
    if since is None:
        yield "No scheduler has seen it with this trigger yet. Its runs count from when one does."
    else:
        yield from _latest_run(entry, since, history, now)
        if not view.pause:
            yield from _debt(context, entry, since, cursor, now)
    if view.state == "finished":
        yield "Its trigger has no run left."
    if leader:
        yield from leader.troubles
    elif cursor:
        reached = _time(to_datetime(cursor.instant, entry.trigger.zone))
        yield f"No scheduler leads schedule {schedule!r} now. The last one got as far as {reached}."
    else:
        yield f"No scheduler has ever run schedule {schedule!r}. {health.START_ONE}"


def _since(context: ControlContext, entry: Entry) -> int | None:
    if entry.stored:
        return entry.since
    known = context.declarations([entry.name]).get(entry.name)
    return known.since if known and known.fingerprint == entry.fingerprint else None


def _latest_run(
    entry: Entry, since: int, history: Sequence[OutcomeView], now: int
) -> Iterator[str]:
    planned, zone = entry.trigger.before(now + 1), entry.trigger.zone
    if planned is None:
        return
    run = f"The latest run, planned for {_time(to_datetime(planned, zone))},"
    for outcome in history:
        covers = to_instant(outcome.first) <= planned <= to_instant(outcome.last)
        if covers and outcome.kind not in ("edited", "removed", "manual"):
            yield f"{run} was {outcome.summary}. {_task_state(outcome)}".rstrip()
            return
    if planned <= since:
        began = _time(to_datetime(since, zone))
        yield f"{run} does not count: the entry has only had this trigger since {began}."


def _task_state(outcome: OutcomeView) -> str:
    if outcome.task_state is None:
        return ""
    if outcome.task_state == "FAILURE" and outcome.task_error:
        return f"Its task failed with {outcome.task_error}"
    return _TASK_STATES.get(outcome.task_state, f"Its task is in state {outcome.task_state}.")


def _debt(
    context: ControlContext, entry: Entry, since: int, cursor: Cursor | None, now: int
) -> Iterator[str]:
    [gap] = context.repository.get(gaps_table(entry.policy.schedule), [entry.name])
    # A stored one-off is deleted with its run, so the cursor says nothing of one that exists.
    if cursor is None or (entry.stored and entry.trigger.once):
        cursor = Cursor(0)
    runs, oldest = health.owed(entry, max(entry.dealt_with(cursor, gap), since), now - _IN_HAND)
    if oldest is not None:
        what = "1 run is" if runs == 1 else f"{runs:,} runs are"
        waits = " Each waits for the one before to finish." * (entry.policy.overlap == "wait")
        yield (
            f"{what} still owed, from {_time(to_datetime(oldest, entry.trigger.zone))} "
            f'(catch_up="{entry.policy.catch_up}").{waits}'
        )


def _time(moment: datetime) -> str:
    return f"{moment:%Y-%m-%d %H:%M:%S %Z}"
