"""What a client waits for when it reads a large store, against one with 100 entries."""

from functools import partial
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
# Each gives a page with its total. The target is one second with 1,000,000 entries.
SEARCHES = {
    "no match": {"search": "absent"},
    "few matches": {"search": "y-9999"},
    "all match": {"task": "noop"},
    "the last page": {"last": True},
}


def reads(store):
    figures = {}
    for label, stage in {"": shared(store), ", 100 stored": shared(store, 100)}.items():
        with stage.leader():
            for name, call in CALLS.items():
                seconds = median(timed(call, stage.schedule) for _ in range(5))
                figures[f"{name} ms{label}"] = seconds * 1e3
    return dict(sorted(figures.items()))


def search(store):
    page = shared(store).schedule.page
    return {
        f"{name} ms": 1e3 * median(timed(partial(page, **query)) for _ in range(3))
        for name, query in SEARCHES.items()
    }


MEASURES = on_each_store(reads=reads, search=search)
