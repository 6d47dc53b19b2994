"""What is kept, and what a question costs, must not grow with the changes of the past."""

from functools import partial

import pytest

from anchorbeat import at, every
from anchorbeat.control import outcomes
from anchorbeat.model.records import CHANGES, ENTRIES, HISTORY, JOURNAL, PAUSES, gaps_table
from anchorbeat.repository import journal
from anchorbeat.stores import Change


@pytest.fixture
def rows_read(world, monkeypatch):
    read = []

    def counting(real, table, *args, **kwargs):
        rows = real(table, *args, **kwargs)
        read.extend(rows if table in (ENTRIES, PAUSES) else ())
        return rows

    for method in ("get", "scan"):
        monkeypatch.setattr(world.store, method, partial(counting, getattr(world.store, method)))
    return read


@pytest.mark.parametrize("with_beat", [True, False])
def test_endless_churn_leaves_a_bounded_history(world, monkeypatch, with_beat):
    monkeypatch.setattr(journal, "KEPT_RECORDS", 20)
    monkeypatch.setattr(outcomes, "_MOST_UNFOLDED", 30)
    schedule = world.schedule
    if with_beat:
        world.start()
    for n in range(100):
        schedule.add(f"n{n}", "t", every(5))
        schedule.add(f"once{n}", "t", at(schedule.now()))
        schedule.pause(f"once{n}" if n % 2 else f"n{n}")
        schedule.run_now(f"n{n}")
        world.sleep(6)
        if with_beat:
            world.beat.run_once(world.sleep)
        schedule.resume(f"n{n}")
        schedule.remove(f"n{n}")
        schedule.remove(f"once{n}")
    assert len(world.store.tail(JOURNAL, 0, 1000).records) <= 55
    world.start()
    world.until("10:30")
    for table in (ENTRIES, PAUSES, HISTORY, gaps_table("default")):
        assert world.store.count(table) == 0


def test_an_entry_removed_while_its_run_is_being_sent_leaves_no_history(world, monkeypatch):
    world.schedule.add("a", "t", every("1 hour"))
    world.start()

    def publish(messages):
        world.schedule.remove("a")
        return ["celery"] * len(messages)

    monkeypatch.setattr(world.publisher, "publish", publish)
    world.until("11:05")
    assert [outcome.kind for outcome in world.schedule.history()] == ["sent", "removed"]
    assert world.store.count(HISTORY) == 0


def test_counting_pauses_again_reads_only_what_has_changed(world, rows_read):
    schedule, other = world.schedule, world.schedule
    other.add_many((f"n{n}", "t", every(60)) for n in range(100))
    other.import_('{"anchorbeat": 1, "pauses": [{"name": "later"}]}')
    for n in range(100):
        other.pause(f"n{n}")
    assert schedule.counts().paused == 100
    other.resume("n1")
    other.remove("n2")
    other.remove("n3")
    other.add("later", "t", every(60))
    rows_read.clear()
    assert schedule.counts().paused == 98
    assert len(rows_read) < 10
    other.resume("n4")
    world.store.commit(Change(keep={CHANGES: 0}))
    assert schedule.counts().paused == 97


def test_a_schedule_that_was_given_up_does_not_make_every_status_read_all(world, rows_read):
    schedule = world.schedule
    schedule.add_many((f"n{n}", "t", every(60)) for n in range(100))
    schedule.add("old", "t", every(60, schedule="reports"))
    schedule.remove("old")
    world.start()
    assert schedule.status().healthy
    schedule.add("more", "t", every(60))
    rows_read.clear()
    assert schedule.status().healthy
    assert len(rows_read) == 1
    schedule.add("new", "t", every(60, schedule="reports"))
    for _ in range(2):
        assert "No scheduler leads schedule 'reports'" in schedule.status().problems[0]


def test_a_pause_that_was_lifted_does_not_swallow_a_one_off_moved_before_it(world):
    world.start()
    world.schedule.add("a", "t", at("2026-04-01"))
    world.schedule.pause("a")
    world.until("10:10")
    world.schedule.resume("a")
    world.schedule.add("a", "t", at("2026-03-02 10:00"))
    world.until("10:12")
    assert world.sent("a") == ["10:00"]
