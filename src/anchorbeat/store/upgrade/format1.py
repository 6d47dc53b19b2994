"""From format 1 to format 2. This needs no app, and asks no trigger.

A row that cannot be read costs only what it describes. These are the tables and logs:

meta        "schedule:NAME" if it was ever led
schedules   "lease:NAME", "pulse:NAME" and "checkpoint:NAME"
roster      name -> what is known of an entry in the code
entries     name -> a stored entry, as in format 2
pauses      name -> its pause
history     name -> its outcomes, up to some record of the journal
gaps:NAME   name -> the instant after which its runs are owed, if it is behind the cursor
changes     a log of the entries that clients have changed
journal     a log of outcomes on their way into history
"""

import json
from collections import defaultdict
from collections.abc import Callable, Iterator
from functools import cached_property, partial
from typing import Any, NamedTuple, TypeVar

from anchorbeat.errors import shown
from anchorbeat.model.coordination import Checkpoint, Lease
from anchorbeat.model.declared import ROLLOUT, DeclaredEntry
from anchorbeat.model.entry import DEFAULT_SCHEDULE, Entry
from anchorbeat.model.history import History
from anchorbeat.model.outcome import SENT, Outcome
from anchorbeat.model.pause import Pause
from anchorbeat.model.progress import Progress
from anchorbeat.store import tables
from anchorbeat.store.codec import UNREADABLE, instant, optional_instant, report_damage
from anchorbeat.store.drivers.base import Store, Table
from anchorbeat.store.repository import Writes
from anchorbeat.triggers.instants import DAY

T = TypeVar("T")

META, SCHEDULES, STANDBYS = Table("meta"), Table("schedules"), Table("standbys")
ROSTER, PAUSES, HISTORY = Table("roster"), Table("pauses"), Table("history")
CHANGES, JOURNAL = "changes", "journal"

_ROWS_AT_ONCE = 1000
_RECORDS_AT_ONCE = 20


def backlog_table(schedule: str) -> Table:
    return Table(f"gaps:{schedule}")


class Cursor(NamedTuple):
    """A place in a schedule's order of sending: by due instant, then by entry name."""

    instant: int
    # The last entry dealt with at that instant, or None when all have been.
    name: str | None = None

    @classmethod
    def of(cls, data: Any) -> "Cursor":
        return cls(instant(data[0]), None if data[1] is None else str(data[1]))

    def edge(self, name: str) -> int:
        """Return the last due instant that has been passed for an entry."""
        return self.instant if self.name is None or name <= self.name else self.instant - 1


class OldCheckpoint(NamedTuple):
    cursor: Cursor
    # The last record of `changes` that the cursor and the gaps take into account.
    revision: int
    digest: str
    high: int | None

    @classmethod
    def of(cls, data: Any) -> "OldCheckpoint":
        cursor, high = Cursor.of(data["cursor"]), optional_instant(data["high"])
        return cls(cursor, int(data["revision"]), str(data["digest"]), high)


class Definition(NamedTuple):
    """As much of an entry as its position depends on."""

    since: int
    schedule: str
    jitter: int
    is_one_off: bool = False
    # The rest is for entries in the code. While the code lacks one: the cursor and time it left.
    fingerprint: str = ""
    left: Cursor | None = None
    left_at: int | None = None

    @classmethod
    def stored(cls, data: Any) -> "Definition":
        policy = data.get("policy", {})
        schedule, jitter = policy.get("schedule", DEFAULT_SCHEDULE), policy.get("jitter", 0)
        return cls(instant(data["since"]), str(schedule), int(jitter), "at" in data["trigger"])

    @classmethod
    def declared(cls, data: Any) -> "Definition":
        stamp, since, schedule, *absence = data
        fingerprint, _, jitter = stamp.rpartition("~")
        if not (fingerprint and jitter.isdecimal()):
            fingerprint, jitter = stamp, 0
        left = (Cursor.of(absence[0]), instant(absence[1])) if absence else (None, None)
        return cls(instant(since), str(schedule), int(jitter), False, fingerprint, *left)


def read_pause(data: Any) -> Pause:
    return Pause(instant(data["at"]), str(data["note"]), optional_instant(data["until"]))


def started(data: Any) -> list[str]:
    """Return the entries that a record of `changes` says are new, or have a new trigger."""
    return [str(name) for name in data["started"]]


def read(load: Callable[[Any], T], text: str | None, what: str) -> T | None:
    if text is None:
        return None
    try:
        return load(json.loads(text))
    except UNREADABLE:
        report_damage(f"In format 1, {what}", "The upgrade passes it over.")
        return None


def read_page(
    store: Store, table: Table, after: str | None = None, prefix: str = ""
) -> dict[str, str]:
    return dict(store.scan(table, prefix=prefix, after=after, limit=_ROWS_AT_ONCE))


def rows(store: Store, table: Table, prefix: str) -> Iterator[tuple[str, str]]:
    """Yield the rows under a prefix, and leave it out of their keys."""
    after = None
    while found := read_page(store, table, after, prefix):
        yield from ((key.removeprefix(prefix), text) for key, text in found.items())
        after = list(found)[-1]


def log(store: Store, name: str, after: int, load: Callable[[Any], T]) -> Iterator[tuple[int, T]]:
    while records := store.format1.tail(name, after, _RECORDS_AT_ONCE).records:
        for number, text in records:
            if record := read(load, text, f"record {number} of the log {name!r}"):
                yield number, record
        after = records[-1][0]


# Kind, first and last planned instants, number of runs, when it was decided, detail and task id.
Fields = tuple[Any, ...]


class Journal:
    """History in format 1: a row for each entry, and a log whose newest records are not in them.

    Read it before the rows: an older beat may still be moving records from it into them.
    """

    def __init__(self) -> None:
        self._outcomes: dict[str, list[tuple[int, Fields]]] = defaultdict(list)
        # Name -> the last record that says that the entry is gone.
        self.forgotten: dict[str, int] = {}

    def read(self, store: Store) -> "Journal":
        for number, (outcomes, gone) in log(store, JOURNAL, 0, _record):
            for name, fields in outcomes:
                self._outcomes[name].append((number, fields))
            self.forgotten.update(dict.fromkeys(gone, number))
        return self

    def history(self, name: str, row: str | None) -> History:
        """Return the history of an entry that exists. An earlier one may have had its name."""
        folded, known = read(_row, row, f"the history of {shown(name)}") or (0, [])
        if self.forgotten.get(name, 0) > folded:
            folded, known = self.forgotten[name], []
        return _history(name, known + self._after(name, folded))

    def remains(self, name: str) -> History:
        """Return what is still known of an entry that is gone."""
        return _history(name, self._after(name, 0))

    def _after(self, name: str, folded: int) -> list[Fields]:
        return [fields for number, fields in self._outcomes.get(name, ()) if number > folded]


def last_planned(history: History) -> int | None:
    """Return the newest run that the scheduler has sent or skipped."""
    sent = (each.last for each in history.sent if each.kind == "sent")
    # A worker may also have skipped a run that was sent by hand.
    skipped = (o.last for o in history.others if o.is_skip and o.detail != "by the worker")
    return max([*sent, *skipped], default=None)


def _history(name: str, known: list[Fields]) -> History:
    history, dealt_with = History(name), None
    for outcome in map(partial(_outcome, name), sorted(known, key=lambda f: (f[4], f[2]))):
        history.add(outcome._replace(follows=dealt_with) if outcome.is_skip else outcome)
        if outcome.kind == "sent" or outcome.is_skip:
            dealt_with = outcome.last
    return history


def _outcome(name: str, fields: Fields) -> Outcome:
    outcome = Outcome(name, *fields)._replace(position=fields[2])
    if outcome.kind not in SENT:
        return outcome
    if outcome.kind != "sent":
        outcome = outcome._replace(position=outcome.at, request=f"{outcome.last:x}")
    # The detail of a fan-out starts with the number of its messages.
    items = outcome.detail.partition(" ")[0]
    if items.isdecimal() or outcome.runs > 1:
        parts = int(items) if items.isdecimal() else outcome.runs
        outcome = outcome._replace(counts={"untracked": parts})
    return outcome._replace(state="untracked")


def _row(data: Any) -> tuple[int, list[Fields]]:
    folded, sent, others = data
    pairs = zip(sent[::2], sent[1::2], strict=True)
    return int(folded), [*(_sent(*pair) for pair in pairs), *map(_checked, others)]


def _record(data: Any) -> tuple[list[tuple[str, Fields]], list[str]]:
    at, sent, others, gone = data
    outcomes = [(str(name), _checked(fields)) for name, *fields in others]
    for planned, names in sent:
        fields = _sent(planned, at)
        outcomes += [(str(name), fields) for name in names]
    return outcomes, list(map(str, gone))


def _sent(planned: Any, at: Any) -> Fields:
    return "sent", instant(planned), planned, 1, instant(at), "", None


def _checked(fields: Any) -> Fields:
    kind, first, last, runs, at, detail, task_id = fields
    return str(kind), instant(first), instant(last), int(runs), instant(at), str(detail), task_id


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
        exist = self._get(ROSTER, names) | self._get(tables.ENTRIES.table, names)
        for name in set(names) - exist.keys():
            history = self._journal.remains(name)
            writes.put(tables.HISTORY, name, history)
            call = str(last_planned(history) or "")
            spent = Progress(0, call=call, phase="spent", due=self._now + _REMOVED_MEMORY)
            writes.put(tables.PROGRESS, name, spent)
        return names[-1] if names else None

    def stored(self, writes: Writes, after: str | None) -> str | None:
        page = read_page(self._store, tables.ENTRIES.table, after)
        self._put_entries(writes, dict(_definitions(page, is_stored=True)))
        return next(reversed(page), None)

    def declared(self, writes: Writes, after: str | None) -> str | None:
        """These come after the stored entries, since the code wins a name that both have."""
        page = read_page(self._store, ROSTER, after)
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
        page = read_page(self._store, PAUSES, after)
        for name, text in page.items():
            if pause := read(read_pause, text, f"the pause of {shown(name)}"):
                writes.put(tables.PAUSES, name, (pause,))
        return next(reversed(page), None)

    def _put_entries(self, writes: Writes, found: dict[str, Definition]) -> None:
        journal, gaps = self._journal, dict[str, str]()
        histories = self._get(HISTORY, list(found))
        for schedule in {old.schedule for old in found.values()}:
            names = [name for name, old in found.items() if old.schedule == schedule]
            gaps |= self._get(backlog_table(schedule), names)
        for name, old in found.items():
            history = journal.history(name, histories.get(name))
            if history.sent or history.others:
                writes.put(tables.HISTORY, name, history)
            gap = read(instant, gaps.get(name), f"the backlog of {shown(name)}")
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
    def _checkpoints(self) -> dict[str, OldCheckpoint]:
        """Of each schedule that has been led. One that has lost its checkpoint goes on from now."""
        head = self._store.format1.tail(CHANGES, 0, 0).head
        lost = OldCheckpoint(Cursor(self._now), head, "", None)
        found = {name: lost for name, _ in rows(self._store, META, "schedule:")}
        for name, text in rows(self._store, SCHEDULES, "checkpoint:"):
            what = f"the checkpoint of schedule {name!r}"
            found[name] = read(OldCheckpoint.of, text, what) or lost
        return found

    @cached_property
    def _unseen(self) -> dict[str, set[str]]:
        """For each schedule, the entries that its leader had not yet heard were added or edited."""
        unseen = {}
        for schedule, checkpoint in self._checkpoints.items():
            notices = log(self._store, CHANGES, checkpoint.revision, started)
            unseen[schedule] = {name for _, names in notices for name in names}
        return unseen


def _definitions(page: dict[str, str], *, is_stored: bool) -> Iterator[tuple[str, Definition]]:
    load = Definition.stored if is_stored else Definition.declared
    for name, text in page.items():
        if definition := read(load, text, f"the entry {shown(name)}"):
            yield name, definition
