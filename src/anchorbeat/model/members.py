"""The signs of life that beats and workers leave in the store."""

from collections.abc import Collection, Sequence
from typing import NamedTuple

from anchorbeat.triggers.instants import SECOND

WORKER_HEARTBEAT = 3 * SECOND
# A worker is suspect once it has been silent for this long.
WORKER_SILENCE = 15 * SECOND
# It is dead if it then stays silent for this long while the store is well. The second wait lets it
# report after an outage, even one that nobody else has noticed.
TIME_TO_REPORT = 10 * SECOND


class Heartbeat(NamedTuple):
    """A replica's sign of life."""

    replica: str
    # By the store's clock.
    until: int
    # The replica's own clock when it wrote this.
    clock: int
    alerts: list[str]
    # The addresses that it sends to.
    broker: tuple[str, ...] = ()
    # The default queue of its app.
    queue: str = ""
    # Set by a standby whose work the leader does not do, as it is another app. `status` fails.
    problem: str = ""


class WorkerHeartbeat(NamedTuple):
    # Celery's name for the worker, "#" and a random id, since a restarted one has the same name.
    worker: str
    # By the store's clock. 0 once the worker has shut down.
    until: int
    queues: tuple[str, ...] = ()
    # Names of other workers that have lately given runs back because they cannot use the store.
    cut_off: tuple[str, ...] = ()
    # Set by a process that has found it silent. Its next heartbeat clears this.
    suspected_at: int | None = None
    # False on a pool that cannot stop a task that is running, such as the threads pool.
    can_terminate: bool = True
    # Whether its consumer is not reading from the broker, as on a solo pool that runs a task. The
    # broker may then have sent it messages that it knows nothing of.
    is_blocked: bool = False

    @property
    def hostname(self) -> str:
        return self.worker.rpartition("#")[0]

    def is_dead(self, now: int, store_failed_at: int) -> bool:
        """`store_failed_at` is when the asker last could not use the store."""
        if self.suspected_at is None:
            return False
        has_left = self.until == 0
        return has_left or now - max(self.suspected_at, store_failed_at) >= TIME_TO_REPORT


class QueueReport(NamedTuple):
    """Says that a worker that reports has served a queue."""

    # When the newest run that it has received from there was sent, or 0.
    reached: int
    expires_at: int


class Survey(NamedTuple):
    """What the broker and the workers that answer through it say about some queues."""

    empty: frozenset[str]
    # The name of each worker that has answered, and the queues that it consumes. Two workers may
    # have the same name.
    answers: Sequence[tuple[str, Collection[str]]]
    # False without remote control, when no worker can answer.
    has_asked: bool = True
