"""What needs attention: who leads each schedule, how far behind it is, and the entries in trouble.

Entries in trouble are found by their indexes, without reading the others. It is beat that keeps
those indexes up to date, and beat may be down, so an index only names candidates. Up to a few
hundred are each checked against their entry. More than that are counted as the index has them.
"""

from collections.abc import Iterable, Iterator
from heapq import merge
from itertools import chain, islice

from anchorbeat.control.context import ControlContext
from anchorbeat.control.formatting import counted, some_of, span
from anchorbeat.control.read.entry_views import hold_view, pause_view
from anchorbeat.control.read.snapshots import (
    PHASES,
    edited_names,
    holds_in_force,
    indexed,
    indexes,
    snapshots,
)
from anchorbeat.control.views import QueueView, ReplicaView, ScheduleStatus, Status
from anchorbeat.model.coordination import Heartbeat, Lease, broker_addresses, brokers_differ
from anchorbeat.model.entry import DEFAULT_SCHEDULE, Entry
from anchorbeat.model.health import TROUBLES
from anchorbeat.model.pause import Pause, in_force
from anchorbeat.model.stdlib import batches
from anchorbeat.store import END_OF_TIME, runs
from anchorbeat.store.tables import (
    ALL,
    CHECKPOINTS,
    DEADLINES,
    DECLARED,
    ENTRIES,
    FAILING,
    HEARTBEATS,
    INBOX,
    LEASES,
    LEDGERS,
    PAUSES,
    PROGRESS,
    RUNS,
    STANDBYS,
    WORKERS,
    read_index,
)
from anchorbeat.triggers.instants import seconds_since, to_datetime

START_ONE = "Start one with: celery beat -S anchorbeat.Scheduler"

_MOST_NAMED = 20
# In seconds. A deploy of the workers may leave a queue unserved for a shorter time.
_LONGEST_UNSERVED = 300


def status(context: ControlContext, max_lag: float, needs_leader: bool) -> Status:
    repository, zone = context.repository, context.zone
    leases, store_now = dict(repository.scan(LEASES)), repository.now()
    in_use = {*repository.indexes(PROGRESS), *repository.indexes(INBOX)} - {ALL}
    declared = {entry.policy.schedule for entry in context.declared.values()}
    names = {DEFAULT_SCHEDULE, *leases, *declared, *(read_index(name)[1] for name in in_use)}
    known = [_schedule_status(context, name, store_now) for name in sorted(names)]
    # Nobody has to lead a schedule that has no entries left.
    schedules = [
        each
        for each in known
        if each.leader or each.name in declared or _is_used(context, each.name)
    ] or [each for each in known if each.name == DEFAULT_SCHEDULE]
    problems = [
        problem
        for each in schedules
        for problem in _problems(context, each, leases.get(each.name), max_lag, needs_leader)
    ]
    failing, failing_names = count_failing(context)
    overdue, overdue_names = count_overdue(context)
    if overdue:
        problems.append(
            f"{counted(overdue, 'entry is', 'entries are')} overdue: "
            f"{some_of(overdue_names[:_MOST_NAMED], overdue)}."
        )
    alive = (worker for _, worker in repository.scan(WORKERS) if worker.until > store_now)
    now, holds = context.clock.now(), holds_in_force(context)
    problems += [hold.note for hold in holds if hold.is_for_copy]
    replicas = chain(repository.scan(HEARTBEATS), repository.scan(STANDBYS))
    problems += sorted(
        {one.problem for _, one in replicas if one.problem and one.until > store_now}
    )
    unfinished = runs.count_unfinished(repository, now, store_now)
    unserved = tuple(
        QueueView(name, waiting, seconds_since(since, now))
        for name, (waiting, since) in sorted(unfinished.unserved.items())
    )
    problems += [
        f"No worker serves {f'queue {queue.name!r}' if queue.name else 'any queue'}, and "
        f"{counted(queue.runs, 'run has', 'runs have')} waited there for up to "
        f"{span(queue.oldest_seconds)}. Start one{f' with -Q {queue.name}' * bool(queue.name)}."
        for queue in unserved
        if queue.oldest_seconds >= _LONGEST_UNSERVED
    ]
    orphans = pauses_without_entry(context)
    return Status(
        healthy=not problems,
        problems=tuple(problems),
        namespace=context.settings.namespace,
        store=repository.store.location,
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
        oldest_queued_seconds=seconds_since(unfinished.since["queued"], now),
        oldest_running_seconds=seconds_since(unfinished.since["running"], now),
        oldest_retrying_seconds=seconds_since(unfinished.since["retrying"], now),
        unserved_queues=unserved,
    )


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
    # The backlog is the entries that are due before the instant that the schedule has reached.
    late = indexed(context.repository, PROGRESS, ("next", "waiting"), name, until=reached)
    behind, runs_owed, waiting_since, now = 0, 0, reached, context.clock.now()
    for snapshot in snapshots(context, (key for _, key, _ in late), with_history=False):
        entry, (owed, oldest) = snapshot.entry, snapshot.owed(snapshot.now)
        if oldest is None or not isinstance(entry, Entry) or snapshot.pause or snapshot.hold:
            continue
        behind, runs_owed = behind + 1, runs_owed + owed
        # Under overlap="wait" a run is late by design, so it adds no lag. A one-off that was added
        # after its time is late only from then on.
        if entry.policy.overlap != "wait":
            waiting_since = min(waiting_since, max(entry.due(oldest), entry.position_of(oldest)))
    moment, lag = to_datetime(reached, context.zone), seconds_since(waiting_since, now)
    return ScheduleStatus(name, leader, standbys, moment, lag, behind, runs_owed)


def _is_used(context: ControlContext, schedule: str) -> bool:
    """Whether any stored entry belongs to a schedule."""
    listed = (name for _, name, _ in indexed(context.repository, PROGRESS, PHASES, schedule))
    found = context.definitions(chain(listed, edited_names(context.repository, schedule)), 10)
    return any(isinstance(each, Entry) and each.policy.schedule == schedule for each, _ in found)


def _problems(
    context: ControlContext,
    schedule: ScheduleStatus,
    lease: Lease | None,
    max_lag: float,
    needs_leader: bool,
) -> Iterator[str]:
    name, lag, leader, conf = schedule.name, schedule.lag, schedule.leader, context.app.conf
    if needs_leader and leader is None:
        yield f"No scheduler leads schedule {name!r}. {START_ONE}"
    elif lag is None:
        yield f"No scheduler has completed a pass over schedule {name!r} yet."
    if lag is not None and lag > max_lag:
        yield f"Schedule {name!r} is {lag:,.0f} s behind, and the limit is {max_lag:,g} s."
    if lease and (problem := lease.alternation(name, context.clock.now())):
        yield problem
    ours = broker_addresses(conf.broker_write_url, conf.broker_transport_options)
    theirs = leader.broker if leader else lease.broker if lease else ()
    if brokers_differ(ours, theirs):
        who = f"The leader of schedule {name!r} sends" if leader else f"Schedule {name!r} last sent"
        yield (
            f"{who} to {' or '.join(theirs)}, but this app has the broker "
            f"{' or '.join(ours)}, which gets no runs. Give each environment its own "
            "anchorbeat_namespace. If both are one broker, give every process the same broker_url."
        )


def _if_alive(heartbeat: Heartbeat | None, store_now: int) -> ReplicaView | None:
    if heartbeat is None or heartbeat.until <= store_now:
        return None
    return ReplicaView(heartbeat.replica, tuple(heartbeat.alerts), tuple(heartbeat.broker))


_MOST_CHECKED = 500
# A running beat settles what has ended within seconds, so more than this is a passing burst.
_MOST_UNSETTLED = 2000


def count_failing(context: ControlContext) -> tuple[int, list[str]]:
    """Return how many entries are failing, and the first of their names."""
    repository, ended = context.repository, _unsettled_endings(context)
    listed = dict(islice(repository.scan(FAILING), _MOST_CHECKED))
    # The index can be wrong only about an entry with a run that has ended since beat last looked,
    # or with a garbled row that has been mended since.
    known = {*listed, *repository.get_many(FAILING, list(ended))}
    changing = {name for name, has_failed in ended.items() if has_failed or name in known}
    changing |= {name for name, why in listed.items() if why == "garbled"}
    found = context.existing(known - changing)
    found |= {
        each.entry.name
        for each in snapshots(context, changing)
        if each.troubles() or each.health() == "failing"
    }
    unread = repository.count(FAILING) - len(known) if len(listed) == _MOST_CHECKED else 0
    return len(found) + max(unread, 0), sorted(found)


def count_overdue(context: ControlContext) -> tuple[int, list[str]]:
    """Return how many entries are overdue, and the first of their names."""
    total = sum(
        context.repository.count_due(DEADLINES, index, 0, until + 1)[0]
        for kind, until in _overdue_until(context)
        for index in indexes(context.repository, DEADLINES, [kind])
    )
    unread = max(total - _MOST_CHECKED, 0)
    names = set(islice(maybe_overdue(context), _MOST_CHECKED if unread else None))
    found = sorted(s.entry.name for s in snapshots(context, names) if s.overdue() is not None)
    return len(found) + unread, found


def maybe_failing(context: ControlContext, prefix: str, after: str | None) -> Iterator[str]:
    """Yield names in order, perhaps twice."""
    lately = sorted(name for name, has_failed in _unsettled_endings(context).items() if has_failed)
    listed = context.repository.scan(FAILING, prefix=prefix, after=after)
    return merge(lately, (name for name, _ in listed))


def maybe_ok(context: ControlContext, names: Iterable[str]) -> Iterator[str]:
    """Leave out the entries that have never finished a run, which is quicker than judging them."""
    ended = _unsettled_endings(context)
    for some in batches(names, _MOST_CHECKED):
        ledgers = context.repository.get_many(LEDGERS, [(name, "") for name in some])
        yield from (name for name in some if (name, "") in ledgers or name in ended)


def maybe_overdue(context: ControlContext) -> Iterator[str]:
    """Yield the names in the indexes, and then those whose edits the indexes have yet to follow."""
    for kind, until in _overdue_until(context):
        yield from (row[1] for row in indexed(context.repository, DEADLINES, [kind], until=until))
    # Most entries have no deadline. Leaving those out here spares reading their histories.
    edited = context.definitions(islice(edited_names(context.repository), _MOST_UNSETTLED))
    yield from (each.name for each, _ in edited if isinstance(each, Entry) and each.policy.deadline)


def _overdue_until(context: ControlContext) -> list[tuple[str, int]]:
    """Return each kind of index of deadlines, and up to when its entries may be overdue."""
    return [("overdue", END_OF_TIME), ("watched", context.clock.now())]


def pauses_without_entry(context: ControlContext) -> dict[str, Pause]:
    """Return the pauses in force whose entry has left the code, or has yet to come."""
    repository, now = context.repository, context.clock.now()
    rows = repository.due(PAUSES, ALL, after=(now + 1, ""), limit=_MOST_CHECKED)
    names = {name for _, name, _ in rows}
    if len(names) == _MOST_CHECKED:
        # There are too many to check each. A stored entry's pause is removed with it, so only the
        # entries that have been in the code need a look.
        names.update(name for name, _ in repository.scan(DECLARED))
    unknown = sorted(name for name in names if name not in context.declared)
    paused, stored = repository.get_from([PAUSES, ENTRIES], unknown)
    found = ((name, in_force(paused.get(name), now)) for name in unknown if name not in stored)
    return {name: pause for name, pause in found if pause}


def _unsettled_endings(context: ControlContext) -> dict[str, bool]:
    """Return the entries with runs that have ended and are not in history, and if any failed."""
    repository, ended = context.repository, dict[str, bool]()
    for listed_in in indexes(repository, RUNS, ["ended"]):
        for _, key, record in repository.due(RUNS, listed_in, limit=_MOST_UNSETTLED, reverse=True):
            if record:
                ended[key.name] = ended.get(key.name, False) or record.state in TROUBLES
    return ended
