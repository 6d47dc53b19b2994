"""What is kept must not grow with the changes of the past."""

import pytest

from anchorbeat import at, cron, every
from anchorbeat.triggers.instants import SECOND


def test_endless_churn_leaves_nothing(world):
    schedule = world.schedule
    world.start()
    for n in range(30):
        schedule.add(f"n{n}", "t", every(5))
        schedule.add(f"once{n}", "t", at(schedule.now()))
        schedule.pause(f"once{n}" if n % 2 else f"n{n}")
        schedule.run_now(f"n{n}")
        world.sleep(6)
        world.beat.run_once(world.sleep)
        schedule.resume(f"n{n}")
        schedule.remove(f"n{n}")
        schedule.remove(f"once{n}")
    world.worker.work()
    world.until("2026-03-11 00:00", step=43200)
    tables = {"entries", "paused", "outcomes", "progress", "runs", "inbox", "latest", "notes"}
    assert not world.rows().keys() & tables


def test_rows_stay_short_through_edits_and_pauses_with_no_beat_running(world):
    schedule = world.schedule
    for n in range(200):
        schedule.add("a", "t", cron(f"{n % 60} 23 * * *"))
        schedule.pause("a")
        world.sleep(1)
        schedule.resume("a")
        world.sleep(1)
    assert all(len(world.rows()[table]["a"][0]) < 120 for table in ("entries", "paused"))


def test_a_removed_entrys_history_does_not_pass_to_the_next_of_its_name(world):
    world.start()
    world.worker.error = lambda message: "Boom"
    for name in ("gone", "back"):
        world.schedule.add(name, "t", every("1 hour"))
    world.until("11:05")
    world.worker.work()
    world.until("11:10")
    assert world.schedule.remove_many("", everything=True) == 2
    world.schedule.add("back", "t", every("1 hour"))
    world.until("11:15")
    assert [(each.name, each.kind) for each in world.schedule.history()] == [("gone", "removed")]
    assert world.schedule.list(health="failing") == []


def test_nor_does_it_pass_if_the_clients_clock_is_behind_the_leaders(world):
    world.start()
    world.worker.error = lambda message: "Boom"
    world.schedule.add("back", "t", every("1 hour"))
    world.stop()
    world.until("11:00:30")
    world.start()
    world.worker.work()
    world.clock.wall -= SECOND
    world.schedule.remove("back")
    world.schedule.add("back", "t", every("1 hour"))
    assert world.sent("back") == ["11:00"]
    assert not world.schedule.gaps("back") and world.schedule.get("back").health == "unknown"


@pytest.mark.parametrize("error", [None, "Boom"])
def test_nor_does_a_run_by_hand_that_ends_later_pass_to_an_entry_in_the_code(world, error):
    world.start()
    world.schedule.add("job", world.report, every("1 day"))
    world.until("10:02")
    world.worker.duration, world.worker.error = lambda message: 10 * SECOND, lambda message: error
    world.schedule.run_now("job")
    world.worker.work()
    world.until("10:02:01")
    world.schedule.remove("job")
    world.until("10:02:11", step=1)
    world.worker.work()
    world.until("10:02:20", step=1)
    world.declare("job", every("1 day"))
    world.start()
    assert world.schedule.get("job").health == "unknown"
    assert [each.kind for each in world.schedule.history("job")] == ["removed"]


def test_a_pause_that_was_lifted_does_not_swallow_a_one_off_moved_before_it(world):
    world.start()
    world.schedule.add("a", "t", at("2026-04-01"))
    world.schedule.pause("a")
    world.until("10:10")
    world.schedule.resume("a")
    world.schedule.add("a", "t", at("2026-03-02 10:00"))
    world.until("10:12")
    assert world.sent("a") == ["10:00"]
