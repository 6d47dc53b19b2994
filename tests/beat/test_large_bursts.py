"""What a burst may hold at once, in a commit and in memory."""

import pytest

from anchorbeat import every
from anchorbeat.beat import dispatcher
from anchorbeat.store.tables import PROGRESS, RUNS
from tests.beat.rig import Crash, Rig

BATCH = 100
CODE = dict.fromkeys(map(str, range(BATCH + 50)), every("hour"))


@pytest.fixture(autouse=True)
def small_batches(monkeypatch):
    monkeypatch.setattr(dispatcher, "BATCH", BATCH)


def watch_commits(rig, watch):
    apply = rig.store.apply

    def watched(changes, read):
        for change in changes:
            watch(change)
        return apply(changes, read)

    rig.store.apply = watched


def test_the_records_of_a_burst_are_written_a_batch_at_a_time():
    rig, sizes = Rig("09:59"), []
    replica = rig.start(CODE)
    watch_commits(rig, lambda change: sizes.append(len(change.add.get(RUNS.table, ()))))
    rig.run_until("10:00:01")
    assert [size for size in sizes if size] == [BATCH, 50]
    assert not replica.electors["default"].dispatcher.entries.unprepared


def test_a_crash_between_the_records_and_the_checkpoint_loses_and_repeats_nothing():
    rig, crashes = Rig("09:59"), [Crash]
    rig.start(CODE)

    def die_at_the_checkpoint(change):
        if rig.broker.sent and PROGRESS.table in change.put and crashes:
            raise crashes.pop()

    watch_commits(rig, die_at_the_checkpoint)
    rig.run_until("10:00:10")
    rig.start(CODE)
    assert not crashes
    assert sorted(message.name for message in rig.worker.executed) == sorted(CODE)
