"""The thread that runs a worker's tracker, so that nothing else ever waits for the store."""

import _thread
import time
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from threading import Event, Lock, Thread
from typing import Any

from anchorbeat.app.stores import open_repository
from anchorbeat.errors import AnchorbeatError
from anchorbeat.model.alerts import logger
from anchorbeat.model.clock import Clock
from anchorbeat.model.stdlib import unpatched
from anchorbeat.runs.gate import Gate
from anchorbeat.runs.rules import Ending
from anchorbeat.triggers.instants import SECOND
from anchorbeat.worker.channel import Listener, reply
from anchorbeat.worker.tracker import Host, Timings, Tracker

_CLOSING_SECONDS = 10
_GATHER_SECONDS_A_TASK, _LONGEST_GATHER_SECONDS = 0.002, 0.008


class TrackerThread:
    def __init__(self, consumer: Any, host: Host, timings: Timings) -> None:
        """Raise InvalidSetting if the app has no store that can be used."""
        self._app, self._timings, self._clock = consumer.app, timings, Clock()
        self._gate = Gate(open_repository(self._app), consumer.hostname, self._clock)
        # A consumer that has no event loop waits for each verdict, so nothing would pile up.
        self._gathers = bool(consumer.hub)
        self.tracker = Tracker(self._gate, host, self._clock, timings, self._unlocked)
        self.listener = Listener()
        # Calls to the tracker that other threads have left for this one to make.
        self._inbox: deque[tuple[Callable[..., None], tuple[Any, ...]]] = deque()
        # Whether a task or the consumer is waiting for the next step.
        self._is_urgent = False
        # The thread holds this except while it calls the store, when the watchdog may take over.
        self._lock = Lock()
        self._is_closing = Event()
        self._thread = Thread(target=self._run, name="anchorbeat-tracker", daemon=True)

    def start(self) -> None:
        self._thread.start()
        Thread(target=self._watch, name="anchorbeat-watchdog", daemon=True).start()
        if (start_thread := unpatched("_thread", "start_new_thread")) != _thread.start_new_thread:
            start_thread(self._send_spare_heartbeats, ())

    def post(self, method: Callable[..., None], *arguments: Any, is_urgent: bool = False) -> None:
        """Have a method of the tracker called. This is for any thread, and does not block."""
        self._inbox.append((method, arguments))
        # With tickets, the thread wakes up often by itself.
        if (is_urgent or not self.tracker.tickets) and not self._is_urgent:
            self._is_urgent = True
            self.listener.wakeup.set()

    def close(self, **_: Any) -> None:
        """Record the last endings, and give up what has not started."""
        self._is_closing.set()
        if self._thread.is_alive():
            self.listener.wakeup.set()
            self._thread.join(_CLOSING_SECONDS)

    def _run(self) -> None:
        tracker, timings, stepped_at = self.tracker, self._timings, 0
        with self._lock:
            while not self._is_closing.is_set():
                try:
                    # After a failure the store gets a rest, however urgent the news.
                    rest = timings.ask_again if tracker.has_failed else timings.poll
                    is_urgent = self._is_urgent and not tracker.has_failed
                    if is_urgent or self._clock.uptime() - stepped_at >= rest:
                        self._is_urgent = False
                        self._read_inbox()
                        tracker.step()
                        stepped_at = self._clock.uptime()
                        self._gather()
                    tracker.make_room()
                    is_idle = not (tracker.tickets or self._inbox or self._is_urgent)
                    wait = timings.heartbeat if is_idle else timings.poll
                    self._receive(0 if self._is_urgent and not tracker.has_failed else wait)
                except Exception:
                    logger.exception("Unexpected error while following scheduled tasks.")
                    self._is_closing.wait(1)
            self._receive(0)
            with suppress(AnchorbeatError):
                tracker.leave()

    def _gather(self) -> None:
        """Let news pile up for a moment, if it comes from several tasks at once.

        A call to the store costs far more than each task that it is about. The pause delays only
        a start that is asked for just after a call, and never lies between a record and its start.
        """
        running = sum(ticket.state == "running" for ticket in self.tracker.tickets.values())
        if self._gathers and running > 1:
            time.sleep(min(running * _GATHER_SECONDS_A_TASK, _LONGEST_GATHER_SECONDS))

    def _receive(self, wait: int) -> None:
        """Pass on to the tracker what the pool and the worker's other threads have to say."""
        for connection, (delivery_id, ending) in self.listener.receive(wait / SECOND):
            if ending:
                self.tracker.report(delivery_id, Ending(*ending))
            elif ticket := self.tracker.ask(delivery_id):
                ticket.message.asker, self._is_urgent = connection, True
            else:
                reply(connection, ("give back", None))
        self._read_inbox()

    def _read_inbox(self) -> None:
        while self._inbox:
            method, arguments = self._inbox.popleft()
            method(*arguments)

    @contextmanager
    def _unlocked(self) -> Iterator[None]:
        self._lock.release()
        try:
            yield
        finally:
            self._lock.acquire()

    def _watch(self) -> None:
        """Make room while the tracker's thread is stuck in a call to a store that hangs."""
        tracker, timings = self.tracker, self._timings
        while not self._is_closing.wait((timings.poll if tracker.stalled_for else SECOND) / SECOND):
            if tracker.stalled_for > timings.cut_off and self._lock.acquire(blocking=False):
                try:
                    self._receive(0)
                    tracker.make_room()
                finally:
                    self._lock.release()

    def _send_spare_heartbeats(self) -> None:
        """Keep a gevent or eventlet worker alive in the store, from a real thread.

        There the tracker's thread is a greenlet, and stands still while a task computes or waits in
        a C driver. The worker would be taken for dead, and the next run would start beside it.
        """
        # It has connections of its own, since a green socket belongs to one thread.
        repository, period = open_repository(self._app), self._timings.heartbeat
        while not self._is_closing.is_set():
            if self._clock.uptime() > self.tracker.heartbeat_at + period:
                with suppress(Exception):  # The tracker reports a store that is away.
                    self._gate.stay_alive(repository)
            unpatched("time", "sleep")(period / SECOND)
