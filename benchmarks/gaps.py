"""What it costs to remember what was done, and to ask for the gaps."""

import time
from functools import partial
from statistics import median

from anchorbeat import Schedule, every
from anchorbeat.beat.chores import settler
from anchorbeat.model.record import RunKey, RunRecord, Step
from anchorbeat.service.runtime import engine_context
from anchorbeat.store import Writes
from anchorbeat.store.tables import LEDGERS, PROGRESS, RUNS
from anchorbeat.triggers.instants import MINUTE
from benchmarks.stage import Stage, timed
from tests.project import wait_for

PERIOD = 5 * MINUTE
YEAR = 365 * 288


class Past:
    """A 5-minute entry whose past runs are written as ended, for beat's own code to settle."""

    def __init__(self, stage, runs, name="job"):
        stage.write()
        self.schedule, self.repository, self._name = Schedule(stage.app), stage.repository, name
        self.schedule.add(name, "noop", every("5 minutes"))
        self._context = engine_context(stage.app, self.repository, publisher=None)
        position = self.repository.get(PROGRESS, name).position
        self._planned = position - position % PERIOD - runs * PERIOD

    def live(self, runs, fails_every):
        for _ in range(0, runs, settler.PAGE):
            writes = Writes()
            for _ in range(settler.PAGE):
                planned = self._planned = self._planned + PERIOD
                has_failed = planned // PERIOD % fails_every == 0
                step = Step("failed", error="OSError: no") if has_failed else Step("succeeded")
                record = RunRecord(planned, steps={0: step}, finished_at=planned)
                writes.put(RUNS, RunKey(self._name, planned), record)
            self.repository.commit(writes)
            while settler.settle(self._context, "default"):
                pass


def failing_every_other_run(setup, runs=1_000_000):
    with Stage() as stage:
        setup(stage)
        past, sizes = Past(stage, runs), {}
        for label, count in (("bytes after 10,000 runs", 10_000), ("at the end", runs - 10_000)):
            past.live(count, fails_every=2)
            sizes[label] = stage.store_bytes(with_free_space=False)
        return {**sizes, "gaps": len(past.schedule.gaps("job"))}


def a_year(setup, fails_every):
    with Stage() as stage:
        setup(stage)
        runs = YEAR - YEAR % settler.PAGE
        past = Past(stage, runs)
        past.live(runs, fails_every)
        seconds = median(timed(past.schedule.gaps, "job") for _ in range(9))
        return {"ms": seconds * 1e3, "gaps": len(past.schedule.gaps("job"))}


def after_running(setup, overlap, entries=300, runs=10):
    """Real runs, after which each entry has its position, ten lines of history and a ledger."""
    with Stage() as stage:
        setup(stage)
        stage.write(
            "app.conf.task_ignore_result = True\nentries.clear()\n"
            f"declare({entries}, lambda i: every(2, overlap={overlap!r}))"
        )
        stage.project.start("worker", "-c2", "--without-mingle", "--without-gossip")
        stage.beat()
        wait_for(lambda: stage.repository.indexes(RUNS))
        time.sleep(2 * runs)
        Schedule(stage.app).hold()
        stage.wait_for_inbox()
        wait_for(lambda: not stage.repository.indexes(RUNS))
        rows = stage.repository.store.scan(LEDGERS.table, limit=entries)
        return {
            "store bytes an entry": stage.store_bytes(with_free_space=False) / entries,
            "of which its ledger": median(len(body) for _, body in rows),
        }


STORES = {"Redis": lambda stage: None, "PostgreSQL": Stage.use_postgresql}
MEASURES = {
    "ledger-size": {
        f"{store}, overlap={overlap}": partial(after_running, setup, overlap)
        for store, setup in STORES.items()
        for overlap in ("allow", "wait")
    },
    "ledger-growth": {
        store: partial(failing_every_other_run, setup) for store, setup in STORES.items()
    },
    "gaps": {
        f"{store}, {label}": partial(a_year, setup, fails_every)
        for store, setup in STORES.items()
        for label, fails_every in (("a failure a week", 7 * 288), ("1,000 gaps", 105))
    },
}
