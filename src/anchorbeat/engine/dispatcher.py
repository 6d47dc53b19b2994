"""One schedule under this replica's lead. Each step is a batch: plan, publish, checkpoint."""

from functools import partial

from anchorbeat.engine.backlog import Backlog
from anchorbeat.engine.checkpointer import Checkpointer
from anchorbeat.engine.context import Context
from anchorbeat.engine.enrol import Enroller
from anchorbeat.engine.report import Reporter
from anchorbeat.errors import BrokerUnavailable, CorruptRecord, StoreUnavailable
from anchorbeat.model import roster
from anchorbeat.model.alerts import report_damage
from anchorbeat.model.clock_steps import CLOCK_CORRECTION
from anchorbeat.model.entry import Entry, Polled
from anchorbeat.model.message import OutgoingMessage, SendError
from anchorbeat.model.outcome import JournalRecord
from anchorbeat.model.records import (
    CHANGES,
    ENTRIES,
    JOURNAL,
    KEPT_NOTICES,
    PAUSES,
    Cursor,
    Notice,
    gaps_table,
    load_gap,
)
from anchorbeat.model.timetable import Timetable
from anchorbeat.repository import Change, overlap
from anchorbeat.repository.catalog import Catalog, Edit
from anchorbeat.triggers.instants import SECOND

BATCH = 2000
# An entry that is this late, and due again already, steps aside to let the others be on time.
_STEP_ASIDE = 10 * SECOND


class Dispatcher:
    def __init__(
        self, context: Context, catalog: Catalog, checkpointer: Checkpointer, started: int, now: int
    ) -> None:
        self._context, self._catalog, self._checkpointer = context, catalog, checkpointer
        self._schedule = schedule = checkpointer.schedule
        self._entries = catalog.schedules[schedule]
        self._reporter = Reporter(context, schedule, self._entries)
        self.cursor = checkpointer.checkpoint.cursor
        self.timetable = Timetable()
        # Stored one-offs with no run left, to be deleted with the next checkpoint.
        self._spent: set[str] = set()
        # Not a method: the backlog keeps it, and a cycle would outlive this leader (see `loading`).
        self._plan = partial(_plan, self.timetable, self._spent)
        self._unreported: tuple[list[OutgoingMessage], JournalRecord] | None = None

        gaps = dict(context.repository.rows(gaps_table(schedule)))
        enroller = Enroller(context, catalog, schedule, checkpointer.checkpoint, gaps, now)
        enroller.enrol(started, checkpointer.commit)
        self._digest = enroller.digest
        self.backlog = Backlog(context, gaps, enroller.absent, self._plan)
        unseen = catalog.started_after(checkpointer.checkpoint.revision)
        for name, entry in self._entries.items():
            owed_after = self._owed_after(name, gaps[name], now) if name in gaps else None
            self._admit(entry, now, owed_after, is_new=name in unseen)

    def follow(self, edit: Edit, now: int) -> None:
        """Take in a change to a stored entry."""
        old, new = (e if e and e.policy.schedule == self._schedule else None for e in edit)
        owed_after = None
        # The client has decided whether the entry goes on, and if so has kept its `since`.
        is_kept = old and new and (old.since, old.fingerprint) == (new.since, new.fingerprint)
        if old and new and is_kept and not new.trigger.once:
            if gap := self.backlog.gaps.get(new.name):
                gap.entry = new
            if gap or old.trigger == new.trigger:
                return
            # Its `until` or `exclude` has changed, from some time after its last run.
            owed_after = old.trigger.before(old.dealt_with(self.cursor) + 1) or old.since
        if entry := old or new:
            self.timetable.discard(entry.name)
            self.backlog.discard(entry.name)
            self._spent.discard(entry.name)
        if new:
            self._admit(new, now, owed_after, is_new=True)

    def step(self, now: int) -> None:
        """Send one batch of what is due. What a server's outage stops stays owed."""
        self._save_and_report()
        log = JournalRecord(now)
        on_time = self._take_due(now)
        late: list[OutgoingMessage] = []
        next_due = self.timetable.next_due()
        if next_due is None or next_due > now:
            if now >= self.cursor.instant:
                self.cursor = Cursor(now)
            late += self.backlog.offer(self.cursor, self._catalog.pauses, BATCH - len(on_time), log)

        sends = on_time + late
        errors = self._deliver(sends) if sends else {}
        sent = [send for send in sends if send not in errors] if errors else sends
        outage = next((error for error in errors.values() if error.kind == "outage"), None)
        self._settle(on_time, late, errors, log)

        self._stage(log)
        self._unreported = (sent, log)
        self._save_and_report()
        if outage:
            raise BrokerUnavailable(outage.detail)

    def is_settled(self, now: int) -> bool:
        """Whether all that is due has been sent, but for what waits on a queue or on a task."""
        due = self.timetable.next_due()
        is_sent = due is None or due > now
        return self._checkpointer.has_saved and is_sent and self.backlog.is_settled(now)

    def _admit(self, entry: Entry, now: int, owed_after: int | None, *, is_new: bool) -> None:
        if entry.stored and entry.trigger.once:
            is_new = True  # It is deleted with its run, so while it exists it is owed.
        elif entry.stored:
            entry = entry.owed_from(roster.plausible(entry.since, self.cursor, now))
            self._entries[entry.name] = entry
        if owed_after is not None or isinstance(entry.trigger, Polled):
            self.backlog.add(entry, max(owed_after or 0, entry.since))
            return
        after = entry.since if is_new else max(entry.since, self.cursor.edge(entry.name))
        try:
            after = after if is_new else entry.dealt_with(self.cursor)
            if entry.has_own_trigger:
                self.backlog.add(entry, after)
                return
            planned = entry.trigger.after(after)
            if is_new and planned is not None and entry.due(planned) <= self.cursor.instant:
                self.backlog.add(entry, after)
            else:
                self._plan(entry, planned)
        except Exception:  # A user's trigger. The backlog reports it, and keeps trying.
            self.backlog.add(entry, after)

    def _owed_after(self, name: str, text: str, now: int) -> int | None:
        try:
            after = load_gap(text)
        except CorruptRecord:
            report_damage(f"The backlog of {name!r}", "It goes on from the checkpoint.")
            return None
        return after if after <= max(now, self.cursor.instant) + CLOCK_CORRECTION else None

    def _take_due(self, now: int) -> list[OutgoingMessage]:
        """Move the cursor over up to a batch of runs, and return those that can simply be sent."""
        sends: list[OutgoingMessage] = []
        entries, pauses, pop = self._entries, self._catalog.pauses, self.timetable.pop
        last, watched = None, self._context.clock.watching_since(now)
        aside: list[tuple[Entry, int, int]] = []
        for _ in range(BATCH):
            slot = pop(now)
            if slot is None:
                break
            due, name, planned = last = slot
            entry = entries[name]
            policy, late = entry.policy, watched - due
            try:
                following = entry.trigger.after(planned)
                if (
                    late > policy.grace
                    or (late > _STEP_ASIDE and following is not None and following <= now)
                    or (name in pauses and pauses[name].covers(planned))
                    or not entry.is_plain
                ):
                    aside.append((entry, planned, (following or planned) - planned))
                else:
                    self._plan(entry, following)
                    sends.append(OutgoingMessage(entry, planned))
            except Exception:
                aside.append((entry, planned, 0))
        if aside:
            sends = self._step_aside(aside, sends)
        if last:
            self.cursor = Cursor(last[0], last[1])
        return sends

    def _step_aside(
        self, aside: list[tuple[Entry, int, int]], sends: list[OutgoingMessage]
    ) -> list[OutgoingMessage]:
        """Move entries to the backlog, each with any earlier runs of it that are in this batch."""
        for entry, planned, period in aside:
            self.backlog.add(entry, planned - 1, period)
        gaps = self.backlog.gaps
        for send in sends:
            if gap := gaps.get(send.entry.name):
                gap.after = min(gap.after, send.planned - 1)
        return [send for send in sends if send.entry.name not in gaps]

    def _deliver(self, sends: list[OutgoingMessage]) -> overlap.Errors:
        context = self._context
        try:
            return overlap.deliver(context.repository, context.namespace, context.publisher, sends)
        except StoreUnavailable as error:  # Only overlap control needs the store here.
            free = [send for send in sends if send.entry.policy.overlap == "allow"]
            held = dict.fromkeys({*sends} - {*free}, SendError("refused", str(error)))
            return held | self._deliver(free)

    def _settle(
        self,
        on_time: list[OutgoingMessage],
        late: list[OutgoingMessage],
        errors: overlap.Errors,
        log: JournalRecord,
    ) -> None:
        behind: set[str] = set()
        for send in on_time:
            name = send.entry.name
            if send not in errors and name not in behind:
                log.sent[send.planned].append(name)
                continue
            behind.add(name)
            self.timetable.discard(name)
            self._spent.discard(name)
            self.backlog.take_over(send, errors.get(send), log)
        for send in late:
            self.backlog.settle(send, errors.get(send), log)
        self.backlog.finish(self.cursor, log)

    def _stage(self, log: JournalRecord) -> None:
        change = Change()
        if gaps := self.backlog.unsaved():
            change.put[gaps_table(self._schedule)] = gaps
        if self._spent:
            log.forget = names = sorted(self._spent)
            paused = [name for name in names if name in self._catalog.pauses]
            change.retire[ENTRIES] = {name: self._catalog.one_offs[name] for name in names}
            change.put[PAUSES] = dict.fromkeys(paused)
            change.append[CHANGES] = [Notice([], names, paused).dump()]
            change.keep[CHANGES] = KEPT_NOTICES
            self._spent.clear()
        if log:
            change.append[JOURNAL] = [log.dump()]
        self._checkpointer.stage(change, self.cursor, self._catalog.revision or 0, self._digest)

    def _save_and_report(self) -> None:
        self._checkpointer.save()
        batch, self._unreported = self._unreported, None
        if batch and (batch[0] or batch[1]):
            self._reporter.report(*batch)


def _plan(timetable: Timetable, spent: set[str], entry: Entry, planned: int | None) -> None:
    if planned is not None:
        timetable.put(entry.name, entry.due(planned), planned)
    elif entry.stored and entry.trigger.once:
        spent.add(entry.name)
