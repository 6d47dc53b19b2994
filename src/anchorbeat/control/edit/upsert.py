"""The transaction that stores entries.

It depends only on rows of `entries` and `paused`, and writes a row of `progress` only where there
is none. So it may stay open in a user's own transaction without making beat wait.
"""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import Any

from anchorbeat.control.context import ControlContext
from anchorbeat.control.edit.pausing import Amend, Notices, amend_pauses, move_hold
from anchorbeat.control.edit.validation import ValidEntry
from anchorbeat.control.views import Effect
from anchorbeat.declare.stored import (
    Earlier,
    dump_entry,
    has_definition,
    load_entry,
    read_row,
    stamped,
)
from anchorbeat.errors import InvalidSchedule, shown
from anchorbeat.model.entry import Entry
from anchorbeat.model.pause import Pause, hold_key, with_pause, without_pause
from anchorbeat.model.progress import Progress
from anchorbeat.model.record import RunKey
from anchorbeat.settings import zones_in_use
from anchorbeat.store import Transaction, upgrade
from anchorbeat.store.tables import (
    CHECKPOINTS,
    DECLARED,
    ENTRIES,
    HOLDS,
    PAUSES,
    PROGRESS,
    RUNS,
)
from anchorbeat.triggers import rule_from_json
from anchorbeat.triggers.instants import SECOND

# While no scheduler runs, an entry remembers this many changes of trigger.
_MOST_EARLIER = 50


def upsert(context: ControlContext, entries: Sequence[ValidEntry], tx: Transaction) -> list[Effect]:
    earlier = [old for each in entries if (old := each.entry.policy.renamed_from)]
    names = [each.entry.name for each in entries] + earlier
    tx.will_read_from([ENTRIES, PROGRESS, DECLARED, PAUSES], names)
    tx.will_read(HOLDS, *(hold_key(old, is_exact=True) for old in earlier))
    job = _Upsert(context, tx)
    effects = list(map(job.store, entries))
    job.notices.post(tx)
    # A pause starts at the same instant as its new entry, so that no run can fall between the two.
    pause, resume = partial(with_pause, Pause(job.now), job.now), partial(without_pause, job.now)
    # A one-off that has had its run, or is too old, has not been stored and so gets no pause.
    amends: dict[str, Amend] = {
        each.entry.name: pause if each.paused else resume
        for each in entries
        if each.paused is not None and tx.get(ENTRIES, each.entry.name) is not None
    }
    changed = set(amend_pauses(context, amends, tx, must_exist=False))
    return [
        "updated" if effect == "unchanged" and each.entry.name in changed else effect
        for each, effect in zip(entries, effects, strict=True)
    ]


def declared_in_code(name: str, verb: str) -> InvalidSchedule:
    return InvalidSchedule(
        f"Entry {shown(name)} is declared in code, so it cannot be {verb} at run time: "
        "change the code, or pause it"
    )


class _Upsert:
    def __init__(self, context: ControlContext, tx: Transaction) -> None:
        self._context, self._tx, self.now = context, tx, context.clock.now()
        self._imported, self.notices = context.names_imported(), Notices()
        self._zones = zones_in_use(context.zone)

    def store(self, valid: ValidEntry) -> Effect:
        entry = valid.entry
        # The entry takes the place of one that has its name, or else of one with its earlier name.
        for name in filter(None, (entry.name, entry.policy.renamed_from)):
            known = self._tx.peek(DECLARED, name)
            if name in self._imported or (known and known.left_at is None):
                raise declared_in_code(name, "overwritten" if name == entry.name else "renamed")
            if (text := self._tx.get(ENTRIES, name)) is not None:
                is_same = (
                    name == entry.name and not entry.since and has_definition(text, valid.dumped)
                )
                return "unchanged" if is_same else self._replace(valid, name, text)
        return self._create(valid)

    def _create(self, valid: ValidEntry) -> Effect:
        entry, tx, now = valid.entry, self._tx, self.now
        name, policy, earlier_name = entry.name, entry.policy, entry.policy.renamed_from or ""
        progress = tx.peek(PROGRESS, name)
        inherited = tx.peek(PROGRESS, earlier_name) if earlier_name else None
        if inherited and inherited.renamed_to:
            inherited = None
        known = progress or inherited
        if entry.trigger.once:
            if known and self._as_loaded(valid).was_sent_as(known.call):
                return self._restore(valid, known)
            if known and upgrade.ran_in_format_1(entry, known, now):
                return "unchanged"
            if self._has_expired(entry):
                return "expired"
            since = self._one_off_since(known)
        else:
            since = min(inherited.position, now) if inherited else entry.since or now
        if known is None:
            return self._begin(valid, since)
        # An entry that is being renamed, or is moving here from the code, is still the same one.
        left = tx.peek(DECLARED, name)
        is_same = inherited or (left and not left.has_lapsed(now))
        born = 0 if is_same else max(since, known.position + 1)
        tx.put(ENTRIES, name, stamped(valid.dumped, since, born=born))
        self._drop_stale_pauses(name)
        self.notices.changed(name, policy.schedule)
        if inherited:
            self.notices.changed(earlier_name, policy.schedule)
        return "added"

    def _begin(self, valid: ValidEntry, since: int) -> Effect:
        """Add an entry whose name has no past, and index it so that the leader need not."""
        entry = valid.entry
        start = Progress.start(entry, since)
        # Only a one-off's run depends on `since`: if its time has passed, it is owed from then.
        start.due = start.first_due(replace(entry, since=since) if entry.trigger.once else entry)
        self._tx.put(ENTRIES, entry.name, stamped(valid.dumped, since))
        self._tx.add(PROGRESS, entry.name, start)
        # The leader has no need to look at it before it is due, unless it has a deadline to watch.
        due = 0 if entry.policy.deadline else start.due or 0
        self.notices.changed(
            entry.name, start.schedule, due=due, indexed_in=self._zones if due else ""
        )
        return "added"

    def _restore(self, valid: ValidEntry, progress: Progress) -> Effect:
        """Add a one-off that has been sent and has no row.

        Usually its run is over. But if it has just been removed, perhaps in this very transaction,
        its run may still be queued and about to be cancelled. Putting the row back saves that run.
        """
        name, position = valid.entry.name, progress.position
        record = self._tx.peek(RUNS, RunKey(name, position))
        if record is None or record.is_finished or record.started_at is not None:
            return "unchanged"
        self._tx.put(ENTRIES, name, stamped(valid.dumped, position))
        self.notices.changed(name, valid.entry.policy.schedule)
        return "added"

    def _replace(self, valid: ValidEntry, old_name: str, text: str) -> Effect:
        """Store an entry in the place of one that has its name, or had its earlier name."""
        tx, entry, name = self._tx, valid.entry, valid.entry.name
        self._context.refuse_if_mirrored(old_name, text)
        old, progress = self._context.load(old_name, text), tx.peek(PROGRESS, old_name)
        schedules = {entry.policy.schedule, *([progress.schedule] if progress else [])}
        # From when runs are owed, and the earlier triggers. None means a fresh start from now.
        stamp: tuple[int, Earlier] | None = None
        if isinstance(old, Entry):
            row = read_row(text)
            schedules.add(old.policy.schedule)
            is_imported = entry.since and not entry.trigger.once
            if is_imported and not tx.peek(CHECKPOINTS, entry.policy.schedule):
                # The old scheduler may have sent more runs since an earlier import. So until our
                # own has started, each import moves the time from which runs are owed.
                stamp = entry.since, ()
            elif self._goes_on(old, valid):
                stamp = old.since, row.get("earlier", ())
            is_same = dump_entry(old, rule_from_json(row["trigger"])) == valid.dumped
            if is_same and stamp and (stamp[0], name) == (old.since, old_name):
                return "unchanged"
        self.notices.changed(name, *schedules)
        if old_name != name:
            self.notices.changed(old_name, *schedules)
            tx.put(PAUSES, name, tx.get(PAUSES, old_name))
            tx.delete(old_name, ENTRIES, PAUSES)
            move_hold(self._context, tx, old_name, name)
        if stamp is None and entry.trigger.once:
            # Only a one-off that moves can be too old. If it keeps its time, the store still knows
            # whether it has been sent, however long ago that time is.
            has_moved = not isinstance(old, Entry) or old.trigger != entry.trigger
            if has_moved and self._has_expired(entry):  # Its earlier time is not wanted either.
                tx.delete(name, ENTRIES, PAUSES)
                return "expired"
            self._drop_stale_pauses(name)
        if stamp is None:
            since = self._one_off_since(progress) if entry.trigger.once else self.now
            stamp = since, ()
            if isinstance(old, Entry):
                since = max(since, old.since + 1) if entry.trigger.once else since
                stamp = since, _earlier(old, row, since, progress)
        tx.put(
            ENTRIES, name, stamped(valid.dumped, *stamp, old.born if isinstance(old, Entry) else 0)
        )
        return "updated"

    def _goes_on(self, old: Entry, valid: ValidEntry) -> bool:
        """Whether the new entry plans the same runs as the old up to now, and so owes the same."""
        before, after, now = old.trigger, valid.entry.trigger, self.now
        if before.fingerprint != after.fingerprint:
            return False
        if after.once:  # Once its time has come, another task makes another run.
            return after.after(now) is not None or old.call == valid.entry.call
        return before == after or (
            before.before(now + 1) == after.before(now + 1)
            and before.count(old.since, now) == after.count(old.since, now)
        )

    def _has_expired(self, one_off: Entry) -> bool:
        """Whether it may have run so long ago that the store has forgotten it.

        An imported one-off has a `since` if the export knew that it was still owed then.
        """
        forgotten = self.now - round(self._context.settings.claim_ttl * SECOND)
        return one_off.since < forgotten and one_off.trigger.before(forgotten) is not None

    def _one_off_since(self, progress: Progress | None) -> int:
        # A one-off is owed from one microsecond before its `since`. That must be after the last run
        # under its name, even if this machine's clock is behind the one that sent that run.
        return max(self.now, progress.position + 2) if progress else self.now

    def _as_loaded(self, valid: ValidEntry) -> Entry:
        """Return the entry as beat will see it, with its tuples as lists."""
        return load_entry(valid.entry.name, stamped(valid.dumped, 0), self._context.zone)

    def _drop_stale_pauses(self, name: str) -> None:
        """What was done to an earlier holder of the name must not stop a new one's runs."""
        pauses = self._tx.get(PAUSES, name) or ()
        known = self._tx.peek(DECLARED, name)
        has_lapsed = known is not None and known.has_lapsed(self.now)
        kept = tuple(each for each in pauses if each.is_in_force(self.now) and not has_lapsed)
        if kept != pauses:
            self._tx.put(PAUSES, name, kept or None)


def _earlier(old: Entry, row: dict[str, Any], until: int, progress: Progress | None) -> Earlier:
    """Return the triggers that a leader may yet have to take in. The last one is always kept."""
    rules = [*(rule for rule, _ in row.get("earlier", ())), row["trigger"]]
    spans = [*old.earlier, (old.trigger, old.since)]
    ends = [*(since for _, since in spans[1:]), until]
    kept: list[tuple[dict[str, Any] | None, int]] = []
    for rule, (trigger, since), end in zip(rules[:-1], spans, ends, strict=False):
        start = max(since, progress.position) if progress else since
        if trigger and end > start and trigger.count(start, end):
            kept.append((rule, since))
        elif kept and kept[-1][0]:  # It owes no run, and is kept to say when the one before ended.
            kept.append((None, since))
    return [*kept[-_MOST_EARLIER:], (rules[-1], old.since)]
