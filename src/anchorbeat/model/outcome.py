"""What became of an entry's runs: one line of its history."""

from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any, Literal, NamedTuple, get_args

from anchorbeat.model.record import (
    FAILURES,
    UNFINISHED,
    RunKey,
    RunRecord,
    RunState,
    SentBy,
)
from anchorbeat.model.run import run_id

Reason = Literal[
    "missed",
    "limit",
    "paused",
    "overlap",
    "veto",
    "declined",
    "error",
    "edited",
    "cancelled",
    "covered",
    "absent",
]
Kind = SentBy | Reason | Literal["delayed", "removed"]
SENT = frozenset(get_args(SentBy))
SKIPS = frozenset(get_args(Reason))
# In a record, the error of a step that was skipped because a success had covered its run.
COVERED = "covered"
# The detail of a skip whose run had been sent.
BY_WORKER = "by the worker"

# How many steps or items an outcome names. Those that went wrong come first.
_KEPT_PARTS = 10


class Part(NamedTuple):
    """A step of a canvas, by its task's name, or an item of a fan-out, by its key."""

    label: str
    state: str
    task_id: str | None
    error: str


class Outcome(NamedTuple):
    """The fate of `runs` runs planned from `first` to `last`, decided at `at`.

    "delayed" says that a run is still owed, and why. It counts no run, and nor does "removed", or
    an "edited" that dropped none. A "delayed" with an `error` has lasted long enough to make the
    entry failing.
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
    # The rest is for runs that were sent.
    state: RunState | None = None
    started_at: int | None = None
    finished_at: int | None = None
    worker: str = ""
    error: str = ""
    # For a canvas or a fan-out: how many parts are in each state, and a few of them. Until it is
    # in history, the skip of some of a fan-out's items names them all.
    counts: Mapping[str, int] | None = None
    parts: tuple[Part, ...] = ()
    # As in the key of its records. For a skip, the position that its last run would have had.
    position: int = 0
    request: str = ""
    # The planned time of the run before `first`. The ledger learns from it where the period starts.
    # History keeps it only for skipped runs, so that their stretches can be joined.
    follows: int | None = None
    # For runs that a pause skipped: who paused the entry.
    by: str = ""
    # For a long skip, until it is in history: the trigger as data, which an edit may soon replace.
    rule: Mapping[str, Any] | None = None
    # As in its record. JSON gives these back as lists.
    retries: Sequence[Sequence[Any]] = ()

    @classmethod
    def of(
        cls, name: str, kind: Kind, planned: int, at: int, detail: str = "", **fields: Any
    ) -> "Outcome":
        """Return the outcome of one planned time. `fields` are any of the others."""
        runs = 0 if kind in ("delayed", "edited", "removed") else 1
        usual = cls(name, kind, planned, planned, runs, at, detail, position=planned)
        return usual._replace(**fields)

    @classmethod
    def of_record(cls, key: RunKey, record: RunRecord) -> "Outcome":
        planned, state = record.planned or key.position, record.state
        if state is None:
            at = record.finished_at or record.sent_at
            is_covered = any(step.error == COVERED for step in record.steps.values())
            kind: Kind = "covered" if is_covered else "overlap"
            return cls.of(
                *(key.name, kind, planned, at, BY_WORKER),
                task_id=record.task_id,
                position=key.position,
                request=key.request,
                follows=record.previous,
            )
        steps = list(record.steps.values())
        worst, detail = next((step for step in steps if step.state == state), None), ""
        if state == "retrying":  # The next attempt may have reached a worker already.
            worst = worst or steps[0]
            detail = f"attempt {worst.attempt + 1 + (worst.state == 'retrying')} is next"
        elif worst and worst.attempt and not key.part:
            detail = f"attempt {worst.attempt + 1}"
        parts = [Part(s.task, s.state, s.task_id, s.error) for s in steps if s.task_id]
        return cls(
            *(key.name, record.kind, planned, planned, 1, record.sent_at, detail, record.task_id),
            state,
            record.started_at,
            record.finished_at,
            worst.worker.rpartition("#")[0] if worst else "",
            worst.error if worst else "",
            record.counts if len(steps) > 1 else None,
            few(parts),
            key.position,
            key.request,
            record.previous,
            retries=record.retries,
        )

    @property
    def is_skip(self) -> bool:
        return self.kind in SKIPS and self.runs > 0

    @property
    def is_finished(self) -> bool:
        return self.state is not None and self.state not in UNFINISHED

    @property
    def first_error(self) -> str:
        return self.error or next((part.error for part in self.parts if part.error), "")

    def renamed(self, name: str, namespace: str) -> "Outcome":
        """Return it under another name, with the task id that the old name gave."""
        is_derived = self.kind == "sent" and self.counts is None and not self.task_id
        task_id = run_id(namespace, self.name, self.position) if is_derived else self.task_id
        return self._replace(name=name, task_id=task_id)

    def with_item(self, item: "Outcome", record: RunRecord) -> "Outcome":
        """Count one more item of a fan-out, given its own outcome and its record."""
        state = record.state or (COVERED if item.kind == COVERED else "skipped")
        counts = Counter(self.counts) + Counter([state]) - Counter([record.recorded_as or ""])
        label = record.item or ""
        others = [
            part for part in self.parts if (part.label, part.task_id) != (label, item.task_id)
        ]
        return self._replace(
            first=min(self.first, item.first),
            last=max(self.last, item.last),
            at=min(self.at, record.sent_at),
            started_at=min(filter(None, [self.started_at, item.started_at]), default=None),
            finished_at=max(filter(None, [self.finished_at, item.finished_at]), default=None),
            counts=counts,
            follows=item.follows,
            parts=few([*others, Part(label, state, item.task_id, item.error)]),
        )


def few(parts: list[Part]) -> tuple[Part, ...]:
    """Return the parts that an outcome names."""
    if len(parts) > _KEPT_PARTS:
        parts = sorted(parts, key=lambda p: (p.state not in FAILURES, p.state == "succeeded"))
    return tuple(parts[:_KEPT_PARTS])
