"""An entry: a name, a trigger and a task, with the policy that says how to treat its runs."""

from abc import abstractmethod
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field, replace
from datetime import tzinfo
from functools import lru_cache
from hashlib import blake2b
from typing import Any, Final, Literal

from anchorbeat.model.canvas import tasks
from anchorbeat.model.run import Run
from anchorbeat.triggers.base import Trigger
from anchorbeat.triggers.instants import MINUTE, SECOND

CatchUp = Literal["all", "latest", "none"]
Overlap = Literal["allow", "skip", "wait", "replace"]

DEFAULT_SCHEDULE = "default"
# The entry that Celery itself adds, to delete old results.
BACKEND_CLEANUP = "celery.backend_cleanup"
# In characters. At four bytes each, they fit a store's keys and table names.
LONGEST_NAME = 500
LONGEST_SCHEDULE_NAME = 40


@dataclass(frozen=True, slots=True)
class Policy:
    """The values of an entry's keywords, which `declare/keywords.py` lists and checks.

    A stored entry keeps the fields that differ from their defaults. Durations are in microseconds.
    """

    # None if the entry names none. Then `anchorbeat_catch_up` applies, or else "all".
    catch_up: CatchUp | None = None
    catch_up_limit: int = 1000
    grace: int = MINUTE
    jitter: int = 0
    overlap: Overlap = "allow"
    when: Callable[[Run], object] | None = None
    for_each: Callable[[Run], Iterable[tuple[Any, Any]]] | None = None
    schedule: str = DEFAULT_SCHEDULE
    # Under "latest", a missed run later than this is not sent (beat_cron_starting_deadline).
    starting_deadline: int | None = None
    # A run that has not succeeded this long after its planned time is overdue.
    deadline: int | None = None
    pause_after: int | None = None
    renamed_from: str | None = None
    immediately: bool = False
    # Each run covers everything since the last success.
    incremental: bool = False
    description: str = ""
    # These two are no keywords. They are the id of the django-celery-beat row that the entry
    # mirrors, and the reason if that row cannot run.
    periodic_task_id: int | None = None
    problem: str = ""

    def __post_init__(self) -> None:
        # Two incremental runs at once would both start from the same last success.
        if self.incremental and self.overlap != "skip":
            object.__setattr__(self, "overlap", "wait")


USUAL_POLICY = Policy()


class Polled(Trigger):
    """A Celery schedule that cannot be foretold, only asked whether it is due now."""

    __slots__ = ()

    @abstractmethod
    def is_due(self, last_run: int) -> tuple[bool, float]:
        """Return whether a run is due, and the seconds until it is worth asking again."""

    def after(self, instant: int) -> None:
        return None

    def count(self, after: int, until: int) -> int:
        return 0


@dataclass(frozen=True, slots=True)
class WrappedTrigger(Trigger):
    """A base for a trigger that finds its runs in its own way, and is otherwise like another."""

    inner: Trigger

    @property
    def zone(self) -> tzinfo:
        return self.inner.zone

    @property
    def fingerprint(self) -> str:
        return self.inner.fingerprint

    def describe(self) -> str:
        return self.inner.describe()

    def outline(self) -> dict[str, Any]:
        return self.inner.outline()


@dataclass(slots=True, weakref_slot=True, eq=False)
class Entry:
    """It never changes. `Final` says so at no cost, where `frozen` would slow down loading."""

    name: Final[str]
    trigger: Final[Trigger]
    task: Final[str]
    args: Final[tuple[Any, ...]]
    kwargs: Final[Mapping[str, Any]]
    options: Final[Mapping[str, Any]]
    policy: Final[Policy]
    # A chain, group or chord, as a Celery signature or its plain data. `task` then only labels it.
    canvas: Final[Mapping[str, Any] | None] = None
    # When a stored entry was added, or last given another trigger.
    since: Final[int] = 0
    # Added at run time, rather than declared in code.
    stored: Final[bool] = False
    # The triggers that a stored entry had before, each with its `since`. None if unreadable.
    earlier: Final[tuple[tuple[Trigger | None, int], ...]] = ()
    # The `expires` of its task, which Celery applies unless the options have their own.
    task_expires: Final[Any] = None
    # Its incarnation: for a stored entry that took a name which had been in use, the first position
    # that its own runs can have, or else 0. It inherits nothing from runs with an earlier position.
    # Positions decide, and not times of sending, since those come from another machine's clock.
    born: Final[int] = 0
    # Whether a run can be sent without asking user code or looking at the run before it.
    is_plain: bool = field(init=False)

    def __post_init__(self) -> None:
        has_no_code = self.stored or not (self.has_callbacks or self.has_own_trigger)
        self.is_plain = has_no_code and self.policy.overlap == "allow"

    def evaluated(self) -> "Entry":
        """Return the entry, or a copy in which each lazy argument has become its value."""
        if not self.lazy_arguments:
            return self
        args = tuple(value() if is_lazy(value) else value for value in self.args)
        kwargs = {key: value() if is_lazy(value) else value for key, value in self.kwargs.items()}
        return replace(self, args=args, kwargs=kwargs)

    @property
    def call(self) -> str:
        """A digest of a one-off's time and tasks, by which it is recognised after its run.

        The arguments are left out, so that editing them does not send the one-off again.
        """
        steps = [step["task"] for step in tasks(self.canvas)] if self.canvas else []
        return _digest((self.trigger.fingerprint, self.task, steps))

    def was_sent_as(self, call: str) -> bool:
        """Whether a digest is this one-off's. Format 2 included the arguments, with sorted keys."""
        whole = self.trigger.fingerprint, self.task, self.args, dict(self.kwargs), self.canvas
        return call == self.call or (bool(call) and call == _digest(_sorted(whole)))

    @property
    def delay(self) -> int:
        """How long the broker may keep a message from workers, because of a `countdown`."""
        countdown = self.options.get("countdown") if self.options else None
        return round(countdown * SECOND) if isinstance(countdown, int | float) else 0

    @property
    def has_callbacks(self) -> bool:
        """Whether its messages depend on `when`, `for_each` or a lazy argument."""
        return bool(self.policy.when or self.policy.for_each or self.lazy_arguments)

    @property
    def lazy_arguments(self) -> list[Any]:
        return [value for value in (*self.args, *self.kwargs.values()) if is_lazy(value)]

    @property
    def has_own_trigger(self) -> bool:
        """Whether its times come from the user's code: a `next_after` or an `is_due`."""
        return not (self.stored or self.trigger.once or _is_data(self.trigger))

    def due(self, planned: int) -> int:
        """Return when a run is sent. Jitter stops short of the next run, so order is kept."""
        longest = self.policy.jitter
        if not longest:
            return planned
        following = self.trigger.after(planned)
        if following is not None:
            longest = min(longest, following - planned - 1)
        # A delay that looks random, and on which every process agrees.
        digest = blake2b(f"{planned}:{self.name}".encode(), digest_size=8).digest()
        return planned + int.from_bytes(digest) % (longest + 1)

    def last_due_before(self, instant: int) -> int | None:
        """Return the planned time of the last run that is sent before an instant."""
        planned = self.trigger.before(instant)
        if planned is not None and self.due(planned) >= instant:
            return self.trigger.before(planned)
        return planned

    def position_of(self, planned: int) -> int:
        """Return a run's place among the entry's runs. A late one-off's is when it was added."""
        return max(planned, self.since) if self.trigger.once else planned


def is_lazy(value: Any) -> bool:
    """Whether it is Celery's BeatLazyFunc, which is known by name since the core has no Celery."""
    return callable(value) and any(kind.__name__ == "BeatLazyFunc" for kind in type(value).__mro__)


def _sorted(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _sorted(value[key]) for key in sorted(value)}
    return type(value)(map(_sorted, value)) if type(value) in (list, tuple) else value


def _digest(value: object) -> str:
    return blake2b(repr(value).encode(errors="replace"), digest_size=8).hexdigest()


@lru_cache(maxsize=4096)
def _is_data(trigger: Trigger) -> bool:
    return bool(trigger.outline())
