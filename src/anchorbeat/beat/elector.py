"""This replica's place at one named schedule: standing by, or leading."""

import logging
from functools import partial

from anchorbeat.beat import reconcile
from anchorbeat.beat.checkpointer import Checkpointer, EntryTaken
from anchorbeat.beat.context import Context
from anchorbeat.beat.dispatcher import Dispatcher
from anchorbeat.beat.lease import DURATION, RENEWAL, LeaseKeeper, LeaseLost
from anchorbeat.beat.loader import CachedProgress
from anchorbeat.model.alerts import logger
from anchorbeat.model.clock import StoreClock
from anchorbeat.model.coordination import (
    Checkpoint,
    Heartbeat,
    Lease,
    broker_conflict,
    brokers_differ,
)
from anchorbeat.model.pause import Hold
from anchorbeat.store import Transaction, upgrade
from anchorbeat.store.codec import report_damage
from anchorbeat.store.tables import (
    CHECKPOINTS,
    FORMATS,
    HANDOVERS,
    HEARTBEATS,
    HOLDS,
    LEASES,
    META,
    STANDBYS,
    WOUND_UP,
    Meta,
)
from anchorbeat.triggers.instants import MINUTE, SECOND, to_datetime

# A failover or a rolling move leaves a store without a leader for less than this.
_LONGEST_FAILOVER = 2 * MINUTE
# A rolling deploy leaves the leader with other code than a standby's for less than this.
_LONGEST_ROLLOUT = 5 * MINUTE
# So many spans of lost writes are remembered.
_MOST_LOSSES = 100


class Elector:
    def __init__(
        self, context: Context, clock: StoreClock, schedule: str, replica: str, started: int
    ) -> None:
        self._context, self._started, self.schedule = context, started, schedule
        self._replica, self._clock = replica, clock
        self._clock_subject = f"the clock of schedule {schedule!r}"
        self.lease = LeaseKeeper(context, clock, schedule, replica)
        self.dispatcher: Dispatcher | None = None
        self._checkpointer: Checkpointer | None = None
        self._is_reconciled = False
        self._store_identity = ""
        # The store may lose its latest writes, as Redis can in a failover. The last checkpoint that
        # this replica has seen reveals that. What it remembers from when it last led then keeps
        # those runs from being sent again. It is dropped once the store is seen to be complete.
        self._last_seen: Checkpoint | None = None
        self._cached_progress: CachedProgress | None = None
        # As a standby: the digest of the leader's entries, and which of ours it lacks, in words.
        self._compared_with: str | None = None
        self._lacking = ""
        # As a standby: our uptime when we first saw that the leader lacks some of our entries, or
        # has another default queue. If that outlasts a rolling deploy, it is logged as an error.
        self._unserved_since: int | None = None
        self._abstain_until = 0
        # The problem, if it has met a replica with another broker and no move explains that.
        self.broker_conflict = ""

    def contend(self, now: int) -> None:
        """Take the lease if it is free, and otherwise be ready to."""
        context, schedule = self._context, self.schedule
        found = context.repository.get_from([HEARTBEATS, CHECKPOINTS], [schedule])
        heartbeat, checkpoint = (rows.get(schedule) for rows in found)
        conflict = self._compare_brokers(heartbeat.broker if heartbeat else (), [context.broker])
        if self.lease.is_free(heartbeat) and context.clock.uptime() >= self._abstain_until:
            self._acquire(heartbeat)
            return
        if checkpoint and not checkpoint.is_behind(self._last_seen):
            self._last_seen, self._cached_progress = checkpoint, None
        self.broker_conflict = conflict
        theirs = checkpoint.digest if checkpoint else ""
        if theirs and theirs != self._compared_with:
            if self._compared_with is None:
                logger.info("Standing by for schedule %r", schedule, extra={"event": "standby"})
            self._lacking = reconcile.introduce(context, schedule, now)
            self._compared_with = theirs
        difference, ours = self._lacking, context.default_queue
        if heartbeat and heartbeat.queue not in ("", ours):
            difference = difference or f"sends to the queue {heartbeat.queue!r}, not to {ours!r}"
        self.lease.stand_by(conflict or self._report_unserved(difference))

    def lead(self, now: int, *, can_send: bool, has_inbox: bool) -> None:
        """Keep the lease, and have the dispatcher send one batch."""
        checkpointer = self._checkpointer
        assert checkpointer is not None
        try:
            if not self.lease.is_trusted or (not can_send and self.lease.age >= RENEWAL):
                self.lease.renew()
            dispatcher = self._ready_dispatcher(checkpointer, now)
            self._watch_clock(dispatcher.reached, now)
            if can_send and self.lease.is_trusted:
                dispatcher.step(now, has_inbox=has_inbox)
        except EntryTaken:
            self.drop_state()
        except LeaseLost:
            self.lease.held = None
            self._step_down(
                checkpointer, "Lost the lease of schedule %r, and standing by", logging.WARNING
            )

    def make_way(self) -> None:
        """Hand over to a standby, if there is one: it may be able to reach the broker."""
        if self.lease.is_held and self._live_standbys():
            self._abstain_until = self._context.clock.uptime() + DURATION
            self.leave()

    def leave(self, *, for_good: bool = False) -> None:
        try:
            self.lease.release(for_good=for_good)
        finally:
            if self._checkpointer:  # It was leading.
                self._step_down(
                    self._checkpointer, "Gave up the lease of schedule %r", logging.INFO
                )

    def drop_state(self) -> None:
        """Forget everything that the next step can read again from the store."""
        self.dispatcher = None
        if self._checkpointer:
            self._checkpointer.discard()

    def watch_standbys(self) -> None:
        standbys = self._live_standbys()
        if self.lease.is_held:
            self._compare_brokers(self._context.broker, [each.broker for each in standbys])

    def _acquire(self, heartbeat: Heartbeat | None) -> None:
        context, schedule = self._context, self.schedule
        self._store_identity = upgrade.ensure_current(context.repository).identity
        # The store's clock may have stepped since it was last read. A heartbeat that is dated by
        # the old reading may then be dead at once, and the time at which this tick began is wrong.
        self._clock.sync(at_once=True)
        now = self._clock.now()
        last_lease, copy_hold = context.repository.get(LEASES, schedule), _copy_hold(context, now)
        found = self.lease.acquire(heartbeat, partial(self._read_checkpoint, copy_hold, now))
        if found is None:
            return
        self._checkpointer, has_lost_writes = found
        if has_lost_writes:
            report_damage(
                f"The latest state of schedule {schedule!r}",
                "The store has lost writes or gone back in time. What it lists now is what runs.",
            )
        else:
            self._cached_progress = None
        self._is_reconciled, self._compared_with = False, None
        self._report_unserved("")
        logger.info("Leading schedule %r", schedule, extra={"event": "leading"})
        if (hold := context.repository.get(HOLDS, "")) and hold.is_for_copy:
            logger.error("%s", hold.note, extra={"event": "store-copied"})
        self._compare_with_last_leader(last_lease, now)
        context.signals.send("leadership_gained", schedule)

    def _read_checkpoint(
        self, copy_hold: Hold | None, now: int, tx: Transaction
    ) -> tuple[Checkpointer, bool]:
        """Find where to go on from as the lease is taken, and whether the store has lost writes."""
        context, schedule, last_seen = self._context, self.schedule, self._last_seen
        has_lease = tx.peek(LEASES, schedule) is not None
        # A schedule that has no entries left has its lease and checkpoint deleted on purpose. If it
        # is used again, their absence must not be taken for lost writes.
        is_back = not has_lease and tx.peek(FORMATS, WOUND_UP) is not None
        was_led = has_lease or (last_seen is not None and not is_back)
        stored, handover = tx.get(CHECKPOINTS, schedule), tx.peek(HANDOVERS, schedule)
        fresh = Checkpoint(now if was_led else 0, indexed_in=context.zones)
        # Other replicas may remember the serial of the deleted checkpoint, and would take a lower
        # one for a rollback of the store. So a schedule that is back counts on from the time.
        checkpoint = stored or (fresh._replace(serial=now) if is_back else last_seen or fresh)
        # Written back, so that the row is exactly what the leader's commits will expect.
        tx.put(CHECKPOINTS, schedule, checkpoint)
        if copy_hold:  # In the same commit as the lease, so that no run can leave first.
            tx.put(HOLDS, "", copy_hold)
        has_lost_writes = stored.is_behind(last_seen) if stored else was_led
        if has_lost_writes:
            # Without cached progress those runs are sent again, and so get new records.
            lost_after = (stored.reached if stored else 0) if self._cached_progress else now
            _note_lost_records(tx, lost_after, now)
        return Checkpointer(context, self.lease, schedule, checkpoint, handover), has_lost_writes

    def _ready_dispatcher(self, checkpointer: Checkpointer, now: int) -> Dispatcher:
        if checkpointer.in_doubt and self.dispatcher is None:
            checkpointer.save()
            checkpointer.discard()
        before = checkpointer.checkpoint
        if not checkpointer.in_doubt and (corrected := before.corrected(now)):
            logger.error(
                "The clock has been corrected: schedule %r had reached %s, and goes on from %s",
                *(self.schedule, to_datetime(before.reached), to_datetime(corrected.reached)),
                extra={"event": "clock-corrected"},
            )
            self.drop_state()
            checkpointer.checkpoint = corrected
            self._cached_progress = (
                None if corrected.high else CachedProgress(corrected.reached, {})
            )
        if not self._is_reconciled:
            since = max(min(self._started, now), checkpointer.checkpoint.reached)
            checkpointer.checkpoint = checkpointer.checkpoint.in_zones(self._context.zones, since)
            remembered = self._cached_progress.reached if self._cached_progress else 0
            reconcile.reconcile(self._context, checkpointer, max(since, remembered), now)
            self._is_reconciled = True
        self.dispatcher = self.dispatcher or Dispatcher(
            self._context, checkpointer, self._store_identity, self._cached_progress
        )
        return self.dispatcher

    def _live_standbys(self) -> list[Heartbeat]:
        """Return the standbys, and delete the rows of any that have died, of whatever schedule."""
        repository = self._context.repository
        rows = list(repository.scan(STANDBYS))
        now = repository.now() if rows else 0
        repository.put_many(STANDBYS, {key: None for key, h in rows if h.until <= now})
        return [h for key, h in rows if h.until > now and key == f"{self.schedule}:{h.replica}"]

    def _report_unserved(self, difference: str) -> str:
        """Log how the leader differs from this standby. Return the problem, once it has lasted."""
        context, schedule, uptime = self._context, self.schedule, self._context.clock.uptime()
        subject = f"the entries of schedule {schedule!r}"
        if not difference:
            self._unserved_since = None
            context.alerts.clear(subject)
            return ""
        message = (
            f"The leader of schedule {schedule!r} in namespace {context.namespace!r} {difference}. "
            "In a rolling deploy this ends once this version leads. If the leader is a different "
            "app, give each app its own anchorbeat_namespace."
        )
        self._unserved_since = self._unserved_since or uptime
        if uptime - self._unserved_since < _LONGEST_ROLLOUT:
            context.alerts.report(subject, message, logging.WARNING)
            return ""
        message += f" It has been so for over five minutes, on the standby {self._replica}."
        if context.alerts.current.get(subject) != message:
            context.alerts.current.pop(subject, None)  # The warning gives way to an error.
            context.alerts.report(subject, message)
        return message

    def _compare_brokers(self, leader: tuple[str, ...], standbys: list[tuple[str, ...]]) -> str:
        """Log and return the problem, if a standby has another broker than the leader.

        The standby stays one: while a broker is being moved, it must be able to take over.
        """
        subject = f"the brokers of schedule {self.schedule!r}"
        if other := next((each for each in standbys if brokers_differ(leader, each)), None):
            self._context.alerts.report(subject, broker_conflict(self.schedule, leader, other))
        else:
            self._context.alerts.clear(subject)
        return self._context.alerts.current.get(subject, "")

    def _compare_with_last_leader(self, last: Lease | None, now: int) -> None:
        """Log a change of broker. It is a conflict if leaders with two brokers take turns."""
        ours, theirs = self._context.broker, last.broker if last else ()
        has_changed = brokers_differ(theirs, ours)
        alternation = Lease(None, "", ours).following(last, now).alternation(self.schedule, now)
        self.broker_conflict = alternation if alternation and has_changed else ""
        if self.broker_conflict:
            logger.error("%s", self.broker_conflict, extra={"event": "broker-changed"})
        elif has_changed:
            logger.warning(
                "Schedule %r was sent to %s, and is now sent to %s. Unless the broker has moved, "
                "give each environment its own anchorbeat_namespace.",
                *(self.schedule, " or ".join(theirs), " or ".join(ours)),
                extra={"event": "broker-changed"},
            )

    def _watch_clock(self, reached: int, now: int) -> None:
        if reached - now > 2 * SECOND:
            message = (
                f"The clock is behind schedule {self.schedule!r}, which has already reached "
                f"{to_datetime(reached):%Y-%m-%d %H:%M:%S} UTC. No run up to then is repeated."
            )
            self._context.alerts.report(self._clock_subject, message, logging.WARNING)
        elif reached <= now:
            self._context.alerts.clear(self._clock_subject)

    def _step_down(self, checkpointer: Checkpointer, message: str, level: int) -> None:
        self._last_seen = checkpointer.saved
        self._cached_progress = self.dispatcher.cached_progress() if self.dispatcher else None
        self.dispatcher = self._checkpointer = None
        self._context.alerts.current.pop(self._clock_subject, None)
        logger.log(level, message, self.schedule, extra={"event": "stepped-down"})
        self._context.signals.send("leadership_lost", self.schedule)


def _copy_hold(context: Context, now: int) -> Hold | None:
    """Return a hold on everything, if this store seems to be a copy in another environment.

    A backup of production that is restored into staging owes every run since it was made, and
    staging would send those to real customers. Such a copy has another address and another broker
    than its last leader had, and it has been without a leader for a while.
    """
    repository = context.repository
    leases = dict(repository.scan(LEASES))
    heartbeats, checkpoints = repository.get_from([HEARTBEATS, CHECKPOINTS], list(leases))
    # A leader that was killed has left a heartbeat, and one that stopped only its checkpoint.
    led = [(row.clock, name) for name, row in heartbeats.items()]
    led += [(row.reached, name) for name, row in checkpoints.items()]
    if not led or now - max(led)[0] < _LONGEST_FAILOVER:
        return None
    last = leases[max(led)[1]]
    if last.store == repository.store.location or not brokers_differ(last.broker, context.broker):
        return None
    note = (
        "Nothing is sent, because this store seems to be a copy. Its last leader used "
        f"{last.store or 'a store'} with the broker {' or '.join(last.broker)}, and this beat uses "
        f"{repository.store.location} with {' or '.join(context.broker)}. If both have really "
        "moved, confirm it with `celery schedule release`, which sends the runs that are owed."
    )
    return Hold("", now, note, by="beat", is_for_copy=True)


def _note_lost_records(tx: Transaction, after: int, until: int) -> None:
    """Tell workers that a message sent in a span may be a real run although it has no record."""
    if meta := tx.get(META, "store"):
        # Each leader that finds out about a loss adds its own span, and there may be a second loss.
        earlier = meta.losses[-_MOST_LOSSES:]
        tx.put(META, "store", Meta(meta.identity, meta.forgotten, after, until, earlier))
