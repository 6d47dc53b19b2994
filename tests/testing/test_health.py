"""What an operator does about runs that fail, are overdue or were skipped."""

import pytest
from celery import Celery

from anchorbeat import at, every
from anchorbeat.errors import NotSent
from anchorbeat.testing import Timeline


def started(trigger, **keywords):
    timeline = Timeline(Celery("shop"), "2026-03-02 09:00", **keywords)
    timeline.schedule.add("job", "work", trigger)
    timeline.fail("job")
    return timeline, timeline.schedule


@pytest.mark.parametrize("takes", ["1 second", "2 hours"])
@pytest.mark.parametrize("once", [False, True])
def test_cancel_ends_being_overdue_until_another_run_is(once, takes):
    make, when = (at, "2026-03-02 10:00") if once else (every, "hour")
    timeline, schedule = started(make(when, deadline="5 minutes"), durations={"job": takes})
    timeline.run_until("2026-03-02 10:10")
    assert schedule.status().overdue == 1
    schedule.cancel("job")
    assert schedule.status().overdue == 0
    timeline.run_until("2026-03-02 11:04")
    assert schedule.status().overdue == 0
    timeline.run_until("2026-03-02 11:06")
    assert schedule.status().overdue == (0 if once else 1)


def test_pause_after_that_is_added_to_a_failing_entry_pauses_it_at_the_next_failure():
    timeline, schedule = started(every("hour"))
    timeline.run_for("7 hours")
    schedule.update("job", pause_after=5)
    assert len(timeline.run_for("5 hours")) == 1 and schedule.get("job").state == "paused"


def test_after_a_resume_it_takes_as_many_failures_again_however_many_there_were():
    timeline, schedule = started(every("hour", pause_after=3, catch_up="all"))
    timeline.down_for("5 hours")
    timeline.run_for("1 minute")
    assert (schedule.get("job").state, schedule.get("job").failures) == ("paused", 5)
    schedule.resume("job")
    assert len(timeline.run_for("5 hours")) == 3 and schedule.get("job").state == "paused"


def test_a_failed_run_that_has_left_the_history_is_rerun_once():
    timeline, schedule = started(every("hour"))
    timeline.run_for("40 hours")
    timeline.fail("job", times=0)
    schedule.rerun("job", "2026-03-02 10:00")
    with pytest.raises(NotSent, match="is recorded as succeeded"):
        schedule.rerun("job", "2026-03-02 10:00")


def test_a_backfill_fills_a_pause_that_later_skips_have_pushed_out_of_the_history():
    timeline, schedule = started(every("hour"))
    timeline.run_for("30 minutes")
    for hours in (3, *[1] * 35):
        timeline.run_for("1 hour")
        schedule.pause("job")
        timeline.run_for(f"{hours} hours")
        schedule.resume("job")
    assert schedule.backfill("job", "2026-03-02 10:00", "2026-03-02 14:00").sent == 3
    assert schedule.backfill("job", "2026-03-02 10:00", "2026-03-02 14:00").sent == 0
