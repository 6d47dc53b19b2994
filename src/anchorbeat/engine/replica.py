"""One scheduler process: it follows the catalog, and leads whichever schedules it can."""

import os
import socket
from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import suppress
from uuid import uuid4

from anchorbeat.engine.context import Context
from anchorbeat.engine.elector import Elector
from anchorbeat.engine.lease import RENEWAL, LeaseLost
from anchorbeat.engine.outage import Outage
from anchorbeat.errors import BrokerUnavailable, NewerFormat, StoreUnavailable
from anchorbeat.model.entry import DEFAULT_SCHEDULE, Entry
from anchorbeat.repository import claims, journal
from anchorbeat.repository.catalog import Catalog, Reloaded
from anchorbeat.triggers.instants import MINUTE, SECOND

# How often the store is asked for changes, and for a free lease.
POLL = SECOND // 2
# The least rest after a batch, so that runs spread thinly by jitter still share round trips.
_GATHER = SECOND // 50
# A loop that has been stuck for longer than this no longer has its leases renewed for it.
_WEDGED = MINUTE
_MAKE_WAY_AFTER = 20 * SECOND
# Chores wait for spare time, but no longer than this: the journal grows until it is folded.
_CHORES_OVERDUE = MINUTE
# A one-shot tick that is kept this long, by slow user code say, takes on what has come due since.
_LONG_PASS = 30 * SECOND
_PREPARE_AHEAD = 2 * journal.FOLD_EVERY_SECONDS * SECOND
_PREPARE_AT_ONCE = 100


class Replica:
    def __init__(
        self,
        context: Context,
        declared: Mapping[str, Entry],
        served: Collection[str] | None = None,
    ) -> None:
        self.context, self._clock = context, context.clock
        self.name = f"{socket.gethostname()}:{os.getpid()}:{uuid4().hex[:6]}"
        self.catalog = Catalog(context.repository, declared, context.read_entry, served)
        self.electors: dict[str, Elector] = {}
        self._always_served = served or [DEFAULT_SCHEDULE]
        self._started = self._clock.now()
        self._ticked_at = self._chores_at = self._clock.uptime()
        self._store_outage = Outage(context, "the store", longest_rest=SECOND)
        self._broker_outage = Outage(context, "the broker", longest_rest=3 * SECOND)
        self._chores: Iterator[None] | None = None
        self._to_prepare: list[str] = []

    def tick(self, now: int | None = None) -> int:
        """Do a bounded amount of work, and return the microseconds until there is more."""
        now = self._clock.now() if now is None else now
        sent = self.context.tally.total()
        wait = self.serve(now)
        if wait and self.context.tally.total() > sent:
            wait = max(wait, _GATHER)
        if self._store_outage.is_ongoing:
            return wait
        if wait >= _GATHER or self._ticked_at > self._chores_at + _CHORES_OVERDUE:
            return self._use_spare_time(now, wait)
        return wait

    def serve(self, now: int) -> int:
        """Do the part of a tick that cannot be put off: a batch for each schedule."""
        self._ticked_at = self._clock.uptime()
        failures = self._broker_outage.failures
        may_retry = self._broker_outage.is_ongoing and not self._broker_outage.rest()
        try:
            self._follow_changes(now)
            wait = min(self._serve_elector(elector, now) for elector in self.electors.values())
        except (StoreUnavailable, NewerFormat) as error:
            return self._store_outage.note(error)
        self._store_outage.end()
        if may_retry and self._broker_outage.failures == failures:
            self._end_broker_outage()
        return wait

    def run_once(self, sleep: Callable[[float], None]) -> bool:
        """Send all that is due now. Return whether any schedule was this replica's to lead."""
        now = self._clock.now()
        while True:
            wait = self.tick(now)
            self._store_outage.raise_if_any()
            self._broker_outage.raise_if_any()
            leading = [elector for elector in self.electors.values() if elector.lease.is_held]
            if all(elector.leader and elector.leader.is_settled(now) for elector in leading):
                break
            sleep(min(wait, _GATHER) / SECOND)
            if self._clock.now() - now > _LONG_PASS:
                now = self._clock.now()
        if leading:
            list(self._do_chores())
        return bool(leading)

    def keep_leases(self) -> None:
        """Renew from another thread what a busy loop has not, unless the loop seems stuck."""
        if self._clock.uptime() - self._ticked_at > _WEDGED:
            return
        for elector in list(self.electors.values()):
            if elector.lease.is_held and elector.lease.age > RENEWAL + POLL + SECOND // 10:
                with suppress(LeaseLost, StoreUnavailable):  # The loop finds out by itself.
                    elector.lease.renew()

    def drop_state(self) -> None:
        for elector in self.electors.values():
            elector.drop_state()

    def close(self) -> None:
        """Give the leases back. Nothing is saved: whatever counts was saved with its batch."""
        with suppress(StoreUnavailable):
            for elector in self.electors.values():
                elector.leave()

    def _follow_changes(self, now: int) -> None:
        if self.catalog.revision is None:
            self.drop_state()
            with self.context.loading():
                self.catalog.load()
        try:
            for edit in self.catalog.refresh():
                for schedule in {entry.policy.schedule for entry in edit if entry}:
                    if schedule in self.electors and (leader := self.electors[schedule].leader):
                        leader.follow(edit, now)
        except Reloaded:
            self.drop_state()
        for schedule in (*self._always_served, *self.catalog.schedules):
            if schedule not in self.electors:
                elector = Elector(self.context, self.catalog, schedule, self.name, self._started)
                self.electors[schedule] = elector

    def _end_broker_outage(self) -> None:
        """No schedule has met it again. But a standby sends nothing, so it has to connect."""
        try:
            self.context.publisher.connect()
        except BrokerUnavailable as error:
            self._broker_outage.note(error)
        else:
            self._broker_outage.end()

    def _serve_elector(self, elector: Elector, now: int) -> int:
        if not elector.lease.is_held:
            elector.contend(now)
            if not elector.lease.is_held:
                return POLL
            self._broker_outage.restart()
            return 0
        try:
            can_send = self._broker_outage.rest() == 0
            if can_send:
                self.context.publisher.connect()
            elector.lead(now, can_send=can_send)
        except BrokerUnavailable as error:
            self._broker_outage.note(error)
            if self._broker_outage.duration() > _MAKE_WAY_AFTER:
                elector.make_way()
        if rest := self._broker_outage.rest():
            return min(rest, POLL)
        if elector.leader is None:
            return 0
        waits = [POLL, elector.leader.backlog.wait()]
        if (due := elector.leader.timetable.next_due()) is not None:
            # Zero means a full batch is waiting. What came due during this one can be gathered.
            waits.append(max(due - self._clock.now(), int(due > now)))
        return min(wait for wait in waits if wait is not None)

    def _use_spare_time(self, now: int, wait: int) -> int:
        leaders = [elector.leader for elector in self.electors.values() if elector.leader]
        uptime = self._clock.uptime()
        if leaders and self._chores is None and uptime >= self._chores_at:
            self._chores_at = uptime + journal.FOLD_EVERY_SECONDS * SECOND
            self._chores = self.context.offload(self._do_chores(), "chores")
            soon = now + _PREPARE_AHEAD
            self._to_prepare = [name for one in leaders for name in one.timetable.due_by(soon)]
        if self._chores is not None:
            chores, self._chores = self._chores, None
            with suppress(StopIteration):
                next(chores)
                self._chores = chores
        deadline = uptime + min(wait - _GATHER // 2, SECOND // 10)
        while self._to_prepare and self._clock.uptime() < deadline:
            for name in self._to_prepare[-_PREPARE_AT_ONCE:]:
                if entry := self.catalog.find(name):
                    self.context.publisher.prepare(entry)
            del self._to_prepare[-_PREPARE_AT_ONCE:]
        if self._to_prepare and wait > SECOND // 10:
            return 0
        return max(wait - (self._clock.uptime() - uptime), 0)

    def _do_chores(self) -> Iterator[None]:
        with suppress(StoreUnavailable):  # The loop reports an outage.
            journal.fold(self.context.repository)
            claims.sweep(self.context.repository)
            for elector in list(self.electors.values()):
                elector.watch_standbys()
        yield from ()
