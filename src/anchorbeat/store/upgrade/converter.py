"""Turning pages of format 1 into rows of format 2. It needs no app, and asks no trigger."""

from collections.abc import Iterator
from functools import cached_property

from anchorbeat.errors import shown
from anchorbeat.model.checkpoint import Checkpoint, Lease
from anchorbeat.model.declared import ROLLOUT, DeclaredEntry
from anchorbeat.model.entry import Entry
from anchorbeat.model.history import History
from anchorbeat.model.progress import Progress
from anchorbeat.store import tables
from anchorbeat.store.codec import instant
from anchorbeat.store.drivers.base import Store, Table
from anchorbeat.store.repository import Writes
from anchorbeat.store.upgrade import records
from anchorbeat.store.upgrade.journal import Journal, last_planned
from anchorbeat.store.upgrade.records import Cursor, Definition
from anchorbeat.triggers.instants import DAY

_NAMES_AT_ONCE = 1000
_REMOVED_MEMORY = 7 * DAY


def ran_in_format_1(one_off: Entry, progress: Progress, now: int) -> bool:
    """Whether a one-off that is being added again already had its run before the conversion.

    Format 1 kept only the time of that run, so the time stands in for the digest of its call.
    """
    return progress.call == str(one_off.trigger.before(now + 1))


class Converter:
    """Each public method stages the page after a key, and returns its last key if it had any."""

    def __init__(self, store: Store, now: int) -> None:
        self._store, self._now = store, now

    def schedules(self, writes: Writes, after: str | None) -> None:
        for name, old in self._checkpoints.items():
            reached = old.cursor.instant - (old.cursor.name is not None)
            writes.put(tables.CHECKPOINTS, name, Checkpoint(reached, 0, old.digest, high=old.high))
            writes.put(tables.LEASES, name, Lease(None, tables.new_key()))

    def removed(self, writes: Writes, after: str | None) -> str | None:
        """Keep the history of entries that are gone, such as one-offs that have run."""
        names = sorted(name for name in self._journal.forgotten if name > (after or ""))
        names = names[:_NAMES_AT_ONCE]
        exist = self._get(records.ROSTER, names) | self._get(tables.ENTRIES.table, names)
        for name in set(names) - exist.keys():
            history = self._journal.remains(name)
            writes.put(tables.HISTORY, name, history)
            call = str(last_planned(history) or "")
            spent = Progress(0, call=call, phase="spent", due=self._now + _REMOVED_MEMORY)
            writes.put(tables.PROGRESS, name, spent)
        return names[-1] if names else None

    def stored(self, writes: Writes, after: str | None) -> str | None:
        page = records.page(self._store, tables.ENTRIES.table, after)
        self._put_entries(writes, dict(_definitions(page, is_stored=True)))
        return next(reversed(page), None)

    def declared(self, writes: Writes, after: str | None) -> str | None:
        """These come after the stored entries, since the code wins a name that both have."""
        page = records.page(self._store, records.ROSTER, after)
        found = dict(_definitions(page, is_stored=False))
        for name in self._get(tables.ENTRIES.table, [n for n, old in found.items() if old.left]):
            del found[name]
        for name, old in found.items():
            row = DeclaredEntry(
                old.fingerprint, old.schedule, jitter=old.jitter, left_at=old.left_at
            )
            writes.put(tables.DECLARED, name, row)
        self._put_entries(writes, found)
        return next(reversed(page), None)

    def pauses(self, writes: Writes, after: str | None) -> str | None:
        page = records.page(self._store, records.PAUSES, after)
        for name, text in page.items():
            if pause := records.read(records.pause, text, f"the pause of {shown(name)}"):
                writes.put(tables.PAUSES, name, (pause,))
        return next(reversed(page), None)

    def _put_entries(self, writes: Writes, found: dict[str, Definition]) -> None:
        journal, gaps = self._journal, dict[str, str]()
        histories = self._get(records.HISTORY, list(found))
        for schedule in {old.schedule for old in found.values()}:
            names = [name for name, old in found.items() if old.schedule == schedule]
            gaps |= self._get(records.gaps(schedule), names)
        for name, old in found.items():
            history = journal.history(name, histories.get(name))
            if history.sent or history.others:
                writes.put(tables.HISTORY, name, history)
            gap = records.read(instant, gaps.get(name), f"the backlog of {shown(name)}")
            writes.put(tables.PROGRESS, name, self._progress(name, old, gap, history))

    def _progress(self, name: str, old: Definition, gap: int | None, history: History) -> Progress:
        last, checkpoint = last_planned(history), self._checkpoints.get(old.schedule)
        cursor = old.left or (checkpoint.cursor if checkpoint else None)
        is_unseen = not old.fingerprint and name in self._unseen.get(old.schedule, ())
        if gap is not None:
            position = gap
        elif cursor is None or is_unseen or old.is_one_off:  # That was deleted with its run.
            position = old.since
        else:
            # The cursor passed runs when they were due, which jitter makes later than planned.
            # History was written together with the cursor, so it says how far those got.
            edge = cursor.edge(name)
            position = max(edge - old.jitter, min(last or 0, edge))
        position = max(position, old.since)
        if last is not None and not old.since < last <= position:
            last = None
        # An entry may be listed too early. The leader loads it and puts that right.
        progress = Progress(position, last, old.schedule, due=position + 1)
        if old.left_at is not None:
            progress.phase, progress.due = "spent", old.left_at + ROLLOUT + 1
        return progress

    def _get(self, table: Table, names: list[str]) -> dict[str, str]:
        texts = self._store.apply([], {table: names}).bodies[table] if names else []
        return {name: text for name, text in zip(names, texts, strict=True) if text is not None}

    @cached_property
    def _journal(self) -> Journal:
        return Journal().read(self._store)

    @cached_property
    def _checkpoints(self) -> dict[str, records.Checkpoint]:
        """Of each schedule that has been led. One that has lost its checkpoint goes on from now."""
        head = self._store.format1.tail(records.CHANGES, 0, 0).head
        lost = records.Checkpoint(Cursor(self._now), head, "", None)
        found = {name: lost for name, _ in records.rows(self._store, records.META, "schedule:")}
        for name, text in records.rows(self._store, records.SCHEDULES, "checkpoint:"):
            what = f"the checkpoint of schedule {name!r}"
            found[name] = records.read(records.Checkpoint.of, text, what) or lost
        return found

    @cached_property
    def _unseen(self) -> dict[str, set[str]]:
        """For each schedule, the entries that its leader had not yet heard were added or edited."""
        unseen = {}
        for schedule, checkpoint in self._checkpoints.items():
            notices = records.log(
                self._store, records.CHANGES, checkpoint.revision, records.started
            )
            unseen[schedule] = {name for _, names in notices for name in names}
        return unseen


def _definitions(page: dict[str, str], *, is_stored: bool) -> Iterator[tuple[str, Definition]]:
    load = Definition.stored if is_stored else Definition.declared
    for name, text in page.items():
        if definition := records.read(load, text, f"the entry {shown(name)}"):
            yield name, definition
