"""History in format 1: a row for each entry, and a journal whose newest records are not in them."""

from collections import defaultdict
from functools import partial
from typing import Any

from anchorbeat.errors import shown
from anchorbeat.model.history import History
from anchorbeat.model.outcome import SENT, Outcome
from anchorbeat.store.codec import instant
from anchorbeat.store.drivers.base import Store
from anchorbeat.store.upgrade import records

# Kind, first and last planned instants, number of runs, when it was decided, detail and task id.
Fields = tuple[Any, ...]


class Journal:
    """Read it before the rows: an older beat may still be moving records from it into them."""

    def __init__(self) -> None:
        self._outcomes: dict[str, list[tuple[int, Fields]]] = defaultdict(list)
        # Name -> the last record that says that the entry is gone.
        self.forgotten: dict[str, int] = {}

    def read(self, store: Store) -> "Journal":
        for number, (outcomes, gone) in records.log(store, records.JOURNAL, 0, _record):
            for name, fields in outcomes:
                self._outcomes[name].append((number, fields))
            self.forgotten.update(dict.fromkeys(gone, number))
        return self

    def history(self, name: str, row: str | None) -> History:
        """Return the history of an entry that exists. An earlier one may have had its name."""
        folded, known = records.read(_row, row, f"the history of {shown(name)}") or (0, [])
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
