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
