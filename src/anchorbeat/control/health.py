"""Who leads each schedule, and how far behind it is."""

from collections.abc import Iterator
from contextlib import suppress

from anchorbeat.control.context import ControlContext
from anchorbeat.control.counting import Counting
from anchorbeat.control.views import ReplicaView, ScheduleStatus, Status
from anchorbeat.errors import CorruptRecord
from anchorbeat.model import brokers
from anchorbeat.model.entry import DEFAULT_SCHEDULE, Entry
from anchorbeat.model.records import (
    META,
    SCHEDULES,
    STANDBYS,
    Checkpoint,
    Cursor,
    Heartbeat,
    checkpoint_key,
    gaps_table,
    load_gap,
)
from anchorbeat.triggers.instants import SECOND, to_datetime

START_ONE = "Start one with: celery beat -S anchorbeat.Scheduler"

_ROWS_AT_ONCE = 1000


def status(
    context: ControlContext, counting: Counting, max_lag: float, needs_leader: bool
) -> Status:
    context.repository.checked_format()
    markers = (key.partition(":") for key, _ in context.repository.rows(META))
    names = {name for kind, _, name in markers if kind in ("schedule", "stored")}
    declared = {entry.policy.schedule for entry in context.declared.values()}
    known = [_schedule_status(context, n) for n in sorted({DEFAULT_SCHEDULE, *names, *declared})]
    # Nobody has to lead a schedule that has no entries left.
    schedules = [
        each
        for each in known
        if each.leader or each.name in declared or counting.is_used(each.name)
    ] or [each for each in known if each.name == DEFAULT_SCHEDULE]
    problems = [text for each in schedules for text in _problems(each, max_lag, needs_leader)]
    location = context.repository.location
    return Status(not problems, tuple(problems), context.namespace, location, tuple(schedules))


def leader_and_cursor(
    context: ControlContext, schedule: str
) -> tuple[ReplicaView | None, Cursor | None]:
    keys = [f"pulse:{schedule}", checkpoint_key(schedule)]
    heartbeat, checkpoint = context.repository.get(SCHEDULES, keys)
    cursor = None
    with suppress(CorruptRecord):
        cursor = Checkpoint.load(checkpoint or "").cursor
    leader = _if_alive(heartbeat, context.repository.now())
    return leader, cursor if cursor and cursor.instant else None


def owed(entry: Entry, after: int, now: int) -> tuple[int, int | None]:
    """Return how many runs planned after an instant are due, and the oldest of them."""
    with suppress(Exception):  # A user's trigger. The leader reports it.
        oldest = entry.trigger.after(after)
        if oldest is not None and entry.due(oldest) <= now:
            return entry.trigger.count(after, now), oldest
    return 0, None


def _schedule_status(context: ControlContext, name: str) -> ScheduleStatus:
    leader, cursor = leader_and_cursor(context, name)
    now, store_now = context.clock.now(), context.repository.now()
    rows = context.repository.scan(STANDBYS, prefix=f"{name}:", limit=_ROWS_AT_ONCE)
    alive = ((key, _if_alive(text, store_now)) for key, text in rows)
    standbys = tuple(one for key, one in alive if one and key == f"{name}:{one.name}")
    # A status must be quick when it matters most, so a huge backlog is only sampled.
    gaps = dict(context.repository.scan(gaps_table(name), limit=_ROWS_AT_ONCE))
    total = context.repository.count(gaps_table(name))
    unread = max(total - len(gaps), 0) if len(gaps) == _ROWS_AT_ONCE else 0
    behind = runs_owed = unread
    lateness = max(now - cursor.instant, 0) if cursor else 0
    for entry, after in _backlog(context, gaps):
        runs, oldest = owed(entry, after, now)
        if oldest is not None:
            behind, runs_owed = behind + 1, runs_owed + runs
            lateness = max(lateness, entry.lateness(after, now))
    reached = to_datetime(cursor.instant, context.zone) if cursor else None
    lag = lateness / SECOND if cursor else None
    return ScheduleStatus(name, leader, standbys, reached, lag, behind, runs_owed, bool(unread))


def _backlog(context: ControlContext, gaps: dict[str, str]) -> Iterator[tuple[Entry, int]]:
    paused = context.pauses(list(gaps))
    for entry in context.find_all([name for name in gaps if name not in paused]):
        if isinstance(entry, Entry):
            with suppress(CorruptRecord):
                yield entry, max(load_gap(gaps[entry.name]), entry.since)


def _problems(schedule: ScheduleStatus, max_lag: float, needs_leader: bool) -> Iterator[str]:
    name, lag = schedule.name, schedule.lag
    if needs_leader and schedule.leader is None:
        yield f"No scheduler leads schedule {name!r}. {START_ONE}"
    elif lag is None:
        yield f"No scheduler has completed a pass over schedule {name!r} yet."
    if lag is not None and lag > max_lag:
        yield f"Schedule {name!r} is {lag:,.0f} s behind, and the limit is {max_lag:,g} s."
    if leader := schedule.leader:
        for other in dict.fromkeys(standby.broker for standby in schedule.standbys):
            if brokers.differ(leader.broker, other):
                yield brokers.conflict(name, leader.broker, other)


def _if_alive(text: str | None, store_now: int) -> ReplicaView | None:
    with suppress(CorruptRecord):
        heartbeat = Heartbeat.load(text or "")
        if heartbeat.until > store_now:
            return ReplicaView(heartbeat.replica, tuple(heartbeat.troubles), heartbeat.broker)
    return None
