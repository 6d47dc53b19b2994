"""Whether a worker is racing: starting many scheduled tasks, and only short ones.

Such a worker would spend most of its time waiting for the store, so its tasks get their permission
in advance. Longer tasks would hold that for long, and a kill would then cost their runs.
"""

from collections import deque

from anchorbeat.runs import Ending
from anchorbeat.triggers.instants import SECOND

# This many of the latest tasks count, and all must have ended within a second.
_TASKS = 50


class Pace:
    def __init__(self, short_task: int) -> None:
        self._short_task = short_task
        self._ended_at = deque([-SECOND] * _TASKS, _TASKS)
        self._lengths = deque[int](maxlen=_TASKS)

    def note(self, ending: Ending, uptime: int) -> None:
        if ending.started_at is not None:
            self._ended_at.append(uptime)
            self._lengths.append(ending.at - ending.started_at)

    def tasks_in(self, span: int, uptime: int) -> int:
        """Return how many tasks end in a span of time, at the present rate."""
        return _TASKS * span // max(uptime - self._ended_at[0], 1)

    def is_racing(self, uptime: int) -> bool:
        is_busy = uptime - self._ended_at[0] < SECOND
        return is_busy and sum(self._lengths) < _TASKS * self._short_task
