"""This replica's place at one named schedule: standing by, or leading."""

import logging
from contextlib import suppress
from functools import cached_property

from anchorbeat.engine import enrol
from anchorbeat.engine.checkpointer import Checkpointer
from anchorbeat.engine.context import Context
from anchorbeat.engine.dispatcher import Dispatcher
from anchorbeat.engine.lease import DURATION, RENEWAL, Lease, LeaseLost
from anchorbeat.errors import CorruptRecord
from anchorbeat.model import brokers, clock_steps, roster
from anchorbeat.model.alerts import logger
from anchorbeat.model.records import (
    FORMAT,
    META,
    SCHEDULES,
    STANDBYS,
    Checkpoint,
    Cursor,
    Heartbeat,
    check_format,
    checkpoint_key,
)
from anchorbeat.repository import Change
from anchorbeat.repository.catalog import Catalog
from anchorbeat.triggers.instants import SECOND, to_datetime


class Elector:
    def __init__(
        self, context: Context, catalog: Catalog, schedule: str, replica: str, started: int
    ) -> None:
        self._context, self._catalog, self._started = context, catalog, started
        self.schedule = schedule
        self.lease = Lease(context, schedule, replica)
        self.leader: Dispatcher | None = None
        self._checkpointer: Checkpointer | None = None
        # The way back if the store loses the checkpoint.
        self._last_seen: Checkpoint | None = None
        self._compared_with: str | None = None
        self._abstain_until: int | None = None

    def contend(self, now: int) -> None:
        """Take the lease if it is free, and otherwise be ready to."""
        repository, key = self._context.repository, checkpoint_key(self.schedule)
        lease, pulse, text = repository.get(SCHEDULES, [*self.lease.keys, key])
        with suppress(CorruptRecord):
            self._last_seen = Checkpoint.load(text or "")
        abstains = self._abstain_until and self._context.clock.uptime() < self._abstain_until
        if self.lease.is_free(pulse) and not abstains:
            self._acquire(lease, pulse, text)
            return
        with suppress(CorruptRecord):
            self._compare_brokers(Heartbeat.load(pulse or "").broker, [self._context.broker])
        self.lease.stand_by()
        theirs = self._last_seen.digest if self._last_seen else ""
        if theirs and theirs != self._compared_with:
            if self._compared_with is None:
                self._log("Standing by for schedule %r", "standby")
            if theirs == self._digest:
                self._context.alerts.clear(enrol.entries_subject(self.schedule))
            else:
                entries = enrol.code_entries(self._catalog, self.schedule)
                enrol.introduce(self._context, self.schedule, entries, now)
            self._compared_with = theirs

    def lead(self, now: int, *, can_send: bool) -> None:
        """Do one step's work. The catalog must have been refreshed since the lease was taken."""
        try:
            if not self.lease.is_trusted or (not can_send and self.lease.age >= RENEWAL):
                self.lease.renew()
            if self._checkpointer and self._correction(self._checkpointer.checkpoint, now):
                self.drop_state()
            if self.leader is None:
                with self._context.loading():
                    self.leader = self._open(now)
            self._watch_clock(self.leader.cursor, now)
            if can_send and self.lease.is_trusted:
                self.leader.step(now)
        except LeaseLost:
            self.lease.forget()
            self._step_down("Lost the lease of schedule %r, and standing by", logging.WARNING)

    def make_way(self) -> None:
        """Hand over to a standby, if there is one: it may be able to reach the broker."""
        if self.lease.is_held and self._live_standbys():
            self._abstain_until = self._context.clock.uptime() + DURATION
            self.leave()

    def leave(self) -> None:
        was_leading = self.lease.is_held
        try:
            self.lease.release()
        finally:
            if was_leading:
                self._step_down("Gave up the lease of schedule %r", logging.INFO)

    def drop_state(self) -> None:
        """Forget everything that the next step can read again from the store."""
        if self._checkpointer:
            self._last_seen = self._checkpointer.checkpoint
        self.leader = self._checkpointer = None

    def watch_standbys(self) -> None:
        standbys = self._live_standbys()
        if self.lease.is_held:
            self._compare_brokers(self._context.broker, [each.broker for each in standbys])

    def _live_standbys(self) -> list[Heartbeat]:
        """Return the standbys, and delete the rows of those that have died."""
        repository = self._context.repository
        rows = repository.scan(STANDBYS, prefix=f"{self.schedule}:", limit=1000)
        live, dead, now = [], dict(rows), repository.now()
        for key, text in rows:
            with suppress(CorruptRecord):
                if (pulse := Heartbeat.load(text)).until > now:
                    live.append(pulse)
                    del dead[key]
        if dead:
            repository.commit(Change(retire={STANDBYS: dead}))
        return live

    def _compare_brokers(self, leader: tuple[str, ...], standbys: list[tuple[str, ...]]) -> None:
        """Only report it: while a broker is being moved, the standby must be able to take over."""
        subject = f"the brokers of schedule {self.schedule!r}"
        if other := next((each for each in standbys if brokers.differ(leader, each)), None):
            self._context.alerts.report(subject, brokers.conflict(self.schedule, leader, other))
        else:
            self._context.alerts.clear(subject)

    def _acquire(self, lease: str | None, pulse: str | None, checkpoint: str | None) -> None:
        marker = f"schedule:{self.schedule}"
        stored_format, has_been_led = self._context.repository.get(META, ["format", marker])
        check_format(stored_format)
        change = Change(
            {META: {"format": stored_format}}, {META: {"format": str(FORMAT), marker: "1"}}
        )
        if not (has_been_led or lease or checkpoint or self._last_seen):
            # Nothing has ever been sent, so each entry is owed from its own `since`.
            first = Checkpoint(Cursor(0), self._catalog.revision or 0)
            change.put[SCHEDULES] = {checkpoint_key(self.schedule): first.dump()}
        if self.lease.acquire(lease, pulse, change):
            self._compared_with = None
            self._context.alerts.clear(enrol.entries_subject(self.schedule))
            self._log("Leading schedule %r", "leading")
            self._context.signals.send("leadership_gained", self.schedule)

    def _open(self, now: int) -> Dispatcher:
        fallback = self._last_seen or Checkpoint(Cursor(now), self._catalog.revision or 0)
        [text] = self._context.repository.get(SCHEDULES, [checkpoint_key(self.schedule)])
        checkpointer = Checkpointer(self._context, self.lease, self.schedule, text, fallback)
        if corrected := self._correction(checkpointer.checkpoint, now):
            logger.error(
                "The clock has been corrected: schedule %r had reached %s, and goes on from %s",
                self.schedule,
                to_datetime(checkpointer.checkpoint.cursor.instant),
                to_datetime(corrected.cursor.instant),
                extra={"event": "clock-corrected"},
            )
            checkpointer.checkpoint = corrected
        leader = Dispatcher(self._context, self._catalog, checkpointer, self._started, now)
        self._checkpointer = checkpointer
        return leader

    def _correction(self, checkpoint: Checkpoint, now: int) -> Checkpoint | None:
        return clock_steps.corrected(checkpoint, now, self._context.repository.now)

    def _watch_clock(self, cursor: Cursor, now: int) -> None:
        if cursor.instant - now > 2 * SECOND:
            message = (
                f"The clock is behind schedule {self.schedule!r}, which has already reached "
                f"{to_datetime(cursor.instant):%Y-%m-%d %H:%M:%S} UTC. Nothing is sent until "
                "then, so that no run is repeated."
            )
            self._context.alerts.report(self._clock_subject, message, logging.WARNING)
        elif cursor.instant <= now:
            self._context.alerts.clear(self._clock_subject)

    def _step_down(self, message: str, level: int) -> None:
        self.drop_state()
        self._context.alerts.current.pop(self._clock_subject, None)
        self._log(message, "stepped-down", level)
        self._context.signals.send("leadership_lost", self.schedule)

    def _log(self, message: str, event: str, level: int = logging.INFO) -> None:
        logger.log(level, message, self.schedule, extra={"event": event})

    @cached_property
    def _clock_subject(self) -> str:
        return f"the clock of schedule {self.schedule!r}"

    @cached_property
    def _digest(self) -> str:
        return roster.digest(enrol.code_entries(self._catalog, self.schedule))
