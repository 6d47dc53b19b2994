import pytest
from celery import Celery

from anchorbeat import every
from anchorbeat.testing import Timeline


def test_a_run_by_hand_waits_its_turn_and_then_takes_its_time():
    app = Celery(set_as_current=False)
    app.conf.update(timezone="UTC", result_expires=None)
    app.conf.beat_schedule = {"job": {"task": "work", "schedule": every("1 hour", overlap="wait")}}
    timeline = Timeline(app, "2026-03-02 09:59", durations={"job": "40 minutes"})
    timeline.run_until("2026-03-02 10:10")
    timeline.schedule.run_now("job")

    [run] = timeline.run_until("2026-03-02 11:30")
    assert (f"{run.scheduled_at:%H:%M}", f"{run.sent_at:%H:%M}") == ("11:00", "11:20")


def hourly_job(**keywords):
    app = Celery(set_as_current=False)
    app.conf.beat_schedule = {"job": {"task": "work", "schedule": every("1 hour", **keywords)}}
    return Timeline(app, "2026-03-02 10:30", durations={"job": "10 minutes"})


@pytest.mark.parametrize("is_beat_up", [True, False])
@pytest.mark.parametrize("overlap", ["wait", "skip"])
def test_time_passes_while_a_backfill_waits_for_its_turns(overlap, is_beat_up):
    beat = hourly_job(overlap=overlap, pause_after=5)
    if not is_beat_up:
        beat.down_for("1 minute")
    began = beat.now
    assert beat.schedule.backfill("job", "2026-03-01 00:00", "2026-03-01 02:00").sent == 3
    assert [(run.sent_at - began).seconds // 60 for run in beat.runs()] == [0, 10, 20]


def test_time_passes_while_a_repair_waits_for_its_turns():
    beat = hourly_job(overlap="wait")
    beat.fail("job", times=2)
    beat.run_until("2026-03-02 12:20")
    assert beat.schedule.repair("job").sent == 2
    beat.run_until("2026-03-02 12:50")
    assert [f"{run.sent_at:%H:%M}" for run in beat.runs()[2:]] == ["12:20", "12:30"]
    assert beat.schedule.repair("job").sent == 0
