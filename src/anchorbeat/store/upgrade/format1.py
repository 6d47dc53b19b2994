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
from collections.abc import Callable, Iterator, Sequence
from functools import cached_property, partial
from heapq import nsmallest
from typing import Any, NamedTuple, NoReturn

from msgspec import Struct, convert

from anchorbeat.model.coordination import Checkpoint, Lease
from anchorbeat.model.declared import ROLLOUT, DeclaredEntry
from anchorbeat.model.entry import DEFAULT_SCHEDULE, Entry
from anchorbeat.model.history import History
from anchorbeat.model.outcome import BY_WORKER, SENT, Outcome
from anchorbeat.model.pause import Pause
from anchorbeat.model.progress import Progress
from anchorbeat.model.record import Instant
from anchorbeat.model.stdlib import T, batches
from anchorbeat.store import tables
from anchorbeat.store.codec import Codec, instant, optional_instant, text_table
from anchorbeat.store.drivers.base import END_OF_TIME, Table
from anchorbeat.store.repository import Repository, Writes
from anchorbeat.store.upgrade import paging
from anchorbeat.store.upgrade.paging import Stage, by_pages
from anchorbeat.triggers.instants import DAY

_RECORDS_AT_ONCE = 20
_REMOVED_MEMORY = 7 * DAY


class Cursor(NamedTuple):
    """A place in a schedule's order of sending: by due instant, then by entry name."""

    instant: Instant
    # The last entry dealt with at that instant, or None when all have been.
    name: str | None = None

    def edge(self, name: str) -> int:
        """Return the last due instant that has been passed for an entry."""
        return self.instant if self.name is None or name <= self.name else self.instant - 1


class OldCheckpoint(Struct):
    cursor: Cursor
    # The last record of `changes` that the cursor and the gaps take into account.
    revision: int
    digest: str = ""
    high: Instant | None = None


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
        left = convert(absence, tuple[Cursor, Instant]) if absence else (None, None)
        return cls(instant(since), str(schedule), int(jitter), False, fingerprint, *left)


def _outcome(name: str, fields: Any) -> Outcome:
    kind, first, last, runs, at, detail, task_id = fields
    span = instant(first), instant(last), int(runs)
    outcome = Outcome(name, kind, *span, instant(at), str(detail), task_id, position=last)
    if kind not in SENT:
        return outcome
    if kind != "sent":
        outcome = outcome._replace(position=at, request=f"{last:x}")
    # The detail of a fan-out starts with the number of its messages.
    items = outcome.detail.partition(" ")[0]
    if items.isdecimal() or outcome.runs > 1:
        parts = int(items) if items.isdecimal() else outcome.runs
        outcome = outcome._replace(counts={"untracked": parts})
    return outcome._replace(state="untracked")


def _sent(name: str, planned: Any, at: Any) -> Outcome:
    return _outcome(name, ["sent", planned, planned, 1, at, "", None])


def _load_history(name: str, body: str) -> tuple[int, list[Outcome]]:
    """Return the number of the journal's last record that the row includes, and its outcomes."""
    folded, sent, others = json.loads(body)
    outcomes = [_sent(name, *pair) for pair in zip(sent[::2], sent[1::2], strict=True)]
    return int(folded), outcomes + [_outcome(name, fields) for fields in others]


def _journal_record(data: Any) -> tuple[list[Outcome], list[str]]:
    """Return a record's outcomes, and the entries that it says are gone."""
    at, sent, others, gone = data
    outcomes = [_outcome(str(name), fields) for name, *fields in others]
    outcomes += [_sent(str(name), planned, at) for planned, names in sent for name in names]
    return outcomes, list(map(str, gone))


def _pause(data: Any) -> Pause:
    return Pause(instant(data["at"]), str(data["note"]), optional_instant(data["until"]))


def _table(name: str, parse: Callable[[Any], T]) -> Codec[str, T]:
    """Describe a table or a log, given what to make of its JSON."""
    return Codec(Table(name), lambda _, body: parse(json.loads(body)), _never_written)


def _never_written(value: object) -> NoReturn:
    raise NotImplementedError("Format 1 is only read and deleted")


SCHEDULES = text_table("schedules")
_CHECKPOINTS = _table("schedules", partial(convert, type=OldCheckpoint))
_STORED, _ROSTER = _table("entries", Definition.stored), _table("roster", Definition.declared)
_PAUSES = _table("pauses", _pause)
_HISTORY = Codec(Table("history"), _load_history, _never_written)
# Of a change, only this matters: the entries that are new, or have a new trigger.
_CHANGES = _table("changes", lambda data: list(map(str, data["started"])))
_JOURNAL = _table("journal", _journal_record)


def _records(repository: Repository, log: Codec[str, T], after: int) -> Iterator[tuple[int, T]]:
    while page := repository.store.read_format1_log(log.table.name, after, _RECORDS_AT_ONCE):
        for number, body in page:
            if record := log.read(str(number), body):
                yield number, record
        after = page[-1][0]


class Journal:
    """History in format 1: a row for each entry, and a log whose newest records are not in them."""

    def __init__(self, repository: Repository) -> None:
        # Name -> its outcomes, each with the number of its record.
        self.outcomes: dict[str, list[tuple[int, Outcome]]] = defaultdict(list)
        # Name -> the last record that says that the entry is gone.
        self.forgotten: dict[str, int] = {}
        for number, (outcomes, gone) in _records(repository, _JOURNAL, 0):
            for outcome in outcomes:
                self.outcomes[outcome.name].append((number, outcome))
            self.forgotten.update(dict.fromkeys(gone, number))

    def history(self, name: str, after: int = 0, known: Sequence[Outcome] = ()) -> History:
        """Return the history that some outcomes make, together with the records after a number."""
        later = [outcome for number, outcome in self.outcomes.get(name, ()) if number > after]
        history, dealt_with = History(name), None
        for outcome in sorted([*known, *later], key=lambda each: (each.at, each.last)):
            history.add(outcome._replace(follows=dealt_with) if outcome.is_skip else outcome)
            if outcome.kind == "sent" or outcome.is_skip:
                dealt_with = outcome.last
        return history


def _last_planned(history: History) -> int | None:
    """Return the newest run that the scheduler has sent or skipped."""
    sent = (each.last for each in history.sent if each.kind == "sent")
    # A worker may also have skipped a run that was sent by hand.
    skipped = (o.last for o in history.others if o.is_skip and o.detail != BY_WORKER)
    return max([*sent, *skipped], default=None)


def ran_in_format_1(one_off: Entry, progress: Progress, now: int) -> bool:
    """Whether a one-off that is being added again already had its run before the conversion.

    Format 1 kept only the time of that run, so the time stands in for the digest of its call.
    """
    return progress.call == str(one_off.trigger.before(now + 1))


class Converter:
    def __init__(self, repository: Repository) -> None:
        self._repository, self._now = repository, repository.now()

    def stages(self) -> list[Stage]:
        """Declared entries come after the stored ones, as the code wins a name that both have."""
        return [
            self._schedules,
            self._removed,
            partial(by_pages, self._repository, _STORED, self._entries),
            partial(by_pages, self._repository, _ROSTER, self._declared),
            partial(by_pages, self._repository, _PAUSES, self._pauses),
            self._delete_all,
        ]

    def _schedules(self, writes: Writes, after: None) -> None:
        for name, old in self._checkpoints.items():
            reached = old.cursor.instant - (old.cursor.name is not None)
            writes.put(tables.CHECKPOINTS, name, Checkpoint(reached, 0, old.digest, high=old.high))
            writes.put(tables.LEASES, name, Lease(None, tables.new_key()))

    def _removed(self, writes: Writes, after: str | None) -> str | None:
        """Keep the history of entries that are gone, such as one-offs that have run."""
        later = (name for name in self._journal.forgotten if name > (after or ""))
        names = nsmallest(paging.ROWS_AT_ONCE, later)
        declared, stored = self._repository.get_from([text_table("roster"), tables.ENTRIES], names)
        for name in set(names).difference(declared, stored):
            history = self._journal.history(name)
            writes.put(tables.HISTORY, name, history)
            call = str(_last_planned(history) or "")
            spent = Progress(0, call=call, phase="spent", due=self._now + _REMOVED_MEMORY)
            writes.put(tables.PROGRESS, name, spent)
        return names[-1] if names else None

    def _declared(self, writes: Writes, page: dict[str, Definition]) -> None:
        """An entry that has left the code gives way to a stored one that has its name."""
        stored = self._repository.get_many(tables.ENTRIES, list(page))
        found = {name: old for name, old in page.items() if not (old.left and name in stored)}
        for name, old in found.items():
            row = DeclaredEntry(
                old.fingerprint, old.schedule, jitter=old.jitter, left_at=old.left_at
            )
            writes.put(tables.DECLARED, name, row)
        self._entries(writes, found)

    def _pauses(self, writes: Writes, page: dict[str, Pause]) -> None:
        writes.put_many(tables.PAUSES, {name: (pause,) for name, pause in page.items()})

    def _entries(self, writes: Writes, page: dict[str, Definition]) -> None:
        """Give entries their history and their progress."""
        rows, gaps = self._repository.get_many(_HISTORY, list(page)), dict[str, int]()
        for schedule in {old.schedule for old in page.values()}:
            names = [name for name, old in page.items() if old.schedule == schedule]
            gaps |= self._repository.get_many(_table(f"gaps:{schedule}", instant), names)
        for name, old in page.items():
            folded, known = rows.get(name, (0, []))
            if (gone := self._journal.forgotten.get(name, 0)) > folded:
                folded, known = gone, []  # The row is that of an earlier entry with this name.
            history = self._journal.history(name, folded, known)
            if history.sent or history.others:
                writes.put(tables.HISTORY, name, history)
            writes.put(tables.PROGRESS, name, self._progress(name, old, gaps.get(name), history))

    def _progress(self, name: str, old: Definition, gap: int | None, history: History) -> Progress:
        last, checkpoint = _last_planned(history), self._checkpoints.get(old.schedule)
        cursor = old.left or (checkpoint.cursor if checkpoint else None)
        # Whether it was added or edited at run time, and its leader had not yet heard of that.
        is_unseen = (
            checkpoint and not old.fingerprint and self._started.get(name, 0) > checkpoint.revision
        )
        if gap is not None:
            position = gap
        elif cursor is None or is_unseen or old.is_one_off:
            # Format 1 deleted a one-off when it sent the run, so one that is still here is unsent.
            position = old.since
        else:
            # The cursor passed runs when they were due, which jitter makes later than planned.
            # History was written together with the cursor, so it says how far those got.
            edge = cursor.edge(name)
            position = max(edge - old.jitter, min(last or 0, edge))
        position = max(position, old.since)
        if last is not None and not old.since < last <= position:
            last = None
        # The entry is indexed as due just after its position, which may be before its real next
        # run. That is harmless: the leader loads the entry, and indexes it by the right time.
        progress = Progress(position, last, old.schedule, due=position + 1)
        if old.left_at is not None:
            progress.phase, progress.due = "spent", old.left_at + ROLLOUT + 1
        return progress

    def _delete_all(self, writes: Writes, after: None) -> None:
        """This commits as it goes. The rows that name the schedules go last, so it can resume."""
        backlogs = [f"gaps:{schedule}" for schedule in self._names("meta", "schedule:")]
        whole = [*backlogs, "roster", "pauses", "history", "standbys", "schedules"]
        parts = [(text_table(name), "") for name in whole]
        parts += [(tables.FORMATS, prefix) for prefix in ("folded", "stored:", "schedule:")]
        for codec, prefix in parts:
            for rows in batches(self._repository.scan(codec, prefix=prefix), paging.ROWS_AT_ONCE):
                self._repository.put_many(codec, {key: None for key, _ in rows})
        self._repository.store.drop_format1([_CHANGES.table.name, _JOURNAL.table.name])

    def _names(self, table: str, prefix: str) -> list[str]:
        """Return the rest of each key that starts with a prefix."""
        rows = self._repository.scan(text_table(table), prefix=prefix)
        return [key.removeprefix(prefix) for key, _ in rows]

    @cached_property
    def _journal(self) -> Journal:
        return Journal(self._repository)

    @cached_property
    def _checkpoints(self) -> dict[str, OldCheckpoint]:
        """Of each schedule that has been led. One that has lost its checkpoint goes on from now."""
        lost = OldCheckpoint(Cursor(self._now), revision=END_OF_TIME)
        led = self._names("meta", "schedule:") + self._names("schedules", "checkpoint:")
        found = dict(self._repository.scan(_CHECKPOINTS, prefix="checkpoint:"))
        return {name: found.get(f"checkpoint:{name}", lost) for name in led}

    @cached_property
    def _started(self) -> dict[str, int]:
        """For entries that were lately added or given a new trigger: the last record of that."""
        oldest = min((each.revision for each in self._checkpoints.values()), default=END_OF_TIME)
        notices = _records(self._repository, _CHANGES, oldest)
        return {name: number for number, names in notices for name in names}
