"""How long a worker waits for what, in microseconds."""

from typing import NamedTuple

from anchorbeat.model.members import WORKER_HEARTBEAT
from anchorbeat.triggers.instants import MINUTE, SECOND


class Timings(NamedTuple):
    heartbeat: int = WORKER_HEARTBEAT
    # How often to look for endings, and to ask again about a message that has to wait.
    poll: int = SECOND // 20
    ask_again: int = SECOND // 4
    look_for_cancels: int = SECOND
    # A store that takes longer than this to answer is slow.
    slow: int = SECOND // 2
    # How long messages are kept while the store is away, and while they wait for another run.
    # Brokers take back one that stays unacknowledged for long.
    cut_off: int = 3 * SECOND
    longest_wait: int = 10 * MINUTE
