"""The answer to "why did it not run last night?"."""

import shlex
from collections.abc import Iterator, Sequence
from datetime import datetime
from itertools import islice

from anchorbeat.control.context import ControlContext
from anchorbeat.control.formatting import counted, span
from anchorbeat.control.read import health
from anchorbeat.control.read.entry_views import (
    entry_view,
    gaps_view,
    outcome_view,
)
from anchorbeat.control.read.snapshots import Snapshot, outcomes_of, planned_runs, snapshot_of
from anchorbeat.control.views import EntryView, Explanation, HoldView, OutcomeView, StopView
from anchorbeat.model.entry import Entry, Polled
from anchorbeat.triggers.instants import SECOND, to_datetime, to_instant

# A healthy leader's checkpoint is about a second old, so a run that came due this recently is not
# called owed.
_CHECKPOINT_AGE = 2 * SECOND

_GONE = "The entry no longer exists. A one-off is deleted once its run has ended well."
_STATES = {
    "queued": "No worker has started it yet.",
    "running": "Its task is running.",
    "retrying": "Its task is waiting for a retry.",
    "succeeded": "Its task succeeded.",
    "failed": "Its task failed.",
    "revoked": "It was revoked.",
    "expired": "It expired before a worker started it.",
    "interrupted": "It was interrupted: its worker died.",
    "lost": "It was lost: no worker got it.",
    "untracked": "Its workers do not report what became of it.",
}


def explain(context: ControlContext, name: str, runs: int, outcomes: int) -> Explanation:
    snapshot = snapshot_of(context, name)
    zone = snapshot.zone if snapshot else context.zone
    known = [outcome_view(context, each, zone) for each in outcomes_of(context, name, snapshot)]
    history = tuple(known[:outcomes])
    if snapshot is None:
        if not known:
            raise context.unknown(name)
        return Explanation(name, None, (_GONE,), (), history)
    entry, view = snapshot.entry, entry_view(context, snapshot)
    if view.problem or not isinstance(entry, Entry):
        return Explanation(name, view, (f"It cannot run, as {view.problem}.",), (), history)
    findings = (
        *_stops(view),
        *_trouble(entry, snapshot, view),
        *_latest_runs(entry, snapshot, known),
        *_gaps(context, entry, view),
        *_outlook(context, entry, snapshot),
    )
    planned = planned_runs(entry.trigger, snapshot.next_run - 1) if snapshot.next_run else ()
    coming = tuple(to_datetime(instant, zone) for instant in islice(planned, runs))
    return Explanation(name, view, findings, coming, history)


def _stops(view: EntryView) -> Iterator[str]:
    if view.pause:
        yield f"It has been paused {since_and_why(view.pause)}"
    if view.hold:
        yield hold_in_words(view.hold)
        yield "Its runs stay owed, and follow its catch_up when the hold is released."


def hold_in_words(hold: HoldView) -> str:
    if hold.name is not None:
        return f"Entry {hold.name!r} has been held {since_and_why(hold)}"
    whose = f"Entries that start with {hold.prefix!r}" if hold.prefix else "All entries"
    return f"{whose} have been held {since_and_why(hold)}"


def since_and_why(stop: StopView) -> str:
    until = f", until {_time(stop.until)}" if stop.until else ""
    by = f", by {stop.by}" if stop.by else ""
    return f"since {_time(stop.at)}{until}{by}{f': {stop.note}' if stop.note else '.'}"


def _trouble(entry: Entry, snapshot: Snapshot, view: EntryView) -> Iterator[str]:
    overdue, policy = snapshot.overdue(), entry.policy
    if overdue is not None and policy.deadline:
        yield (
            f"It is overdue: the run planned for {_time(to_datetime(overdue, entry.trigger.zone))} "
            f"had to succeed within {span(policy.deadline / SECOND)}, and no run has since."
        )
    if view.overdue_key:
        yield f"It is waiting for the key {view.overdue_key!r}."
    if (failure := view.failure) and not view.failures:
        error = f": {failure.error}" if failure.error else "."
        since = _time(failure.since)
        yield f"It is failing: its work has not been done since {since} ({failure.reason}){error}"
    elif failure:
        which = "Its last run" if view.failures == 1 else f"Its last {view.failures:,} runs"
        where = "".join(f" in {each!r}" for each in (failure.key, failure.step) if each)
        error = f". The latest error{where}: {failure.error}" if failure.error else "."
        yield f"{which} to finish failed{error}"
        if policy.pause_after and not view.pause:
            yield f"It is paused after every {policy.pause_after} in a row (pause_after)."
    if failure or overdue is not None:
        last = view.last_success_at
        yield (
            f"Its last success was the run for {_time(last)}." if last else "No run has succeeded."
        )


def _latest_runs(entry: Entry, snapshot: Snapshot, history: Sequence[OutcomeView]) -> Iterator[str]:
    planned, progress = _latest_planned(entry, snapshot.now, history), snapshot.progress
    by_hand = next((each for each in history if each.kind in ("manual", "rerun")), None)
    if by_hand and (planned is None or to_instant(by_hand.at) >= planned):
        yield f"A run was {by_hand.summary} at {_time(by_hand.at)}. {_ending(by_hand)}"
    else:
        by_hand = None
    if progress is None:
        yield "No scheduler has seen it with this trigger yet. Its runs count from when one does."
    if progress is None or planned is None:
        return
    when = _time(to_datetime(planned, entry.trigger.zone))
    run = f"The latest {'scheduled ' * bool(by_hand)}run, planned for {when},"
    for outcome in history:
        covers = to_instant(outcome.first) <= planned <= to_instant(outcome.last)
        if covers and outcome.kind not in ("edited", "removed", "manual"):
            if outcome is not by_hand:
                yield f"{run} was {outcome.summary}. {_ending(outcome)}".rstrip()
            return
    # History has nothing on this run, and yet it is not owed. So it was planned before the entry
    # was added, or got its present trigger.
    is_before_start = planned <= progress.owed_after(entry) and progress.last != planned
    if is_before_start and not (by_hand or entry.policy.immediately):
        began = _time(to_datetime(entry.since or progress.position, entry.trigger.zone))
        yield f"{run} does not count: the entry has only had this trigger since {began}."


def _latest_planned(entry: Entry, now: int, history: Sequence[OutcomeView]) -> int | None:
    """The trigger knows neither the extra run of `immediately` nor an earlier trigger's runs."""
    off_schedule = ("edited", "removed", "manual", "rerun", "backfill")
    times = [to_instant(each.last) for each in history if each.kind not in off_schedule]
    times_known = (entry.trigger.before(now + 1), *times)
    return max((time for time in times_known if time is not None and time <= now), default=None)


def _ending(outcome: OutcomeView) -> str:
    if outcome.state == "failed" and outcome.error:
        return f"Its task failed with {outcome.error}"
    return _STATES.get(outcome.state or "", "")


def _gaps(context: ControlContext, entry: Entry, view: EntryView) -> Iterator[str]:
    """Health follows only the newest runs, so an entry that is "ok" may still lack older ones."""
    # A polled schedule cannot list its past runs, so `repair` could not send them and is not
    # suggested.
    is_listable = not isinstance(entry.trigger, Polled)
    if view.health == "ok" and is_listable and (lacking := gaps_view(context, entry).repairable):
        yield (
            f"It still has gaps: {counted(lacking, 'earlier run has', 'earlier runs have')} not "
            f"succeeded. Fill them with: celery schedule repair {shlex.quote(entry.name)}"
        )


def _outlook(context: ControlContext, entry: Entry, snapshot: Snapshot) -> Iterator[str]:
    schedule, zone = entry.policy.schedule, entry.trigger.zone
    runs, oldest = snapshot.owed(snapshot.now - _CHECKPOINT_AGE)
    if oldest is not None and snapshot.pause and entry.trigger.once:
        yield "Its run is due, and is sent when the pause ends."
    elif oldest is not None and not snapshot.pause:
        waits = " Each waits for the one before to finish." * (entry.policy.overlap == "wait")
        catch_up = entry.policy.catch_up or context.settings.catch_up or "all"
        yield (
            f"{counted(runs, 'run is', 'runs are')} still owed, "
            f'from {_time(to_datetime(oldest, zone))} (catch_up="{catch_up}").{waits}'
        )
    if snapshot.state in ("finishing", "finished"):
        yield "Its trigger has no run left."
    leader, reached = health.leader_and_reached(context, schedule, context.repository.now())
    if leader:
        yield from leader.troubles
    elif reached:
        moment = _time(to_datetime(reached, zone))
        yield f"No scheduler leads schedule {schedule!r} now. The last one got as far as {moment}."
    else:
        yield f"No scheduler has ever run schedule {schedule!r}. {health.START_ONE}"


def _time(moment: datetime) -> str:
    return f"{moment:%Y-%m-%d %H:%M:%S %Z}"
