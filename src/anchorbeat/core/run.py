"""A run: one entry at one planned instant."""

from dataclasses import dataclass
from datetime import datetime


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
