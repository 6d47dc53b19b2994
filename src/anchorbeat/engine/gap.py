"""One entry that is behind the cursor, and how it works off the runs that it owes."""

from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field

from anchorbeat.engine.asking import Question
from anchorbeat.engine.context import Context
from anchorbeat.model import catch_up, expansion
from anchorbeat.model.backoff import Backoff
from anchorbeat.model.entry import Entry, Polled
from anchorbeat.model.message import OutgoingMessage, SendError, describe_error
from anchorbeat.model.outcome import JournalRecord, Kind, Outcome, Reason
from anchorbeat.model.records import Cursor, Pause
from anchorbeat.model.run import run_id
from anchorbeat.triggers.instants import HOUR, MINUTE, SECOND

_AFTER_ERROR = Backoff(SECOND // 8, 15 * SECOND)
_FOR_PREVIOUS_RUN = Backoff(SECOND // 64, SECOND // 4)
_FOR_USER_CODE = Backoff(500, SECOND // 10)
# A run whose user code raises is tried this often, then until the next is due or for an hour.
_LEAST_ATTEMPTS = 3
_LONG_SILENCE = MINUTE


@dataclass(slots=True)
class _Expanding:
    """A run whose messages are coming from user code."""

    run: OutgoingMessage
    messages: Iterator[OutgoingMessage | None]
    # The uptime of its last answer, or None once its silence has been reported.
    heard_at: int | None
    exhausted: bool = False
    put_back: list[OutgoingMessage] = field(default_factory=list)
    sent: int = 0
    skipped: Counter[tuple[Reason, str]] = field(default_factory=Counter)


class BacklogEntry:
    """Each turn is `offer`, then `settle` for each message offered, then `finish`."""

    __slots__ = (
        "_awaits_trigger",
        "_expanding",
        "_failures",
        "_idle_turns",
        "_is_unfinished",
        "_progressed",
        "_question",
        "_retries_soon",
        "_setback",
        "after",
        "entry",
        "is_blocked",
        "next_due",
        "turns",
    )

    def __init__(self, entry: Entry, after: int) -> None:
        self.entry = entry
        # Every run planned up to here has been dealt with.
        self.after = after
        self.turns = self._failures = self._idle_turns = 0
        # When its trigger last said that there would be more to do, if ever.
        self.next_due: int | None = None
        self._question: Question | None = None
        self._expanding: _Expanding | None = None
        self._setback: SendError | None = None
        self._progressed = self._retries_soon = self._awaits_trigger = self._is_unfinished = False
        # Whether its last turn ended on a run that had not finished.
        self.is_blocked = False

    @property
    def awaits_user_code(self) -> bool:
        """Whether user code is at work, or has raised and has not yet had its few attempts."""
        is_expanding = self._expanding is not None and not self._expanding.put_back
        return self._retries_soon or self._awaits_trigger or is_expanding

    def is_asleep(self, now: int) -> bool:
        """Whether it only waits for the time that the user's own trigger has named."""
        is_done = self.entry.has_own_trigger and not (self._is_unfinished or self._awaits_trigger)
        return is_done and (self.next_due is None or self.next_due > now)

    def lateness(self, now: int) -> int:
        if self.entry.has_own_trigger and self._awaits_trigger:  # Asking again could hang too.
            return max(now - (self.next_due or now), 0)
        return self.entry.lateness(self.after, now)

    def offer(
        self, context: Context, cursor: Cursor, pause: Pause | None, room: int, log: JournalRecord
    ) -> list[OutgoingMessage]:
        """Return the next messages to send, recording the runs that are skipped on the way."""
        self.turns += 1
        entry, uptime = self.entry, context.clock.uptime()
        if self._expanding is None:
            has_callbacks = entry.has_callbacks
            most = 1 if has_callbacks or entry.policy.overlap != "allow" else room
            sends = self._due_runs(context, cursor, pause, most, log)
            if not (sends and has_callbacks):
                return sends
            job = expansion.messages(sends[0]), expansion.functions(self.entry)
            self._expanding = _Expanding(sends[0], context.offload(*job), uptime)
        elif pause and pause.covers(self._expanding.run.planned):
            self._skip(self._expanding.run, "paused", pause.note, log)
            return []
        return self._next_messages(self._expanding, room, uptime, log)

    def settle(self, send: OutgoingMessage, setback: SendError | None, log: JournalRecord) -> None:
        """Take note of what became of a message."""
        expanding = self._expanding
        reason = self._reason_to_skip(send, setback, log.at)
        if expanding:
            self._progressed |= not setback or reason is not None
            if not setback:
                expanding.sent += 1
            elif reason:
                expanding.skipped[reason, setback.detail] += 1
            else:
                self._hold(send, setback, log)
                expanding.put_back.append(send)
        elif self._setback:
            pass  # An earlier run is held back, so this one will be sent again, after it.
        elif not setback:
            self._sent(send, log)
        elif reason:
            self._skip(send, reason, setback.detail, log)
        else:
            self._hold(send, setback, log)

    def finish(self, log: JournalRecord) -> int:
        """End the turn, and return how long to rest before the next."""
        expanding, setback, progressed = self._expanding, self._setback, self._progressed
        self._setback, self._progressed = None, False
        kind = setback.kind if setback else None
        self.is_blocked = kind == "busy"
        self._retries_soon = kind == "failed" and self._failures + 1 < _LEAST_ATTEMPTS
        if expanding and expanding.exhausted and not expanding.put_back:
            self._conclude(expanding, log)
        self._is_unfinished = bool(setback or self._expanding)
        self._idle_turns = 0 if progressed else self._idle_turns + 1
        if setback is None:
            if self._expanding is None and not self._awaits_trigger:
                return 0
            return 0 if progressed else _FOR_USER_CODE.rest(self._idle_turns)
        if setback.kind == "outage" or (expanding and progressed):
            return 0
        if self.is_blocked:
            return _FOR_PREVIOUS_RUN.rest(self._idle_turns)
        self._failures += 1
        return _AFTER_ERROR.rest(self._failures)

    def fail(self, error: Exception, log: JournalRecord) -> None:
        """Hold the entry back because its trigger raised."""
        self._question, self._awaits_trigger = None, False
        run = OutgoingMessage(self.entry, self.after)
        self._hold(run, SendError("failed", describe_error(error)), log)

    def _due_runs(
        self, context: Context, cursor: Cursor, pause: Pause | None, most: int, log: JournalRecord
    ) -> list[OutgoingMessage]:
        entry, now = self.entry, cursor.edge(self.entry.name)
        if not entry.has_own_trigger:
            plan = catch_up.plan(entry, self.after, now, pause, most)
        elif answer := self._ask(context, now, pause, most, log):
            plan = answer
        else:
            return []
        self.next_due = plan.next_due
        for skipped in plan.skipped:
            log.others.append(skipped)
            self.after = skipped.last
        task_id = None
        if isinstance(entry.trigger, Polled):
            # Only the last run is known to every process, so the id derives from that.
            task_id = run_id(context.namespace, entry.name, self.after, "next")
        return [OutgoingMessage(entry, planned, None, task_id) for planned in plan.runs]

    def _ask(
        self, context: Context, now: int, pause: Pause | None, most: int, log: JournalRecord
    ) -> catch_up.Plan | None:
        is_polled = isinstance(self.entry.trigger, Polled)
        if self._question is None or (self._question.pause != pause and not is_polled):
            self._question = Question(context, self.entry, self.after, now, pause, most)
            self._idle_turns = 0
        plan = self._question.plan(now, pause)
        self._awaits_trigger = plan is None
        if plan is None:
            self._watch_silence(self._question, context.clock.uptime(), log)
        elif not (is_polled and plan.runs):
            # An `is_due` may not say yes twice, so its yes is kept until the run is dealt with.
            self._question = None
        return plan

    def _next_messages(
        self, expanding: _Expanding, room: int, uptime: int, log: JournalRecord
    ) -> list[OutgoingMessage]:
        sends, expanding.put_back = expanding.put_back, []
        try:
            while len(sends) < room and not expanding.exhausted:
                send = next(expanding.messages)
                if send is None:
                    self._watch_silence(expanding, uptime, log)
                    break
                expanding.heard_at = uptime
                sends.append(send)
        except StopIteration:
            expanding.exhausted = True
        except expansion.Vetoed:
            self._skip(expanding.run, "veto", "", log)
        except Exception as error:
            if sends:  # What came before the error is sent first.
                expanding.messages = _raising(error)
                return sends
            self._expanding = None
            self.settle(expanding.run, SendError("failed", describe_error(error)), log)
        return sends

    def _watch_silence(self, call: _Expanding | Question, uptime: int, log: JournalRecord) -> None:
        if call.heard_at is None or uptime - call.heard_at <= _LONG_SILENCE:
            return
        call.heard_at = None
        if isinstance(call, Question):
            run, who = OutgoingMessage(self.entry, self.after), "its trigger"
        else:
            run, who = call.run, "its `when`, `for_each` or lazy argument"
        self._record(run, "delayed", f"{who} has not answered for a minute", log)

    def _reason_to_skip(
        self, send: OutgoingMessage, error: SendError | None, now: int
    ) -> Reason | None:
        kind = error.kind if error else None
        if kind == "busy" and self.entry.policy.overlap == "skip":
            return "overlap"
        if kind == "declined":
            return "declined"
        if kind == "invalid" or (kind == "failed" and self._is_hopeless(send.planned, now)):
            return "error"
        return None

    def _is_hopeless(self, planned: int, now: int) -> bool:
        if self._failures + 1 < _LEAST_ATTEMPTS:
            return False
        if self._failures * _AFTER_ERROR.longest > HOUR or isinstance(self.entry.trigger, Polled):
            return True
        following = self.entry.trigger.after(planned)
        return following is not None and following <= now

    def _conclude(self, expanding: _Expanding, log: JournalRecord) -> None:
        run, fanned_out = expanding.run, self.entry.policy.for_each is not None
        for (reason, detail), count in expanding.skipped.items():
            what = f"{count} of its messages" if fanned_out else ""
            self._skip(run, reason, ": ".join(filter(None, [what, detail])), log)
        if expanding.sent or not expanding.skipped:
            self._sent(run, log, f"{expanding.sent} messages" if fanned_out else "")

    def _sent(self, send: OutgoingMessage, log: JournalRecord, detail: str = "") -> None:
        if detail or send.fixed_id:
            self._record(send, "sent", detail, log)
        else:
            log.sent[send.planned].append(self.entry.name)
        self._move_past(send)

    def _skip(self, send: OutgoingMessage, reason: Reason, detail: str, log: JournalRecord) -> None:
        self._record(send, reason, detail, log)
        self._move_past(send)

    def _hold(self, send: OutgoingMessage, setback: SendError, log: JournalRecord) -> None:
        if setback.kind in ("refused", "failed") and not (self._failures or self._setback):
            self._record(send, "delayed", setback.detail, log)
        self._setback = setback

    def _record(self, send: OutgoingMessage, kind: Kind, detail: str, log: JournalRecord) -> None:
        outcome = Outcome.of(self.entry.name, kind, send.planned, log.at, detail)
        log.others.append(outcome._replace(task_id=send.fixed_id))

    def _move_past(self, send: OutgoingMessage) -> None:
        self.after, self._expanding, self._failures = send.planned, None, 0
        self._question, self._progressed = None, True


def _raising(error: Exception) -> Iterator[OutgoingMessage]:
    yield from ()
    raise error
