"""A worker's decisions about the scheduled messages that it holds.

Nothing here knows Celery, threads or sockets, and time comes from an injected clock. The caller
tells the tracker what happens to each message, and calls `step`. The tracker then talks to the
store, and tells its `Host` what to do. It is for one thread at a time.

A ticket goes through these states, and can go to `ended` from any of them:

    new        the store has yet to say whether this worker may have the message
    admitted   the store has it as prefetched, and Celery has it or is about to
    asking     the pool has come to it, and waits for permission to start
    running    the store has it as running, and permission has been given
    ended      its ending has yet to be written to the store

No task starts without permission. So a run goes back to `queued` only if it never had permission,
or if the pool reports that it did not use it.
"""

from collections import deque
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple, Protocol

from anchorbeat.errors import AnchorbeatError
from anchorbeat.model.alerts import Alerts
from anchorbeat.model.clock import Clock
from anchorbeat.model.coordination import WORKER_HEARTBEAT
from anchorbeat.runs.gate import Gate
from anchorbeat.runs.rules import Delivery, Ending, Verdict
from anchorbeat.triggers.instants import MINUTE, SECOND

State = Literal["new", "admitted", "asking", "running", "ended"]
# What the host is to do with a message:
#   hand over   let Celery have it
#   start       tell its task, which has asked for permission, that it has it
#   drop        acknowledge it without running it. The ticket's verdict says why
#   set aside   it has to wait, so prefetch one more message in its place
#   give back   put it at the end of its queue
#   terminate   stop its task, which is running
# A task that has asked waits in the pool for one of "start", "drop" and "give back".
Action = Literal["hand over", "start", "drop", "set aside", "give back", "terminate"]


class Timings(NamedTuple):
    """How long a worker waits for what, in microseconds."""

    heartbeat: int = WORKER_HEARTBEAT
    # News that nobody waits for, such as an ending, goes to the store with the next call or after
    # this long.
    poll: int = SECOND // 20
    # Between two questions about a message that has to wait, or to a store that has failed.
    ask_again: int = SECOND // 4
    look_for_cancels: int = SECOND
    # When a task is killed, Celery says why a moment later.
    explanation: int = SECOND // 2
    # How long messages are kept while the store does not answer, and while they wait for another
    # run. Brokers take back one that stays unacknowledged for long.
    cut_off: int = 3 * SECOND
    longest_wait: int = 10 * MINUTE


@dataclass(slots=True, eq=False, weakref_slot=True)
class Ticket:
    """What a worker knows of one delivery, from its receipt to its ending."""

    delivery: Delivery
    # The host's own object for the message.
    message: Any = None
    # False for a task that will not ask for permission. It is recorded as running when it arrives.
    will_ask: bool = True
    # Whether the task holds a lock, such as celery-once's, that it would have freed at its end.
    takes_lock: bool = False
    state: State = "new"
    verdict: Verdict | None = None
    # Whether the store may have it as this worker's. A write can arrive although its call failed.
    is_on_record: bool = False
    is_being_stopped: bool = False
    # By the clock's uptime: when it arrived, when to ask about it next, and when to stop waiting
    # for a better account of its end than `ending` has.
    received_at: int = 0
    ask_at: int = 0
    end_at: int | None = None
    started_at: int | None = None
    # What `current_run().last_success_at` is to say. It is read along with the permission.
    last_success: int | None = None
    ending: Ending | None = None
    # Why Celery has discarded or killed the task, if it has.
    cause: Ending | None = None

    @property
    def is_skipped(self) -> bool:
        """Whether the store has recorded the run as skipped. The verdict is then the reason."""
        return self.verdict in ("overlap", "covered")


class Host(Protocol):
    """The worker around a tracker."""

    def act(self, ticket: Ticket, action: Action) -> None: ...

    def clean_up(self, ticket: Ticket) -> None:
        """Do for a run that will not reach its end what its task would have done there."""

    def describe(self) -> dict[str, Any]:
        """Return the worker's `queues`, and whatever else its heartbeat should say."""

    def is_crowded(self) -> bool:
        """Whether messages that await a verdict keep the consumer from receiving any others."""


class Tracker:
    def __init__(
        self,
        gate: Gate,
        host: Host,
        clock: Clock,
        timings: Timings = Timings(),  # noqa: B008 - it is immutable
        during_calls: Callable[[], AbstractContextManager[object]] = nullcontext,
    ) -> None:
        """Within `during_calls`, another thread may use every method but `step` and `leave`."""
        self._gate, self._host, self._clock, self._timings = gate, host, clock, timings
        self._during_calls, self._alerts = during_calls, Alerts()
        # By the id of their delivery, in order of arrival.
        self.tickets: dict[str, Ticket] = {}
        # Whether the last call to the store failed, and since when no call has been answered.
        self.has_failed = False
        self._unanswered_since: int | None = None
        # How long each of the last few answered calls took.
        self.call_times = deque[int](maxlen=8)
        self.heartbeat_at = self._cancels_at = 0
        # Name of another worker -> when it last gave a message back for want of the store.
        self._cut_off: dict[str, int] = {}

    @property
    def stalled_for(self) -> int:
        """For how long the store has owed an answer."""
        since = self._unanswered_since
        return 0 if since is None else self._clock.uptime() - since

    def add(self, ticket: Ticket, given_back_by: str | None = None) -> None:
        """Take a message. If it comes from a worker that cannot use the store, speak for that."""
        ticket.received_at = self._clock.uptime()
        self.tickets[ticket.delivery.id] = ticket
        if given_back_by:
            self._cut_off[given_back_by] = ticket.received_at

    def ask(self, delivery_id: str) -> Ticket | None:
        """Note that the pool wants to start a task. The answer comes as the ticket's next action.

        Return None if the worker has given the message up already, so that it may not start.
        """
        ticket = self.tickets.get(delivery_id)
        if ticket is None or ticket.state != "admitted":
            return None
        ticket.state = "asking"
        return ticket

    def report(self, delivery_id: str, ending: Ending) -> None:
        """Note how a delivery has ended, on the word of the pool or the consumer.

        Two endings wait a moment for a better account. After "interrupted", Celery may say that it
        was the cause. "untracked" only says that the pool is done with a task, whose own report may
        be on its way or have come already.
        """
        ticket = self.tickets.get(delivery_id)
        if ticket is None or ticket.state == "ended":
            return
        if ending.state not in ("interrupted", "untracked") or not ticket.will_ask:
            self._end(ticket, ending)
        elif ending.state == "interrupted" or ticket.ending is None:
            ticket.ending, ticket.end_at = ending, self._clock.uptime() + self._timings.explanation

    def explain(self, delivery_id: str, cause: Ending) -> None:
        """Note that Celery has discarded a task, has lost it, or has told it to stop."""
        if (ticket := self.tickets.get(delivery_id)) and ticket.cause is None:
            ticket.cause = cause._replace(started_at=ticket.started_at)
            # One that is running may take its time to stop, and must hold its entry until then.
            if ticket.state != "running":
                self._end(ticket, ticket.cause)

    def disconnect(self) -> None:
        """Give up what has not started: the broker has taken it back, and Celery has dropped it."""
        for ticket in self.tickets.values():
            if ticket.state in ("new", "admitted"):
                self._end(ticket, Ending("queued", self._clock.now()))

    def step(self) -> None:
        """Tell the store what is new, and follow its verdicts."""
        try:
            self._heartbeat_if_due()
            self._exchange()
            self._look_for_cancels()
        except AnchorbeatError as error:
            # A worker that holds no scheduled message does not need the store, so it logs nothing.
            if self.tickets:
                message = f"Giving scheduled tasks back until the store can be used. {error}"
                self._alerts.report("the store", message)
        else:
            self._alerts.clear("the store")

    def make_room(self) -> None:
        """While the store is away, let other tasks past and other workers have ours."""
        # A store that is only slow is waited for, or no run would ever start.
        if not self.has_failed or self.stalled_for <= self._timings.cut_off:
            return
        overdue, is_crowded = self._clock.uptime() - self._timings.cut_off, self._host.is_crowded()
        for ticket in list(self.tickets.values()):
            is_in_the_way = ticket.state == "new" and (is_crowded or ticket.received_at < overdue)
            if is_in_the_way or ticket.state == "asking":
                self._give_back(ticket)

    def leave(self) -> None:
        """Record the last endings as the worker exits. This may raise StoreUnavailable."""
        now = self._clock.now()
        for ticket in self.tickets.values():
            ending = Ending("queued", now)
            if ticket.state == "running":
                ending = Ending(
                    "interrupted",
                    now,
                    "Its worker shut down",
                    ticket.started_at,
                    may_return=ticket.delivery.acks_late,
                )
            self._end(ticket, ticket.cause or ticket.ending or ending)
        self._exchange()
        self._gate.leave()

    def _end(self, ticket: Ticket, ending: Ending) -> None:
        if ticket.state != "ended":
            ticket.state, ticket.ending = "ended", ending

    def _give_back(self, ticket: Ticket) -> None:
        self._host.act(ticket, "give back")
        self._end(ticket, Ending("queued", self._clock.now()))
        if not ticket.is_on_record:
            del self.tickets[ticket.delivery.id]

    @contextmanager
    def _calling(self) -> Iterator[None]:
        began = self._clock.uptime()
        if self._unanswered_since is None:
            self._unanswered_since = began
        try:
            with self._during_calls():
                yield
        except AnchorbeatError:
            self.has_failed = True
            raise
        self.has_failed, self._unanswered_since = False, None
        self.call_times.append(self._clock.uptime() - began)

    def _heartbeat_if_due(self) -> None:
        uptime = self._clock.uptime()
        if self.has_failed or uptime >= self.heartbeat_at:
            self._cut_off = {name: at for name, at in self._cut_off.items() if uptime - at < MINUTE}
            cut_off, facts = list(self._cut_off), self._host.describe()
            with self._calling():
                self._gate.heartbeat(cut_off=cut_off, **facts)
            self.heartbeat_at = self._clock.uptime() + self._timings.heartbeat

    def _exchange(self) -> None:
        """Record endings, starts and new messages, all in one call to the store."""
        ended, wanted = self._news()
        endings = [(t.delivery, t.ending) for t in ended if t.is_on_record and t.ending]
        states, verdicts = [ticket.state for ticket in wanted], list[Verdict]()
        asking = [ticket for ticket in wanted if ticket.state == "asking"]
        for ticket in wanted:
            ticket.is_on_record = True
        if endings or wanted:
            wishes = [(t.delivery, t.state == "asking" or not t.will_ask) for t in wanted]
            with self._calling():
                verdicts = self._gate.exchange(endings, wishes)
                for ticket in asking:
                    ticket.last_success = self._gate.last_success(ticket.delivery)
        for ticket, state, verdict in zip(wanted, states, verdicts, strict=True):
            ticket.verdict = verdict
            if ticket.state == state:  # Otherwise it has ended during the call.
                self._follow(ticket)
        for ticket in ended:
            del self.tickets[ticket.delivery.id]
        self._clean_up(ended, wanted)

    def _news(self) -> tuple[list[Ticket], list[Ticket]]:
        """Return the tickets that have ended, and those that need a verdict, oldest run first."""
        uptime = self._clock.uptime()
        by_state: dict[State, list[Ticket]] = {"new": [], "asking": [], "ended": []}
        for ticket in self.tickets.values():
            if ticket.ending and ticket.end_at is not None and uptime >= ticket.end_at:
                self._end(ticket, ticket.cause or ticket.ending)
            if ticket.state in by_state:
                by_state[ticket.state].append(ticket)
        # An entry's waiting runs ask together, or a newer one could take an older one's turn.
        due = {t.delivery.header.key.name for t in by_state["new"] if uptime >= t.ask_at}
        wanted = by_state["asking"] + [
            t for t in by_state["new"] if t.delivery.header.key.name in due
        ]
        return by_state["ended"], sorted(wanted, key=lambda t: t.delivery.header.key.position)

    def _follow(self, ticket: Ticket) -> None:
        host, uptime, is_new = self._host, self._clock.uptime(), ticket.state == "new"
        if ticket.verdict in ("start", "untracked"):
            if is_new and ticket.will_ask:
                ticket.state = "admitted"
            else:
                ticket.state, ticket.started_at = "running", self._clock.now()
            host.act(ticket, "hand over" if is_new else "start")
        elif ticket.verdict != "wait":
            del self.tickets[ticket.delivery.id]
            host.act(ticket, "drop")
        elif is_new and uptime - ticket.received_at < self._timings.longest_wait:
            if not ticket.ask_at:
                host.act(ticket, "set aside")
            ticket.ask_at = uptime + self._timings.ask_again
        else:  # It has waited for too long, or would take up a place in the pool by waiting.
            self._give_back(ticket)

    def _clean_up(self, ended: list[Ticket], judged: list[Ticket]) -> None:
        """Leave no lock held, and no result pending, for a run that is skipped or stopped."""
        stopped = [t for t in ended if t.takes_lock and t.ending is t.cause]
        unfinished = [t for t in stopped if t.cause and t.cause.state in ("revoked", "expired")]
        unfinished += [ticket for ticket in judged if ticket.is_skipped]
        # The message of a cancelled run counts as a copy. A true copy's lock is the original's.
        copies = [ticket for ticket in judged if ticket.takes_lock and ticket.verdict == "copy"]
        if unfinished or copies:
            with self._calling():  # Results and locks are often on the store's server.
                unfinished += [t for t in copies if self._gate.was_cancelled(t.delivery)]
                for ticket in unfinished:
                    self._host.clean_up(ticket)

    def _look_for_cancels(self) -> None:
        if self._clock.uptime() < self._cancels_at:
            return
        running = [t for t in self.tickets.values() if t.state == "running"]
        if stoppable := {t.delivery: t for t in running if not t.is_being_stopped}:
            with self._calling():
                cancelled = self._gate.cancelled(list(stoppable))
            for delivery in cancelled:
                stoppable[delivery].is_being_stopped = True
                self._host.act(stoppable[delivery], "terminate")
        self._cancels_at = self._clock.uptime() + self._timings.look_for_cancels
