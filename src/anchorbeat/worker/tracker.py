"""The thread that makes all of a worker's calls to the store, so that nothing else waits for one.

A run is recorded as started before its task begins, so that it is never sent again by mistake.
The task asks when the pool gets to it.
"""

from collections import deque
from collections.abc import Callable
from contextlib import suppress
from threading import Event, Thread
from typing import Literal

from anchorbeat.app.task_locks import takes_lock
from anchorbeat.errors import AnchorbeatError
from anchorbeat.model.alerts import Alerts, logger
from anchorbeat.model.clock import Clock
from anchorbeat.runs import Delivery, Ending, Verdict
from anchorbeat.triggers.instants import SECOND
from anchorbeat.worker.mailboxes import Mailboxes
from anchorbeat.worker.store_link import StoreLink
from anchorbeat.worker.ticket import Answer, Ticket
from anchorbeat.worker.timings import Timings

# What the consumer is to do with a ticket.
Action = Verdict | Literal["set aside", "give back", "cut off", "terminate"]
Actions = list[tuple[Ticket, Action]]

_ANSWERS: dict[Verdict, Answer] = {
    "start": "start",
    "untracked": "start",
    "wait": "give back",
    "copy": "drop",
    "overlap": "drop",
}
# While the store is stalled. Beyond these, scheduled messages fill the worker's prefetch.
_MOST_SET_ASIDE = 500
_CLOSING_SECONDS = 10


class Tracker:
    def __init__(
        self,
        store: StoreLink,
        mailboxes: Mailboxes,
        act: Callable[[Actions], None],
        timings: Timings,
        clock: Clock,
    ) -> None:
        self.store, self._mailboxes, self._act = store, mailboxes, act
        self._timings, self._clock = timings, clock
        self._arriving: deque[Ticket] = deque()
        self._tickets: list[Ticket] = []
        self._alerts = Alerts()
        self._cancels_at = 0
        self._is_closing = Event()
        self._thread = Thread(target=self._run, name="anchorbeat-tracker", daemon=True)

    def start(self) -> None:
        if self._thread.ident is None:
            self._thread.start()
            Thread(target=self._watch_store, name="anchorbeat-watchdog", daemon=True).start()

    def add(self, ticket: Ticket) -> None:
        self._arriving.append(ticket)
        self._mailboxes.doorbell.ring()

    def close(self) -> None:
        """Record the last endings, and give back what has not started."""
        if self._thread.is_alive():
            self._is_closing.set()
            self._mailboxes.doorbell.ring()
            self._thread.join(_CLOSING_SECONDS)

    def _run(self) -> None:
        timings = self._timings
        while not self._is_closing.is_set():
            try:
                with self.store.lock:
                    self._do_round()
            except Exception:
                logger.exception("Unexpected error while following scheduled tasks.")
                self._is_closing.wait(1)
            if self.store.has_failed:
                rest = timings.ask_again if self._tickets else timings.heartbeat
                self._is_closing.wait(rest / SECOND)
            elif not self._arriving:
                rest = timings.poll if self._tickets else timings.heartbeat
                self._mailboxes.doorbell.wait(rest / SECOND)
        with suppress(AnchorbeatError), self.store.lock:
            self._leave()

    def _watch_store(self) -> None:
        """This needs a thread of its own, since a call to a store that hangs takes seconds."""
        timings, store = self._timings, self.store
        rest = timings.slow
        while not self._is_closing.wait(rest / SECOND):
            with store.lock:
                if store.is_stalled:
                    self._make_room()
                rest = timings.poll if store.is_stalled and self._tickets else timings.slow

    def _do_round(self) -> None:
        try:
            self.store.heartbeat_if_due()
            self._observe()
            self._report_and_ask()
            self._look_for_cancels()
        except AnchorbeatError as error:
            if self._tickets:  # A worker that gets no scheduled task is never troubled.
                message = f"Giving scheduled tasks back until the store can be used. {error}"
                self._alerts.report("the store", message)
        else:
            self._alerts.clear("the store")

    def _observe(self) -> None:
        while self._arriving:
            self._tickets.append(self._arriving.popleft())
        uptime, now = self._clock.uptime(), self._clock.now()
        for ticket in self._tickets:
            if ticket.stage == "handed" and ticket.ending is None:
                ticket.observe(self._mailboxes, uptime, now)
            elif ticket.stage == "new" and ticket.received.is_stale:
                ticket.ending = Ending("queued", now)
        self._forget([each for each in self._tickets if each.ending and not each.is_on_record])

    def _report_and_ask(self) -> None:
        endings = [(t.delivery, t.ending) for t in self._tickets if t.ending and t.is_on_record]
        wanted = self._wishes()
        if self.store.stays_slow:
            self._exchange(endings, wanted)
        else:
            # Starts go alone: once on record, they must not wait for the others' further trips.
            waiting = [wish for wish in wanted if wish[0].is_waiting_to_start]
            self._exchange(endings, [wish for wish in wanted if not wish[0].is_waiting_to_start])
            self._exchange([], [wish for wish in waiting if not wish[0].ending])

    def _exchange(
        self, endings: list[tuple[Delivery, Ending]], wanted: list[tuple[Ticket, bool]]
    ) -> None:
        """Tell the store of endings and wishes, and follow its verdicts."""
        for ticket, starts in wanted:
            ticket.is_on_record = True
            ticket.is_recorded_running |= starts
        if not (endings or wanted):
            return
        with self.store.calling() as gate:
            verdicts = gate.exchange(endings, [(t.delivery, starts) for t, starts in wanted])
            answered = [
                (ticket, starts, verdict, gate.last_success(ticket.delivery))
                for (ticket, starts), verdict in zip(wanted, verdicts, strict=True)
            ]
        reported = {delivery for delivery, _ in endings}
        ended = [ticket for ticket in self._tickets if ticket.delivery in reported]
        self._forget(ended)
        actions = [(each[0], self._follow(*each)) for each in answered]
        self._act([(ticket, action) for ticket, action in actions if action])
        self._clear_up(ended, [(ticket, verdict) for ticket, _, verdict, _ in answered])

    def _wishes(self) -> list[tuple[Ticket, bool]]:
        """Return the deliveries to record, oldest run first: as running, or else as prefetched."""
        uptime, wanted = self._clock.uptime(), []
        # An entry's waiting runs ask together, or a newer one could take an older one's turn.
        new = (ticket for ticket in self._tickets if ticket.stage == "new")
        asking = {ticket.delivery.header.key.name for ticket in new if uptime >= ticket.ask_at}
        for ticket in self._tickets:
            if ticket.ending:
                continue
            if ticket.stage == "new":
                if ticket.delivery.header.key.name in asking and ticket.has_slot(self._mailboxes):
                    wanted.append((ticket, ticket.is_ungated))
            elif ticket.is_waiting_to_start:
                wanted.append((ticket, True))
        return sorted(wanted, key=lambda pair: pair[0].delivery.header.key.position)

    def _follow(
        self, ticket: Ticket, starts: bool, verdict: Verdict, last_success: int | None
    ) -> Action | None:
        uptime = self._clock.uptime()
        ticket.is_recorded_running = starts and verdict == "start"
        ticket.is_ungated |= verdict == "untracked"
        if ticket.stage == "new" and verdict == "wait":
            ticket.ask_at = uptime + self._timings.ask_again
            if uptime - ticket.received_at < self._timings.longest_wait:
                return None if ticket.is_set_aside else "set aside"
            ticket.stage = "decided"
            return "give back"
        answer = _ANSWERS[verdict] if starts or verdict not in ("start", "wait") else None
        ticket.tell(self._mailboxes, answer, uptime, last_success)
        if ticket.stage != "new":
            return None
        ticket.stage = "decided"
        return verdict

    def _clear_up(self, ended: list[Ticket], judged: list[tuple[Ticket, Verdict]]) -> None:
        """Do for runs that will not finish what their tasks would have done at their end."""
        skipped = [t.received for t, verdict in judged if verdict == "overlap"]
        stopped = [t.received for t in ended if t.was_stopped and takes_lock(t.received.task)]
        copies = [t.received for t, v in judged if v == "copy" and takes_lock(t.received.task)]
        if skipped or stopped or copies:
            # The result backend and the locks are often on the store's server.
            with self.store.calling() as gate:
                for received in skipped:
                    received.store_skip()
                for received in skipped + stopped:
                    received.free_lock()
                for received in copies:
                    if gate.was_cancelled(received.delivery):
                        received.free_lock()

    def _make_room(self) -> None:
        """Let other tasks past while the store is stalled, and other workers have ours."""
        self._observe()
        uptime, actions = self._clock.uptime(), Actions()
        waiting = [t for t in self._tickets if t.stage == "new" or t.is_waiting_to_start]
        for number, ticket in enumerate(each for each in waiting if not each.ending):
            is_late = self.store.has_failed and uptime - ticket.received_at > self._timings.cut_off
            if ticket.stage != "new":
                if is_late:
                    ticket.tell(self._mailboxes, "give back", uptime)
            elif is_late:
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

    def _look_for_cancels(self) -> None:
        if self._clock.uptime() < self._cancels_at:
            return
        running = {
            ticket.delivery: ticket
            for ticket in self._tickets
            if ticket.arrived_at and not (ticket.ending or ticket.is_being_stopped)
        }
        if running:
            with self.store.calling() as gate:
                cancelled = [running[delivery] for delivery in gate.cancelled(list(running))]
            for ticket in cancelled:
                ticket.is_being_stopped = True
            self._act([(ticket, "terminate") for ticket in cancelled])
        self._cancels_at = self._clock.uptime() + self._timings.look_for_cancels

    def _leave(self) -> None:
        self.store.has_left = True
        self._observe()
        now = self._clock.now()
        endings = [(t.delivery, t.last_word(now)) for t in self._tickets if t.is_on_record]
        with self.store.calling() as gate:
            gate.exchange(endings)
            gate.leave()
