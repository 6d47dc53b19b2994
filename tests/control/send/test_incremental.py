"""An incremental entry's successes cover all time, and none of it twice."""

from itertools import pairwise

import pytest

from anchorbeat import every
from anchorbeat.runs.rules import Delivery
from anchorbeat.testing import Timeline
from tests.beat.worker import delivery_of
from tests.control.send.test_gaps import app_with, gaps, started, tenants

START = "2026-03-02 09:58"


def windows(timeline, key=None):
    """Return each execution's window. A run that was skipped has no last success."""
    first, *rest = (run for run in timeline.runs() if run.key == key)
    runs = [first, *(run for run in rest if run.last_success_at)]
    return [
        (r.last_success_at and f"{r.last_success_at:%H:%M}", f"{r.scheduled_at:%H:%M}")
        for r in runs
    ]


@pytest.mark.parametrize(
    ("given", "used"), [({}, "wait"), ({"overlap": "skip"}, "skip"), ({"overlap": "allow"}, "wait")]
)
def test_its_runs_go_one_at_a_time(given, used):
    schedule = Timeline(app_with(), START).schedule
    schedule.add("job", "shop.report", every(300, incremental=True, **given))
    assert schedule.get("job").keywords == {"incremental": True, "overlap": used}


@pytest.mark.parametrize("for_each", [None, tenants])
def test_a_run_by_hand_while_beat_is_down_covers_the_runs_that_are_caught_up(for_each):
    timeline, schedule = started(every(300, incremental=True, for_each=for_each), START)
    timeline.run_until("2026-03-02 10:01")
    timeline.down_until("2026-03-02 10:12")
    schedule.run_now("job")
    timeline.down_until("2026-03-02 10:16")
    timeline.run_until("2026-03-02 10:21")
    assert windows(timeline, for_each and "b") == [
        *((None, "10:00"), ("10:00", "10:12"), ("10:12", "10:15"), ("10:15", "10:20"))
    ]
    [skip] = [each for each in schedule.history("job") if each.is_skip]
    assert (skip.kind, f"{skip.first:%H:%M}", f"{skip.last:%H:%M}") == ("covered", "10:05", "10:10")
    assert not schedule.gaps("job") and schedule.get("job").health == "ok"


def test_a_success_closes_the_gaps_before_it_and_only_again_repeats_a_window():
    timeline, schedule = started(every(300, incremental=True), START)
    timeline.run_until("2026-03-02 10:01")
    timeline.fail("job", times=2)
    timeline.run_until("2026-03-02 10:11")
    assert gaps(schedule, form="%M") == [("05", "10", 2, "failed")]
    timeline.run_until("2026-03-02 10:16")
    assert not schedule.gaps("job")
    schedule.rerun("job", "2026-03-02 10:05")
    assert schedule.backfill("job", "2026-03-02 09:00").sent == schedule.repair("job").sent == 0
    timeline.run_for("1 second")
    assert [skip.reason for skip in timeline.skips()] == ["covered"]
    assert windows(timeline)[-1] == ("10:00", "10:15")
    schedule.backfill("job", "2026-03-02 10:10", "2026-03-02 10:10", again=True)
    timeline.run_until("2026-03-02 10:21")
    assert windows(timeline)[-2:] == [("10:05", "10:10"), ("10:15", "10:20")]


def test_windows_tile_through_a_pause_an_edit_and_a_rename():
    timeline, schedule = started(every(300, incremental=True), START, durations={"job": 200})
    timeline.run_until("2026-03-02 10:06")
    schedule.pause("job")
    timeline.run_until("2026-03-02 10:21")
    schedule.resume("job")
    timeline.run_until("2026-03-02 10:26")
    timeline.restart(app_with(sync=every(120, incremental=True, renamed_from="job")))
    timeline.run_until("2026-03-02 10:40")
    found = windows(timeline)
    assert found[-1][1] == "10:40" and all(a[1] == b[0] for a, b in pairwise(found))
    assert not timeline.schedule.gaps("sync")


def test_no_step_of_a_covered_canvas_starts(world):
    world.declare("job", every("1 hour", incremental=True))
    world.start()
    world.until("11:00")
    header = delivery_of(world.publisher.queue.pop()).header
    world.give_up("job", "lost")
    world.until("12:00")
    world.worker.work()
    steps = []
    for number in range(2):
        fields = {name: getattr(header, name) for name in header.__slots__}
        steps.append(Delivery(type(header)(**fields | {"step": number, "steps": 2}), "t", "id"))
    verdicts = [world.worker._gate.exchange(wanted=[(step, True)]) for step in steps]
    assert verdicts == [["covered"], ["covered"]]
    world.until("12:01")
    assert not world.schedule.gaps("job")
