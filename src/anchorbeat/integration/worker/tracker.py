"""The thread that makes all of a worker's calls to the store, so that nothing else waits for one.

A run is recorded as started before its task begins, so that it is never sent again by mistake.
Usually the task asks when the pool gets to it. A worker that is racing through short tasks gives
the permission along with the message instead, and takes it back if it is not used at once.
"""

from collections import deque
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from threading import Event, Thread
from typing import Any, Literal

from anchorbeat.admission import Delivery, Ending, Gate, Verdict
from anchorbeat.errors import AnchorbeatError
from anchorbeat.integration.worker.mailboxes import Mailboxes
from anchorbeat.integration.worker.ticket import Answer, Ticket
from anchorbeat.model.alerts import Alerts, logger
from anchorbeat.model.clock import Clock
from anchorbeat.model.members import WORKER_HEARTBEAT
from anchorbeat.triggers.instants import MINUTE, SECOND

# What the consumer is to do with a ticket.
Action = Verdict | Literal["set aside", "give back", "cut off", "terminate"]

_ANSWERS: dict[Verdict, Answer] = {
    "start": "start",
    "untracked": "start",
    "wait": "give back",
    "copy": "drop",
    "overlap": "drop",
}
# While the store is away. Beyond these, scheduled messages fill the worker's prefetch.
_MOST_SET_ASIDE = 100
# A worker that has started this many scheduled tasks within a second is racing.
_RACING = 50


@dataclass(frozen=True)
class Timings:
    heartbeat: int = WORKER_HEARTBEAT
    # How often to look for endings, and to ask again about a message that has to wait.
    poll: int = SECOND // 20
    ask_again: int = SECOND // 4
    look_for_cancels: int = SECOND
    # How long a permission that came with the message lasts.
    permission: int = SECOND // 4
    # How long a racing worker gathers messages for one round trip.
    gather: int = SECOND // 500
    # How long messages are kept while the store is away, and while they wait for another run.
    # Brokers take back one that stays unacknowledged for long.
    cut_off: int = 3 * SECOND
    longest_wait: int = 10 * MINUTE


class Tracker:
    def __init__(
        self,
        gate: Gate,
        mailboxes: Mailboxes,
        act: Callable[[list[tuple[Ticket, Action]]], None],
        queues: Callable[[], list[str]],
        timings: Timings,
        clock: Clock,
    ) -> None:
        self._gate, self._mailboxes, self._act, self._queues = gate, mailboxes, act, queues
        self._timings, self._clock = timings, clock
        self._arriving: deque[Ticket] = deque()
        self._tickets: list[Ticket] = []
        self._starts: deque[int] = deque([-SECOND] * _RACING, _RACING)
        self._alerts = Alerts()
        self._heartbeat_at = self._cancels_at = 0
        # Name of another worker -> when it last gave a message back for want of the store.
        self.cut_off: dict[str, int] = {}
        # Whether a verdict is worth a short wait: the last call to the store was answered.
        self.is_answering = True
        self._is_closing = Event()
        self._thread = Thread(target=self._run, name="anchorbeat-tracker", daemon=True)

    def start(self) -> None:
        if self._thread.ident is None:
            self._thread.start()

    def add(self, ticket: Ticket) -> None:
        self._arriving.append(ticket)
        if len(self._arriving) == 1:
            self._mailboxes.doorbell.ring()

    def close(self) -> None:
        """Record the last endings, and give back what has not started."""
        if self._thread.is_alive():
            self._is_closing.set()
            self._mailboxes.doorbell.ring()
            self._thread.join(10)

    def _run(self) -> None:
        while not self._is_closing.is_set():
            try:
                wait = self.step()
            except Exception:
                logger.exception("Unexpected error while following scheduled tasks.")
                wait = SECOND
            if not self._arriving or not self.is_answering:
                self._mailboxes.doorbell.wait(wait / SECOND)
            if self._is_racing() and not any(ticket.decided for ticket in self._arriving.copy()):
                self._is_closing.wait(self._timings.gather / SECOND)
        with suppress(AnchorbeatError):
            self._leave()

    def step(self) -> int:
        """Do one round of work, and return the time until the next."""
        while self._arriving:
            self._tickets.append(self._arriving.popleft())
        self._observe()
        uptime = self._clock.uptime()
        try:
            if not self.is_answering or uptime >= self._heartbeat_at:
                self._beat(uptime)
            self._exchange(uptime)
            if uptime >= self._cancels_at:
                self._look_for_cancels(uptime)
        except AnchorbeatError as error:
            self.is_answering = False
            if self._tickets:  # A worker that gets no scheduled task is never troubled.
                message = f"Giving scheduled tasks back until the store can be used. {error}"
                self._alerts.report("the store", message)
            self._make_room()
            return self._timings.ask_again if self._tickets else self._timings.heartbeat
        self.is_answering = True
        self._alerts.clear("the store")
        return self._timings.poll if self._tickets else self._timings.heartbeat

    def _observe(self) -> None:
        uptime, now = self._clock.uptime(), self._clock.now()
        for ticket in self._tickets:
            if ticket.stage == "handed" and ticket.ending is None:
                had_arrived = ticket.arrived_at
                ticket.observe(self._mailboxes, uptime, now)
                if ticket.arrived_at and not had_arrived:
                    self._starts.append(uptime)
            elif ticket.stage == "new" and ticket.received.is_stale:
                ticket.ending = Ending("queued", now)

    def _exchange(self, uptime: int) -> None:
        ended = [ticket for ticket in self._tickets if ticket.ending]
        is_racing = self._is_racing()
        wanted = [
            (ticket, starts)
            for ticket in self._tickets
            if not ticket.ending and (starts := self._wish(ticket, uptime, is_racing)) is not None
        ]
        if not (ended or wanted):
            return
        wanted.sort(key=lambda pair: pair[0].delivery.header.key.position)
        for ticket, starts in wanted:
            ticket.is_on_record = True
            ticket.is_recorded_running |= starts
        endings: list[tuple[Delivery, Any]] = [
            (t.delivery, t.ending) for t in ended if t.is_on_record
        ]
        verdicts = self._gate.exchange(endings, [(t.delivery, starts) for t, starts in wanted])
        self._forget(ended)
        pairs = zip(wanted, verdicts, strict=True)
        actions = [(t, self._follow(t, starts, verdict)) for (t, starts), verdict in pairs]
        self._act([(ticket, action) for ticket, action in actions if action])

    def _wish(self, ticket: Ticket, uptime: int, is_racing: bool) -> bool | None:
        """Return whether to record a delivery as running or as prefetched, or None for no change."""
        if ticket.stage == "new":
            if uptime < ticket.ask_at or self._mailboxes.is_full:
                return None
            return ticket.is_ungated or (is_racing and not ticket.received.has_eta)
        if ticket.stage != "handed" or ticket.is_ungated:
            return None
        if ticket.answer is None:
            return True if ticket.arrived_at else False if ticket.is_recorded_running else None
        is_unused = ticket.answer == "start" and not ticket.arrived_at
        if is_unused and uptime - ticket.answered_at > self._timings.permission:
            # The record changes in a later round, once it is sure that the task has not begun.
            ticket.tell(self._mailboxes, None, uptime)
        return None

    def _follow(self, ticket: Ticket, starts: bool, verdict: Verdict) -> Action | None:
        uptime = self._clock.uptime()
        ticket.is_recorded_running = starts and verdict == "start"
        if verdict == "untracked":
            ticket.is_ungated = True
        if ticket.stage == "new" and verdict == "wait":
            ticket.ask_at = uptime + self._timings.ask_again
            if uptime - ticket.received_at < self._timings.longest_wait:
                return None if ticket.is_set_aside else "set aside"
            ticket.stage = "decided"
            return "give back"
        answer = _ANSWERS[verdict] if starts or verdict not in ("start", "wait") else None
        ticket.tell(self._mailboxes, answer, uptime, self._gate.last_success(ticket.delivery))
        if ticket.stage == "handed":
            return None
        ticket.stage = "decided"
        return verdict

    def _make_room(self) -> None:
        """Let other tasks past while the store is away, and let other workers have these."""
        uptime = self._clock.uptime()
        self._forget([each for each in self._tickets if each.ending and not each.is_on_record])
        actions: list[tuple[Ticket, Action]] = []
        waiting = [each for each in self._tickets if each.stage == "new" and not each.ending]
        for number, ticket in enumerate(waiting):
            if uptime - ticket.received_at > self._timings.cut_off:
                ticket.stage = "decided"
                actions.append((ticket, "cut off"))
            elif number < _MOST_SET_ASIDE and not ticket.is_set_aside:
                actions.append((ticket, "set aside"))
        self._act(actions)

    def _forget(self, ended: list[Ticket]) -> None:
        if ended:
            gone = set(ended)
            self._tickets = [ticket for ticket in self._tickets if ticket not in gone]
            for ticket in ended:
                if ticket.slot is not None:
                    self._mailboxes.release(ticket.slot)

    def _beat(self, uptime: int) -> None:
        lately = [name for name, at in self.cut_off.copy().items() if uptime - at < MINUTE]
        self._gate.heartbeat(self._queues(), lately)
        self._heartbeat_at = uptime + self._timings.heartbeat

    def _look_for_cancels(self, uptime: int) -> None:
        self._cancels_at = uptime + self._timings.look_for_cancels
        running = {
            ticket.delivery: ticket
            for ticket in self._tickets
            if ticket.arrived_at and not (ticket.ending or ticket.is_being_stopped)
        }
        cancelled = [running[delivery] for delivery in self._gate.cancelled(list(running))]
        for ticket in cancelled:
            ticket.is_being_stopped = True
        self._act([(ticket, "terminate") for ticket in cancelled])

    def _is_racing(self) -> bool:
        return self._clock.uptime() - self._starts[0] < SECOND

    def _leave(self) -> None:
        self._observe()
        now, endings = self._clock.now(), []
        for ticket in self._tickets:
            unstarted = None if ticket.arrived_at or ticket.is_ungated else Ending("queued", now)
            if ticket.is_on_record and (ending := ticket.ending or ticket.signalled or unstarted):
                endings.append((ticket.delivery, ending))
        self._gate.exchange(endings)
        self._gate.leave()
