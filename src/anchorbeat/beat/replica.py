"""One scheduler process: it leads whichever schedules it can, and does the chores for those."""

import os
import socket
from collections.abc import Callable, Collection
from contextlib import suppress
from uuid import uuid4

from anchorbeat.beat.chores.runner import Chores
from anchorbeat.beat.context import Context
from anchorbeat.beat.elector import Elector
from anchorbeat.beat.lease import RENEWAL, LeaseLost
from anchorbeat.beat.working_set import WorkingSet
from anchorbeat.errors import AnchorbeatError, BrokerUnavailable, NewerFormat, StoreUnavailable
from anchorbeat.model.clock import Backoff, StoreClock
from anchorbeat.model.entry import DEFAULT_SCHEDULE
from anchorbeat.store import END_OF_TIME, upgrade
from anchorbeat.store.tables import (
    ALL,
    DEADLINES,
    INBOX,
    LEASES,
    NOTES,
    PROGRESS,
    RUNS,
    read_index,
)
from anchorbeat.triggers.instants import MINUTE, SECOND

# How often a standby asks whether the lease is free, and a leader in trouble tries again.
POLL = SECOND // 2
# How often an idle leader asks for changes. If a run is due within a second, it sleeps until then
# instead, since waking up is most of what an idle process costs.
_IDLE_POLL = 3 * SECOND // 4
# The least rest after a batch, so that runs spread thinly by jitter still share round trips.
_GATHER = SECOND // 50
# A loop that has been stuck for longer than this no longer has its leases renewed for it.
_WEDGED = MINUTE
# A lease that the loop has not renewed for this long is renewed by another thread.
_NEGLECTED = 2 * RENEWAL + POLL
_MAKE_WAY_AFTER = 20 * SECOND
# How often to look which named schedules there are, apart from those that have changes.
_DISCOVERY = 10 * SECOND
# A one-shot tick that is kept this long, by slow user code say, takes on what has come due since.
_LONG_PASS = 30 * SECOND
# Spare time is used in slices of this length, so that the lease and the inbox do not wait.
_SLICE = SECOND // 10


class Replica:
    def __init__(self, context: Context, served: Collection[str] | None = None) -> None:
        self.context, self._served = context, served
        context.clock = self._clock = StoreClock(context.clock, context.repository.now)
        self.name = f"{socket.gethostname()}:{os.getpid()}:{uuid4().hex[:6]}"
        self.electors: dict[str, Elector] = {}
        self.chores = Chores(context, self.electors)
        declared = {entry.policy.schedule for entry in context.declared.values()}
        self._always_served = set(served or {DEFAULT_SCHEDULE, *declared})
        # Schedules whose entries and runs are all gone, so that only a lease and a checkpoint are
        # left. Whichever replica leads one deletes those.
        self._over: set[str] = set()
        self._started_at = self._ticked_at = self._clock.uptime()
        self._discovered_at: int | None = None
        self._store_outage = Outage(context, "the store", longest_rest=SECOND)
        self._broker_outage = Outage(context, "the broker", longest_rest=3 * SECOND)

    def tick(self) -> int:
        """Do a bounded amount of work, and return the microseconds until there is more."""
        counted = self.context.tally.total()
        wait = self.serve()
        if wait and self.context.tally.total() > counted:  # Runs have been sent or skipped.
            wait = max(wait, _GATHER)
        if self._store_outage.error:
            return wait
        self.chores.start_those_due(is_busy=wait == 0)
        return self._prepare(wait) if wait >= _GATHER else wait

    def serve(self, until: int = END_OF_TIME) -> int:
        """Do the part of a tick that cannot be put off: a batch for each schedule.

        A one-shot tick gives `until`, so that it ends although further runs keep coming due.
        """
        self._ticked_at = self._clock.uptime()
        try:
            self._follow_store_clock()
            now = min(until, self._clock.now())
            changed = self._find_schedules()
            electors = list(self.electors.values())
            with self.context.loading():
                wait = min(self._serve(each, now, each.schedule in changed) for each in electors)
        except (StoreUnavailable, NewerFormat) as error:
            self.chores.recovery.note_store_failure()
            self._store_outage.note(error)
            return self._store_outage.rest()
        self._store_outage.end()
        if self._broker_outage.error and self._broker_outage.retry_at <= self._ticked_at:
            # No schedule has met the outage again. But a standby sends nothing, so it must connect.
            try:
                self.context.publisher.connect()
                self._broker_outage.end()
            except BrokerUnavailable as error:
                self._broker_outage.note(error)
        return wait

    def run_once(self, sleep: Callable[[float], None]) -> bool:
        """Send all that is due now. Return whether any schedule was this replica's to lead."""
        self._follow_store_clock()
        now = self._clock.now()
        while True:
            wait = self.serve(now)
            if error := self._store_outage.error or self._broker_outage.error:
                raise error
            leading = [each for each in self.electors.values() if each.lease.is_held]
            if all(each.dispatcher and each.dispatcher.is_caught_up(now) for each in leading):
                break
            sleep(min(wait, _GATHER) / SECOND)
            # If the clock has stepped back, what was due by the old time must not be sent.
            if not now <= self._clock.now() <= now + _LONG_PASS:
                now = self._clock.now()
        self.chores.do_all()
        # User code that builds a lost run again is waited for. After a minute it is given up.
        while self.chores.recovery.resender.is_waiting:
            sleep(POLL / SECOND)
            self.chores.recover()
        for elector in self.electors.values():
            if elector.broker_conflict and not elector.lease.is_held:
                elector.lease.stay_listed(elector.broker_conflict)
        return bool(leading)

    def keep_leases(self) -> int:
        """Renew from another thread what a busy loop has not, unless the loop seems stuck.

        Return the time until a lease may next need that.
        """
        held = [each.lease for each in list(self.electors.values()) if each.lease.is_held]
        for lease in held if self._clock.uptime() - self._ticked_at <= _WEDGED else ():
            if lease.age >= _NEGLECTED:
                with suppress(LeaseLost, StoreUnavailable):  # The loop finds out by itself.
                    lease.renew()
        return max(_NEGLECTED - max((lease.age for lease in held), default=0), POLL)

    def working_sets(self) -> list[WorkingSet]:
        """Return the entries in memory, for each schedule that this replica leads."""
        return [each.dispatcher.entries for each in self.electors.values() if each.dispatcher]

    def drop_state(self) -> None:
        for elector in self.electors.values():
            elector.drop_state()

    def close(self) -> None:
        """Give the leases back. A burst that is cut short is sent again, and dropped by workers."""
        with suppress(StoreUnavailable):
            for elector in self.electors.values():
                elector.leave()

    def _follow_store_clock(self) -> None:
        """Compare this machine's clock with the store's, and report for as long as it is wrong."""
        self._clock.sync()
        if error := self._clock.error:
            self.context.alerts.report(
                "this machine's clock",
                f"This machine's clock is {abs(error) / SECOND:,.0f} s "
                f"{'ahead of' if error > 0 else 'behind'} the store's, so runs follow the store's. "
                "Set the one that is wrong, and keep both in step with NTP.",
            )
        else:
            self.context.alerts.clear("this machine's clock")

    def _find_schedules(self) -> set[str]:
        """Have an elector for each schedule to serve, and return those that have changes."""
        repository, uptime = self.context.repository, self._clock.uptime()
        if self._discovered_at is None:
            upgrade.ensure_current(repository)
        changed = {read_index(name)[1] for name in repository.indexes(INBOX)}
        wanted = self._always_served | changed
        if self._discovered_at is None or uptime - self._discovered_at >= _DISCOVERY:
            tables = PROGRESS, RUNS, NOTES, DEADLINES
            names = [name for codec in tables for name in repository.indexes(codec)]
            indexes = (read_index(name) for name in names if name != ALL)
            wanted |= {schedule for kind, schedule, _ in indexes if kind != "worker"}
            self._over = {schedule for schedule, _ in repository.scan(LEASES)} - wanted
            for schedule in self.electors.keys() - wanted - self._over:
                self.electors.pop(schedule).leave()
            self._discovered_at = uptime
            wanted |= self._over
        self._over -= changed
        for schedule in sorted(wanted - self.electors.keys()):
            if self._served is None or schedule in self._served:
                started = self._clock.now() - (self._clock.uptime() - self._started_at)
                self.electors[schedule] = Elector(
                    self.context, self._clock, schedule, self.name, started
                )
        return changed

    def _serve(self, elector: Elector, now: int, has_inbox: bool) -> int:
        if not elector.lease.is_held:
            elector.contend(now)
            if not elector.lease.is_held:
                return POLL
            # A new leader tries the broker at once, and gets its full time before it makes way.
            self._broker_outage.began = self._broker_outage.retry_at = self._clock.uptime()
            return 0
        if elector.schedule in self._over:
            self.electors.pop(elector.schedule).leave(for_good=True)
            return POLL
        may_send = self.context.may_send(elector.schedule)
        try:
            can_send = may_send and self._broker_outage.rest() == 0
            if can_send:
                self.context.publisher.connect()
            elector.lead(now, can_send=can_send, has_inbox=has_inbox)
        except BrokerUnavailable as error:
            self._broker_outage.note(error)
            if self._clock.uptime() - self._broker_outage.began > _MAKE_WAY_AFTER:
                elector.make_way()
        if rest := self._broker_outage.rest() if may_send else _GATHER:
            return min(rest, POLL)
        wait = elector.dispatcher.wait(now) if elector.dispatcher else 0
        return wait if wait <= SECOND else _IDLE_POLL

    def _prepare(self, wait: int) -> int:
        """Use spare time to prepare the messages of loaded entries. Return what is left of it."""
        began = self._clock.uptime()
        deadline = began + min(wait - _GATHER // 2, _SLICE)
        for entries in self.working_sets():
            while entries.unprepared and self._clock.uptime() < deadline:
                entries.prepare_next()
            if entries.unprepared and wait > _SLICE:
                return 0
        return max(wait - (self._clock.uptime() - began), 0)


class Outage:
    """A server that cannot be reached. That is logged once, and it is retried with backoff."""

    def __init__(self, context: Context, subject: str, longest_rest: int) -> None:
        self._clock, self._alerts = context.clock, context.alerts
        self._subject, self._backoff = subject, Backoff(SECOND // 50, longest_rest)
        # The latest failure, or None while the server is well.
        self.error: AnchorbeatError | None = None
        self.began = self.retry_at = self._failures = 0

    def note(self, error: AnchorbeatError) -> None:
        if self.error is None:
            self.began, self._failures = self._clock.uptime(), 0
        self.error = error
        self._failures += 1
        self.retry_at = self._clock.uptime() + self._backoff.rest(self._failures)
        message = f"Cannot use {self._subject}. Runs stay owed until it is back. {error}"
        self._alerts.report(self._subject, message)

    def end(self) -> None:
        self.error = None
        self._alerts.clear(self._subject)

    def rest(self) -> int:
        """Return the time until the server is to be tried again."""
        return max(self.retry_at - self._clock.uptime(), 0) if self.error else 0
