"""What a leader has sent or skipped since its last checkpoint, and the writing of the next."""

from dataclasses import dataclass, field

from anchorbeat.beat.checkpointer import Checkpointer
from anchorbeat.beat.context import Context
from anchorbeat.beat.report import Reporter
from anchorbeat.beat.working_set import WorkingSet
from anchorbeat.model.message import OutgoingMessage
from anchorbeat.model.outcome import Outcome
from anchorbeat.store import Writes, runs
from anchorbeat.store.tables import NOTES, Note, note_key

# Messages that the broker has accepted, each with its queue.
Sent = list[tuple[OutgoingMessage, str]]


@dataclass(slots=True)
class _Work:
    # Each with the time of its sending.
    batches: list[tuple[Sent, int]] = field(default_factory=list)
    notes: list[Outcome] = field(default_factory=list)
    # The uptime at the first batch.
    since: int = 0


class Unsaved:
    def __init__(
        self, context: Context, checkpointer: Checkpointer, entries: WorkingSet, batch: int
    ) -> None:
        self._clock, self._checkpointer, self._entries = context.clock, checkpointer, entries
        self._batch, self._reporter = batch, Reporter(context, checkpointer.schedule)
        # What a checkpoint that the store has yet to confirm holds, and what has come after it.
        self._staged, self._new = _Work(), _Work()

    @property
    def runs(self) -> int:
        """The number of messages that the next checkpoint will record."""
        return sum(len(sent) for sent, _ in self._new.batches)

    @property
    def age(self) -> int:
        """The time since the oldest message was sent that is not known to be on record."""
        oldest = self._staged if self._staged.batches else self._new
        return self._clock.uptime() - oldest.since if oldest.batches else 0

    def add(self, sent: Sent, now: int) -> None:
        if not self._new.batches:
            self._new.since = self._clock.uptime()
        self._new.batches.append((sent, now))

    def save(self, now: int) -> None:
        """Write the record of each sent run, no later than its entry's new position."""
        if self._stage(now):
            self._finish(now)

    def begin_save(self, now: int) -> None:
        """Start to save, and return at once. The next save waits for the store's answer."""
        if self._stage(now):
            self._checkpointer.begin_save()

    def _stage(self, now: int) -> bool:
        """Make the next checkpoint ready, and return whether it needs writing."""
        checkpointer = self._checkpointer
        if checkpointer.is_in_doubt:
            self._finish(now)
        self._add_records()
        self._new.notes = self._entries.notes.copy()
        self._entries.notes.clear()
        for outcome in self._new.notes:
            checkpointer.writes.put(NOTES, note_key(outcome), Note(outcome, checkpointer.schedule))
        self._entries.stage()
        self._staged, self._new = self._new, _Work()
        reached = max(checkpointer.checkpoint.reached, self._entries.reached(now))
        checkpointer.checkpoint = checkpointer.checkpoint._replace(reached=reached)
        if checkpointer.writes or checkpointer.is_stale or self._staged.batches:
            return True
        self._entries.unload(now)
        return False

    def _finish(self, now: int) -> None:
        self._checkpointer.save()
        saved, self._staged = self._staged, _Work()
        messages = [message for sent, _ in saved.batches for message, _ in sent]
        self._reporter.report(messages, saved.notes, self._entries.loaded)
        self._entries.unload(now)

    def _add_records(self) -> None:
        """A burst's records go ahead in batches, so that no commit locks the fence for long."""
        is_burst = self.runs > self._batch
        for sent, sent_at in self._new.batches:
            writes = Writes() if is_burst else self._checkpointer.writes
            runs.add_queued(writes, sent, sent_at)
            if is_burst:
                self._checkpointer.write_ahead(writes)
