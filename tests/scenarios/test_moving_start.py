"""A `start` that is read from the clock in each process, and a task's own `expires`."""

from datetime import UTC, datetime, timedelta

import pytest
from celery import Celery

from anchorbeat import cron, every
from anchorbeat.testing import Timeline

FIRST = datetime(2027, 1, 1, 10, 5, 7, 123, tzinfo=UTC)
HOUR, DAY = timedelta(hours=1), timedelta(days=1)


def app_with(**schedules):
    app = Celery("shop", set_as_current=False)
    items = {name: {"task": "t", "schedule": value} for name, value in schedules.items()}
    app.conf.update(result_expires=None, timezone="UTC", beat_schedule=items)
    return app


@pytest.mark.parametrize(
    ("declare", "gap"),
    [
        (lambda now: every("24 hours", start=now), 20 * HOUR),
        (lambda now: every(3 * HOUR, start=now.replace(minute=0, second=0)), 1.4 * HOUR),
        (lambda now: every("1 day", start=now.time()), 20 * HOUR),
        (lambda now: every("24 hours", start=now - HOUR), 20 * HOUR),
        (lambda now: cron("0 9 * * *", start=now + DAY), 20 * HOUR),
        (lambda now: every("30 minutes", start=now), HOUR / 3),
    ],
)
def test_it_runs_and_is_listed_as_if_there_had_been_no_restart(declare, gap, caplog):
    steady, restarted = (Timeline(app_with(job=declare(FIRST)), FIRST) for _ in range(2))
    for _ in range(6):
        steady.run_for(gap)
        restarted.run_for(gap)
        restarted.restart(app_with(job=declare(restarted.now)))
        assert restarted.schedule.get("job").next_run == steady.schedule.get("job").next_run
    planned = [run.scheduled_at for run in steady.runs()]
    assert len(planned) > 0
    assert [run.scheduled_at for run in restarted.runs()] == planned
    assert "The start of 'job' moves with the clock" in caplog.text


@pytest.mark.parametrize(
    ("old", "new", "after", "next_run"),
    [
        ("12:00", "13:00", "30 minutes", "2027-01-01 13:00"),
        ("12:00", "12:02", "2 minutes", "2027-01-01 12:02"),
        ("2027-01-02", "2027-01-03", "5 minutes", "2027-01-03 00:00"),
        ("2027-03-01", "2027-03-02", "20 hours", "2027-03-02 00:00"),
        ("2027-03-02", "2027-03-03", "1 day", "2027-03-03 00:00"),
        ("2027-01-02 10:00", "2027-01-02 11:00", "1 hour", "2027-01-02 11:00"),
        (FIRST + DAY, "2027-01-02 11:00", "1 hour", "2027-01-02 11:00"),
    ],
)
def test_a_start_that_is_typed_anew_is_an_edit(old, new, after, next_run, caplog):
    timeline = Timeline(app_with(job=every("1 day", start=old)), FIRST)
    timeline.run_for(after)
    timeline.restart(app_with(job=every("1 day", start=new)))
    [run] = timeline.run_until(next_run)
    assert f"{run.scheduled_at:%F %R}" == next_run
    assert f"The start of 'job' has changed. Its next run: {next_run}" in caplog.text


@pytest.mark.parametrize(("interval", "health"), [("7 days", "failing"), ("6 hours", "ok")])
def test_three_changes_of_start_with_no_run_between_are_a_failure(interval, health):
    timeline = Timeline(app_with(job=every(interval, start=FIRST.date())), FIRST)
    for _ in range(3):
        assert timeline.schedule.get("job").health != "failing"
        timeline.run_for(DAY)
        timeline.restart(app_with(job=every(interval, start=timeline.now.date())))
    timeline.run_for(HOUR)
    assert timeline.schedule.get("job").health == health


@pytest.mark.parametrize("is_stored", [False, True])
@pytest.mark.parametrize(("options", "sent"), [({}, 1), ({"expires": 170}, 3)])
def test_missed_runs_expire_as_their_task_says_unless_the_entry_differs(is_stored, options, sent):
    schedule = every("1 minute", options=options)
    app = app_with() if is_stored else app_with(job=schedule)

    @app.task(name="t", expires=50, shared=False)
    def task():
        pass

    timeline = Timeline(app, "2027-01-01 00:00:30")
    if is_stored:
        timeline.schedule.add("job", "t", schedule)
    timeline.run_for("2 minutes")
    timeline.down_for("10 hours")
    assert len(timeline.restart()) == sent
