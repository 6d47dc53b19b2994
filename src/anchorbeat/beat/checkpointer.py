"""The leader's commits to the store.

Each commit is conditional on the lease and on the checkpoint that this leader wrote last. So a
leader that has been replaced can change nothing, and a commit that is retried after a lost answer
is applied at most once.
"""

from anchorbeat.beat.context import Context
from anchorbeat.beat.lease import RENEWAL, TRUSTED, LeaseKeeper, LeaseLost
from anchorbeat.model.coordination import Checkpoint
from anchorbeat.store import Writes
from anchorbeat.store.tables import CHECKPOINTS, HANDOVERS


class EntryTaken(Exception):
    """Another schedule's leader has taken over an entry, so what is in memory may be stale."""


class Checkpointer:
    def __init__(
        self,
        context: Context,
        lease: LeaseKeeper,
        schedule: str,
        checkpoint: Checkpoint,
        handover: str | None,
    ) -> None:
        self._repository, self._clock, self._lease = context.repository, context.clock, lease
        self.schedule, self._handover = schedule, handover
        self.saved = checkpoint
        # The checkpoint and the rows that the next `save` writes.
        self.checkpoint, self.writes = checkpoint, Writes()
        # The uptime of the last save. It starts out stale, so that a new leader saves at once.
        self._saved_at = self._clock.uptime() - RENEWAL
        # Set while it is unknown whether a write has been applied.
        self.in_doubt: tuple[Checkpoint, Writes] | None = None

    @property
    def is_needed(self) -> bool:
        """Whether to save: there are rows to write, or the last checkpoint has gone stale."""
        checkpoint, saved = self.checkpoint, self.saved
        return (
            bool(self.writes)
            or checkpoint.reached - saved.reached > 2 * RENEWAL
            or checkpoint.indexed_in != saved.indexed_in
            or self._clock.uptime() - self._saved_at >= RENEWAL
        )

    def save(self) -> None:
        """Commit. If the store is away, the next call makes the same write, and no other."""
        if self.in_doubt is None:
            checkpoint = self.checkpoint._replace(serial=self.saved.serial + 1)
            self.writes.put(CHECKPOINTS, self.schedule, checkpoint)
            self.in_doubt, self.writes = (checkpoint, self.writes), Writes()
        checkpoint, writes = self.in_doubt
        self.commit(writes, checkpoint)
        self.saved, self.in_doubt, self._saved_at = checkpoint, None, self._clock.uptime()

    def confirm_lease(self) -> None:
        """Raise if another replica has taken over, or another schedule has taken an entry.

        A recent checkpoint has shown that neither has, so this seldom costs a round trip. After a
        stall it is not enough that the lease could be renewed: a deploy may have moved an entry
        away meanwhile, and this leader would send a run of its old trigger.
        """
        if not self._lease.is_trusted or self._clock.uptime() - self._saved_at >= TRUSTED:
            self.commit(Writes())

    def discard(self) -> None:
        """Forget what has not been written."""
        self.checkpoint, self.writes = self.saved, Writes()

    def commit(self, writes: Writes, attempted: Checkpoint | None = None) -> None:
        """Write, unless the lease or the checkpoint has moved, or another schedule took an entry.

        Rows that go without a checkpoint must do no harm if that never comes, or if written twice.
        """
        writes.expect(CHECKPOINTS, self.schedule, self.saved)
        writes.expect(HANDOVERS, self.schedule, self._handover)
        if self._lease.commit(writes):
            return
        # Find out which expectation has failed. Renewing raises if it was the lease.
        self._lease.renew()
        found = self._repository.get_from([CHECKPOINTS, HANDOVERS], [self.schedule])
        stored, handover = (rows.get(self.schedule) for rows in found)
        if attempted and stored == attempted:
            return  # An earlier attempt was applied, although its answer never came.
        if stored != self.saved or handover == self._handover:
            raise LeaseLost
        self._handover, self.in_doubt = handover, None
        raise EntryTaken
