"""Which replica leads a schedule.

The lease row names the holder and never repeats a value. Every write of a leader expects that row
to be unchanged, so a leader that has been replaced can change nothing: this is the fence, and it
needs no clock. Clocks only decide when a standby may replace a silent leader, and when a leader
stops sending for fear that this has happened.

Beside the lease is the holder's heartbeat. It is dead when the store's clock passes its expiry, or
when a standby has watched it stay the same for as long, in case that clock has stepped back.
"""

from collections.abc import Callable
from uuid import uuid4

from anchorbeat.beat.context import Context
from anchorbeat.model.clock import StoreClock
from anchorbeat.model.coordination import Heartbeat, Lease
from anchorbeat.model.stdlib import T
from anchorbeat.store import Transaction, Writes
from anchorbeat.store.tables import (
    CHECKPOINTS,
    FORMATS,
    HANDOVERS,
    HEARTBEATS,
    LEASES,
    STANDBYS,
    WOUND_UP,
)
from anchorbeat.triggers.instants import SECOND

DURATION = 5 * SECOND
RENEWAL = SECOND
# A leader sends only while its last renewal is newer than this.
TRUSTED = DURATION - SECOND
# A leader looks at its standbys every 15 seconds, so it sees a row that lasts this long.
_UNTIL_NOTICED = 20 * SECOND


class LeaseLost(Exception):
    """Another replica leads, or the state that this one led has gone."""


class LeaseKeeper:
    def __init__(self, context: Context, clock: StoreClock, schedule: str, replica: str) -> None:
        self._context, self._repository, self._clock = context, context.repository, clock
        self._schedule, self._replica = schedule, replica
        self._standby_key = f"{schedule}:{replica}"
        self.held: Lease | None = None
        self._renewed_at = -DURATION
        # The uptime at which it last listed itself as a standby, if it is to delete that row.
        self._listed_at: int | None = None
        self._watched: tuple[Heartbeat | None, int] = (None, 0)

    @property
    def is_held(self) -> bool:
        return self.held is not None

    @property
    def is_trusted(self) -> bool:
        return self.is_held and self.age < TRUSTED

    @property
    def age(self) -> int:
        """The time since it was last renewed."""
        return self._clock.uptime() - self._renewed_at

    def is_free(self, last: Heartbeat | None) -> bool:
        uptime = self._clock.uptime()
        if last != self._watched[0]:
            self._watched = (last, uptime)
        if last is None or last.replica == self._replica or uptime - self._watched[1] >= DURATION:
            return True
        # While the leader is well, our estimate of the store's time is enough to say no, which
        # saves a round trip. Before saying yes, the store is asked for its real time.
        return self._clock.store_now() >= last.until and self._repository.now() >= last.until

    def acquire(self, last: Heartbeat | None, also: Callable[[Transaction], T]) -> T | None:
        """Take over, unless the holder's heartbeat has changed since it was found dead.

        `also` runs in the same transaction. Return its result, or None if the lease was not won.
        """
        broker, store = self._context.broker, self._repository.store.location
        new = Lease(self._replica, uuid4().hex[:12], broker, store=store)
        began = self._clock.uptime()
        schedule, heartbeat = self._schedule, self._heartbeat()

        def take(tx: Transaction) -> tuple[Lease, T] | None:
            if tx.get(HEARTBEATS, schedule) != last:
                return None
            mine = new.following(tx.get(LEASES, schedule), self._clock.now())
            tx.put(LEASES, schedule, mine)
            tx.put(HEARTBEATS, schedule, heartbeat)
            tx.put(STANDBYS, self._standby_key, None)
            return mine, also(tx)

        self.held, result = self._repository.transact(take) or (None, None)
        self._renewed_at = began
        return result

    def commit(self, writes: Writes) -> bool:
        """Write through the fence, which also renews the lease."""
        held, began = self.held, self._clock.uptime()
        if held is None:
            return False
        writes.expect(LEASES, self._schedule, held)
        writes.put(HEARTBEATS, self._schedule, self._heartbeat())
        if committed := self._repository.commit(writes):
            self._renewed_at = began
        return committed

    def renew(self) -> None:
        if not self.commit(Writes()):
            raise LeaseLost

    def stand_by(self, problem: str) -> None:
        """Show in `status` that this replica could take over, and why it is of no use if so."""
        if self._listed_at is None or self._clock.uptime() - self._listed_at >= 2 * RENEWAL:
            self._repository.put_many(STANDBYS, {self._standby_key: self._heartbeat(problem)})
            self._listed_at = self._clock.uptime()

    def stay_listed(self, problem: str) -> None:
        """As a standby that is about to exit, leave a problem for the leader and `status`."""
        heartbeat = self._heartbeat(problem, lasts=_UNTIL_NOTICED)
        self._repository.put_many(STANDBYS, {self._standby_key: heartbeat})
        self._listed_at = None

    def release(self, *, for_good: bool = False) -> None:
        """Let a standby take over at once. A schedule that is over for good leaves no row."""
        held, self.held, writes, schedule = self.held, None, Writes(), self._schedule
        if held is not None:
            writes.expect(LEASES, schedule, held)
            writes.put(LEASES, schedule, None if for_good else held._replace(holder=None))
            writes.delete(schedule, HEARTBEATS)
            if for_good:
                writes.delete(schedule, CHECKPOINTS, HANDOVERS)
                writes.put(FORMATS, WOUND_UP, "1")
        elif self._listed_at is not None:
            writes.put(STANDBYS, self._standby_key, None)
        self._repository.commit(writes)

    def _heartbeat(self, problem: str = "", lasts: int = DURATION) -> Heartbeat:
        return Heartbeat(
            self._replica,
            until=self._clock.store_now() + lasts,
            clock=self._clock.now(),
            alerts=list(self._context.alerts.current.values()),
            broker=self._context.broker,
            queue=self._context.default_queue,
            problem=problem or self._context.problem,
        )
