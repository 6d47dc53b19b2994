"""Beat with very many stored entries. Each figure comes with the one that it is held against."""

import math
import time
from datetime import UTC, datetime, timedelta
from functools import partial
from statistics import median

from anchorbeat.store.tables import CHECKPOINTS, PROGRESS, index
from anchorbeat.triggers.instants import SECOND
from benchmarks import bursts, running
from benchmarks.large_store import STORES, LargeStore, due_together, shared, to_use_up
from benchmarks.stage import OURS, Stage, timed
from tests.project import wait_for

_ADDED = 100_000
_LEAD_SECONDS = 18
# The hours that are skipped must owe nothing but the stored entries' runs.
_CAUGHT_UP = """
entries["sentinel"]["schedule"] = every(1, catch_up="latest")
app.conf.result_expires = None
"""


def adding(store):
    """Into a store of its own, so that each round measures again."""
    with LargeStore(store, _ADDED) as stage:
        return {
            "added a second": _ADDED / stage.adding_seconds,
            "store bytes an entry": stage.bytes / _ADDED,
        }


def idle(store):
    """The sentinel is owed a run at each start, so the first send waits for nothing else."""

    def start(stage):
        time.sleep(0.5)
        with stage.leader() as beat:
            seconds = time.time() - beat.started
            time.sleep(1)
            return seconds, beat.megabytes()

    stages = {"": shared(store), ", none stored": shared(store, 0)}
    starts = [[start(stage) for stage in stages.values()] for _ in range(3)]
    figures = {}
    for label, each in zip(stages, zip(*starts, strict=True), strict=True):
        seconds, megabytes = map(median, zip(*each, strict=True))
        figures |= {f"first send s{label}": seconds, f"MB{label}": megabytes}
    return figures


def stored_burst(store):
    stage = shared(store)
    with stage.leader() as beat:
        adding_seconds = stage.adding_seconds / stage.number * bursts.NUMBER
        due = math.ceil(time.time() + 4 + 5 * adding_seconds)
        entries = due_together(bursts.NUMBER, datetime.fromtimestamp(due, UTC), f"burst-{due}")
        stage.schedule.add_many(entries)
        figures = bursts.watch(stage, beat, due, bursts.NUMBER)
        stage.schedule.remove_many("burst-")
        stage.wait_for_inbox()
    stage.drain()
    setup = Stage.use_postgresql if store == "PostgreSQL" else lambda _: None
    return {**figures, "ms, in code": bursts.burst(setup=setup)["ms"]}


def failover(store):
    """SIGTERM shows what the takeover costs. After SIGKILL the lease has first to run out."""
    figures = {}
    for label, stage in {"": shared(store), ", 100 stored": shared(store, 100)}.items():
        stage.write(running.QUICK_SENTINEL)
        for signal, stop in running.STOPS.items():
            figures[f"{signal} s{label}"] = running.take_over(stage, stop)
        stage.write()
    return figures


def midnight(store):
    """All are due together, beside a standby. One that would leave last is paused meanwhile."""
    with to_use_up(store) as stage:
        stage.skip_to(stage.midnight - timedelta(seconds=_LEAD_SECONDS), _CAUGHT_UP)
        due = stage.midnight.timestamp() - stage.ahead
        with stage.leader() as beat:
            standby = stage.beat(OURS, "-lINFO").process.wait_for_log("Standing by")
            assert time.time() < due, "The beats had not started by the time that the runs were due"
            figures = _stream(stage, beat, stage.number, due)
            return {**figures, "takeovers": standby.log.count("Leading")}


def downtime(store):
    """Beat is back a day after that midnight, so the daily entries are owed two runs."""
    with to_use_up(store) as stage:
        back = stage.midnight + timedelta(days=1, hours=2)
        owed = stage.number + len(range(0, stage.number, 4)) + len(range(2, stage.number, 120))
        stage.skip_to(back, _CAUGHT_UP)
        beat = stage.beat(OURS, "-lINFO")
        figures = _stream(stage, beat, owed, stage.fills(1))
        return {**figures, "leases lost": beat.process.log.count("Lost the lease")}


def _stream(stage, beat, number, began):
    """Empty the queue until beat has sent all but the paused entry's run."""
    last_one_off = max(f"entry-{i}" for i in range(3, stage.number, 4))
    stage.fills(1)
    cpu, sent, megabytes = beat.cpu(), 0, 0
    stage.schedule.pause(last_one_off)
    pause_seconds, last = timed(stage.wait_for_inbox), time.time()
    while time.time() - last < (2 if sent >= number - 1 else 30):
        time.sleep(0.05)
        if more := stage.drain():
            sent, last, used = sent + more, time.time(), beat.cpu() - cpu
        megabytes = max(megabytes, beat.megabytes())
    return {
        "s": last - began,
        "µs a message": (last - began) / sent * 1e6,
        "CPU µs a message": used / sent * 1e6,
        "MB": megabytes,
        "pause taken in, s": pause_seconds,
        "missing": max(number - 1 - sent, 0),
        "extra": max(sent - number + 1, 0),
    }


def new_zone(store):
    """The app's zone moves by an hour, and with it the quarter of the entries that name none."""
    with to_use_up(store) as stage:
        repository = stage.repository
        before = repository.get(CHECKPOINTS, "default").indexed_in
        stage.write("app.conf.timezone = 'Etc/GMT-1'")
        with stage.leader() as beat:
            began, cpu = time.time(), beat.cpu()
            wait_for(lambda: repository.get(CHECKPOINTS, "default").indexed_in != before, 3600)
            figures = {
                "first send s": began - beat.started,
                "s": time.time() - began,
                "CPU µs an entry": (beat.cpu() - cpu) / stage.number * 1e6,
                "MB": beat.megabytes(),
            }
        due = round(stage.midnight.timestamp() - 3600) * SECOND
        [moved] = repository.count_due(PROGRESS, index("next", "default"), due, due + 1)
        return {**figures, "not moved": len(range(1, stage.number, 4)) - moved}


def on_each_store(**trials):
    return {
        name.replace("_", "-"): {store: partial(trial, store) for store in STORES}
        for name, trial in trials.items()
    }


SHARING = on_each_store(
    adding=adding, idle=idle, stored_burst=stored_burst, stored_failover=failover
)
# Each of these leaves its store changed, so they come last.
USING_UP = on_each_store(midnight=midnight, downtime=downtime, new_zone=new_zone)
