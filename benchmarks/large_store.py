"""A store with very many entries. Filling one takes long, so measures share it."""

import atexit
import time
from contextlib import contextmanager
from datetime import UTC, datetime, timedelta
from types import SimpleNamespace
from zoneinfo import ZoneInfo, available_timezones

from anchorbeat import Schedule, at, cron, every
from anchorbeat.model.clock import Clock
from anchorbeat.model.stdlib import batches
from anchorbeat.triggers.instants import SECOND
from benchmarks.stage import OURS, Stage, timed

STORES = ("Redis", "PostgreSQL")
# The command line sets this.
SIZE = SimpleNamespace(entries=1_000_000)

_ADDED_AT_ONCE = 100_000
_ZONES = [ZoneInfo(name) for name in sorted(available_timezones())[:400]]
_LATER = """
from anchorbeat.model.clock import Clock
from anchorbeat.store import Repository
for kind in Clock, Repository:
    kind.now = lambda self, now=kind.now: now(self) + {}
"""

_filled = {}


def due_together(number, due, prefix="entry"):
    """Daily crons in 400 zones, weekly ones in the app's zone, intervals and one-offs."""

    def daily(i):
        local = due.astimezone(_ZONES[i % 400])
        return cron(f"{local.minute} {local.hour} * * *", second=due.second, tz=local.tzinfo.key)

    kinds = [
        daily,
        lambda i: cron(f"{due.minute} {due.hour} * * {due:%w}", second=due.second),
        lambda i: every(f"{1 + i % 30} days", start=due, tz=_ZONES[i % 400].key),
        lambda i: at(due),
    ]
    for i in range(number):
        yield f"{prefix}-{i}", {"task": "noop", "args": [i]}, kinds[i % 4](i // 4)


class LargeStore(Stage):
    """Its entries are all idle until `midnight`, which is half a day away."""

    def __init__(self, store, number):
        super().__init__()
        if store == "PostgreSQL":
            self.use_postgresql()
        self.write()
        self.number, self.schedule, self.ahead = number, Schedule(self.app), 0
        self.midnight = datetime.now(UTC).replace(second=0, microsecond=0) + timedelta(hours=12)
        self.adding_seconds = 0
        self.schedule.add("first", "noop", at(self.midnight + timedelta(days=100)))
        empty = self.store_bytes()
        for some in batches(due_together(number, self.midnight), _ADDED_AT_ONCE):
            self.adding_seconds += timed(self.schedule.add_many, some)
        self.bytes = self.store_bytes() - empty
        with self.leader():  # It takes in the news, as a beat that had been running would have.
            self.wait_for_inbox()

    @contextmanager
    def leader(self, *options):
        self.client.delete("sentinel")
        beat = self.beat(OURS, *options)
        self.fills(1, queue="sentinel")
        try:
            yield beat
        finally:
            beat.stop()

    def skip_to(self, moment, source=""):
        """Set forward the clocks of the beats that start from now on, and that of the store."""
        self.ahead, clock = moment.timestamp() - time.time(), Clock()
        shift = round(self.ahead * SECOND)
        clock.now = lambda: time.time_ns() // 1000 + shift
        self.schedule = Schedule(self.app, clock=clock)
        self.write(_LATER.format(shift) + source)


def shared(store, number=None):
    """Return a store that the caller must leave as it was."""
    key = store, SIZE.entries if number is None else number
    if key not in _filled:
        _filled[key] = LargeStore(*key)
    return _filled[key]


def to_use_up(store):
    """Return a store that no later measure gets. The caller closes it."""
    return _filled.pop((store, shared(store).number))


@atexit.register
def _close_all():
    for each in _filled.values():
        each.close()
