"""Every entry and pause, in memory, kept current at a cost that follows the changes."""

from collections import defaultdict
from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import suppress
from typing import NamedTuple

from anchorbeat.errors import CorruptRecord
from anchorbeat.model.alerts import logger, report_damage
from anchorbeat.model.entry import Entry
from anchorbeat.model.records import CHANGES, ENTRIES, PAUSES, Notice, Pause
from anchorbeat.repository import Repository

_NOTICES_AT_ONCE = 20
# Beyond this many changes, reading the table is hardly slower than following them.
_MOST_NOTICES = 1000
_MOST_NAMES = 5000


class Edit(NamedTuple):
    old: Entry | None
    new: Entry | None


class Reloaded(Exception):
    """The catalog lost track of the changes and started afresh: what was built on it is stale."""


class Catalog:
    def __init__(
        self,
        repository: Repository,
        declared: Mapping[str, Entry],
        read_entry: Callable[[str, str], Entry],
        served: Collection[str] | None = None,
    ) -> None:
        self._repository, self._read_entry, self._served = repository, read_entry, served
        self.declared = declared
        # Schedule name -> entry name -> entry, for the schedules that are served.
        self.schedules: dict[str, dict[str, Entry]] = defaultdict(dict)
        self.pauses: dict[str, Pause] = {}
        # The text of each stored one-off: it is deleted after its run only if that is unchanged.
        self.one_offs: dict[str, str] = {}
        # The last notice that has been taken in, or None before the first load.
        self.revision: int | None = None

    def find(self, name: str) -> Entry | None:
        for entries in self.schedules.values():
            if name in entries:
                return entries[name]
        return None

    def refresh(self) -> Iterator[Edit]:
        """Catch up with the store, yielding each edit of a stored entry as it is taken in."""
        if self.revision is None:
            self.load()
            raise Reloaded
        while True:
            head, records = self._repository.store.tail(CHANGES, self.revision, _NOTICES_AT_ONCE)
            if head == self.revision:
                return
            try:
                if not records or records[0][0] != self.revision + 1:
                    raise CorruptRecord("notices are missing")
                notices = [Notice.load(text) for _, text in records]
            except CorruptRecord:
                self.load()
                raise Reloaded from None
            paused = list({name for notice in notices for name in notice.pauses})
            edited = list({name for notice in notices for name in notice.started + notice.changed})
            for name, text in zip(paused, self._repository.get(PAUSES, paused), strict=True):
                self._set_pause(name, text)
            for name, text in zip(edited, self._repository.get(ENTRIES, edited), strict=True):
                yield self._set_entry(name, text)
            self.revision = records[-1][0]
            if self.revision == head:
                return

    def started_after(self, revision: int) -> set[str]:
        """Return the entries that were added or given a new trigger since a revision."""
        names: set[str] = set()
        while revision < (self.revision or 0):
            wanted = min((self.revision or 0) - revision, _NOTICES_AT_ONCE)
            records = self._repository.store.tail(CHANGES, revision, wanted).records
            if not records:
                break
            for revision, text in records:
                try:
                    names.update(Notice.load(text).started)
                except CorruptRecord:
                    report_damage(f"Change notice {revision}", "It is passed over.")
        return names

    def load(self) -> None:
        self.revision = None
        self._repository.checked_format()
        # Whatever changes during the scan has a later notice, and so is read again.
        head = self._repository.store.tail(CHANGES, 0, 0).head
        for table in (self.schedules, self.pauses, self.one_offs):
            table.clear()
        for entry in self.declared.values():
            self._add(entry)
        for name, text in self._repository.rows(ENTRIES):
            self._set_entry(name, text)
        for name, text in self._repository.rows(PAUSES):
            self._set_pause(name, text)
        self.revision = head

    def _add(self, entry: Entry) -> bool:
        served = self._served is None or entry.policy.schedule in self._served
        if served:
            self.schedules[entry.policy.schedule][entry.name] = entry
        return served

    def _set_entry(self, name: str, text: str | None) -> Edit:
        if name in self.declared:
            if text is not None:
                logger.warning("The stored entry %r is ignored: the code declares that name.", name)
            return Edit(None, None)
        old = self.find(name)
        if old:
            del self.schedules[old.policy.schedule][name]
            self.one_offs.pop(name, None)
        if text is None:
            return Edit(old, None)
        try:
            new = self._read_entry(name, text)
        except CorruptRecord as error:
            report_damage(f"The stored entry {name!r} ({error})", "Add it again, or remove it.")
            return Edit(old, None)
        if not self._add(new):
            return Edit(old, None)
        if new.trigger.once:
            self.one_offs[name] = text
        return Edit(old, new)

    def _set_pause(self, name: str, text: str | None) -> None:
        self.pauses.pop(name, None)
        try:
            if text is not None:
                self.pauses[name] = Pause.load(text)
        except CorruptRecord:
            report_damage(f"The pause of {name!r}", "The entry runs: pause it again if need be.")


def changed_since(repository: Repository, revision: int | None) -> tuple[int, list[str] | None]:
    """Return the last notice's number, and the names changed up to it, if they can be told."""
    head, names = repository.store.tail(CHANGES, 0, 0).head, set[str]()
    if revision is None or not 0 <= head - revision <= _MOST_NOTICES:
        return head, None
    with suppress(CorruptRecord):
        while revision < head and len(names) <= _MOST_NAMES:
            records = repository.store.tail(CHANGES, revision, min(head - revision, 50)).records
            if not records or records[0][0] != revision + 1:
                break
            for _, text in records:
                names.update(*Notice.load(text))
            revision = records[-1][0]
    return head, list(names) if revision == head and len(names) <= _MOST_NAMES else None
