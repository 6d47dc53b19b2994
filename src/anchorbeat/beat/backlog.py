"""The entries that need more than "send this run now", and whose turn it is.

An entry moves from the timetable to the backlog after downtime, when its queue refuses it, when it
is paused, or when it waits for user code or for its previous run. It stays until it has caught up.
Entries take turns, so none holds up another. An entry whose trigger is the user's own code is
always here, because that code may hang and so must not be called by the loop.

A `BacklogEntry` is one such entry, and `Backlog` decides which of them has the next turn.
"""

from collections.abc import Iterable, Sequence
from heapq import heappop, heappush
from itertools import count
from typing import Any, Literal, NamedTuple

from anchorbeat.beat.context import Context
from anchorbeat.beat.loader import LoadedEntry
from anchorbeat.beat.planner import FanOut, Planner
from anchorbeat.model.catch_up import Plan
from anchorbeat.model.clock import Backoff
from anchorbeat.model.entry import Polled
from anchorbeat.model.health import STUCK_AFTER
from anchorbeat.model.message import OutgoingMessage, SendError, Vetoed, describe_error
from anchorbeat.model.outcome import Outcome, Reason
from anchorbeat.model.pause import Hold, hold_on, in_force
from anchorbeat.model.run import run_id
from anchorbeat.store import END_OF_TIME
from anchorbeat.triggers.instants import HOUR, MINUTE, SECOND

_AFTER_ERROR = Backoff(SECOND // 8, 15 * SECOND)
_FOR_PREVIOUS_RUN = Backoff(SECOND // 64, SECOND // 4)
_FOR_USER_CODE = Backoff(500, SECOND // 10)
# A run whose user code raises is tried this often, then until the next is due or for an hour.
_LEAST_ATTEMPTS = 3

# No more entries are loaded while this many are waiting for a turn.
_MOST_READY = 10_000


# What an entry needs after a turn. The last three are also the names of indexes in the store.
#   ready       it has more to send at once
#   up to date  it owes nothing
#   asking      user code is at work, or has raised and has not yet had its few attempts
#   retrying    the broker has refused it, or user code keeps raising
#   waiting     its previous run has not finished
Status = Literal["ready", "up to date", "asking", "retrying", "waiting", "paused", "held"]


class Turn(NamedTuple):
    status: Status
    # When its first owed run is due or, while it is paused, when the pause ends.
    due: int | None
    # How long to wait before its next turn.
    rest: int = 0


class BacklogEntry:
    """Each turn is `offer`, then `note_result` for each message offered, then `finish`."""

    def __init__(self, context: Context, loaded: LoadedEntry, notes: list[Outcome]) -> None:
        self._context, self.loaded, self._notes = context, loaded, notes
        self._planner = Planner(context, loaded)
        # The last plan, unless the trigger has since raised or has yet to answer.
        self._plan: Plan | None = None
        self._fan_out: FanOut | None = None
        self.status: Status = "ready"
        self.turns = self._failures = self._idle_turns = self.ticket = 0
        # Since when its first owed run has been held back, and whether that has made it failing.
        self._held_since: int | None = None
        self._is_failing = False
        # These describe the turn that is under way.
        self._error: SendError | None = None
        self._stopped: Turn | None = None
        self._has_progressed = False
        self._due = loaded.progress.due

    def offer(self, now: int, room: int, holds: Sequence[Hold]) -> list[OutgoingMessage]:
        """Return the next messages to send, recording the runs that are skipped on the way."""
        self.turns += 1
        entry = self.loaded.entry
        # A new leader asks an `is_due` schedule before its wait is over, and it may then say yes.
        due = min(self._due or now, now) if isinstance(entry.trigger, Polled) else self._due or now
        if due <= now and hold_on(entry.name, holds, now):
            self._stopped = Turn("held", due)
            return []
        try:
            if self._fan_out is None:
                messages = self._due_runs(now, room)
                if not (messages and entry.has_callbacks):
                    return messages
                is_resumed = self.loaded.progress.begun == messages[0].planned
                self._fan_out = FanOut(self._context, messages[0], is_resumed=is_resumed)
            elif self._is_stopped(self._fan_out.run, now):
                self._fan_out = None  # The next turn finds out what is to become of its run.
                return []
            return self._next_items(self._fan_out, now, room)
        except Exception as error:  # From its trigger.
            self._plan = None
            self._planner.forget_answer()
            failed = SendError("failed", describe_error(error))
            self._hold_back(self.loaded.progress.position, failed, now)
            return []

    def note_result(self, message: OutgoingMessage, error: SendError | None, now: int) -> None:
        """Take note of what became of a message."""
        reason = self._reason_to_skip(message, error, now) if error else None
        if self._fan_out:
            self._fan_out.note_result(message, error, reason)
        elif self._error:
            return  # An earlier run is held back, so this one will be sent again, after it.
        if error and not reason:
            self._hold_back(message.planned, error, now)
        elif self._fan_out:
            self._has_progressed = True
        else:
            skips = [message.outcome(reason, now, error.detail)] if error and reason else []
            self._move_past(message.planned, skips)

    def finish(self, now: int) -> Turn:
        if self._fan_out and self._fan_out.is_complete:
            self._move_past(self._fan_out.run.planned, self._fan_out.outcomes(now, ""))
        self._idle_turns = 0 if self._has_progressed else self._idle_turns + 1
        turn = self._stopped or self._turn(now)
        self._error = self._stopped = None
        self.status, self._has_progressed = turn.status, False
        return turn

    def _turn(self, now: int) -> Turn:
        """Say what the entry needs next, from what has happened in this turn."""
        error, is_moving, due = self._error, self._has_progressed, self._due or now
        if error is None and (self._fan_out or self._planner.is_asking):
            return Turn("asking", due, 0 if is_moving else _FOR_USER_CODE.rest(self._idle_turns))
        if error is None:
            plan, entry, progress = self._plan, self.loaded.entry, self.loaded.progress
            if plan is None or (plan.runs and progress.position < entry.position_of(plan.runs[-1])):
                return Turn("ready", self._due)
            self._due = following = plan.next_due
            return Turn(
                "up to date" if following is None or following > now else "ready", following
            )
        if error.kind == "outage" or (self._fan_out and is_moving):
            return Turn("ready", due)
        if error.kind == "busy":
            return Turn("waiting", due, _FOR_PREVIOUS_RUN.rest(self._idle_turns))
        self._failures += 1
        is_early = error.kind == "failed" and self._failures < _LEAST_ATTEMPTS
        return Turn("asking" if is_early else "retrying", due, _AFTER_ERROR.rest(self._failures))

    def _due_runs(self, now: int, room: int) -> list[OutgoingMessage]:
        """Ask the planner, record the runs that it skips, and return those that it would send."""
        entry, progress = self.loaded.entry, self.loaded.progress
        one_at_a_time = entry.has_callbacks or entry.policy.overlap != "allow"
        self._plan = plan = self._planner.plan(now, 1 if one_at_a_time else room)
        if plan is None:
            if self._planner.call and self._planner.call.has_just_gone_silent():
                self._delayed(progress.position, now, "its trigger has not answered for a minute")
            return []
        for skipped in [part for skip in plan.skipped for part in progress.split(entry, skip)]:
            position = entry.position_of(skipped.last)
            self._move_past(skipped.last, [skipped._replace(position=position)])
        if plan.waits_for:
            self._stopped = Turn("paused", plan.waits_for.until)
        if plan.runs and not entry.has_own_trigger:
            self._due = entry.due(plan.runs[0])
        if isinstance(entry.trigger, Polled):
            # An `is_due` schedule has no planned times that two leaders would agree on. The task id
            # is therefore derived from the last run, which both know from the store.
            task_id = run_id(self._context.namespace, entry.name, progress.position, "next")
            position, last = progress.position + 1, progress.last
            return [OutgoingMessage(entry, run, position, last, None, task_id) for run in plan.runs]
        pairs = zip(plan.runs, [progress.last, *plan.runs], strict=False)
        return [OutgoingMessage(entry, run, entry.position_of(run), last) for run, last in pairs]

    def _next_items(self, fan_out: FanOut, now: int, room: int) -> list[OutgoingMessage]:
        """Return the messages that the user's code has ready, and deal with whatever it raised."""
        run = fan_out.run
        try:
            messages = fan_out.next_messages(room)
        except Vetoed:
            self._move_past(run.planned, [run.outcome("veto", now)])
            return []
        except Exception as raised:
            error = SendError("failed", describe_error(raised))
            if self._is_hopeless(run.planned, now):
                self._move_past(run.planned, fan_out.outcomes(now, error.detail))
            else:
                self._fan_out = None
                self._hold_back(run.planned, error, now)
            return []
        self._has_progressed |= fan_out.has_progressed
        if messages and messages[0].item and self.loaded.progress.begun is None:
            # That the fan-out has begun is checkpointed before any item is sent. If this leader
            # dies half way, the next then knows to send the rest, however late.
            self.loaded.progress.begun = run.planned
            self.loaded.is_changed = self._has_progressed = True
            fan_out.unsent += messages
            return []
        if not fan_out.is_exhausted and fan_out.call.has_just_gone_silent():
            detail = "its `when`, `for_each` or lazy argument has not answered for a minute"
            self._delayed(run.planned, now, detail)
        return messages

    def _reason_to_skip(
        self, message: OutgoingMessage, error: SendError, now: int
    ) -> Reason | None:
        if error.kind == "busy" and message.entry.policy.overlap == "skip":
            return "overlap"
        if error.kind == "declined":
            return "declined"
        is_hopeless = error.kind == "failed" and self._is_hopeless(message.planned, now)
        return "error" if error.kind == "invalid" or is_hopeless else None

    def _is_hopeless(self, planned: int, now: int) -> bool:
        """Whether to give up on a run whose user code keeps raising. See `_LEAST_ATTEMPTS`."""
        entry = self.loaded.entry
        if self._failures + 1 < _LEAST_ATTEMPTS:
            return False
        if self._failures * _AFTER_ERROR.longest > HOUR or isinstance(entry.trigger, Polled):
            return True
        next_due = self._plan.next_due if self._plan else None
        following = next_due if entry.has_own_trigger else entry.trigger.after(planned)
        return following is not None and following <= now

    def _is_stopped(self, run: OutgoingMessage, now: int) -> bool:
        """Whether the entry has been paused, or this run cancelled, since its fan-out began."""
        pauses = self.loaded.pauses
        return bool(in_force(pauses, now)) or any(
            p.cancels and p.covers(run.position) for p in pauses
        )

    def _hold_back(self, planned: int, error: SendError, now: int) -> None:
        """Keep a run owed, to be tried again. History says so at first, and after a minute."""
        is_own = error.kind in ("refused", "failed")
        if is_own and not (self._failures or self._error):
            self._delayed(planned, now, error.detail, is_lasting=False)
        self._error, self._held_since = error, self._held_since or now
        # The entry becomes failing only if its own trouble lasts for a minute. An outage does not
        # count, since it stops every entry and `status` reports it. Nor does waiting for the run
        # before, until the entry is a day behind: then that run hangs, or each run takes longer
        # than the interval.
        behind = now - self.loaded.entry.position_of(planned)
        is_trouble = is_own or (error.kind == "busy" and behind >= STUCK_AFTER)
        if is_trouble and now - self._held_since >= MINUTE and not self._is_failing:
            detail = error.detail or "it is a day or more behind, waiting for the run before it"
            self._delayed(planned, now, detail)

    def _delayed(self, planned: int, now: int, detail: str, *, is_lasting: bool = True) -> None:
        """Note that a run is still owed. If that has lasted, the entry is failing."""
        planned = max(planned, self.loaded.progress.position + 1) if is_lasting else planned
        entry = self.loaded.entry
        outcome = Outcome.of(entry.name, "delayed", entry.position_of(planned), now, detail)
        self._notes.append(outcome._replace(error=detail if is_lasting else ""))
        self._is_failing |= is_lasting

    def _move_past(self, planned: int, outcomes: Iterable[Outcome]) -> None:
        """Go on from a run that has been sent or skipped, noting what its records do not say."""
        self._notes += [each._replace(follows=self.loaded.progress.last) for each in outcomes]
        self.loaded.progress.move_past(self.loaded.entry, planned)
        self._planner.forget_answer()
        self._fan_out, self._failures, self._held_since, self._is_failing = None, 0, None, False
        self.loaded.is_changed = self._has_progressed = True


class Backlog:
    def __init__(self, context: Context, holds: Sequence[Hold], notes: list[Outcome]) -> None:
        self._context, self._holds, self._notes = context, holds, notes
        self.entries: dict[str, BacklogEntry] = {}
        # Those whose turn is under way.
        self.serving: dict[str, BacklogEntry] = {}
        # Three heaps of (order, ticket, entry). Ready entries take equal turns, the one that runs
        # most often first: it has least time to lose. A resting entry waits for a retry, which is
        # timed by uptime. A sleeping entry waits for its next run, timed by the wall clock.
        self._ready: list[tuple[tuple[int, int], int, BacklogEntry]] = []
        self._resting: list[tuple[int, int, BacklogEntry]] = []
        self._sleeping: list[tuple[int, int, BacklogEntry]] = []
        # A heap cannot remove an item, so only the one with an entry's latest ticket counts.
        self._tickets = count()

    @property
    def is_swamped(self) -> bool:
        return len(self._ready) > _MOST_READY

    def add(self, one: LoadedEntry, period: int = 0) -> BacklogEntry:
        """Of the entries that are added together, the one with the shortest `period` goes first."""
        self.entries[one.entry.name] = behind = BacklogEntry(self._context, one, self._notes)
        self._push(self._ready, (0, period), behind)
        return behind

    def wake(self, behind: BacklogEntry) -> None:
        """Give an entry its next turn at once, whatever it was waiting for."""
        self._push(self._ready, (0, 0), behind)

    def wait(self) -> int:
        """Return the time until some entry wants a turn."""
        clock = self._context.clock
        waits = [at - clock.uptime() for at, _, _ in self._resting[:1]]
        waits += [at - clock.now() for at, _, _ in self._sleeping[:1]]
        return 0 if self._ready else max(min(waits, default=END_OF_TIME), 0)

    def next_retry(self) -> int | None:
        """Return the uptime of the next turn that is not only to see whether a run has ended."""
        clock = self._context.clock
        turns = [at for at, _, each in self._resting if each.status != "waiting"]
        turns += [at - clock.now() + clock.uptime() for at, _, _ in self._sleeping[:1]]
        return min(turns, default=None)

    def is_caught_up(self, now: int) -> bool:
        """Whether all that was due by an instant is sent, or waits on a queue or on a task."""
        return not (
            self._ready
            or (self._sleeping and self._sleeping[0][0] <= now)
            or any(each.status == "asking" for each in self.entries.values())
        )

    def oldest_due(self) -> int | None:
        """Return when the oldest run that waits for the scheduler was due."""
        late = (each for each in self.entries.copy().values() if each.status != "waiting")
        return min(filter(None, (each.loaded.progress.due for each in late)), default=None)

    def offer(self, now: int, room: int) -> list[OutgoingMessage]:
        """Begin the turns of as many entries as there is room for, and return their messages."""
        uptime, messages = self._context.clock.uptime(), list[OutgoingMessage]()
        for waiting, reached in (self._resting, uptime), (self._sleeping, now):
            while waiting and waiting[0][0] <= reached:
                _, ticket, behind = heappop(waiting)
                # One that was only waiting for something goes before those with much to send.
                heappush(self._ready, ((0, 0), ticket, behind))
        while self._ready and room > 0:
            _, ticket, behind = heappop(self._ready)
            name = behind.loaded.entry.name
            if self.entries.get(name) is behind and behind.ticket == ticket:
                self.serving[name] = behind
                offered = behind.offer(now, room, self._holds)
                room -= max(len(offered), 1)
                messages += offered
        return messages

    def queue(self, behind: BacklogEntry, turn: Turn) -> None:
        """Give an entry whose turn has ended its next one."""
        if turn.rest:
            self._push(self._resting, self._context.clock.uptime() + turn.rest, behind)
        elif turn.status not in ("up to date", "paused"):
            self._push(self._ready, (behind.turns, 0), behind)
        elif turn.due is not None:
            self._push(self._sleeping, turn.due, behind)

    def _push(self, heap: list[Any], order: object, behind: BacklogEntry) -> None:
        behind.ticket = next(self._tickets)
        heappush(heap, (order, behind.ticket, behind))
