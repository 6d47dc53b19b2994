"""Asking a trigger that is the user's own code, which may be slow, away from the loop."""

from collections.abc import Iterator

from anchorbeat.engine.context import Context
from anchorbeat.model import catch_up
from anchorbeat.model.catch_up import Plan
from anchorbeat.model.entry import Entry, Polled
from anchorbeat.model.outcome import Outcome
from anchorbeat.model.records import Pause
from anchorbeat.triggers.instants import DAY, SECOND

_SHORTEST_WAIT = SECOND // 100
_LONGEST_WAIT = 36_500 * DAY


class Question:
    """What is due of an entry whose runs are dealt with up to `after`?"""

    def __init__(
        self, context: Context, entry: Entry, after: int, now: int, pause: Pause | None, most: int
    ) -> None:
        self._entry, self._after, self._clock = entry, after, context.clock
        self.pause = pause
        # The uptime of asking, or None once a long silence has been reported.
        self.heard_at: int | None = context.clock.uptime()
        trigger = entry.trigger
        # Triggers of one class share threads.
        kind = trigger.describe() if isinstance(trigger, Polled) else trigger.fingerprint
        self._answers = context.offload(self._ask(now, most), kind)
        self._answer: Plan | tuple[bool, float] | None = None

    def plan(self, now: int, pause: Pause | None) -> Plan | None:
        """Return the answer, or None if there is none yet. Raise what the trigger raised."""
        answer = self._answer = self._answer or next(self._answers)
        if answer is None or isinstance(answer, Plan):
            return answer
        is_due, seconds = answer
        # The run must not be dated before the answer, or the schedule would ask for it again.
        planned = max(now, self._clock.now(), self._after + 1)
        next_due = planned + int(min(max(seconds * SECOND, _SHORTEST_WAIT), _LONGEST_WAIT))
        if is_due and pause and pause.covers(planned):
            paused = Outcome.of(self._entry.name, "paused", planned, now, pause.note)
            return Plan([paused], [], next_due)
        return Plan([], [planned] if is_due else [], next_due)

    def _ask(self, now: int, most: int) -> Iterator[Plan | tuple[bool, float]]:
        trigger = self._entry.trigger
        if isinstance(trigger, Polled):
            yield trigger.is_due(self._after)
        else:
            yield catch_up.plan(self._entry, self._after, now, self.pause, most)
