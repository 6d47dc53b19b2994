"""The counts behind the picture, against the runs themselves."""

from bisect import bisect_left
from datetime import timedelta

import pytest

from anchorbeat import at, cron, every
from tests.control.world import World, moment


def listed(schedule, slots):
    """Count by listing every run."""
    before = slots[0].start - timedelta(microseconds=1)
    runs = schedule.upcoming(100_000, at=before, until=slots[-1].end)
    times = sorted(run.planned.timestamp() for run in runs)
    return [
        bisect_left(times, slot.end.timestamp()) - bisect_left(times, slot.start.timestamp())
        for slot in slots
    ]


@pytest.mark.parametrize("zone", ["UTC", "Asia/Kathmandu", "America/New_York"])
def test_the_slots_hold_the_planned_runs_through_edits_and_time(zone):
    world = World()
    world.app.conf.timezone = zone
    world.declare("code", cron("*/7 1-3 * * *"))
    world.until("2026-03-07 10:00:30")  # New York's clocks go forward in the next 24 hours.
    schedule = world.schedule
    steps = [
        lambda: schedule.add_many((f"{n}", world.report, every("10 minutes")) for n in range(3)),
        lambda: schedule.add("hashed", world.report, cron("H H * * *")),
        lambda: schedule.add("once", world.report, at(moment("2026-03-07 10:14"))),
        lambda: schedule.pause("1"),
        lambda: world.until("2026-03-07 10:14:30"),
        lambda: schedule.add("2", world.report, every("90 seconds")),
        lambda: world.until("2026-03-07 10:15"),
        lambda: schedule.resume("1"),
        lambda: schedule.remove("0"),
    ]
    for step in steps:
        step()
        forecast = schedule.forecast()
        counts = listed(schedule, forecast.slots)
        assert [slot.runs for slot in forecast.slots] == counts
        assert (forecast.runs, forecast.busiest.runs) == (sum(counts), max(counts))
        start, end = forecast.slots[0].start, forecast.slots[-1].end
        assert (start, end.timestamp() - start.timestamp()) == (schedule.now(), 86_400)


def test_runs_are_counted_and_not_listed():
    world = World()
    schedule = world.schedule
    assert (schedule.forecast().runs, schedule.forecast().busiest) == (0, None)
    schedule.add_many((f"{n}", world.report, every("1 second")) for n in range(2000))
    forecast = schedule.forecast()
    assert forecast.runs == 2000 * 86_400
    assert (forecast.busiest.start, forecast.busiest.runs) == (moment("10:15"), 2000 * 900)
