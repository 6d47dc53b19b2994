"""Which replica leads a schedule.

The lease row names the holder and never repeats a value. Every write of a leader expects that row
to be unchanged, so a leader that has been replaced can change nothing: this is the fence, and it
needs no clock. Clocks only decide when a standby may replace a silent leader, and when a leader
stops sending for fear that this has happened.

Beside the lease is the holder's pulse. It is dead when the store's clock passes its expiry, or
when a standby has watched it stay the same for as long, in case that clock has stepped back.
"""

import json
from contextlib import suppress
from uuid import uuid4

from anchorbeat.engine.context import Context
from anchorbeat.errors import CorruptRecord
from anchorbeat.model import records
from anchorbeat.model.records import SCHEDULES, STANDBYS, Heartbeat
from anchorbeat.repository import Change
from anchorbeat.triggers.instants import SECOND

DURATION = 5 * SECOND
RENEWAL = SECOND
_TRUSTED = DURATION - SECOND
_CLOCK_READING_LASTS = 30 * SECOND


class LeaseLost(Exception):
    """Another replica leads, or the state that this one led has gone."""


class Lease:
    def __init__(self, context: Context, schedule: str, replica: str) -> None:
        self._context, self._repository, self._clock = context, context.repository, context.clock
        self._replica = replica
        self._key, self._pulse_key = f"lease:{schedule}", f"pulse:{schedule}"
        self._standby_key = f"{schedule}:{replica}"
        self.keys = (self._key, self._pulse_key)
        self._held: str | None = None
        self._renewed_at = self._clock_read_at = self._stood_by_at = -_CLOCK_READING_LASTS
        self._store_offset = 0
        self._watched: tuple[str | None, int] = (None, 0)

    @property
    def is_held(self) -> bool:
        return self._held is not None

    @property
    def is_trusted(self) -> bool:
        return self.is_held and self._clock.uptime() - self._renewed_at < _TRUSTED

    @property
    def age(self) -> int:
        """The time since it was last renewed."""
        return self._clock.uptime() - self._renewed_at

    def is_free(self, pulse: str | None) -> bool:
        uptime = self._clock.uptime()
        try:
            last = Heartbeat.load(pulse or "")
        except CorruptRecord:
            return True
        if pulse != self._watched[0]:
            self._watched = (pulse, uptime)
        if last.replica == self._replica or uptime - self._watched[1] >= DURATION:
            return True
        # The estimate saves a round trip while the leader is well, but is not acted on.
        return self._store_now() >= last.until and self._store_now(fresh=True) >= last.until

    def acquire(self, lease: str | None, pulse: str | None, change: Change) -> bool:
        """Take over from the lease and pulse just read, together with a change."""
        term = 1
        with suppress(ValueError, TypeError, LookupError):
            term = int(json.loads(lease or "")["term"]) + 1
        mine = records.dumps({"holder": self._replica, "term": term, "nonce": uuid4().hex[:8]})
        change.expect.setdefault(SCHEDULES, {}).update({self._key: lease, self._pulse_key: pulse})
        change.put.setdefault(SCHEDULES, {})[self._key] = mine
        change.put[STANDBYS] = {self._standby_key: None}
        self._store_now(fresh=True)
        if self._commit_with_pulse(change):
            self._held = mine
        return self.is_held

    def commit(self, change: Change) -> bool:
        """Write through the fence, which also renews the lease."""
        held = self._held
        change.expect.setdefault(SCHEDULES, {})[self._key] = held
        return held is not None and self._commit_with_pulse(change)

    def renew(self) -> None:
        if not self.commit(Change()):
            raise LeaseLost

    def stand_by(self) -> None:
        """Show in `status` that this replica could take over."""
        if self._clock.uptime() - self._stood_by_at >= 2 * RENEWAL:
            self._stood_by_at = self._clock.uptime()
            self._repository.commit(Change(put={STANDBYS: {self._standby_key: self._pulse()}}))

    def forget(self) -> None:
        self._held = None

    def release(self) -> None:
        """Let a standby take over at once, and leave no sign of this replica."""
        held, self._held = self._held, None
        if held is not None:
            vacant = records.dumps({**json.loads(held), "holder": None})
            put = {self._key: vacant, self._pulse_key: None}
            self._repository.commit(Change({SCHEDULES: {self._key: held}}, {SCHEDULES: put}))
        elif self._stood_by_at > -_CLOCK_READING_LASTS:
            self._repository.commit(Change(put={STANDBYS: {self._standby_key: None}}))

    def _commit_with_pulse(self, change: Change) -> bool:
        began = self._clock.uptime()
        change.put.setdefault(SCHEDULES, {})[self._pulse_key] = self._pulse()
        committed = self._repository.commit(change)
        if committed:
            self._renewed_at = began
        return committed

    def _pulse(self) -> str:
        alerts = list(self._context.alerts.current.values())
        until = self._store_now() + DURATION
        return Heartbeat(
            self._replica, until, self._clock.now(), alerts, self._context.broker
        ).dump()

    def _store_now(self, *, fresh: bool = False) -> int:
        if fresh or self._clock.uptime() - self._clock_read_at >= _CLOCK_READING_LASTS:
            now = self._repository.now()
            self._clock_read_at = self._clock.uptime()
            self._store_offset = now - self._clock_read_at
        return self._clock.uptime() + self._store_offset
