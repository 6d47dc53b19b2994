"""Faults that people have met in other schedulers when beat restarts, or is away."""

from datetime import UTC, datetime, timedelta

from celery import Celery

from anchorbeat import cron, current_run, every
from anchorbeat.testing import Timeline, call_task
from anchorbeat.triggers.instants import MINUTE
from tests.beat.rig import Rig, clock_times, instant


def app_with(**recurrences):
    app = Celery("shop", set_as_current=False)
    app.conf.result_expires = None
    app.conf.beat_schedule = {
        name: {"task": name, "schedule": value} for name, value in recurrences.items()
    }
    return app


def times(runs, pattern="%H:%M"):
    return [run.scheduled_at.strftime(pattern) for run in runs]


def test_a_process_that_ticks_once_a_minute_keeps_to_the_ten_minute_marks():
    rig = Rig("00:00")
    replica = rig.spawn({"job": every("10 minutes")})
    for _ in range(180):
        replica.tick()
        rig.clock.advance(MINUTE)
    assert rig.sent("job") == list(range(instant("00:10"), instant("02:51"), 10 * MINUTE))


def test_an_interval_longer_than_any_container_lives_still_runs():
    beat = Timeline(app_with(job=every("24 hours")), "2026-03-01 00:00")
    for _ in range(6):
        beat.run_for("20 hours")
        beat.restart()
    assert times(beat.runs(), "%d %H:%M") == [f"0{day} 00:00" for day in range(2, 7)]


def test_a_run_that_falls_between_two_leaders_is_sent_once():
    beat = Timeline(app_with(job=cron("0 10 * * *", catch_up="none")), "2026-03-02 09:00")
    beat.run_until("2026-03-02 09:59:57")
    beat.down_for("4 seconds")
    [run] = beat.run_for("2 hours")
    assert f"{run.scheduled_at:%T} {run.sent_at:%T}" == "10:00:00 10:00:01"


def test_all_missed_runs_are_sent_in_order():
    beat = Timeline(app_with(job=cron("0 * * * *")), "2026-03-02 10:30")
    beat.down_until("2026-03-02 15:20")
    runs = beat.run_until("2026-03-02 16:30")
    assert times(runs) == ["11:00", "12:00", "13:00", "14:00", "15:00", "16:00"]
    assert [f"{run.sent_at:%H:%M}" for run in runs] == ["15:20"] * 5 + ["16:00"]


def test_latest_sends_one_run_for_the_downtime():
    beat = Timeline(app_with(job=every("minute", catch_up="latest")), "2026-03-02 12:00:30")
    beat.down_until("2026-03-02 12:10:30")
    assert times(beat.run_for("1 minute")) == ["12:10", "12:11"]
    assert [(skip.reason, skip.count) for skip in beat.skips()] == [("missed", 9)]


def test_none_waits_for_the_next_run_and_records_the_skip():
    beat = Timeline(app_with(job=cron("0 0 * * 0", catch_up="none")), "2026-03-07")
    beat.down_until("2026-03-13")
    assert times(beat.run_until("2026-03-16"), "%a %d") == ["Sun 15"]
    [skip] = beat.skips()
    assert (skip.reason, skip.first, skip.count) == ("missed", datetime(2026, 3, 8, tzinfo=UTC), 1)


def test_a_new_entry_owes_nothing_from_before_it_was_seen():
    beat = Timeline(app_with(job=cron("30 12 * * *")), "2026-03-02 13:30")
    assert times(beat.run_for("24 hours"), "%d %H:%M") == ["03 12:30"]


def test_a_long_downtime_sends_the_newest_thousand_and_counts_the_rest():
    beat = Timeline(app_with(job=every("minute")), "2026-03-02 00:00:30")
    beat.down_for("48 hours")
    runs = beat.run_for("2 minutes")
    # The run at midnight is within its grace, so it is not one of the thousand.
    first = datetime(2026, 3, 4, tzinfo=UTC) - timedelta(minutes=1000)
    assert [run.scheduled_at for run in runs] == [first + timedelta(minutes=n) for n in range(1003)]
    assert [(skip.reason, skip.count) for skip in beat.skips()] == [("limit", 2879 - 1000)]


def test_a_restart_inside_the_jitter_neither_loses_nor_repeats_the_run():
    beat = Timeline(app_with(job=cron("45 2 * * *", jitter=300)), "2026-03-01 00:00")
    for day in range(1, 15):
        beat.run_until(f"2026-03-{day:02} 02:46")
        beat.restart()
    beat.run_for("1 hour")
    assert times(beat.runs(), "%d %H:%M") == [f"{day:02} 02:45" for day in range(1, 15)]
    delays = sorted((run.sent_at - run.scheduled_at).total_seconds() for run in beat.runs())
    assert 0 <= delays[0] < 60 < delays[-1] <= 300


def test_a_late_start_and_its_retry_both_know_the_planned_period():
    app, seen = app_with(report=cron("0 */2 * * *")), []

    @app.task(name="report", bind=True, shared=False)
    def report(self):
        seen.append(f"{current_run().previous_at:%H:%M} {current_run().scheduled_at:%H:%M}")
        if not self.request.retries:
            return self.retry(throw=False)
        return None

    beat = Timeline(app, "2026-03-02 07:00")
    beat.down_until("2026-03-02 08:47")
    run, _ = beat.run_until("2026-03-02 10:05")
    call_task(report, run)
    assert seen == ["06:00 08:00", "06:00 08:00"]


def test_a_changed_trigger_fires_nothing_from_before_the_change():
    beat = Timeline(app_with(job=cron("0 12 * * *")), "2026-03-01 13:00")
    beat.run_until("2026-03-02 11:00")
    beat.down_until("2026-03-02 11:30")
    beat.restart(app_with(job=cron("25 11 * * *")))
    beat.run_for("24 hours")
    assert times(beat.runs(), "%d %H:%M") == ["03 11:25"]


def test_an_entry_removed_from_the_code_stops():
    beat = Timeline(app_with(job=every("hour"), other=every("hour")), "2026-03-02 12:30")
    beat.run_until("2026-03-02 13:10")
    beat.restart(app_with(other=every("hour")))
    beat.run_until("2026-03-02 14:30")
    assert times(beat.runs("job")) == ["13:00"]
    assert times(beat.runs("other")) == ["13:00", "14:00"]


def test_each_missed_month_end_knows_its_own_period():
    beat = Timeline(app_with(bill=cron("0 18 L * *")), "2026-01-20")
    beat.down_until("2026-03-05")
    periods = [f"{r.previous_at:%d %b} to {r.scheduled_at:%d %b}" for r in beat.run_for("1 day")]
    assert periods == ["31 Dec to 31 Jan", "31 Jan to 28 Feb"]


def test_an_entry_added_by_a_deploy_is_not_owed_for_the_downtime_before_it():
    rig = Rig("09:30")
    rig.start({"old": every("hour")})
    rig.restart({"old": every("hour"), "new": every("hour")}, at="11:30")
    rig.run_until("12:00")
    assert clock_times(rig.sent("old")) == ["10:00", "11:00", "12:00"]
    assert clock_times(rig.sent("new")) == ["12:00"]
