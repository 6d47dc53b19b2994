"""What a client waits for when it reads a large store, against one with 100 entries."""

from statistics import median

from benchmarks.large_store import shared
from benchmarks.scale import on_each_store
from benchmarks.stage import timed

CALLS = {
    "next": lambda schedule: schedule.upcoming(),
    "status": lambda schedule: schedule.status(),
    "a page of list": lambda schedule: schedule.list(after="entry-1", limit=50),
    "counts": lambda schedule: schedule.counts(),
    "failing": lambda schedule: schedule.list(health="failing"),
    "forecast": lambda schedule: schedule.forecast(),
}


def reads(store):
    figures = {}
    for label, stage in {"": shared(store), ", 100 stored": shared(store, 100)}.items():
        with stage.leader():
            for name, call in CALLS.items():
                seconds = median(timed(call, stage.schedule) for _ in range(5))
                figures[f"{name} ms{label}"] = seconds * 1e3
    return dict(sorted(figures.items()))


MEASURES = on_each_store(reads=reads)
