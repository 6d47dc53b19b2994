"""The record of one sent run, from the moment it is queued until it has ended.

A plain task has one step. A chain, group or chord has one for each of its tasks, and each item of
a fan-out has a record of its own. A step changes state like this:

    queued, retrying   -> prefetched, running   a worker receives it
    prefetched         -> running               the pool starts it
    prefetched         -> queued                its worker gives it back, or dies
    running            -> retrying, queued      another message carries on
    running            -> succeeded, failed     the task ends
    running            -> interrupted           its worker dies
    queued, retrying   -> lost, untracked       neither a worker that reports nor the broker has it
    any unfinished     -> revoked, expired
"""

from bisect import bisect_left
from collections import Counter
from collections.abc import Iterable
from hashlib import blake2b
from operator import attrgetter
from typing import Annotated, Literal, NamedTuple

from msgspec import Meta, Struct, field

from anchorbeat.model.entry import DEFAULT_SCHEDULE
from anchorbeat.triggers.instants import DAY, MINUTE

RunState = Literal[
    "queued",
    "running",
    "retrying",
    "succeeded",
    "failed",
    "revoked",
    "expired",
    "interrupted",
    "lost",
    "untracked",
]
# "skipped": a worker skipped the run for overlap, or an earlier step kept this one from starting.
StepState = RunState | Literal["prefetched", "skipped"]
SentBy = Literal["sent", "manual", "backfill", "rerun"]

# Records are written by msgspec, which checks these types as it reads them back.
Instant = Annotated[int, Meta(gt=-(2**55), le=2**60)]

_RENAMED = "renamed"
_state_of = attrgetter("state")

UNFINISHED = frozenset({"queued", "prefetched", "running", "retrying"})
FAILURES = frozenset({"failed", "interrupted", "lost"})
# A run with several steps or items has the first of these that any of them has.
_PRECEDENCE: tuple[RunState, ...] = (
    *("running", "retrying", "queued", "failed", "interrupted"),
    *("lost", "revoked", "expired", "untracked", "succeeded"),
)


class RunKey(NamedTuple):
    """What every process calls a record."""

    name: str
    # Its place among the entry's runs: the planned instant, or when it was asked for if later.
    position: int
    # Empty for a run that the scheduler plans. A random id for each request to send by hand.
    request: str = ""
    # Tells apart the messages of a fan-out or a backfill.
    part: str = ""

    def overtakes(self, other: "RunKey", now: int) -> bool:
        """Whether it is the later run. One from the future was sent under a wrong clock."""
        return other.position < self.position <= now + MINUTE


def part_of(key: str | None) -> str:
    """Return a short stand-in for a fan-out key, which may be long."""
    return "" if key is None else blake2b(key.encode(), digest_size=10).hexdigest()


def overall(states: Iterable[str]) -> RunState | None:
    """Return the state of a whole, or None if all its parts were skipped."""
    present = set(states)
    if "prefetched" in present:
        present.add("queued")
    return next(filter(present.__contains__, _PRECEDENCE), None)


class Step(Struct, omit_defaults=True):
    state: StepState = "queued"
    # The worker that has or had it, and that worker's id for its delivery of the message.
    worker: str = ""
    delivery: str = ""
    # Differs between the sendings of a message, and not between its redeliveries or retries.
    token: str = ""
    # Rises with each retry and each `replace()`.
    attempt: int = 0
    error: str = ""
    # Kept only in a canvas, to show its steps.
    task: str = ""
    task_id: str = ""

    @property
    def was_never_received(self) -> bool:
        return not self.token

    @property
    def may_return(self) -> bool:
        """Whether it has failed, and its worker has left the message to the broker."""
        return self.state == "failed" and bool(self.token) and not self.delivery

    @property
    def is_held(self) -> bool:
        return self.state in ("prefetched", "running")


class RunRecord(Struct, omit_defaults=True):
    sent_at: Instant
    schedule: str = DEFAULT_SCHEDULE
    kind: SentBy = "sent"
    # Given only where they cannot be derived from the record's key.
    planned: Instant | None = None
    task_id: str | None = None
    # The fan-out key.
    item: str | None = None
    # Empty until a worker has had the run.
    steps: dict[int, Step] = field(default_factory=dict)
    started_at: Instant | None = None
    finished_at: Instant | None = None
    # Where its next message waits, if that is known, and when a worker should get to it.
    queue: str = ""
    expected_at: Instant = 0
    # Whether it is known not to have started and to be in no queue, and how often that happened.
    needs_resend: bool = False
    resends: int = 0
    is_cancelled: bool = False
    # The state that history has, if the run was given up and has since turned up again.
    recorded_as: RunState | None = None

    @classmethod
    def stand_in(cls, sent_at: int, schedule: str, now: int) -> "RunRecord":
        """Return a record that only turns copies away, as the run has one under an earlier name."""
        return cls(sent_at, schedule, steps={0: Step("skipped", token=_RENAMED)}, finished_at=now)

    @property
    def is_stand_in(self) -> bool:
        return 0 in self.steps and self.steps[0].token == _RENAMED

    @property
    def state(self) -> RunState | None:
        state = overall(map(_state_of, self.steps.values())) if self.steps else "queued"
        is_between_steps = state == "queued" and len(self.steps) > 1 and self.started_at
        return "running" if is_between_steps else state

    @property
    def is_finished(self) -> bool:
        return self.finished_at is not None

    @property
    def was_given_up(self) -> bool:
        """Whether a message of it may still turn up, although it has been given an end."""
        return not self.counts.keys().isdisjoint(("lost", "untracked", "interrupted"))

    @property
    def can_resend(self) -> bool:
        """Whether sending the run afresh is right: nothing of it has started."""
        return not any(step.state != "queued" or step.attempt for step in self.steps.values())

    @property
    def holder(self) -> str:
        """A worker that has one of its steps, if any does."""
        for step in self.steps.values():
            if step.is_held:
                return step.worker
        return ""

    @property
    def counts(self) -> Counter[str]:
        return Counter(map(_state_of, self.steps.values()))

    def end(
        self, number: int, state: StepState, now: int, error: str = "", later: Iterable[int] = ()
    ) -> None:
        """End a step, and the `later` ones that now cannot start."""
        step = self.steps.setdefault(number, Step())
        step.state, step.error = state, error
        for other in later:
            if (waiting := self.steps.get(other)) and waiting.state in ("queued", "retrying"):
                waiting.state = "skipped"
        self.update_finished(now)

    def end_unheld(self, state: StepState, now: int, error: str = "") -> None:
        """End every step that is waiting for a worker."""
        for number, step in list(self.steps.items()) or [(0, Step())]:
            if step.state in ("queued", "retrying"):
                self.end(number, state, now, error)

    def reopen(self, later: Iterable[int]) -> None:
        """Expect steps again that were given up with an earlier one, which has now turned up."""
        for number in later:
            step = self.steps.get(number)
            if step and step.was_never_received and step.state in ("skipped", "lost", "untracked"):
                step.state, step.error = "queued", ""

    def cancel(self, now: int, why: str) -> None:
        """Revoke what has not started. The workers stop the rest when they see the mark."""
        self.is_cancelled = True
        for number, step in list(self.steps.items()):
            if step.state == "prefetched":
                self.end(number, "revoked", now, why)
        self.end_unheld("revoked", now, why)

    def abandon(self, worker: str, now: int) -> None:
        """Take back the steps of a worker that has died."""
        for step in self.steps.values():
            if step.worker == worker and step.state == "prefetched":
                step.state, step.delivery = "queued", ""
            elif step.worker == worker and step.state == "running":
                step.state, step.error = "interrupted", "Its worker stopped answering"
        if "interrupted" in self.counts and not self.holder:
            # The other steps may have needed that one. Any whose message still comes is reopened.
            for step in self.steps.values():
                if step.state in ("queued", "retrying"):
                    step.state = "skipped" if step.was_never_received else "lost"
        self.needs_resend, self.expected_at = self.can_resend, now
        self.update_finished(now)

    def update_finished(self, now: int) -> None:
        is_over = self.steps and UNFINISHED.isdisjoint(map(_state_of, self.steps.values()))
        self.finished_at = now if is_over else None


# How many planned times of successes are kept. Runs that finish out of order need a few.
_KEPT_SUCCESSES = 8
# A fan-out key is remembered for this long after its next few runs would have come.
_KEY_MEMORY = 35 * DAY


class Latest(Struct, array_like=True):
    """What a starting run needs to know of the earlier runs of its entry, or of its fan-out key."""

    # Planned instants, in order.
    successes: list[Instant] = field(default_factory=list)
    # Under overlap control, the last run that a worker took. No other starts until it has ended.
    taken: RunKey | None = None
    # Under overlap control, the last run that was sent. No other is sent until it has ended.
    sent: RunKey | None = None
    # When a fan-out key is forgotten unless it runs again.
    expires_at: Instant | None = None

    def success_before(self, planned: int) -> int | None:
        earlier = bisect_left(self.successes, planned)
        return self.successes[earlier - 1] if earlier else None

    def keep_key(self, now: int, period: int = 0) -> None:
        """Put off the time when a fan-out key is forgotten."""
        self.expires_at = max(now + 3 * period + _KEY_MEMORY, self.expires_at or 0)

    def add_success(self, planned: int) -> None:
        self.successes = sorted({*self.successes, planned})[-_KEPT_SUCCESSES:]
