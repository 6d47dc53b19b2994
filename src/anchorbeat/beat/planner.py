"""What an entry in the backlog should send next.

`Planner` says which of its runs are due and which are skipped. `FanOut` turns one run into
messages, when that takes `when`, `for_each` or a lazy argument. Both call the user's code in a
helper thread, and return nothing until it has answered.
"""

from collections import Counter, defaultdict
from collections.abc import Iterator

from anchorbeat.beat.context import Context
from anchorbeat.beat.loader import LoadedEntry
from anchorbeat.beat.threads import Call
from anchorbeat.errors import StoreUnavailable
from anchorbeat.model import catch_up
from anchorbeat.model.catch_up import Plan
from anchorbeat.model.entry import Polled
from anchorbeat.model.message import OutgoingMessage, SendError, expand, user_functions
from anchorbeat.model.outcome import Outcome, Part, Reason, few
from anchorbeat.model.pause import Pauses, in_force
from anchorbeat.store.tables import RUNS
from anchorbeat.triggers.instants import DAY, SECOND

_SHORTEST_WAIT = SECOND // 100
_LONGEST_WAIT = 36_500 * DAY

Answer = Plan | tuple[bool, float]


class Planner:
    def __init__(self, context: Context, loaded: LoadedEntry) -> None:
        self._context, self._loaded = context, loaded
        # For a trigger of the user's own: the question that it has been asked, and its answer.
        self.call: Call[Answer] | None = None
        self._asked_with: Pauses = ()
        self._answer: Answer | None = None

    @property
    def is_asking(self) -> bool:
        return self.call is not None and self._answer is None

    def plan(self, now: int, most: int) -> Plan | None:
        """Return None if there is no answer yet. Raise what the trigger raised."""
        begun, pauses = self._loaded.progress.begun, self._loaded.pauses
        if begun is None or any(pause.cancels and pause.covers(begun) for pause in pauses):
            return self._ask(now, most)
        # A fan-out that is partly sent is finished, however late, unless it is cancelled.
        pause = in_force(pauses, now)
        return Plan([], [] if pause else [begun], now, pause)

    def forget_answer(self) -> None:
        """Have the next plan ask the trigger again."""
        self.call = self._answer = None

    def _ask(self, now: int, most: int) -> Plan | None:
        entry, progress, pauses = self._loaded.entry, self._loaded.progress, self._loaded.pauses
        if not entry.has_own_trigger:
            return catch_up.plan(entry, progress.owed_after(entry), now, pauses, most)
        trigger = entry.trigger
        if self.call is None or (self._asked_with != pauses and not isinstance(trigger, Polled)):
            # Triggers of one class share threads.
            kind = trigger.describe() if isinstance(trigger, Polled) else trigger.fingerprint
            job = self._answers(progress.position, now, pauses, most)
            self.call = Call(self._context, job, kind)
            self._answer, self._asked_with = None, pauses
        answer = self._answer = self._answer or self.call.next()
        if answer is None:
            return None
        plan = answer if isinstance(answer, Plan) else self._polled_plan(*answer, now)
        # A schedule's `is_due` may answer yes only once for a run, so the answer is kept until that
        # run has been sent or skipped.
        if isinstance(answer, Plan) or not plan.runs:
            self.forget_answer()
        return plan

    def _answers(self, after: int, now: int, pauses: Pauses, most: int) -> Iterator[Answer]:
        entry = self._loaded.entry
        if isinstance(entry.trigger, Polled):
            # The schedule compares its last run with this machine's clock, even if that is wrong.
            yield entry.trigger.is_due(after + self._context.clock.error)
        else:
            yield catch_up.plan(entry, after, now, pauses, most)

    def _polled_plan(self, is_due: bool, seconds: float, now: int) -> Plan:
        # The run must not be dated before the answer, or the schedule would ask for it again.
        planned = max(now, self._context.clock.now(), self._loaded.progress.position + 1)
        next_due = planned + int(min(max(seconds * SECOND, _SHORTEST_WAIT), _LONGEST_WAIT))
        if is_due and (pause := in_force(self._loaded.pauses, now)):
            paused = Outcome.of(self._loaded.entry.name, "paused", planned, now, pause.note)
            return Plan([paused._replace(by=pause.by)], [], next_due)
        return Plan([], [planned] if is_due else [], next_due)


class FanOut:
    """One run whose messages come from user code, and how many of them have been sent."""

    def __init__(self, context: Context, run: OutgoingMessage, *, is_resumed: bool) -> None:
        self._repository, self.run = context.repository, run
        self.call = Call(context, expand(run), user_functions(run.entry))
        # An earlier attempt has sent some items, which have records until the run is over.
        self._is_resumed = is_resumed
        self.is_exhausted = self.has_progressed = False
        # What the user's code raised. It is passed on once the earlier messages have been sent.
        self._raised: Exception | None = None
        # The messages that are new from the user's code, or that the broker has not taken.
        self.unsent: list[OutgoingMessage] = []
        self._sent = 0
        # The keys of the items that were skipped, by reason and detail.
        self._skipped = defaultdict[tuple[Reason, str], list[str]](list)

    @property
    def is_complete(self) -> bool:
        return self.is_exhausted and not self.unsent

    def next_messages(self, room: int) -> list[OutgoingMessage]:
        """Return those that are ready. Once all have gone, raise what the user's code did."""
        try:
            while len(self.unsent) < room:
                if self.is_exhausted or self._raised or (message := self.call.next()) is None:
                    break
                self.unsent.append(message)
                # Without `for_each` there is only this message. Finishing now lets one checkpoint
                # hold both its record and the entry's new position.
                self.is_exhausted = message.item is None
        except StopIteration:
            self.is_exhausted = True
        except Exception as error:
            self._raised = error
        if self._raised and not self.unsent:
            raise self._raised
        return self._not_yet_sent()

    def note_result(
        self, message: OutgoingMessage, error: SendError | None, skip: Reason | None
    ) -> None:
        if error is None:
            self._sent += 1
        elif skip:
            self._skipped[skip, error.detail].append(message.item_key or "")
        else:
            self.unsent.append(message)

    def outcomes(self, now: int, error: str) -> Iterator[Outcome]:
        """Yield what the records of its messages do not say. `error` has cut it short."""
        has_items = self.run.entry.policy.for_each is not None
        unsent: list[Part] = []
        for (reason, detail), keys in self._skipped.items():
            state = "failed" if reason == "error" else "skipped"
            parts = tuple(Part(key, state, None, detail) for key in keys if has_items)
            what = f"{len(keys)} of its messages" if has_items else ""
            skip = self.run.outcome(reason, now, ": ".join(filter(None, [what, detail])))
            unsent += parts
            # If every item was skipped for one reason, so was the run, and no key needs naming.
            is_whole = len(self._skipped) == 1 and not (self._sent or self._is_resumed)
            yield skip._replace(
                parts=() if is_whole else tuple(p._replace(error="") for p in parts)
            )
        if error and not (self._sent or self._is_resumed):
            yield self.run.outcome("error", now, error)
        elif has_items and (self._sent or error or not self._skipped):
            detail = f"{'partly sent: ' if error else ''}{self._sent} messages"
            counts = Counter(part.state for part in unsent)
            yield self.run.outcome(
                "sent", now, detail, counts=counts, parts=few(unsent), error=error
            )

    def _not_yet_sent(self) -> list[OutgoingMessage]:
        """Take the waiting messages, and leave out those that an earlier attempt has sent."""
        messages, self.has_progressed = self.unsent, False
        try:
            keys = [message.key for message in messages] if self._is_resumed else []
            recorded = self._repository.get_many(RUNS, keys)
        except StoreUnavailable:  # The loop reports it.
            return []
        self.unsent, self.has_progressed = [], bool(recorded)
        self._sent += len(recorded)
        return [each for each in messages if each.key not in recorded] if recorded else messages
