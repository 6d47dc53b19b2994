"""The store, which tells the model what leaders commit, and can go back in time."""

from collections import defaultdict
from itertools import compress

from anchorbeat.model.record import part_of
from anchorbeat.store import Repository
from anchorbeat.store.drivers.base import Change, Table
from anchorbeat.store.drivers.memory import MemoryStore
from anchorbeat.store.tables import (
    CHECKPOINTS,
    DECLARED,
    HANDOVERS,
    LEASES,
    LEDGERS,
    META,
    NOTES,
    PROGRESS,
    RUNS,
)
from tests.simulation.apps import KEYS
from tests.simulation.model import SKEW

_FENCE = LEASES, CHECKPOINTS, HANDOVERS
_ITEMS = {part_of(key): key for key in (None, *KEYS)}


class WatchedStore(MemoryStore):
    def __init__(self, world):
        skew = world.rng.randint(-SKEW, SKEW)
        super().__init__(lambda: world.now + skew)
        self._world = world
        # Records that leaders have written ahead, by the fence that their checkpoint will have.
        self._ahead = defaultdict(dict)

    def apply(self, changes, read):
        """Tell the model how runs end, whoever writes that: a person's `cancel` does too."""
        applied = super().apply(changes, read)
        for change in compress(changes, applied.committed):
            for key in map(LEDGERS.key_of, change.put.get(LEDGERS.table, ())):
                self._world.done_of(key[0]).has_changed = True
            for text, row in change.put.get(NOTES.table, {}).items():
                note = row and NOTES.load(NOTES.key_of(text), row[0]).outcome
                if note and note.request:
                    self._world.by_hand_of(note.name).noted(note.last, note.kind)
            for text, row in change.put.get(RUNS.table, {}).items():
                key = RUNS.key_of(text)
                if row and not (record := RUNS.load(key, row[0])).is_stand_in:
                    state = record.state or record.steps[0].error or "overlap"
                    self._world.done_of(key.name).recorded(
                        record.planned or key.position,
                        _ITEMS[key.part],
                        record.is_finished and state,
                    )
        return applied

    def apply_for(self, process, changes, read):
        applied = self.apply(changes, read)
        for change, is_committed in zip(changes, applied.committed, strict=True):
            if is_committed:
                self._world.trace_change(process.label, change)
                for schedule in change.expect.get(HANDOVERS.table, ()):
                    self._watch_checkpoint(process, schedule, change)
                if META.table in change.put and LEASES.table in change.put:
                    self._world.notice_rollback()
                self._watch_records(process, change)
        return applied

    def rows(self):
        return {name: dict(table.rows) for name, table in self._tables.items() if table.rows}

    def checkpointed_at(self, schedules):
        """Return the instant that the checkpoints of all the schedules have reached."""
        found = Repository(self).get_many(CHECKPOINTS, schedules)
        reached = min(found[each].reached if each in found else 0 for each in schedules)
        return min(reached - 2 * SKEW, self._world.now)

    def schedule_of(self, name):
        progress = Repository(self).get(PROGRESS, name)
        return progress and progress.schedule

    def is_declared(self, name):
        row = Repository(self).get(DECLARED, name)
        return row is not None and row.left_at is None

    def restore(self, rows):
        self._tables.clear()
        super().apply([Change(put={Table(name): table for name, table in rows.items()})], {})

    def _watch_checkpoint(self, beat, schedule, change):
        world = self._world
        fence = tuple(change.expect.get(each.table, {}).get(schedule) for each in _FENCE)
        self._ahead[fence] |= change.add.get(RUNS.table, {})
        if CHECKPOINTS.table not in change.put:
            return
        world.led(schedule, beat)
        for name, row in change.put.get(PROGRESS.table, {}).items():
            if row and '"begun"' in row[0]:
                planned = PROGRESS.load(name, row[0]).begun
                world.plan_of(name).began(planned, beat.code.get(name), beat.tick_began)
        for text, row in self._ahead.pop(fence).items():
            key = RUNS.key_of(text)
            plan = world.plan_of(key.name)
            planned = key.position if plan.policy.period else plan.policy.first
            if '"renamed"' in row[0]:
                if key.part:
                    world.runs_of(key.name).split(planned)
            elif not key.part:  # A fan-out has a note, once all of it has been sent.
                plan.checkpointed(planned, world.now)
        for text, row in change.put.get(NOTES.table, {}).items():
            note = NOTES.load(NOTES.key_of(text), row[0]).outcome
            plan = world.plan_of(note.name)
            if note.kind == "sent":
                plan.checkpointed(note.last, world.now)
            elif note.is_skip:
                plan.skipped(note.kind, note.first, note.last, note.runs, world.now)
                keys = [part.label for part in note.parts]
                world.done_of(note.name).skipped(note.kind, note.first, note.last, note.runs, keys)

    def _watch_records(self, process, change):
        for text, row in change.put.get(RUNS.table, {}).items():
            key = RUNS.key_of(text)
            if row and not key.request:
                record, runs = RUNS.load(key, row[0]), self._world.runs_of(key.name)
                planned, item = record.planned or key.position, _ITEMS[key.part]
                is_skipped = record.state is None and record.steps[0].worker
                is_covered = is_skipped and record.steps[0].error == "covered"
                if not record.is_stand_in:
                    runs.recorded(planned, item, record.is_finished, process.looked_at)
                if is_skipped:
                    runs.skipped_by_worker(planned, item, is_covered)
