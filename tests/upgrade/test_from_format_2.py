"""What format 2's short lists become. What they have lost is not known, and is never a gap."""

import json

import pytest

from anchorbeat import every
from anchorbeat.errors import StoreUnavailable
from anchorbeat.model.pause import Pause
from anchorbeat.model.record import Latest
from anchorbeat.store import upgrade
from anchorbeat.store.drivers.base import Change
from anchorbeat.store.tables import ALL, FORMATS, HISTORY, LATEST, LEDGERS, PAUSES, PROGRESS
from anchorbeat.store.upgrade import paging
from anchorbeat.triggers.instants import HOUR
from tests.beat.rig import instant, instants
from tests.control.world import World, moment
from tests.fast import sampled


def line(time, state):
    return ["sent", instant(time), 0, state, 0, 0, "worker@host", {}]


def old_world():
    """An hourly entry that has run since the day before. History has its last three runs."""
    world = World()
    world.declare("job", every("1 hour"))
    world.start()
    world.stop()
    lists = {
        "sent": [line("08:00", "succeeded"), line("09:00", "failed"), line("10:00", "succeeded")],
        "others": [],
        "last_success": instant("10:00"),
        "last_judged": instant("10:00"),
        "first_sent": instant("2026-03-01 12:00"),
        "gaps": [instants("01:00", "04:00")],
        "backfilled": [
            instants("2026-03-01 09:00", "2026-03-01 10:00"),
            instants("02:00", "02:00"),
        ],
    }
    row = json.dumps(lists), ALL, instant("10:00")
    world.store.apply([Change(put={HISTORY.table: {"job": row}})], {})

    def write(tx):
        tx.put(FORMATS, "format", "2")
        tx.put(LATEST, ("job", ""), Latest(instants("06:00", "08:00", "10:00")))
        for n in range(5):
            tx.put(LATEST, ("fan-out", f"{n}"), Latest(instants("09:00"), expires_at=2**59))
        note = "3 failed run(s) in a row (pause_after=3)"
        tx.put(PAUSES, "other", (Pause(instant("09:00"), note),))

    world.repository.transact(write)
    return world


def test_only_what_history_still_shows_is_a_gap():
    world = old_world()
    world.start()
    found = world.schedule.gaps("job")
    assert [(gap.first, gap.reason) for gap in found] == [(moment("09:00"), "failed")]
    assert found.complete_since == moment("08:00")
    assert world.schedule.get("job").health == "ok"
    assert world.schedule.repair("job").sent == 1
    world.worker.work()
    assert list(world.worker.last_success.values()) == instants("08:00")
    assert world.repository.get(PAUSES, "other")[0].by == "pause_after"
    assert world.repository.get(LEDGERS, ("fan-out", "3")).last_success == instant("09:00")


def test_a_backfill_sends_what_it_would_have_sent_before():
    world = old_world()
    world.schedule.backfill("job", "2026-03-01 08:00")
    assert world.sent("job", "%d %H") == ["01 08", "01 11", "02 01", "02 03", "02 04"]
    world.worker.work()
    assert world.schedule.backfill("job", "2026-03-01 08:00").sent == 0


def test_a_new_worker_finds_the_last_success_before_the_store_is_converted():
    world = old_world()
    world.repository.transact(lambda tx: tx.put(FORMATS, "format", "3"))
    world.clock.advance(HOUR)
    world.start()
    world.repository.transact(lambda tx: tx.put(FORMATS, "format", "2"))
    world.worker.work()
    assert list(world.worker.last_success.values()) == instants("10:00")
    upgrade.ensure_current(world.repository)
    assert world.schedule.get("job").last_success_at == moment("11:00")


@pytest.mark.parametrize("is_applied", [False, True])
def test_a_conversion_that_is_cut_short_anywhere_ends_the_same(is_applied, monkeypatch):
    monkeypatch.setattr(paging, "ROWS_AT_ONCE", 2)

    def converted(fails_at):
        world, calls = old_world(), []
        apply = world.store.apply

        def unreliable(changes, read):
            calls.append(changes)
            if len(calls) == fails_at:
                apply(changes * is_applied, {})
                raise StoreUnavailable("Connection reset")
            return apply(changes, read)

        world.store.apply = unreliable
        if fails_at:
            with pytest.raises(StoreUnavailable):
                upgrade.ensure_current(world.repository)
        upgrade.ensure_current(world.repository)
        rows = world.rows()
        return (rows["ledgers"], rows["paused"]), len(calls)

    whole, calls = converted(0)
    assert calls > 20
    for number in sampled(range(1, calls + 1)):
        assert converted(number)[0] == whole


def test_an_entry_that_had_finished_is_found_among_many():
    world = old_world()
    world.start()
    world.schedule.add_many((f"n{n}", "t", every("1 year")) for n in range(1100))
    world.schedule.add("over", "t", every("1 day", until="2020-01-01"))
    world.until("10:02")
    world.stop()
    unindexed = PROGRESS.dump(world.repository.get(PROGRESS, "over"))[0], None, 0
    world.store.apply([Change(put={PROGRESS.table: {"over": unindexed}})], {})
    assert world.schedule.list(state="finished") == []
    world.repository.put_many(FORMATS, {"format": "2"})
    world.start()
    world.until("10:04")
    assert [entry.name for entry in world.schedule.list(state="finished")] == ["over"]
