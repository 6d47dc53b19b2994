"""Format 3: every table, what its rows hold, and the indexes that list them. Bodies are JSON.

meta        "store" -> Meta. "format" -> the version, where every release looks for it
entries     name -> the definition of an entry added at run time
declared    name -> what is known of an entry in the code
pauses      name -> its pauses          holds      prefix -> Hold
inbox       random id -> names that have changed, for a schedule's leader to take in
progress    name -> how far the leader has got, indexed by the next run
runs        run -> its record, until it has ended and is in history
given_up    run -> the record of a run that may yet turn up or be sent again
notes       run -> an outcome of the leader's, such as a skip, until it is in history
history     name -> recent outcomes     latest     name and fan-out key -> the overlap lock
ledgers     name and fan-out key -> what was done
health_changes      name -> changes of health that `health_changed` has yet to tell
failing     names of the entries that are failing     deadlines   name -> when to look next
receipts    the token of a form in the web console -> what became of that form
periodic_tasks   id of a django-celery-beat row -> Mirrored
leases, heartbeats, checkpoints, handovers         one row for each schedule
standbys, workers, queues, untracked_queues        signs of life
"""

from collections.abc import Callable, Sequence
from functools import lru_cache
from typing import Any, Literal, NamedTuple, TypeVar
from urllib.parse import quote, unquote
from uuid import uuid4

from msgspec.json import Decoder

from anchorbeat.errors import NewerFormat
from anchorbeat.model.coordination import Checkpoint, Heartbeat, Lease, QueueReport, WorkerHeartbeat
from anchorbeat.model.declared import DeclaredEntry
from anchorbeat.model.history import History
from anchorbeat.model.ledger import Ledger
from anchorbeat.model.outcome import Outcome
from anchorbeat.model.pause import Hold, Pauses
from anchorbeat.model.progress import Phase, Progress
from anchorbeat.model.record import Latest, RunKey, RunRecord, part_of
from anchorbeat.store import bodies
from anchorbeat.store.codec import Codec, dump_struct, dumps, loads, text_table
from anchorbeat.store.drivers.base import END_OF_TIME, Row, Table
from anchorbeat.store.search import terms_of_row

Expiring = TypeVar("Expiring", Latest, Ledger)

FORMAT = 3

# The name of the index, in a table that has only one.
ALL = "all"
# A key of "meta". It is there once a schedule's rows have been deleted on purpose.
WOUND_UP = "wound_up"
_SEPARATOR = "\x1f"
# Positions are counted down from here, so that a scan finds an entry's newest runs first.
_LAST_POSITION = 2**59


def check_format(stored: object) -> None:
    if str(stored).isdecimal() and int(str(stored)) > FORMAT:
        raise NewerFormat(
            f"The stored schedule has format {stored}, and this release reads only up to format "
            f"{FORMAT}. Upgrade anchorbeat here. The state has been left as it is."
        )


@lru_cache(maxsize=4096)
def index(
    kind: Phase | Literal["queued", "resend", "ended", "changed", "watched", "overdue"],
    schedule: str,
    queue: str = "",
) -> str:
    """Name one of a schedule's indexes. A queue whose name would not fit counts as unknown."""
    name = f"{kind}/{schedule.replace('%', '%25').replace('/', '%2F')}"
    with_queue = f"{name}/{quote(queue, safe='', errors='replace')}"
    return with_queue if queue and len(with_queue.encode()) <= 200 else name


def read_index(name: str) -> tuple[str, str, str]:
    """Return the kind, the schedule (or worker) and the queue that an index is named for."""
    kind, schedule, queue = (*name.split("/"), "", "")[:3]
    return kind, unquote(schedule), unquote(queue)


def new_key() -> str:
    return uuid4().hex[:16]


def worker_index(worker: str) -> str:
    """Name the index of the runs that a worker holds."""
    return f"worker/{worker_key(worker)}"


def worker_key(worker: str) -> str:
    return worker.rpartition("#")[2]


def prefix_of(name: str, position: int | None = None, request: str = "") -> str:
    """Return what the keys of an entry's rows start with, or those of one of its runs."""
    if position is None:
        return name + _SEPARATOR
    return f"{name}{_SEPARATOR}{_LAST_POSITION - position:015x}{request}."


def _run_key_text(key: RunKey) -> str:
    return f"{key[0]}{_SEPARATOR}{_LAST_POSITION - key[1]:015x}{key[2]}.{key[3]}"


def _run_key_of(text: str) -> RunKey:
    name, _, rest = text.rpartition(_SEPARATOR)
    request, _, part = rest[15:].partition(".")
    return RunKey(name, _LAST_POSITION - int(rest[:15], 16), request, part)


class Meta(NamedTuple):
    # Random, so that a worker can tell whether a message's record is in its store.
    identity: str
    # The position of the last entry whose rows were deleted for good.
    forgotten: int = 0
    # Set if the store was rolled back, as by a restart from an old snapshot. It then has no record
    # of the runs that were sent between these two instants.
    lost_after: int = 0
    lost_until: int = 0
    # The same for the rollbacks before that one, whose messages may still be in a queue.
    earlier_losses: Sequence[Sequence[int]] = ()

    @property
    def losses(self) -> list[Sequence[int]]:
        return [*self.earlier_losses, (self.lost_after, self.lost_until)]


class Changed(NamedTuple):
    """An item of the inbox. It is due at the first run that it affects, or at once."""

    names: list[str]
    schedule: str
    due: int = 0
    # Set if the names are new, and were indexed by their writer under this zone and tzdata.
    indexed_in: str = ""
    # Whether they were removed. They may have been added again since.
    is_removal: bool = False


class Mirrored(NamedTuple):
    """A row of django-celery-beat, as it was when `DatabaseScheduler` last converted it."""

    name: str
    # Digests of the columns that say when it runs, and of those that say what it sends.
    timing: str
    content: str
    # Its `date_changed`, as text.
    saved: str
    enabled: bool
    is_bad: bool = False


class Note(NamedTuple):
    outcome: Outcome
    schedule: str


class Deadline(NamedTuple):
    schedule: str
    # When to look at the entry next.
    due: int
    # When the entry got its present deadline or trigger. Runs planned before that are not judged.
    since: int | None = None
    # The planned time of the oldest run that is overdue.
    overdue: int | None = None


class HealthChanges(NamedTuple):
    schedule: str
    # Oldest first: the old health, the new one, when it changed, and the error.
    changes: list[Any]
    # When to fire the signal next, and how often a receiver has raised.
    due: int = 0
    attempts: int = 0


def _tuple(
    name: str,
    kind: Any,
    place: Callable[[Any], tuple[str, int]] | None = None,
    **options: Any,
) -> Codec[str, Any]:
    """Keep a named tuple as an object. A field that a later release adds is ignored."""
    types = {field: hint for field, hint in kind.__annotations__.items() if hint in (int, str)}

    def load(_: str, body: str) -> Any:
        value = kind(**{k: v for k, v in loads(body).items() if k in kind._fields})
        if any(type(getattr(value, field)) is not hint for field, hint in types.items()):
            raise ValueError
        return value

    def dump(value: Any) -> Row:
        listed_in, due = place(value) if place else (None, 0)
        return dumps(value._asdict()), listed_in, due

    return Codec(Table(name, **options), load, dump)


def _dump_progress(progress: Progress) -> Row:
    """The entries that beat has no run to send for share one index, so that a client can list them.

    A spent entry is there at the time of its deletion. Any other is there at the end of time: its
    trigger has ended, its row is garbled, or its owed runs wait for a pause that has no end.
    """
    body, schedule, due = bodies.dump_progress(progress), progress.schedule, progress.due
    if due is None:
        return body, ALL, END_OF_TIME
    return body, ALL if progress.phase == "spent" else index(progress.phase, schedule), due


def _dump_record(record: RunRecord) -> Row:
    body, schedule = dump_struct(record), record.schedule
    if record.finished_at is not None:
        return body, index("ended", schedule), max(record.finished_at, record.expected_at)
    if holder := record.holder:
        return body, worker_index(holder), record.sent_at
    if record.needs_resend:
        return body, index("resend", schedule), record.expected_at
    return body, index("queued", schedule, record.queue), record.expected_at or record.sent_at


def queued_row(record: RunRecord, queue: str, delay: int = 0) -> Row:
    """Return the row of a run that has just been sent.

    A worker can rebuild this body from the message's header, so it need not read the row first.
    """
    return (
        dump_struct(record),
        index("queued", record.schedule, queue),
        record.sent_at + delay,
    )


def _dump_history(history: History) -> Row:
    newest = max((each.at for each in history.sent[-1:] + history.others[-1:]), default=0)
    return bodies.dump_history(history), ALL, newest


def _dump_note(note: Note) -> Row:
    body = dumps([note.schedule, bodies.dump_outcome(note.outcome)])
    return body, index("ended", note.schedule), note.outcome.at


def _load_note(key: RunKey, body: str) -> Note:
    schedule, outcome = loads(body)
    return Note(bodies.load_outcome(key.name, outcome), str(schedule))


def note_key(outcome: Outcome) -> RunKey:
    """Return the key for a note of an outcome.

    The note that a fan-out has been sent has its run's key, so that it can be looked up. Other
    notes get a digest of their kind and detail, so that several for one run are all kept.
    """
    part = "" if outcome.kind == "sent" else part_of(f"{outcome.kind}{outcome.detail}")
    return RunKey(outcome.name, outcome.last, "", part)


def _by_fan_out_key(name: str, kind: type[Expiring]) -> Codec[tuple[str, str], Expiring]:
    """Keep a value for each entry and fan-out key. One that expires is indexed by that time."""
    decode = Decoder(kind).decode

    def dump(value: Expiring) -> Row:
        body = dump_struct(value)
        return (body, None, 0) if value.expires_at is None else (body, ALL, value.expires_at)

    def key_of(text: str) -> tuple[str, str]:
        entry, _, part = text.rpartition(_SEPARATOR)
        return entry, part

    return Codec(Table(name), lambda _, body: decode(body), dump, _SEPARATOR.join, key_of)


def _dump_pauses(pauses: Pauses) -> Row:
    """Indexed by the end of the last pause, so that those in force can be counted."""
    ends = (END_OF_TIME if p.until is None else p.until for p in pauses if not p.cancels)
    return dumps(pauses), ALL, max(ends, default=0)


def _dump_given_up(record: RunRecord) -> Row:
    return dump_struct(record), ALL, record.expected_at


# Two views of one table: `FORMATS` for its rows of plain text, and `META` for the row "store".
FORMATS = text_table("meta")
META: Codec[str, Meta] = _tuple("meta", Meta)
ENTRIES = text_table("entries", is_counted=True, terms=terms_of_row)
DECLARED: Codec[str, DeclaredEntry] = _tuple("declared", DeclaredEntry)
PAUSES: Codec[str, Pauses] = Codec(Table("paused"), bodies.load_pauses, _dump_pauses)
HOLDS: Codec[str, Hold] = _tuple("holds", Hold)
INBOX: Codec[str, Changed] = _tuple(
    "inbox", Changed, lambda item: (index("changed", item.schedule), item.due), is_ordered=False
)
PROGRESS: Codec[str, Progress] = Codec(
    Table("progress", is_ordered=False), bodies.load_progress, _dump_progress
)
RUNS = Codec(Table("runs"), bodies.load_record, _dump_record, _run_key_text, _run_key_of)
# Indexed by `expected_at`, which here is when the record is deleted.
GIVEN_UP = Codec(Table("given_up"), bodies.load_record, _dump_given_up, _run_key_text, _run_key_of)
NOTES = Codec(Table("notes"), _load_note, _dump_note, _run_key_text, _run_key_of)
HISTORY: Codec[str, History] = Codec(
    Table("outcomes", is_ordered=False), bodies.load_history, _dump_history
)
LATEST = _by_fan_out_key("latest", Latest)
LEDGERS = _by_fan_out_key("ledgers", Ledger)
HEALTH_CHANGES: Codec[str, HealthChanges] = _tuple(
    "health_changes", HealthChanges, lambda row: (index("changed", row.schedule), row.due)
)
# The value is "garbled" if the leader could not read the entry's row. Otherwise it means nothing.
FAILING = text_table("failing", is_counted=True)
DEADLINES: Codec[str, Deadline] = _tuple(
    "deadlines",
    Deadline,
    lambda row: (index("watched" if row.overdue is None else "overdue", row.schedule), row.due),
)
# The id of a task whose celery-once lock is being taken, by a digest of the lock's key.
LOCKING = text_table("locking")
RECEIPTS = text_table("receipts")
MIRRORED: Codec[int, Mirrored] = Codec(
    Table("periodic_tasks"),
    lambda _, body: Mirrored(*loads(body)),
    lambda row: (dumps(row), None, 0),
    str,
    int,
)
LEASES: Codec[str, Lease] = _tuple("leases", Lease)
HEARTBEATS: Codec[str, Heartbeat] = _tuple("heartbeats", Heartbeat)
CHECKPOINTS: Codec[str, Checkpoint] = _tuple("checkpoints", Checkpoint)
# A random text for each schedule, which every checkpoint expects to be unchanged. A leader that
# takes an entry over from another schedule changes it, so the other leader's checkpoint fails.
HANDOVERS = text_table("handovers")
# Keyed by the schedule, a colon and the replica.
STANDBYS: Codec[str, Heartbeat] = _tuple("standing_by", Heartbeat)
# Keyed by `worker_key`.
WORKERS: Codec[str, WorkerHeartbeat] = _tuple("workers", WorkerHeartbeat)
QUEUES: Codec[str, QueueReport] = _tuple("queues", QueueReport, lambda row: (ALL, row.expires_at))
# Queues that the leader has found to be served by workers that do not report. The value is when
# the row expires.
UNTRACKED_QUEUES: Codec[str, int] = Codec(
    Table("untracked_queues"), lambda _, body: int(body), lambda until: (str(until), ALL, until)
)
