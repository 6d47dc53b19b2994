"""What a leader does from time to time, in threads beside the loop. None of it needs the fence."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass

from anchorbeat.beat.chores import health, housekeeping, settler
from anchorbeat.beat.chores.recovery import Recovery
from anchorbeat.beat.context import Context
from anchorbeat.beat.elector import Elector
from anchorbeat.errors import StoreUnavailable
from anchorbeat.model.alerts import logger
from anchorbeat.triggers.instants import MINUTE, SECOND

# Chores wait for a burst to end, but no longer than this.
_LONGEST_DELAY = 10 * SECOND
# An idle leader wakes up every 0.75 seconds (`_IDLE_POLL` in `replica.py`). This period is a little
# shorter, so that settling is due at each of those wake-ups.
_SETTLING_PERIOD = SECOND * 7 // 10
_RECOVERY_PERIOD = 5 * SECOND


@dataclass(eq=False)
class _Chore:
    # Does a bounded amount of work, and returns True if more is waiting.
    work: Callable[[], bool | None]
    period: int
    # Asked in the loop, because waking a thread that finds nothing costs more than the question.
    may_have_work: Callable[[], bool] = lambda: True
    due: int = 0
    # Its latest job, which yields None for as long as it is running.
    job: Iterator[None] | None = None


class Chores:
    def __init__(self, context: Context, electors: Mapping[str, Elector]) -> None:
        self._context, self._electors = context, electors
        self.recovery, self._auditor = Recovery(context), housekeeping.Auditor(context)
        self._chores = [
            _Chore(self.recover, _RECOVERY_PERIOD),
            _Chore(self.settle, _SETTLING_PERIOD, self._may_have_to_settle),
            _Chore(self._inspect, 15 * SECOND),
            _Chore(self.sweep, MINUTE),
        ]

    def start_those_due(self, *, is_busy: bool) -> None:
        uptime = self._context.clock.uptime()
        for chore in self._chores:
            # This is asked first, so that a job that has ended does not cost its chore a turn.
            is_running = chore.job is not None and next(chore.job, False) is None
            is_due = uptime >= chore.due + _LONGEST_DELAY * is_busy
            if is_due and not is_running and self._led():
                chore.due = uptime + chore.period
                if chore.may_have_work():
                    chore.job = self._context.offload(self._job(chore), chore)
                    next(chore.job, None)  # This starts it.

    def do_all(self) -> None:
        """Do them here and now, as a process that is about to exit must."""
        for chore in self._chores if self._led() else ():
            list(self._job(chore))

    def settle(self) -> bool:
        has_more = [settler.settle(self._context, schedule) for schedule in self._led()]
        return any(has_more)

    def _may_have_to_settle(self) -> bool:
        with suppress(StoreUnavailable):  # The loop reports an outage.
            return any(settler.may_have_work(self._context, each) for each in self._led())
        return False

    def _job(self, chore: _Chore) -> Iterator[None]:
        try:
            with suppress(StoreUnavailable):  # The loop reports an outage.
                while chore.work():
                    pass
        except Exception:
            logger.exception("Unexpected error in a chore. It will be tried again.")
        yield from ()

    def _led(self) -> dict[str, str]:
        """Return each schedule that this replica leads, with the identity of the store."""
        dispatchers = ((each.schedule, each.dispatcher) for each in list(self._electors.values()))
        return {schedule: one.store_identity for schedule, one in dispatchers if one}

    def recover(self) -> None:
        led = self._led()
        try:
            self.recovery.run(list(led), next(iter(led.values()), ""))
        except StoreUnavailable:
            self.recovery.note_store_failure()
            raise

    def _inspect(self) -> None:
        led = self._led()
        for schedule in led:
            if elector := self._electors.get(schedule):
                elector.watch_standbys()
        self._auditor.audit(led)
        health.report_hanging(self._context)

    def sweep(self) -> bool:
        led = self._led()
        return bool(led) and housekeeping.sweep(self._context, next(iter(led.values())))
