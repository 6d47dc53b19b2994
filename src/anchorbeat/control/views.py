"""What `Schedule` answers with: frozen values, with aware datetimes and a JSON form."""

import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, fields
from datetime import date, datetime
from typing import Any, Literal

from anchorbeat.control.formatting import counted
from anchorbeat.declare.recurrence import Recurrence
from anchorbeat.model.health import Health as Health
from anchorbeat.model.masking import MASKS, with_masked_signatures, without_passwords
from anchorbeat.model.outcome import SKIPS, Kind
from anchorbeat.model.record import RunState

# "expired" is a one-off whose time is so long past that it may have run and been forgotten.
Effect = Literal["added", "updated", "unchanged", "expired", "removed"]
# "finishing": no run is left to send, and one that was sent has not ended.
State = Literal["active", "paused", "held", "finishing", "finished", "broken"]


@dataclass(frozen=True)
class View:
    def to_json(self) -> dict[str, Any]:
        """Return plain data to show.

        Times are ISO 8601. Passwords in URLs are masked, and arguments that Celery masks are null.
        """
        hidden = {key: None for key, mask in MASKS.items() if getattr(self, mask, None) is not None}
        return {each.name: _plain(getattr(self, each.name)) for each in fields(self)} | hidden


@dataclass(frozen=True)
class PartView(View):
    """A step of a canvas, by its task's name, or an item of a fan-out, by its key."""

    label: str
    state: str
    task_id: str | None
    error: str | None


@dataclass(frozen=True)
class RetryView(View):
    """An attempt of a task, counted from 1, that failed and was retried."""

    attempt: int
    finished_at: datetime
    error: str


@dataclass(frozen=True)
class OutcomeView(View):
    """What became of `runs` runs of an entry, planned from `first` to `last`."""

    name: str
    kind: Kind
    first: datetime
    last: datetime
    runs: int
    # When they were sent or skipped.
    at: datetime
    detail: str
    # The kind and the detail, in words.
    summary: str
    task_id: str | None
    # `state` in Celery's terms, such as "SUCCESS", and `error` again.
    task_state: str | None = None
    task_error: str | None = None
    # The rest is for runs that were sent.
    state: RunState | None = None
    started_at: datetime | None = None
    finished_at: datetime | None = None
    worker: str | None = None
    error: str | None = None
    # For a canvas or a fan-out: its parts by state, and a few, failures before others.
    counts: Mapping[str, int] = field(default_factory=dict)
    parts: tuple[PartView, ...] = ()
    # For a plain task: the last five attempts before this one, oldest first.
    retries: tuple[RetryView, ...] = ()

    @property
    def is_skip(self) -> bool:
        return self.kind in SKIPS and self.runs > 0

    @property
    def seconds(self) -> float | None:
        """How long it took. The clock may have stepped back meanwhile."""
        began, ended = self.started_at, self.finished_at
        return max(ended.timestamp() - began.timestamp(), 0) if began and ended else None


@dataclass(frozen=True)
class StopView(View):
    """What a pause and a hold have in common: when it began and ends, why, and who gave it."""

    at: datetime
    note: str
    until: datetime | None = None
    by: str = ""


class PauseView(StopView):
    """Runs are skipped while it lasts."""


@dataclass(frozen=True, kw_only=True)
class HoldView(StopView):
    """Runs stay owed while it lasts."""

    prefix: str
    # Set for a hold on exactly one entry. `prefix` is then that name too.
    name: str | None = None


@dataclass(frozen=True)
class Cancelled(View):
    """What `cancel` has done, or in a dry run would do. It is false if there was nothing."""

    name: str
    # Runs that were due and not yet sent, and runs that were sent and had not started.
    owed: int
    queued: int
    # Running ones that their workers are told to terminate.
    running: int
    # Running ones on a pool that cannot terminate a task, such as threads. They run to their end.
    unstoppable: int
    dry_run: bool = False

    def __bool__(self) -> bool:
        return bool(self.owed or self.sent)

    @property
    def sent(self) -> int:
        return self.queued + self.running + self.unstoppable

    @property
    def summary(self) -> str:
        will = "would" if self.dry_run else "will"
        fates = (
            (self.owed, "owed run", f"{will} not be sent"),
            (self.queued, "queued run", f"{will} not start"),
            (self.running, "running task", f"{will} be terminated"),
            (self.unstoppable, "running task", f"{will} go on, as the pool cannot terminate tasks"),
        )
        told = " ".join(f"{counted(n, what)} {fate}." for n, what, fate in fates if n)
        return told or f"There is nothing to cancel: {self.name!r} has no owed or unfinished run."


@dataclass(frozen=True)
class GapView(View):
    """`runs` runs in a row, planned from `first` to `last`, that have not succeeded."""

    first: datetime
    last: datetime
    runs: int
    # The state that they ended in, such as "failed", or the kind of their skip, such as "paused".
    reason: str
    # The fan-out key that lacks them. None if the entry as a whole does.
    key: str | None
    # The newest run's error, or what history says of the skip. Only the newest gaps keep theirs.
    detail: str
    # Of a pause.
    note: str
    by: str
    # Whether `repair` sends them.
    repairable: bool


@dataclass(frozen=True)
class Gaps(View):
    """What an entry has not done. It can be iterated, and is false if it has no gaps."""

    name: str
    # From this planned time on, every run that has ended and is not listed has succeeded.
    # None if no run has ended yet.
    complete_since: datetime | None
    # Oldest first.
    stretches: tuple[GapView, ...]
    # The runs in them all, and how many of those `repair` would send. Each key counts by itself.
    runs: int
    repairable: int

    def __iter__(self) -> Iterator[GapView]:
        return iter(self.stretches)

    def __len__(self) -> int:
        return len(self.stretches)


@dataclass(frozen=True)
class FailureView(View):
    """Why an entry is failing."""

    # The planned times of the first and of the newest run that went wrong since the last success.
    since: datetime
    scheduled_at: datetime
    # The rest is of the newest: its reason as in a gap, and its fan-out key or its canvas's task.
    reason: str
    key: str | None
    step: str | None
    error: str


@dataclass(frozen=True)
class EntryView(View):
    name: str
    # Only a "stored" entry can be edited through anchorbeat.
    source: Literal["code", "stored", "django-celery-beat"]
    state: State
    # What follows is empty where a stored row cannot be read.
    task: str = ""
    # The tasks of a chain, group or chord.
    steps: tuple[str, ...] = ()
    trigger: str = ""
    zone: str = ""
    schedule: str = ""
    # The real values, which may be secret. To show them, use `shown_args` and `shown_kwargs`.
    args: tuple[Any, ...] = field(default=(), repr=False)
    kwargs: Mapping[str, Any] = field(default_factory=dict, repr=False)
    options: Mapping[str, Any] = field(default_factory=dict)
    # The keywords that differ from their defaults. Durations are in seconds.
    keywords: Mapping[str, Any] = field(default_factory=dict)
    # In the past for a one-off that is still owed. None while paused, or if it cannot be foretold.
    next_run: datetime | None = None
    pause: PauseView | None = None
    last: OutcomeView | None = None
    # Why the state is "broken".
    problem: str | None = None
    health: Health = "unknown"
    # Failed runs in a row, and the planned time of the newest run that succeeded.
    failures: int = 0
    last_success_at: datetime | None = None
    hold: HoldView | None = None
    # The latest outcomes, newest first.
    recent: tuple[OutcomeView, ...] = ()
    # The trigger with its keywords and arguments, for `add`. None if it is the user's own code.
    recurrence: Recurrence | None = field(default=None, repr=False)
    # Changes whenever a stored entry's definition does. None for an entry in the code.
    version: str | None = None
    description: str = ""
    # The primary key of the `PeriodicTask` that it mirrors, if its source is django-celery-beat.
    periodic_task_id: int | None = None
    # Set while the entry is failing, also if it is overdue as well.
    failure: FailureView | None = None
    # While a fan-out is overdue: a key that keeps it so, if that is known.
    overdue_key: str | None = None
    # What Celery shows in place of the arguments, if an option or a route masks them.
    argsrepr: str | None = None
    kwargsrepr: str | None = None

    @property
    def shown_args(self) -> str:
        return self._shown("args")

    @property
    def shown_kwargs(self) -> str:
        return self._shown("kwargs")

    def _shown(self, part: str) -> str:
        """Return the arguments as Celery would show them, or "" if there are none."""
        value, mask = getattr(self, part), getattr(self, MASKS[part])
        text = repr(with_masked_signatures(value)) if mask is None else mask
        return without_passwords(text) if value else ""


@dataclass(frozen=True)
class Page(View):
    """Some of the entries that pass a filter, in name order."""

    entries: tuple[EntryView, ...]
    # On all pages. When filtering by health or state, counting stops at 1,000.
    total: int
    is_total_exact: bool
    has_previous: bool
    has_next: bool


@dataclass(frozen=True)
class Explanation(View):
    name: str
    # None once the entry is gone, and only its history is left.
    entry: EntryView | None
    # Sentences on the latest run, and on whatever keeps the entry from running.
    findings: tuple[str, ...]
    next_runs: tuple[datetime, ...]
    history: tuple[OutcomeView, ...]


@dataclass(frozen=True)
class ComingRun(View):
    planned: datetime
    name: str
    task: str


@dataclass(frozen=True)
class Slot(View):
    """The runs planned from `start` to just before `end`."""

    start: datetime
    end: datetime
    runs: int


@dataclass(frozen=True)
class Forecast(View):
    runs: int
    # The first of the fullest slots, or None if no run is planned.
    busiest: Slot | None
    # Quarters of the clock's hour. The first and the last are cut, to make exactly 24 hours.
    slots: tuple[Slot, ...]
    # Whether the figures come from a sample of the entries.
    is_estimate: bool


@dataclass(frozen=True)
class SlotEntry(ComingRun):
    """An entry's first run in a slot, and how many runs it has there."""

    runs: int


@dataclass(frozen=True)
class SlotEntries(View):
    runs: tuple[SlotEntry, ...]
    # False if the slot has, or may have, more entries.
    is_complete: bool


@dataclass(frozen=True)
class Counts(View):
    declared: int
    stored: int
    paused: int
    held: int
    # An entry may be both.
    failing: int
    overdue: int


@dataclass(frozen=True)
class Backfill(View):
    name: str
    # Runs in the range, or for `repair` in its gaps, and the earliest and latest of them.
    runs: int
    first: datetime | None
    last: datetime | None
    # Runs that were sent. A dry run does not call `when`, so it counts the runs that would be sent
    # if `when` said yes to all of them.
    sent: int = 0
    # Runs that `when` said no to.
    vetoed: int = 0
    # Runs that were left out, as the scheduler or another call had sent them.
    already_sent: int = 0
    # Runs that only some fan-out keys lack, of which `for_each` no longer yields any.
    not_yielded: int = 0


@dataclass(frozen=True)
class Imported(View):
    added: int
    updated: int
    unchanged: int
    paused: int
    warnings: tuple[str, ...]
    removed: int = 0
    expired: int = 0


@dataclass(frozen=True)
class ReplicaView(View):
    name: str
    troubles: tuple[str, ...]
    # Its broker's addresses, without credentials.
    broker: tuple[str, ...] = ()


@dataclass(frozen=True)
class ScheduleStatus(View):
    name: str
    leader: ReplicaView | None
    standbys: tuple[ReplicaView, ...]
    # How far the schedule has got, and the seconds that it is behind. None before its first pass.
    reached: datetime | None
    lag: float | None
    # The backlog: entries that are catching up apart from the rest, and what they owe.
    entries_behind: int
    runs_owed: int


@dataclass(frozen=True)
class QueueView(View):
    # Empty if the queue of these runs is not known.
    name: str
    runs: int
    oldest_seconds: float


@dataclass(frozen=True)
class Status(View):
    healthy: bool
    problems: tuple[str, ...]
    namespace: str
    store: str
    schedules: tuple[ScheduleStatus, ...]
    # How many entries are, and the first of their names.
    failing: int
    failing_names: tuple[str, ...]
    overdue: int
    overdue_names: tuple[str, ...]
    # Workers that give scheduled runs back, because they cannot use the store.
    cut_off_workers: tuple[str, ...]
    holds: tuple[HoldView, ...]
    pauses_without_entry: Mapping[str, PauseView]
    # Runs that have been sent and have not ended, and how long the oldest queued one has waited.
    queued: int
    running: int
    retrying: int
    oldest_queued_seconds: float
    # How long ago the oldest of the others started.
    oldest_running_seconds: float
    oldest_retrying_seconds: float
    # Queues in which runs are due, and which no worker serves.
    unserved_queues: tuple[QueueView, ...]


def _plain(value: Any) -> Any:
    if isinstance(value, str):
        return without_passwords(value)
    if isinstance(value, int | None) or (isinstance(value, float) and math.isfinite(value)):
        return value
    if isinstance(value, View):
        return value.to_json()
    if isinstance(value, Recurrence):
        return _plain(value.rule.to_json())  # Its keywords and arguments are fields of their own.
    if isinstance(value, date):
        return value.isoformat()
    if isinstance(value, Mapping):
        return {str(key): _plain(item) for key, item in with_masked_signatures(value).items()}
    if isinstance(value, list | tuple):
        return [_plain(item) for item in value]
    return without_passwords(repr(value))
