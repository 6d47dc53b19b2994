"""What is said of an entry's latest run, in unusual cases."""

from dataclasses import replace
from datetime import timedelta

from anchorbeat import cron
from tests.control.read.test_explaining import findings


def test_the_extra_run_of_immediately(world):
    world.declare("a", cron("0 0 * * *", immediately=True))
    world.start()
    world.until("10:02")
    assert findings(world).startswith(
        "The latest run, planned for 2026-03-02 10:00:30 UTC, was sent"
    )
    assert "does not count" not in findings(world)


def test_a_run_of_the_trigger_before_an_edit(world):
    world.schedule.add("a", world.report, cron("5 10 * * *"))
    world.start()
    world.until("10:10")
    world.schedule.add("a", world.report, cron("0 3 * * *"))
    world.until("10:12")
    assert findings(world).startswith(
        "The latest run, planned for 2026-03-02 10:05:00 UTC, was sent"
    )


def test_a_run_takes_no_negative_time_if_the_clock_steps_back(world):
    world.declare("a", cron("5 10 * * *"))
    world.start()
    world.until("10:10")
    run = world.schedule.get("a").last
    took = [
        replace(run, started_at=run.at, finished_at=run.at + timedelta(seconds=seconds)).seconds
        for seconds in (2, -2)
    ]
    assert took == [2, 0]
    assert replace(run, finished_at=None).seconds is None
