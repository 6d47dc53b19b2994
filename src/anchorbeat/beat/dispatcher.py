"""The leader's loop for one schedule. Each step takes in changes, loads, sends and checkpoints.

Most runs are on time and need exactly one message, so they go straight from the timetable to the
broker. In any other case the entry moves to the backlog until it has caught up.
"""

from functools import partial
from itertools import islice

from anchorbeat.beat import handover, reconcile
from anchorbeat.beat.checkpointer import Checkpointer
from anchorbeat.beat.context import Context
from anchorbeat.beat.loader import CachedProgress, LoadedEntry
from anchorbeat.beat.report import Reporter
from anchorbeat.beat.working_set import WorkingSet
from anchorbeat.errors import BrokerUnavailable, StoreUnavailable
from anchorbeat.model.catch_up import sends_newest
from anchorbeat.model.message import OutgoingMessage, SendError
from anchorbeat.model.pause import hold_on
from anchorbeat.store import END_OF_TIME, Writes, runs
from anchorbeat.store.tables import DECLARED, INBOX, NOTES, Note, index, note_key
from anchorbeat.triggers.instants import SECOND

BATCH = 2000
# In a burst, this many runs share a checkpoint, if they leave within this time.
_MOST_UNSAVED = 6 * BATCH
_LONGEST_UNSAVED = SECOND // 2
# An entry that is this late, and already due again, moves to the backlog so that it does not make
# the other entries late too.
_STEP_ASIDE = 10 * SECOND
_INBOX_ITEMS = 50
_INBOX_NAMES = 2000

Errors = dict[OutgoingMessage, SendError]


class Dispatcher:
    def __init__(
        self,
        context: Context,
        checkpointer: Checkpointer,
        store_identity: str,
        cached_progress: CachedProgress | None,
    ) -> None:
        self._context, self._checkpointer = context, checkpointer
        self.store_identity, self._schedule = store_identity, checkpointer.schedule
        self.entries = WorkingSet(context, checkpointer, cached_progress)
        self._reporter = Reporter(context, checkpointer.schedule)
        # The batches that the broker has accepted since the last checkpoint. Each has its messages
        # with their queues, the time of sending, and the uptime then.
        self._unsaved: list[tuple[list[tuple[OutgoingMessage, str]], int, int]] = []
        self._has_more_changes = False

    @property
    def reached(self) -> int:
        return self._checkpointer.checkpoint.reached

    def step(self, now: int, *, has_inbox: bool) -> None:
        """Send one batch of what is due. What a server's outage stops stays owed."""
        # In a burst, several steps share one checkpoint. If an outage or another schedule has
        # delayed that checkpoint, or its answer was lost, it is written before anything else.
        if self._must_save() or self._checkpointer.in_doubt:
            self._save(now)
        # Changes are read before anything is sent, so a pause made at the last moment still wins.
        self._has_more_changes = has_inbox and self._take_in_changes(now)
        self.entries.load(now)
        # If reading was slow, another replica may have become the leader and emptied the inbox.
        # This one would then send runs without knowing of those changes.
        self._checkpointer.confirm_lease()

        # Runs that are on time go first. The backlog gets what is left of the batch.
        on_time = self._take_due(now)
        errors = self._send(on_time, now)
        serves_backlog = not errors and not self.entries.has_due_runs(now)
        if serves_backlog:
            errors = self._send(self.entries.backlog.offer(now, BATCH - len(on_time)), now)
        self.entries.end_turns(now)

        # The checkpoint follows the sending, so a crash repeats a message and never loses one.
        is_in_burst = not (errors or serves_backlog) and self.entries.has_due_runs(now)
        if not is_in_burst or self._must_save():
            self._save(now)
        if outage := next((error for error in errors.values() if error.kind == "outage"), None):
            raise BrokerUnavailable(outage.detail)

    def wait(self, now: int) -> int:
        """Return the time until there is more to do. Zero means that a full batch is waiting."""
        return 0 if self._has_more_changes else self.entries.wait(now)

    def is_caught_up(self, now: int) -> bool:
        """Whether all that is due has been sent, but for what waits on a queue or on a task."""
        return (
            not self._checkpointer.in_doubt
            and not self._has_more_changes
            and self.entries.is_caught_up(now)
        )

    def cached_progress(self) -> CachedProgress:
        progress = {name: one.progress for name, one in self.entries.loaded.items()}
        return CachedProgress(self.reached, progress)

    def _take_in_changes(self, now: int) -> bool:
        """Read the inbox, most urgent first, and return whether more is waiting there."""
        context, entries = self._context, self.entries
        inbox = index("changed", self._schedule)
        # A bulk import that is due far ahead waits until nothing else is to be done.
        until = entries.horizon(now) if entries.has_due_runs(now) else END_OF_TIME
        items = context.repository.due(INBOX, inbox, until=until, limit=_INBOX_ITEMS)
        if not items:
            return False
        self._save(now)
        # `indexed` are new entries that their writer has already listed in the right place.
        taken, names, indexed = [], dict[str, None](), list[str]()
        for due, key, item in items:
            if len(names) + len(indexed) >= _INBOX_NAMES:
                break
            taken.append(key)
            if item and not item.names:
                entries.read_holds(now)
            elif item and item.indexed_in != context.zones:
                names.update(dict.fromkeys(item.names))
                handover.forget(context, item.names if item.is_removal else (), key, now)
            elif item and due <= entries.horizon(now):
                indexed += item.names
        self._adopt([name for name in names if name in context.declared], now)
        entries.reload(list(names), now)
        entries.reload([name for name in indexed if name not in names], now, is_indexed=True)
        self._checkpointer.writes.put_many(INBOX, dict.fromkeys(taken))
        self._save(now)
        return len(taken) < len(items) or len(items) == _INBOX_ITEMS

    def _adopt(self, names: list[str], now: int) -> None:
        """Take on code entries that another schedule's leader has let go of."""
        context = self._context
        known = context.repository.get_many(DECLARED, names)
        ours = (context.declared[name] for name, row in known.items() if row.left_at is not None)
        if free := [entry for entry in ours if entry.policy.schedule == self._schedule]:
            reconcile.declare(context, self._checkpointer, free, known, now, now)

    def _take_due(self, now: int) -> list[OutgoingMessage]:
        """Take a batch of runs off the timetable, and return those that can simply be sent."""
        entries, messages = self.entries, list[OutgoingMessage]()
        loaded, holds = entries.loaded, entries.holds
        watched = self._context.watching_since(now)
        for due, name, planned in islice(entries.timetable.take(now), BATCH):
            one = loaded[name]
            entry, progress, late = one.entry, one.progress, watched - due
            try:
                following = entry.trigger.after(planned)
                is_due_again = following is not None and following <= now
                if (
                    not (one.is_plain or _is_one_message(one, following, now))
                    or (
                        late > entry.policy.grace
                        and (is_due_again or not sends_newest(entry.policy))
                    )
                    or planned <= entry.since
                    or (late > _STEP_ASIDE and is_due_again)
                    or (one.pauses and not all(each.is_before(planned) for each in one.pauses))
                    or (holds and hold_on(name, holds, now))
                ):
                    entries.backlog.add(one, (following or planned) - planned)
                    continue
                task_id = one.next_task_id if one.prepared_for == planned else None
                message = OutgoingMessage(entry, planned, planned, progress.last, None, task_id)
                entries.plan(one, following, now)
            except Exception:
                # The trigger has raised. The backlog asks it again, and reports the error.
                entries.backlog.add(one)
                continue
            progress.position = progress.last = planned
            messages.append(message)
        return messages

    def _send(self, messages: list[OutgoingMessage], now: int) -> Errors:
        """Publish messages, tell the backlog what became of them, and return those not sent."""
        errors, backlog = self._out_of_turn(messages, now), self.entries.backlog
        free = [each for each in messages if each not in errors] if errors else messages
        if free:
            errors |= self._publish(free, now)
        for message in messages if errors or backlog.serving else ():
            name, error = message.entry.name, errors.get(message)
            if error and name not in backlog.serving:  # It came straight from the timetable.
                self.entries.fall_behind(message)
            if name in backlog.serving:
                backlog.serving[name].note_result(message, error, now)
        return errors

    def _out_of_turn(self, messages: list[OutgoingMessage], now: int) -> Errors:
        """Return the messages that `overlap` holds back behind an unfinished run."""
        exclusive = [each for each in messages if each.entry.policy.overlap != "allow"]
        jobs = [partial(runs.take_turn, message=each, now=now) for each in exclusive]
        try:
            answers = self._context.repository.transact_all(jobs) if jobs else []
        except StoreUnavailable as error:
            return dict.fromkeys(exclusive, SendError("refused", str(error)))
        pairs = zip(exclusive, answers, strict=True)
        return {message: SendError("busy") for message, may_go in pairs if not may_go}

    def _publish(self, messages: list[OutgoingMessage], now: int) -> Errors:
        results = self._context.publisher.publish(messages, self.store_identity, now)
        pairs = zip(messages, results, strict=True)
        if sent := [(message, queue) for message, queue in pairs if isinstance(queue, str)]:
            self._unsaved.append((sent, now, self._context.clock.uptime()))
        pairs = zip(messages, results, strict=True)
        return {message: error for message, error in pairs if not isinstance(error, str)}

    def _must_save(self) -> bool:
        """Whether so much has been sent, or so long ago, that the checkpoint must not wait."""
        ages = (self._context.clock.uptime() - uptime for _, _, uptime in self._unsaved)
        return max(ages, default=0) >= _LONGEST_UNSAVED or self._count_unsaved() >= _MOST_UNSAVED

    def _count_unsaved(self) -> int:
        return sum(len(sent) for sent, _, _ in self._unsaved)

    def _save(self, now: int) -> None:
        """Write the record of each sent run, no later than its entry's new position."""
        checkpointer, entries = self._checkpointer, self.entries
        if checkpointer.in_doubt:
            self._commit()
        # A burst's records are written ahead, a batch at a time. In one commit they would lock
        # the lease's row for so long that it could not be renewed.
        is_burst = self._count_unsaved() > BATCH
        for sent, sent_at, _ in self._unsaved:
            writes = Writes() if is_burst else checkpointer.writes
            runs.add_queued(writes, sent, sent_at)
            if is_burst:
                checkpointer.commit(writes)
        checkpointer.writes.put_many(
            NOTES, {note_key(each): Note(each, self._schedule) for each in entries.notes}
        )
        entries.stage()
        checkpointer.checkpoint = checkpointer.checkpoint._replace(
            reached=max(self.reached, entries.reached(now)),
            indexed_in=self._context.zones if entries.is_reindexed else "",
        )
        if checkpointer.is_needed or self._unsaved:
            self._commit()
        entries.unload(now)

    def _commit(self) -> None:
        self._checkpointer.save()
        messages = [message for sent, _, _ in self._unsaved for message, _ in sent]
        self._reporter.report(messages, self.entries.notes, self.entries.loaded)
        self._unsaved.clear()
        self.entries.notes.clear()


def _is_one_message(one: LoadedEntry, following: int | None, now: int) -> bool:
    """Whether a run under overlap control can skip the backlog.

    It must need no user code. And the entry's next run must be far enough off that this one has
    been checkpointed by then, since overlap control can only see runs that have a record.
    """
    entry, progress = one.entry, one.progress
    has_code = entry.has_callbacks or entry.has_own_trigger
    is_usual = not (has_code or progress.edit or progress.begun)
    return is_usual and (following is None or following > now + 2 * _LONGEST_UNSAVED)
