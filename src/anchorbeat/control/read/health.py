"""Who leads each schedule, how far behind it is, and what else needs attention."""

from collections.abc import Iterator, Sequence
from itertools import chain

from anchorbeat.control.context import ControlContext
from anchorbeat.control.formatting import counted, some_of, span
from anchorbeat.control.read import counting
from anchorbeat.control.read.entry_views import hold_view, pause_view
from anchorbeat.control.read.snapshots import definitions, holds_in_force, snapshots, walk
from anchorbeat.control.read.upcoming import PHASES
from anchorbeat.control.views import QueueView, ReplicaView, ScheduleStatus, Status
from anchorbeat.model import brokers
from anchorbeat.model.entry import DEFAULT_SCHEDULE, Entry
from anchorbeat.model.members import Heartbeat
from anchorbeat.store import runs
from anchorbeat.store.tables import (
    ALL,
    CHECKPOINTS,
    HEARTBEATS,
    INBOX,
    LEASES,
    PROGRESS,
    STANDBYS,
    WORKERS,
    index,
    read_index,
)
from anchorbeat.triggers.instants import SECOND, to_datetime

START_ONE = "Start one with: celery beat -S anchorbeat.Scheduler"

_MOST_NAMED = 20
# In seconds. A deploy of the workers may leave a queue unserved for a shorter time.
_LONGEST_UNSERVED = 300


def status(context: ControlContext, max_lag: float, needs_leader: bool) -> Status:
    repository, zone = context.repository, context.zone
    leases, store_now = dict(repository.scan(LEASES)), repository.now()
    indexed = {*repository.indexes(PROGRESS), *repository.indexes(INBOX)} - {ALL}
    declared = {entry.policy.schedule for entry in context.declared.values()}
    names = {DEFAULT_SCHEDULE, *leases, *declared, *(read_index(name)[1] for name in indexed)}
    known = [_schedule_status(context, name, store_now) for name in sorted(names)]
    # Nobody has to lead a schedule that has no entries left.
    schedules = [
        each
        for each in known
        if each.leader or each.name in declared or _is_used(context, each.name)
    ] or [each for each in known if each.name == DEFAULT_SCHEDULE]
    problems = [text for each in schedules for text in _problems(each, max_lag, needs_leader)]
    for each in schedules:
        lease = leases.get(each.name)
        if lease and (problem := lease.alternation(each.name, context.clock.now())):
            problems.append(problem)
        last = lease.broker if lease else ()
        problems += _other_broker(context, each, each.leader.broker if each.leader else last)

    failing, failing_names = counting.failing(context)
    overdue, overdue_names = counting.overdue(context)
    if overdue:
        problems.append(
            f"{counted(overdue, 'entry is', 'entries are')} overdue: "
            f"{some_of(overdue_names[:_MOST_NAMED], overdue)}."
        )
    alive = (worker for _, worker in repository.scan(WORKERS) if worker.until > store_now)
    now, holds = context.clock.now(), holds_in_force(context)
    problems += [hold.note for hold in holds if hold.is_for_copy]
    standbys = (each for _, each in repository.scan(STANDBYS) if each.until > store_now)
    problems += [each.problem for each in standbys if each.problem]
    unfinished = runs.count_unfinished(repository, now, store_now)
    unserved = tuple(
        QueueView(name, waiting, _seconds(since, now))
        for name, (waiting, since) in sorted(unfinished.unserved.items())
    )
    problems += [
        f"No worker serves {f'queue {queue.name!r}' if queue.name else 'any queue'}, and "
        f"{counted(queue.runs, 'run has', 'runs have')} waited there for up to "
        f"{span(queue.oldest_seconds)}. Start one{f' with -Q {queue.name}' * bool(queue.name)}."
        for queue in unserved
        if queue.oldest_seconds >= _LONGEST_UNSERVED
    ]
    orphans = counting.pauses_without_entry(context)
    return Status(
        healthy=not problems,
        problems=tuple(problems),
        namespace=context.namespace,
        store=repository.location,
        schedules=tuple(schedules),
        failing=failing,
        failing_names=tuple(failing_names[:_MOST_NAMED]),
        overdue=overdue,
        overdue_names=tuple(overdue_names[:_MOST_NAMED]),
        cut_off_workers=tuple(sorted({name for worker in alive for name in worker.cut_off})),
        holds=tuple(hold_view(hold, zone) for hold in holds),
        pauses_without_entry={name: pause_view(pause, zone) for name, pause in orphans.items()},
        queued=unfinished.states["queued"],
        running=unfinished.states["running"],
        retrying=unfinished.states["retrying"],
        oldest_queued_seconds=_seconds(unfinished.since["queued"], now),
        oldest_running_seconds=_seconds(unfinished.since["running"], now),
        oldest_retrying_seconds=_seconds(unfinished.since["retrying"], now),
        unserved_queues=unserved,
    )


def _seconds(since: int, now: int) -> float:
    return max(now - since, 0) / SECOND


def leader_and_reached(
    context: ControlContext, schedule: str, store_now: int
) -> tuple[ReplicaView | None, int | None]:
    found = context.repository.get_from([HEARTBEATS, CHECKPOINTS], [schedule])
    heartbeat, checkpoint = (rows.get(schedule) for rows in found)
    return _if_alive(heartbeat, store_now), (checkpoint and checkpoint.reached) or None


def _schedule_status(context: ControlContext, name: str, store_now: int) -> ScheduleStatus:
    leader, reached = leader_and_reached(context, name, store_now)
    rows = context.repository.scan(STANDBYS, prefix=f"{name}:")
    alive = ((key, _if_alive(heartbeat, store_now)) for key, heartbeat in rows)
    standbys = tuple(one for key, one in alive if one and key == f"{name}:{one.name}")
    if reached is None:
        return ScheduleStatus(name, leader, standbys, None, None, 0, 0)
    behind, runs_owed, lateness = 0, 0, max(context.clock.now() - reached, 0)
    for owed, waited in _backlog(context, name, reached):
        behind, runs_owed, lateness = behind + 1, runs_owed + owed, max(lateness, waited)
    moment = to_datetime(reached, context.zone)
    return ScheduleStatus(name, leader, standbys, moment, lateness / SECOND, behind, runs_owed)


def _backlog(context: ControlContext, schedule: str, reached: int) -> Iterator[tuple[int, int]]:
    """Yield what each entry that the schedule has left behind owes, and how late that makes it."""
    names = (
        name
        for phase in ("next", "waiting")
        for _, name, _ in walk(context.repository, PROGRESS, index(phase, schedule), until=reached)
    )
    for snapshot in snapshots(context, definitions(context, names), with_history=False):
        entry, (owed, oldest) = snapshot.entry, snapshot.owed(snapshot.now)
        if (
            oldest is not None
            and isinstance(entry, Entry)
            and not (snapshot.pause or snapshot.hold)
        ):
            # To wait for the run before is the entry's own choice. A one-off may be added late.
            due = max(entry.due(oldest), entry.position_of(oldest))
            yield owed, 0 if entry.policy.overlap == "wait" else snapshot.now - due


def _is_used(context: ControlContext, schedule: str) -> bool:
    """Whether any stored entry belongs to a schedule."""
    repository = context.repository
    listed = (row[1] for p in PHASES for row in walk(repository, PROGRESS, index(p, schedule)))
    inbox = walk(repository, INBOX, index("changed", schedule), page=10)
    names = chain(listed, (name for _, _, item in inbox if item for name in item.names))
    entries = (entry for entry, _ in definitions(context, names, 10) if isinstance(entry, Entry))
    return any(entry.policy.schedule == schedule for entry in entries)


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


def _other_broker(
    context: ControlContext, schedule: ScheduleStatus, theirs: Sequence[str]
) -> Iterator[str]:
    conf = context.app.conf
    ours = brokers.addresses(conf.broker_write_url, conf.broker_transport_options)
    if brokers.differ(ours, theirs):
        who = "The leader of schedule {!r} sends" if schedule.leader else "Schedule {!r} last sent"
        yield (
            f"{who.format(schedule.name)} to {' or '.join(theirs)}, but this app has the broker "
            f"{' or '.join(ours)}, which gets no runs. Give each environment its own "
            "anchorbeat_namespace. If both are one broker, give every process the same broker_url."
        )


def _if_alive(heartbeat: Heartbeat | None, store_now: int) -> ReplicaView | None:
    if heartbeat is None or heartbeat.until <= store_now:
        return None
    return ReplicaView(heartbeat.replica, tuple(heartbeat.alerts), tuple(heartbeat.broker))
