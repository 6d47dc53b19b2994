"""The record of one sent run, from the moment it is queued until it has ended.

A plain task has one step. A chain, group or chord has one for each of its tasks, and each item of
a fan-out has a record of its own. Only steps have a stored state, and the run's follows from them.
A step's state changes in one place, `Step.move`, which allows only what `TRANSITIONS` lists.
"""

from collections import Counter
from collections.abc import Iterable, Set
from hashlib import blake2b
from operator import attrgetter
from sys import intern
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
# The end of the request of a run that `backfill(again=True)` repeats on purpose.
AGAIN = "!"
_state_of = attrgetter("_state")

# A waiting step's message is in the broker, or has yet to be sent. A worker has a held step's.
_WAITING = frozenset({"queued", "retrying"})
_HELD = frozenset({"prefetched", "running"})
# These endings may be undone, since they only say that nothing more was heard of the step.
_GIVEN_UP = frozenset({"lost", "untracked", "interrupted"})
UNFINISHED = _WAITING | _HELD
FAILURES = frozenset({"failed", "interrupted", "lost"})
# A run with several steps or items has the first of these that any of them has.
_PRECEDENCE: tuple[RunState, ...] = (
    *("running", "retrying", "queued", "failed", "interrupted"),
    *("lost", "revoked", "expired", "untracked", "succeeded"),
)

Event = Literal[
    "take", "report", "replace", "block", "reopen", "cancel", "give up", "take back", "restart"
]
# For each event: the states that a step may be in, and the states that it may then have.
# No event leaves "succeeded", "revoked" or "expired", so those are final.
TRANSITIONS: dict[Event, tuple[Set[str], Set[str]]] = {
    # A worker has received the step's message, or is about to start its task. It may find that
    # overlap control skips the run, or that the run has been cancelled. A failed step is taken
    # again only if its worker left the message to the broker.
    "take": (UNFINISHED | _GIVEN_UP | {"failed", "skipped"}, _HELD | {"skipped", "revoked"}),
    # The worker says what became of the message. A worker that was wrongly taken for dead finds
    # its step interrupted, or queued for a restart, and its report still counts.
    "report": (
        _HELD | {"interrupted", "queued"},
        _WAITING | {"succeeded", "failed", "revoked", "expired", "interrupted", "untracked"},
    ),
    # A task that was sent by the step's `replace()` has arrived before the step's own report.
    "replace": (_HELD, {"retrying"}),
    # A step that it needs has ended without success, so Celery will not send it.
    "block": (_WAITING, {"skipped"}),
    # A step that it needs had been given up, and has turned up after all.
    "reopen": ({"skipped", "lost", "untracked"}, _WAITING),
    # A person, or a newer run under overlap="replace", has cancelled the run before the step began.
    "cancel": (_WAITING | {"prefetched"}, {"revoked"}),
    # Neither the broker nor a worker that reports has its message, and none will be sent again.
    "give up": (_WAITING, _GIVEN_UP),
    # Its worker has died, or lives and no longer has the message.
    "take back": (_HELD, {"queued", "interrupted", "untracked"}),
    # Its process has ended while it ran, and `acks_late` says that the task is safe to repeat.
    "restart": ({"interrupted"}, {"queued"}),
}

# A task that kills its worker, as by using up the memory, must not take down one after another.
MOST_DEATHS = 3
# A task may retry for ever, and its record must stay small.
_KEPT_RETRIES = 5
# What Celery's remote control says of a worker that has fallen silent on the store. It is
# "unknown" if the app or its broker has no remote control.
Presence = Literal["answers", "dead", "unknown"]
# The end of a message that nobody has. It is "untracked" if a worker that does not report may.
Missing = Literal["lost", "untracked"]


class RunKey(NamedTuple):
    """What every process calls a record."""

    name: str
    # Its place among the entry's runs: the planned instant, or when it was asked for if later.
    position: int
    # Empty for a run that the scheduler plans. A random id for each run that is sent by hand.
    request: str = ""
    # Tells apart the messages of a fan-out.
    part: str = ""

    def item_part(self, record: "RunRecord") -> str:
        """Return the part of its fan-out key. An earlier release gave a backfill other parts."""
        return part_of(record.item) if self.request else self.part

    def overtakes(self, other: "RunKey", now: int) -> bool:
        """Whether it is the later run. One from the future was sent under a wrong clock."""
        return other.position < self.position <= now + MINUTE


def part_of(key: str | None) -> str:
    """Return a short stand-in for a fan-out key, which may be long."""
    if key is None:
        return ""
    # `note_key` also passes an outcome's detail through here, which may quote text that a user
    # typed. Text from a Latin-1 terminal can hold lone surrogates, which plain UTF-8 refuses.
    return blake2b(key.encode(errors="surrogatepass"), digest_size=10).hexdigest()


def overall(states: Iterable[str]) -> RunState | None:
    """Return the state of a whole, or None if all its parts were skipped."""
    present = set(states)
    if "prefetched" in present:
        present.add("queued")
    return next(filter(present.__contains__, _PRECEDENCE), None)


class Step(Struct, omit_defaults=True):
    _state: StepState = field(default="queued", name="state")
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
    # The numbers of the steps that Celery sends only once this one has succeeded. They come from
    # the message, and are cleared by that success.
    later: tuple[int, ...] = ()
    acks_late: bool = False
    # The broker's name for the message, where beat may have to ask the broker to put it back: under
    # `acks_late`, and once a worker has let go of it.
    tag: str = ""
    # How often the process that had it has died.
    deaths: int = 0

    @property
    def state(self) -> StepState:
        return self._state

    @property
    def is_held(self) -> bool:
        return self._state in _HELD

    @property
    def may_return(self) -> bool:
        """Whether it has failed, and its worker has left the message to the broker."""
        return self._state == "failed" and bool(self.token) and not self.delivery

    @property
    def awaits_restart(self) -> bool:
        """Whether it is queued although it has begun, since the process that ran it has died."""
        return self._state == "queued" and self.deaths > 0

    def move(self, event: Event, state: StepState, error: str = "") -> None:
        """Change its state. A ValueError from here is a fault in the caller."""
        sources, targets = TRANSITIONS[event]
        if self._state not in sources or state not in targets:
            raise ValueError(f"{event!r} cannot move a step from {self._state!r} to {state!r}")
        self.deaths += self.is_held and state == "interrupted"
        self._state, self.error = state, error


class RunRecord(Struct, omit_defaults=True):
    sent_at: Instant
    schedule: str = DEFAULT_SCHEDULE
    kind: SentBy = "sent"
    # This and `task_id` are given only where they cannot be derived from the record's key.
    planned: Instant | None = None
    # The run's `previous_at`. After an edit of the trigger nothing else can tell it, and a run that
    # is sent again or repaired must have the same period. Records of format 2 lack it.
    previous: Instant | None = None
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
    # Whether beat is to send the run again, and how often it has done so.
    needs_resend: bool = False
    resends: int = 0
    is_cancelled: bool = False
    # The state that history has, if the run was given up and has since turned up again.
    recorded_as: RunState | None = None
    # The last few attempts that ended in a retry: the number of each, when it ended, and its error.
    retries: tuple[tuple[int, Instant, str], ...] = ()

    @classmethod
    def queued(
        cls, sent_at: int, schedule: str, kind: SentBy, planned: int | None, previous: int | None
    ) -> "RunRecord":
        """Return the record of a run that has just been sent.

        A worker saves a round trip by guessing this row, so it must get the very text that the
        sender did. msgspec leaves out a default only if it is the same object, and a schedule's
        name that was read from JSON is not, unless it is interned.
        """
        return cls(sent_at, intern(schedule), kind, planned, previous)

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
        if state == "queued" and self.started_at:
            # A canvas is between two steps. A plain task has begun, and waits to start again.
            return "running" if len(self.steps) > 1 else "retrying"
        return state

    @property
    def is_finished(self) -> bool:
        return self.finished_at is not None

    @property
    def was_given_up(self) -> bool:
        """Whether a message of it may still turn up, although it has been given an end."""
        return not _GIVEN_UP.isdisjoint(self.counts)

    @property
    def can_resend(self) -> bool:
        """Whether the run's first messages are all that it lacks, so that beat can build them.

        That is so if nothing of it has begun, or if only what awaits a restart has.
        """
        return not any(step.state != "queued" or step.attempt for step in self.steps.values())

    @property
    def holders(self) -> set[str]:
        """The workers that have one of its steps."""
        return {step.worker for step in self.steps.values() if step.is_held}

    @property
    def holder(self) -> str:
        """The worker under which it is indexed, if any has one of its steps."""
        return min(self.holders, default="")

    @property
    def awaits_restart(self) -> bool:
        return any(step.awaits_restart for step in self.steps.values())

    @property
    def counts(self) -> Counter[str]:
        return Counter(map(_state_of, self.steps.values()))

    def note_retry(self, attempt: int, at: int, error: str) -> None:
        """Keep a plain task's failed attempt for history. This is safe to repeat."""
        if len(self.steps) == 1:
            self.retries = tuple(sorted({*self.retries, (attempt + 1, at, error)})[-_KEPT_RETRIES:])

    def give_up(self, state: Missing, now: int, error: str = "") -> None:
        """End every step that is waiting for a worker."""
        for step in self._steps_in(_WAITING):
            if step.awaits_restart:
                # This step began once and its process died, so it ends as "interrupted". "lost" or
                # "untracked" would hide that the task has partly run.
                step.move("give up", "interrupted", step.error)
            else:
                step.move("give up", state, error)
        self.conclude(now)

    def reopen(self, later: Iterable[int]) -> None:
        """Expect the `later` steps of one that is alive, unless `conclude` then blocks them."""
        for step in filter(None, map(self.steps.get, later)):
            if step.state == "skipped" or (step.state in _GIVEN_UP and not step.token):
                # If a worker has had the later step, its task has replaced itself.
                step.move("reopen", "retrying" if step.token else "queued")

    def cancel(self, now: int, why: str) -> None:
        """Revoke what has not started. The workers stop the rest when they see the mark."""
        self.is_cancelled = True
        for step in self._steps_in(_WAITING | {"prefetched"}):
            step.move("cancel", "revoked", why)
        self.conclude(now)

    def take_back(self, worker: str, presence: Presence, missing: Missing, now: int) -> list[str]:
        """Deal with the steps of a worker that has fallen silent on the store.

        Return the tags of the messages that the broker should deliver again at once. Those are
        retries and steps of a canvas, whose arguments only the broker knows. Any other message
        that beat cannot send again ends as `missing`.
        """
        held = [step for step in self._steps_in(_HELD) if step.worker == worker]
        for step in held:
            if step.state == "prefetched":
                # No task begins before its step is "running", so this one has not.
                step.move("take back", "queued", step.error)
                step.delivery = ""
            elif not (step.acks_late and presence == "answers"):
                step.move("take back", "interrupted", "Its worker stopped answering")
                if presence == "dead":
                    self.restart(step)
        self.needs_resend, self.expected_at, tags = self.can_resend, now, []
        # A worker that answers gives its messages back to the broker by itself.
        for step in () if self.needs_resend or presence == "answers" else held:
            if step.state == "queued" and step.acks_late and presence == "dead":
                tags.append(step.tag)
            elif step.state == "queued":
                # The broker has had half a minute to deliver it again. Redis takes an hour.
                step.move("give up", missing, "Its worker stopped answering before it could start")
        self.conclude(now)
        return tags

    def restart(self, step: Step) -> None:
        """Queue an interrupted step again if it is safe to repeat, and still wanted."""
        if step.acks_late and step.deaths < MOST_DEATHS and not self.is_cancelled:
            step.move("restart", "queued", step.error)

    def conclude(self, now: int) -> None:
        """After steps have moved: skip those that cannot start now, and end the run if it is over.

        This looks at all the steps each time, so the order in which reports arrive does not matter.
        """
        for step in self.steps.values():
            for number in () if step.state in UNFINISHED else step.later:
                if (blocked := self.steps.get(number)) and blocked.state in _WAITING:
                    blocked.move("block", "skipped")
        is_over = UNFINISHED.isdisjoint(map(_state_of, self.steps.values()))
        self.finished_at = now if is_over else None

    def _steps_in(self, states: Set[str]) -> list[Step]:
        self.steps = self.steps or {0: Step()}  # The sender lists none, to keep its row short.
        return [step for step in self.steps.values() if step.state in states]


# A fan-out key is remembered for this long after its next few runs would have come.
KEY_MEMORY = 35 * DAY


class Latest(Struct, array_like=True):
    """The lock by which the runs of an entry, or of one fan-out key, take turns."""

    # Format 2 kept the planned times of the newest successes here. Only the upgrade reads them.
    successes: list[Instant] = field(default_factory=list)
    # Under overlap control, the last run that a worker took. No other starts until it has ended.
    taken: RunKey | None = None
    # Under overlap control, the last run that was sent. No other is sent until it has ended.
    sent: RunKey | None = None
    # When a fan-out key is forgotten unless it runs again.
    expires_at: Instant | None = None

    def keep_key(self, now: int, period: int = 0) -> None:
        """Put off the time when a fan-out key is forgotten."""
        self.expires_at = max(now + 3 * period + KEY_MEMORY, self.expires_at or 0)
