"""What became of runs, and how that is kept.

A batch's outcomes are one journal record, written with the checkpoint. Records are later folded
into one row for each entry, many at a time, so that history costs a burst almost nothing.
"""

import json
from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple, get_args

from anchorbeat.model.records import dumps, instant, reader

# Sent runs and other outcomes are bounded separately, so that the first cannot hide the second.
KEPT_PER_ENTRY = 30

Reason = Literal["missed", "limit", "paused", "overlap", "veto", "declined", "error"]
Kind = Literal["sent", "manual", "backfill", "delayed", "edited", "removed"] | Reason
SKIPS = frozenset(get_args(Reason))


class Outcome(NamedTuple):
    """The fate of an entry's runs planned from `first` to `last`, decided at `at`.

    "edited" and "removed" count no runs: they say that whatever was still owed is dropped.
    "delayed" says that a run is still owed, and why.
    """

    name: str
    kind: Kind
    first: int
    last: int
    runs: int
    at: int
    detail: str = ""
    # Given only where it cannot be derived from the name and the planned instant.
    task_id: str | None = None

    @classmethod
    def of(cls, name: str, kind: Kind, planned: int, at: int, detail: str = "") -> "Outcome":
        runs = 0 if kind in ("delayed", "edited", "removed") else 1
        return cls(name, kind, planned, planned, runs, at, detail)

    @classmethod
    def checked(cls, *fields: Any) -> "Outcome":
        """Return what was read from the store, or raise ValueError."""
        outcome = cls(*fields)
        if tuple(map(type, outcome[:7])) != (str, str, int, int, int, int, str):
            raise ValueError(f"{fields!r} is not an outcome")
        return outcome


@dataclass(slots=True)
class JournalRecord:
    at: int
    # The common outcome, in a form that is cheap to write: planned instant -> entry names.
    sent: dict[int, list[str]] = field(default_factory=lambda: defaultdict(list))
    others: list[Outcome] = field(default_factory=list)
    # Entries that are gone, and whose history rows go with them.
    forget: list[str] = field(default_factory=list)

    def __bool__(self) -> bool:
        return bool(self.sent or self.others or self.forget)

    def outcomes(self) -> Iterator[Outcome]:
        yield from self.others
        for planned, names in self.sent.items():
            for name in names:
                yield Outcome(name, "sent", planned, planned, 1, self.at)

    def dump(self) -> str:
        return dumps([self.at, list(self.sent.items()), self.others, self.forget])

    @classmethod
    @reader
    def load(cls, text: str) -> "JournalRecord":
        at, sent, others, forget = json.loads(text)
        sent = {instant(planned): list(map(str, names)) for planned, names in sent}
        others = [Outcome.checked(*other) for other in others]
        return cls(instant(at), sent, others, list(map(str, forget)))


@dataclass(slots=True)
class EntryHistory:
    # The last journal record that is included, which makes folding safe to repeat.
    folded: int = 0
    # Planned and sent instants, one after the other.
    sent: list[int] = field(default_factory=list)
    others: list[Outcome] = field(default_factory=list)

    def add(self, outcomes: Iterable[Outcome]) -> None:
        for outcome in outcomes:
            if self.others and self._continues(self.others[-1], outcome):
                earlier = self.others.pop()
                outcome = outcome._replace(first=earlier.first, runs=earlier.runs + outcome.runs)
            self.others.append(outcome)

    def _continues(self, earlier: Outcome, later: Outcome) -> bool:
        """Whether two outcomes are one unbroken stretch of runs, skipped for one reason."""
        return (
            later.kind in SKIPS
            and (earlier.kind, earlier.detail) == (later.kind, later.detail)
            and earlier.last < later.first
            and not any(earlier.last < planned < later.first for planned in self.sent[::2])
        )

    def outcomes(self, name: str) -> list[Outcome]:
        pairs = zip(self.sent[::2], self.sent[1::2], strict=True)
        return [
            Outcome(name, "sent", planned, planned, 1, at) for planned, at in pairs
        ] + self.others

    def dump(self) -> str:
        others = [outcome[1:] for outcome in self.others[-KEPT_PER_ENTRY:]]
        return dumps([self.folded, self.sent[-2 * KEPT_PER_ENTRY :], others])

    @classmethod
    @reader
    def load(cls, name: str, text: str) -> "EntryHistory":
        folded, sent, others = json.loads(text)
        if len(sent) % 2 or not {int}.issuperset(map(type, sent)):
            raise ValueError("these are not pairs of instants")
        return cls(int(folded), list(sent), [Outcome.checked(name, *other) for other in others])
