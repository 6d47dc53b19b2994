"""What is due of an entry in the backlog. A user's own trigger is asked away from the loop."""

from collections.abc import Iterator

from anchorbeat.beat.context import Context
from anchorbeat.beat.loader import LoadedEntry
from anchorbeat.beat.user_code import Call
from anchorbeat.model import catch_up
from anchorbeat.model.catch_up import Plan
from anchorbeat.model.entry import Polled
from anchorbeat.model.outcome import Outcome
from anchorbeat.model.pause import Pauses, in_force
from anchorbeat.triggers.instants import DAY, SECOND

_SHORTEST_WAIT = SECOND // 100
_LONGEST_WAIT = 36_500 * DAY

Answer = Plan | tuple[bool, float]


class Planner:
    def __init__(self, context: Context, loaded: LoadedEntry) -> None:
        self._context, self._loaded = context, loaded
        # What the last plan said of the time after its runs, and its last run.
        self.next_due: int | None = None
        self._last_run: int | None = None
        # Whether all of that plan has been carried out.
        self.is_current = False
        self._call: Call[Answer] | None = None
        self._asked_with: Pauses = ()
        self._answer: Answer | None = None

    @property
    def is_asking(self) -> bool:
        return self._call is not None and self._answer is None

    def has_just_gone_silent(self) -> bool:
        return self._call is not None and self._call.has_just_gone_silent()

    def plan(self, now: int, most: int) -> Plan | None:
        """Return None if there is no answer yet. Raise what the trigger raised."""
        plan = self._begun(now) or self._ask(now, most)
        self.is_current = plan is not None and not plan.runs
        if plan:
            self.next_due, self._last_run = plan.next_due, plan.runs[-1] if plan.runs else None
        return plan

    def passed(self, planned: int) -> None:
        self._call = self._answer = None
        self.is_current |= planned == self._last_run

    def reset(self) -> None:
        self._call = self._answer = None
        self.is_current = False

    def _begun(self, now: int) -> Plan | None:
        """A fan-out that is partly sent is finished, however late, unless it is cancelled."""
        begun, pauses = self._loaded.progress.begun, self._loaded.pauses
        if begun is None or any(pause.cancels and pause.covers(begun) for pause in pauses):
            return None
        pause = in_force(pauses, now)
        return Plan([], [] if pause else [begun], now, pause)

    def _ask(self, now: int, most: int) -> Plan | None:
        entry, progress, pauses = self._loaded.entry, self._loaded.progress, self._loaded.pauses
        if not entry.has_own_trigger:
            return catch_up.plan(entry, progress.owed_after(entry), now, pauses, most)
        trigger = entry.trigger
        if self._call is None or (self._asked_with != pauses and not isinstance(trigger, Polled)):
            # Triggers of one class share threads.
            kind = trigger.describe() if isinstance(trigger, Polled) else trigger.fingerprint
            job = self._answers(progress.position, now, pauses, most)
            self._call = Call(self._context, job, kind)
            self._answer, self._asked_with = None, pauses
        answer = self._answer = self._answer or self._call.next()
        if answer is None:
            return None
        plan = answer if isinstance(answer, Plan) else self._polled_plan(*answer, now)
        # An `is_due` may not say yes twice, so its yes is kept until the run is dealt with.
        if isinstance(answer, Plan) or not plan.runs:
            self._call = self._answer = None
        return plan

    def _answers(self, after: int, now: int, pauses: Pauses, most: int) -> Iterator[Answer]:
        entry = self._loaded.entry
        if isinstance(entry.trigger, Polled):
            yield entry.trigger.is_due(after)
        else:
            yield catch_up.plan(entry, after, now, pauses, most)

    def _polled_plan(self, is_due: bool, seconds: float, now: int) -> Plan:
        # The run must not be dated before the answer, or the schedule would ask for it again.
        planned = max(now, self._context.clock.now(), self._loaded.progress.position + 1)
        next_due = planned + int(min(max(seconds * SECOND, _SHORTEST_WAIT), _LONGEST_WAIT))
        if is_due and (pause := in_force(self._loaded.pauses, now)):
            paused = Outcome.of(self._loaded.entry.name, "paused", planned, now, pause.note)
            return Plan([paused], [], next_due)
        return Plan([], [planned] if is_due else [], next_due)
