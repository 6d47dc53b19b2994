"""What an operator does to a schedule, written to the store as a client writes it."""

from dataclasses import replace
from datetime import UTC

from anchorbeat.declare import make_entry
from anchorbeat.declare.stored import dump_entry, stamped
from anchorbeat.model.pause import Hold, Pause
from anchorbeat.model.progress import Progress
from anchorbeat.store import Writes, runs
from anchorbeat.store.tables import ENTRIES, HOLDS, INBOX, PAUSES, PROGRESS, Changed, new_key


class Operator:
    def __init__(self, repository, clock):
        self._repository, self._clock = repository, clock

    def add(self, name, recurrence):
        now, writes = self._clock.now(), Writes()
        entry = replace(make_entry(name, "task", recurrence, UTC), since=now, stored=True)
        progress = Progress.start(entry, now)
        progress.due = progress.first_due(entry)
        writes.put(ENTRIES, name, stamped(dump_entry(entry, recurrence.rule), now))
        writes.add(PROGRESS, name, progress)
        self._commit(writes, [name], entry.policy.schedule)

    def remove(self, name, schedule="default"):
        writes = Writes()
        writes.delete(name, ENTRIES, PAUSES)
        self._commit(writes, [name], schedule)

    def pause(self, name, until=None):
        self._set_pauses(name, *self.pauses(name), Pause(self._clock.now(), until=until))

    def resume(self, name):
        *earlier, last = self.pauses(name)
        self._set_pauses(name, *earlier, last._replace(until=self._clock.now()))

    def cancel(self, name):
        now = self._clock.now()
        self._set_pauses(name, *self.pauses(name), Pause(now, until=now, cancels=True))
        for key, _ in list(runs.records_of(self._repository, name)):
            self._repository.transact(lambda tx, key=key: runs.cancel(tx, key, now, "Cancelled"))

    def hold(self, prefix="", until=None):
        self._set_hold(prefix, Hold(prefix, self._clock.now(), until=until))

    def release(self, prefix=""):
        self._set_hold(prefix, None)

    def pauses(self, name):
        return self._repository.get(PAUSES, name) or ()

    def _set_pauses(self, name, *pauses):
        writes = Writes()
        writes.put(PAUSES, name, pauses)
        self._commit(writes, [name])

    def _set_hold(self, prefix, hold):
        writes = Writes()
        writes.put(HOLDS, prefix, hold)
        self._commit(writes, [])

    def _commit(self, writes, names, schedule="default"):
        writes.put(INBOX, new_key(), Changed(names, schedule))
        self._repository.commit(writes)
