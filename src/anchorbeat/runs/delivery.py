"""One scheduled message in a worker's hands."""

from dataclasses import dataclass, field
from itertools import count
from typing import Literal, NamedTuple

from anchorbeat.model.header import Header
from anchorbeat.model.record import StepState

# start      the record says that this worker has it
# untracked  start it, although this store is not the one that has its record
# copy       drop it: another message has started this run, or the run has been cancelled
# overlap    drop it: it is recorded as skipped, since the run before it has not finished
# covered    drop it: it is recorded as skipped, since a success has covered its time
# wait       keep it, and ask again later
Verdict = Literal["start", "untracked", "copy", "overlap", "covered", "wait"]

_numbers = count(1)


class Ending(NamedTuple):
    """What became of a delivery. "queued" means that the broker has the same message again."""

    state: StepState
    at: int
    error: str = ""
    started_at: int | None = None
    # After "retrying": when the next attempt is due.
    eta: int | None = None
    # Whether the later steps of its canvas will be sent.
    continues: bool = True
    # After "failed": whether its message is left unacknowledged, for the broker to bring back.
    may_return: bool = False
    # The numbers of the steps that it has added to its run with `add_to_chord()`.
    added: tuple[int, ...] = ()


@dataclass(slots=True, eq=False)
class Delivery:
    header: Header
    task: str
    task_id: str
    queue: str = ""
    retries: int = 0
    acks_late: bool = False
    # The broker's name for the message, which kombu calls its delivery tag.
    tag: str = field(default="", kw_only=True)
    # Unique in its worker.
    id: str = field(default_factory=lambda: f"{next(_numbers):x}")

    @property
    def attempt(self) -> int:
        return self.header.attempt + self.retries

    @property
    def begins_run(self) -> bool:
        """Whether nothing of the run can have been executed yet, so that it may be skipped."""
        return not self.attempt and self.header.steps == 1 and not self.header.later
