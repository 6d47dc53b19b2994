"""A leader's writes: each goes through the fence, and expects the checkpoint that it last saw."""

from anchorbeat.engine.context import Context
from anchorbeat.engine.lease import RENEWAL, Lease, LeaseLost
from anchorbeat.errors import CorruptRecord
from anchorbeat.model.alerts import report_damage
from anchorbeat.model.records import SCHEDULES, Checkpoint, Cursor, checkpoint_key
from anchorbeat.repository import Change


class Checkpointer:
    def __init__(
        self, context: Context, lease: Lease, schedule: str, text: str | None, fallback: Checkpoint
    ) -> None:
        """`text` is the checkpoint's row, read after the lease was taken."""
        self._repository, self._lease, self.schedule = context.repository, lease, schedule
        self._key = checkpoint_key(schedule)
        self._text = text
        self._staged: tuple[Change, Checkpoint] | None = None
        self._saved_at: int | None = None
        self._clock = context.clock
        try:
            self.checkpoint = Checkpoint.load(self._text or "")
        except CorruptRecord:
            report_damage(
                f"The checkpoint of schedule {schedule!r}",
                "It goes on from the last one that this process saw, or else from now.",
            )
            self.checkpoint = fallback

    @property
    def has_saved(self) -> bool:
        return self._saved_at is not None

    def commit(self, change: Change) -> None:
        change.expect.setdefault(SCHEDULES, {})[self._key] = self._text
        if not self._lease.commit(change):
            raise LeaseLost

    def stage(self, change: Change, cursor: Cursor, revision: int, digest: str) -> None:
        """Set what `save` is to write. With nothing to add, that is once a second."""
        is_stale = self._saved_at is None or self._clock.uptime() - self._saved_at >= RENEWAL
        if change.put or change.append or is_stale:
            last = self.checkpoint
            self._staged = (
                change,
                Checkpoint(cursor, revision, digest, last.high, last.serial + 1),
            )

    def save(self) -> None:
        """Write what is staged. If the store is away it stays staged, so nothing is sent twice."""
        if self._staged is None:
            return
        change, checkpoint = self._staged
        text = checkpoint.dump()
        change.put.setdefault(SCHEDULES, {})[self._key] = text
        try:
            self.commit(change)
        except LeaseLost:
            # An earlier attempt may have been applied although its answer never came.
            if self._repository.get(SCHEDULES, [self._key]) != [text]:
                raise
            self._lease.renew()
        self._text, self.checkpoint, self._staged = text, checkpoint, None
        self._saved_at = self._clock.uptime()
