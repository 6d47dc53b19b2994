"""Reading history, and folding the journal into it."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import suppress
from uuid import uuid4

from anchorbeat.errors import CorruptRecord
from anchorbeat.model.batches import batches
from anchorbeat.model.outcome import EntryHistory, JournalRecord, Outcome
from anchorbeat.model.records import ENTRIES, HISTORY, JOURNAL, META, ROSTER, dumps
from anchorbeat.repository import Repository
from anchorbeat.stores import Change, Swap
from anchorbeat.triggers.instants import DAY

FOLD_EVERY_SECONDS = 10
# Folded records that stay, as the recent history of all entries together.
KEPT_RECORDS = 500

_PAGE = 20
_RUNS_PER_FOLD = 200_000
_ROWS_AT_ONCE = 500
_TURN = "journal-turn"


def append(repository: Repository, outcomes: list[Outcome]) -> None:
    """Record outcomes that were decided outside the leader."""
    repository.commit(
        Change(append={JOURNAL: [JournalRecord(outcomes[0].at, others=outcomes).dump()]})
    )


def history_of(repository: Repository, name: str) -> list[Outcome]:
    """Return what is known of one entry, newest first."""
    folded = last_folded(repository)
    text = repository.get(HISTORY, [name])[0]
    history = _row(name, text)
    # An entry that is gone has no row, but may still be in the records that are kept.
    after = max(folded, history.folded) if text else 0
    for _, record in _records(repository, after, mentioning=name):
        for planned, names in record.sent.items():
            history.sent += [planned, record.at] * names.count(name)
        history.add(outcome for outcome in record.others if outcome.name == name)
    return sorted(history.outcomes(name), key=lambda outcome: (outcome.at, outcome.last))[::-1]


def last_outcomes(repository: Repository, names: Sequence[str]) -> dict[str, Outcome]:
    """Return what became of the latest run of each entry, at the cost of reading them together."""
    folded, wanted = last_folded(repository), set(names)
    rows = zip(names, repository.get(HISTORY, names), strict=True)
    known = {name: _row(name, text).outcomes(name) for name, text in rows if text}
    for _, record in _records(repository, folded, mentioning=names[0] if len(names) == 1 else None):
        for planned, sent in record.sent.items():
            for name in wanted.intersection(sent):
                known.setdefault(name, []).append(Outcome.of(name, "sent", planned, record.at))
        for outcome in record.others:
            if outcome.name in wanted:
                known.setdefault(outcome.name, []).append(outcome)
        for name in record.forget:
            known.pop(name, None)
    last = {}
    for name, outcomes in known.items():
        if of_runs := [each for each in outcomes if each.kind not in ("edited", "removed")]:
            last[name] = max(reversed(of_runs), key=lambda each: (each.at, each.last))
    return last


def recent(repository: Repository) -> Iterator[Outcome]:
    """Yield the outcomes of all entries, newest first."""
    end = _head(repository)
    while end > 0:
        start = max(end - _PAGE, 0)
        page = [
            text
            for n, text in repository.store.tail(JOURNAL, start, end - start).records
            if n <= end
        ]
        for text in reversed(page):
            with suppress(CorruptRecord):
                outcomes = JournalRecord.load(text).outcomes()
                yield from sorted(outcomes, key=lambda outcome: outcome.last, reverse=True)
        end = start if page else 0


def fold(repository: Repository) -> None:
    """Move new journal records into the entries' rows, unless another process has that turn."""
    folded, head = last_folded(repository), _head(repository)
    if folded == head:
        return
    # The day is in the key, lest a turn taken under a clock that was far ahead never end.
    key, turn = f"{_TURN}:{repository.now() // DAY}", uuid4().hex

    def keep_turn(held: str | None) -> bool:
        return repository.store.swap([Swap(key, held, turn, FOLD_EVERY_SECONDS / 2)]) == [turn]

    if not keep_turn(None):
        return
    folded = last_folded(repository) if folded < head else 0
    while folded < head:
        stretch = _Stretch(repository, folded)
        for some in batches(stretch.names, _ROWS_AT_ONCE):
            if not keep_turn(turn):
                return
            old = dict(zip(some, repository.get(HISTORY, some), strict=True))
            rows = {name: stretch.folded_into(name, text) for name, text in old.items()}
            # A run may be recorded after its entry's removal, and must not start a new row.
            gone = [n for n in some if rows[n] and (old[n] is None or n in stretch.forgotten)]
            for table in (ROSTER, ENTRIES):
                gone = [
                    n for n, text in zip(gone, repository.get(table, gone), strict=True) if not text
                ]
            repository.commit(Change(put={HISTORY: rows | dict.fromkeys(gone)}))
        folded = stretch.last if stretch.last > folded else head
        keep = _head(repository) - folded + KEPT_RECORDS
        repository.commit(Change(put={META: {"folded": str(folded)}}, keep={JOURNAL: keep}))


class _Stretch:
    """Consecutive journal records, sorted by entry."""

    def __init__(self, repository: Repository, after: int) -> None:
        self.last = after
        self._sent: dict[str, list[tuple[int, int, int]]] = defaultdict(list)
        self._others: dict[str, list[tuple[int, Outcome]]] = defaultdict(list)
        self.forgotten: dict[str, int] = {}
        runs = 0
        for self.last, record in _records(repository, after):
            for planned, names in record.sent.items():
                run = (self.last, planned, record.at)
                runs += len(names)
                for name in names:
                    self._sent[name].append(run)
            for outcome in record.others:
                self._others[outcome.name].append((self.last, outcome))
            self.forgotten.update(dict.fromkeys(record.forget, self.last))
            runs += len(record.others)
            if runs >= _RUNS_PER_FOLD:
                break
        self.names = self._sent.keys() | self._others.keys() | self.forgotten.keys()

    def folded_into(self, name: str, text: str | None) -> str | None:
        history = _row(name, text)
        if self.forgotten.get(name, 0) > history.folded:
            history = EntryHistory(self.forgotten[name])
        for number, planned, at in self._sent.get(name, ()):
            if number > history.folded:
                history.sent += (planned, at)
        history.add(other for n, other in self._others.get(name, ()) if n > history.folded)
        history.folded = max(history.folded, self.last)
        return history.dump() if history.sent or history.others else None


def unfolded(repository: Repository) -> int:
    return _head(repository) - last_folded(repository)


def kept(repository: Repository) -> Iterator[JournalRecord]:
    """Yield all the records that there are, oldest first."""
    return (record for _, record in _records(repository, 0))


def _head(repository: Repository) -> int:
    return repository.store.tail(JOURNAL, 0, 0).head


def last_folded(repository: Repository) -> int:
    text = repository.get(META, ["folded"])[0] or ""
    return int(text) if text.isdecimal() else 0


def _row(name: str, text: str | None) -> EntryHistory:
    with suppress(CorruptRecord):
        if text:
            return EntryHistory.load(name, text)
    return EntryHistory()


def _records(
    repository: Repository, after: int, mentioning: str | None = None
) -> Iterator[tuple[int, JournalRecord]]:
    needle = "" if mentioning is None else dumps(mentioning)
    end = None
    while end is None or after < end:
        head, page = repository.store.tail(JOURNAL, after, _PAGE)
        end = head if end is None else end
        for number, text in page:
            if needle in text:
                with suppress(CorruptRecord):
                    yield number, JournalRecord.load(text)
        after = page[-1][0] if page else end
