"""A run: one entry at one planned instant, and the task id that it is sent under."""

from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from datetime import datetime
from hashlib import sha1
from uuid import UUID

from anchorbeat.errors import InvalidSchedule
from anchorbeat.triggers.base import Trigger
from anchorbeat.triggers.instants import optional_datetime, to_datetime

_ID_SPACE = UUID("6f1d7c0e-3b52-4c8a-9a47-5e2b8d90c1f3").bytes
_VARIANT = {digit: "89ab"[int(digit, 16) % 4] for digit in "0123456789abcdef"}


@dataclass(frozen=True, slots=True)
class Run:
    """What `current_run()`, `when` and `for_each` see. Times are in the trigger's zone."""

    name: str
    scheduled_at: datetime
    # The neighbouring planned runs, whether or not they were sent.
    previous_at: datetime | None
    next_at: datetime | None
    # The item's key, in a task sent by `for_each`.
    key: str | None = None
    # In a task: the planned time of the newest earlier run that had succeeded when it started.
    last_success_at: datetime | None = None

    @classmethod
    def of(
        cls,
        name: str,
        trigger: Trigger,
        planned: int,
        key: str | None = None,
        previous: int | None = None,
    ) -> "Run":
        def neighbour(ask: Callable[[int], int | None]) -> datetime | None:
            # A user's trigger that fails at another time must not cost this run.
            with suppress(InvalidSchedule):
                return optional_datetime(ask(planned), trigger.zone)
            return None

        scheduled_at = to_datetime(planned, trigger.zone)
        previous_at = neighbour(trigger.before if previous is None else lambda _: previous)
        return cls(name, scheduled_at, previous_at, neighbour(trigger.after), key)


def run_id(namespace: str, name: str, planned: int, key: str | None = None) -> str:
    """Return the task id on which every process agrees.

    The named schedule is left out, so that an entry that moves between two is not run by both.
    """
    # Lengths keep the parts apart, whatever characters they hold.
    text = f"{len(namespace)}:{namespace}{len(name)}:{name}{planned}"
    return derived_id(text if key is None else f"{text}:{key}")


def derived_id(text: str) -> str:
    """Return `str(uuid5(...))`, in a third of its time."""
    h = sha1(_ID_SPACE + text.encode(), usedforsecurity=False).hexdigest()
    return f"{h[:8]}-{h[8:12]}-5{h[13:16]}-{_VARIANT[h[16]]}{h[17:20]}-{h[20:32]}"
