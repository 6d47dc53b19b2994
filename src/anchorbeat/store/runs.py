"""What beat and `Schedule` both do with the records of runs."""

from bisect import bisect_left
from collections import Counter
from collections.abc import Iterator, Sequence
from functools import partial
from itertools import chain, islice
from sys import maxsize
from typing import Any, NamedTuple

from msgspec.structs import replace

from anchorbeat.model.history import DEFAULT_LENGTH, History
from anchorbeat.model.message import OutgoingMessage
from anchorbeat.model.outcome import SENT, Outcome
from anchorbeat.model.pause import in_force
from anchorbeat.model.progress import Progress
from anchorbeat.model.record import FAILURES, Latest, RunKey, RunRecord, part_of
from anchorbeat.model.stdlib import batches
from anchorbeat.store.codec import Codec
from anchorbeat.store.drivers.base import END_OF_TIME, Row
from anchorbeat.store.repository import Repository, Transaction, Writes
from anchorbeat.store.tables import (
    DEADLINES,
    FAILING,
    GIVEN_UP,
    HISTORY,
    LATEST,
    NOTES,
    PAUSES,
    PROGRESS,
    RUNS,
    UNTRACKED_QUEUES,
    WORKERS,
    prefix_of,
    queued_row,
    read_index,
)

Records = Sequence[tuple[RunKey, RunRecord]]

# A weekend without workers may leave very many records. History shows only the newest.
_MOST_UNSETTLED = 2000
# So many records are read at each end of a queue, to count its runs by state.
_READ_AT_EACH_END = 500
_UNSETTLED_AT_ONCE = 200


def records_of(
    repository: Repository,
    name: str,
    position: int | None = None,
    request: str = "",
    *,
    codec: Codec[RunKey, RunRecord] = RUNS,
    page: int = 100,
) -> Iterator[tuple[RunKey, RunRecord]]:
    """Yield an entry's records, newest first, or only those of one run."""
    rows = repository.scan(codec, prefix=prefix_of(name, position, request), page=page)
    # Another name may start with this one and the separator.
    return ((key, record) for key, record in rows if key.name == name)


def names_of(repository: Repository, name: str) -> list[str]:
    """Return an entry's name, and then the earlier ones that its unfinished runs may still have."""
    history = repository.get(HISTORY, name)
    earlier = repository.get_many(PROGRESS, history.earlier_names if history else [])
    return [name, *(old for old, progress in earlier.items() if progress.renamed_to)]


def present_name(repository: Repository, name: str, progress: Progress | None) -> str:
    """Return the name that an entry has after all its renames. `progress` is the given name's."""
    names = [name]
    while progress and progress.renamed_to and progress.renamed_to not in names:
        names.append(progress.renamed_to)
        progress = repository.get(PROGRESS, progress.renamed_to)
    return names[-1]


def is_passed(key: RunKey, progress: Progress | None) -> bool:
    """Whether a run's sending is on record, so that nobody will write its record again."""
    return bool(key.request) or progress is None or key.position <= progress.position


def cancellable(repository: Repository, name: str) -> Iterator[RunKey]:
    """Yield an entry's runs that may yet start or go on, also under its earlier names."""
    for each in names_of(repository, name):
        for codec in (RUNS, GIVEN_UP):
            for key, record in records_of(repository, each, codec=codec):
                if not record.is_finished or record.was_given_up:
                    yield key


def cancel_unstarted(repository: Repository, name: str, before: int, now: int) -> None:
    """Cancel the runs that a removed entry had sent, but for running tasks and begun canvases.

    A new entry may have taken the name. Its runs have positions from `before` on. A one-off that is
    cancelled here has not done its work, so it no longer counts as sent, and can be added again.
    """

    def cancel_one(key: RunKey, tx: Transaction) -> None:
        tx.will_read(PROGRESS, key.name)
        record = tx.get(RUNS, key) or tx.get(GIVEN_UP, key)
        awaits_retry = record and record.state == "retrying" and len(record.steps) == 1
        is_waiting = record and (record.started_at is None or awaits_retry)
        if is_waiting and cancel(tx, key, now, "Its entry was removed"):
            seen = tx.peek(PROGRESS, key.name)
            is_one_off = seen and seen.call and key == RunKey(key.name, seen.position)
            if is_one_off and (progress := tx.get(PROGRESS, key.name)):
                progress.call, progress.due = "", now
                tx.put(PROGRESS, key.name, progress)

    keys = (key for key in cancellable(repository, name) if key.position < before)
    for some in batches(keys, 1000):
        repository.transact_all([partial(cancel_one, key) for key in some])


def with_cancellable(repository: Repository, names: Sequence[str]) -> set[str]:
    """Return those entries that may have runs to cancel, at a few round trips for a thousand."""
    renamed = {n for n, past in repository.get_many(HISTORY, names).items() if past.earlier_names}
    return renamed | with_rows(repository, RUNS, names) | with_rows(repository, GIVEN_UP, names)


def with_rows(repository: Repository, codec: Codec[Any, Any], names: Sequence[str]) -> set[str]:
    """Return those entries that have rows in a table of runs. One page often answers for all."""
    prefixes, found, place = sorted(map(prefix_of, names)), set[str](), 0
    while place < len(prefixes):
        rows = repository.scan(codec, after=prefixes[place], page=_UNSETTLED_AT_ONCE)
        keys = [key for key, _ in islice(rows, _UNSETTLED_AT_ONCE)]
        found.update(key.name for key in keys)
        if len(keys) < _UNSETTLED_AT_ONCE:
            break
        place = bisect_left(prefixes, codec.key_text(keys[-1]), place + 1)
    return found.intersection(names)


def last_sent(repository: Repository, name: str) -> int:
    """Return the position of the newest planned run that has a record, or 0."""
    keys = (key for key, _ in records_of(repository, name, page=10))
    return next((key.position for key in keys if not key.request), 0)


def add_queued(writes: Writes, sent: Sequence[tuple[OutgoingMessage, str]], sent_at: int) -> None:
    """Record messages, each with its queue, unless a worker has been quicker."""
    rows = writes.change.add.setdefault(RUNS.table, {})
    # A burst has thousands of rows that are alike.
    alike: dict[object, Row] = {}
    for message, queue in sent:
        entry = message.entry
        period = message.previous or (id(entry.trigger), message.planned)
        kind = (queue, entry.delay, period) if message.position == message.planned else message
        if (row := alike.get(kind)) is None:
            row = alike[kind] = queued_row(message.record(sent_at), queue, entry.delay)
        rows[RUNS.key_text(message.key)] = row


def take_turn(tx: Transaction, message: OutgoingMessage, now: int) -> bool:
    """Under overlap control, return whether a run may be sent, and if so make it the last one."""
    key, latest_key = message.key, (message.entry.name, part_of(message.item_key))
    latest = tx.peek(LATEST, latest_key) or Latest()
    if latest.sent and not (key.request or latest.sent.request) and latest.sent.overtakes(key, now):
        # A leader that has been replaced is sending a copy, which no worker will start.
        return True
    others = {latest.sent or key, latest.taken or key} - {key}
    tx.will_read(RUNS, *others)
    # A run that has been waiting must not slip out between a failure and the pause that it causes.
    policy = message.entry.policy
    may_be_paused = policy.pause_after and policy.overlap == "wait" and not key.request
    for other in others:
        record = tx.peek(RUNS, other)
        if record and not record.is_finished:
            if policy.overlap != "replace":
                return False
            cancel(tx, other, now, "Replaced by a newer run")
        elif record and may_be_paused and record.state in FAILURES and not key.part:
            return False
    if may_be_paused and in_force(tx.peek(PAUSES, key.name), now):
        return False
    tx.get(LATEST, latest_key)  # Only a transaction that writes has to depend on the row.
    latest.sent = key
    if message.item:
        latest.keep_key(now)
    tx.put(LATEST, latest_key, latest)
    return True


def cancel(tx: Transaction, key: RunKey, now: int, why: str) -> bool:
    """Cancel a run, and return whether it had still to finish."""
    codec = RUNS if tx.get(RUNS, key) else GIVEN_UP
    record = tx.get(codec, key)
    if record is None or record.is_cancelled:
        return False
    if record.is_finished:
        if record.was_given_up:  # It keeps its state, but will not start if it turns up.
            tx.put(codec, key, replace(record, is_cancelled=True))
        return False
    record.cancel(now, why)
    tx.put(RUNS, key, record)
    return True


def history_of(
    repository: Repository,
    name: str,
    length: int = DEFAULT_LENGTH,
    records: Records | None = None,
) -> History:
    """Return an entry's history, together with the runs and notes that are not yet part of it.

    `records` are the entry's, newest first, if the caller has read them all.
    """
    # Records and notes are read first: if one is settled meanwhile, it is found twice, not never.
    unsettled = _unsettled(repository, names_of(repository, name), records)
    history = repository.get(HISTORY, name) or History(name)
    _add_unsettled(repository, history, *unsettled)
    del history.sent[:-length], history.others[:-length]
    return history


def histories(repository: Repository, names: Sequence[str]) -> dict[str, History]:
    """As `history_of`, with one read of the histories. An entry with no outcome is left out."""
    busy = with_rows(repository, RUNS, names) | with_rows(repository, NOTES, names)
    unsettled = {name: _unsettled(repository, [name]) for name in busy}
    found = repository.get_many(HISTORY, names)
    for name, rows in unsettled.items():
        _add_unsettled(repository, found.setdefault(name, History(name)), *rows)
    # A run that was sent before a rename has its record under the earlier name, which only the
    # history tells. Those few entries are read again.
    earlier = {old: name for name, history in found.items() for old in history.earlier_names}
    busy |= {earlier[old] for old in with_rows(repository, RUNS, list(earlier))}
    renamed = busy.intersection(earlier.values())
    return found | {name: history_of(repository, name, maxsize) for name in renamed}


def _unsettled(
    repository: Repository, names: Sequence[str], records: Records | None = None
) -> tuple[Records, list[Outcome], bool]:
    """Return the records and notes under an entry's names, and whether no record is left out."""
    has_all = records is not None
    if records is None:
        records = [*islice(chain(*(records_of(repository, n) for n in names)), _MOST_UNSETTLED)]
    outcomes = [
        note.outcome
        for each in names
        for key, note in islice(
            repository.scan(NOTES, prefix=prefix_of(each), page=100), _MOST_UNSETTLED
        )
        if key.name == each
    ]
    return records, outcomes, has_all or len(records) < _MOST_UNSETTLED


def _add_unsettled(
    repository: Repository,
    history: History,
    records: Records,
    outcomes: list[Outcome],
    has_all: bool,
) -> None:
    name = history.name
    known = {(each.kind, each.last) for each in history.others}
    for outcome in sorted(outcomes, key=lambda each: (each.at, each.last)):
        if (outcome.kind, outcome.last) not in known:
            history.add(outcome)
    for key, record in reversed(records):
        settled = history.find(key.position, key.request)
        if key.part or not (settled and settled.is_finished) or record.recorded_as:
            history.add_record(key, record)
    wholes = {RunKey(name, each.position, each.request) for each in outcomes if each.kind in SENT}
    wholes |= {RunKey(name, key.position, key.request) for key, _ in records if key.part}
    progress = repository.get(PROGRESS, name) if wholes else None
    for run in sorted(wholes):
        history.sum_up(run.position, run.request, is_complete=has_all and is_passed(run, progress))


def forget_outcomes(writes: Writes, name: str) -> None:
    """Delete an entry's history and health, but not its ledger.

    Rows for fan-out keys and given-up runs expire.
    """
    writes.delete(name, HISTORY, FAILING, DEADLINES)
    writes.put(LATEST, (name, ""), None)


class Unfinished(NamedTuple):
    """The runs that have been sent and have not ended. Each item of a fan-out counts as one."""

    states: Counter[str]
    # For each of those states: when its oldest run started or, if it has not, began to wait.
    since: dict[str, int]
    # For each queue that no worker serves: how many runs are due there, and since when.
    unserved: dict[str, tuple[int, int]]


def count_unfinished(repository: Repository, now: int, store_now: int) -> Unfinished:
    """Count by the indexes of runs, without reading any entry.

    A queue may hold a million runs, so only its ends are read: the oldest run is at one, and
    retries join at the other. The runs in between are counted as queued.
    """
    served = {q for _, one in repository.scan(WORKERS) if one.until > store_now for q in one.queues}
    served |= {queue for queue, _ in repository.scan(UNTRACKED_QUEUES)}
    if served:  # A run whose queue is not known may be in any of them.
        served.add("")
    states, unserved = Counter[str](), dict[str, tuple[int, int]]()
    oldest_of = dict.fromkeys(("queued", "running", "retrying"), now)
    for name in repository.indexes(RUNS):
        kind, _, queue = read_index(name)
        if kind == "ended":
            continue
        [total] = repository.count_due(RUNS, name, 0, END_OF_TIME)
        rows = repository.due(
            RUNS, name, limit=_READ_AT_EACH_END if kind != "worker" else total + 1
        )
        if (left := min(total - len(rows), _READ_AT_EACH_END)) > 0:
            rows += repository.due(RUNS, name, limit=left, reverse=True)
        unread = max(total - len(rows), 0)
        states["queued"] += unread
        for due, record in ((due, record) for due, _, record in rows if record):
            states[state := record.state or "queued"] += 1
            # The leader moves a run in the index each time it looks for it. A run that it has not
            # looked for is listed at the end of its countdown, and a retry at its eta.
            since = record.sent_at if record.state == "queued" and record.expected_at else due
            oldest_of[state] = min(oldest_of.get(state, now), record.started_at or since)
            if kind != "worker" and since <= now and (where := queue or record.queue) not in served:
                waiting, oldest = unserved.get(where, (0, since))
                unserved[where], unread = (waiting + 1 + unread, min(oldest, since)), 0
    return Unfinished(states, oldest_of, unserved)
