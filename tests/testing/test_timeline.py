from collections import Counter
from datetime import UTC, datetime, timedelta
from zoneinfo import ZoneInfo

import pytest
from celery import Celery
from celery.beat import BeatLazyFunc
from celery.schedules import BaseSchedule

from anchorbeat import InvalidSchedule, Run, at, cron, current_run, every
from anchorbeat.errors import UnknownEntry
from anchorbeat.testing import Timeline, call_task
from anchorbeat.triggers.instants import MINUTE, to_instant
from tests.beat.rig import Rig
from tests.scenarios.test_restarts_and_downtime import app_with, times

PARIS = ZoneInfo("Europe/Paris")


def test_a_year_of_a_typical_app():
    app = app_with(
        tokens=every("30 minutes"),
        sync=every("hour", jitter=300),
        digest=cron("0 9 * * 1-5"),
        backup=cron("30 2 * * *", overlap="skip"),
        bill=cron("0 18 LW * *", overlap="wait"),
    )
    app.conf.timezone = "Europe/Paris"
    beat = Timeline(app, "2026-01-01 00:05")
    counts = Counter(run.name for run in beat.run_until("2027-01-01 00:05"))
    assert counts == {"tokens": 17520, "sync": 8760, "digest": 261, "backup": 365, "bill": 12}
    assert not beat.skips()


def test_long_strides_send_what_a_beat_that_stops_at_every_run_does():
    code = {
        "plain": every("7 minutes", catch_up="none"),
        "jittered": every("10 minutes", jitter=400, schedule="other"),
        "skips": every("5 minutes", overlap="skip"),
        "waits": every("10 minutes", overlap="wait", catch_up="latest"),
        "vetoed": every("20 minutes", when=lambda run: run.scheduled_at.minute),
    }
    rig = Rig("09:00")
    rig.worker.duration = lambda message: 12 * MINUTE
    rig.least_retry_wait = MINUTE // 60
    rig.start(code)
    rig.run_until("09:41")
    durations = dict.fromkeys(code, "12 minutes")
    runs = Timeline(app_with(**code), "2026-03-02 09:00", durations=durations).run_for("41 minutes")
    assert runs == sorted(runs, key=lambda run: run.sent_at)
    seen = [(run.name, to_instant(run.scheduled_at), to_instant(run.sent_at)) for run in runs]
    real = [(m.name, m.planned, m.sent_at) for m in rig.broker.sent]
    for ours, theirs in zip(sorted(seen), sorted(real), strict=True):
        # A real beat only looks now and then whether a waiting run can go.
        assert ours[:2] == theirs[:2]
        assert 0 <= theirs[2] - ours[2] <= (MINUTE // 60 if ours[0] == "waits" else 0)


def test_a_run_shows_its_message_and_times_in_the_triggers_zone():
    recurrence = cron(
        "0 9 * * *",
        tz=PARIS,
        args=[1, BeatLazyFunc(lambda: 2)],
        options={"queue": "mail"},
        for_each=lambda run: [(42, {"user": 42})],
    )
    [run] = Timeline(app_with(digest=recurrence), "2026-03-29").run_for(timedelta(days=1))
    assert (run.name, run.task, run.key) == ("digest", "digest", "42")
    assert (run.args, run.kwargs, run.options) == ((1, 2), {"user": 42}, {"queue": "mail"})
    assert run.scheduled_at.isoformat() == run.sent_at.isoformat() == "2026-03-29T09:00:00+02:00"
    assert run.previous_at.isoformat() == "2026-03-28T09:00:00+01:00"
    assert run.next_at == datetime(2026, 3, 30, 9, tzinfo=PARIS)
    assert repr(run).startswith("<SentRun 'digest' ['42'] for 2026-03-29 09:00")


def test_times_without_a_zone_are_in_the_apps_and_days_follow_its_calendar():
    app = app_with()
    app.conf.timezone = "Europe/Paris"
    beat = Timeline(app, "2026-03-28 12:00")
    beat.run_for("1 day")
    assert beat.now.isoformat() == "2026-03-29T12:00:00+02:00"
    beat.down_for("1 month")
    assert beat.now.isoformat() == "2026-04-29T12:00:00+02:00"


def test_time_only_goes_forward():
    beat = Timeline(app_with(), "2026-03-02")
    with pytest.raises(ValueError, match="has passed: the timeline is at 2026-03-02"):
        beat.run_until("2026-03-01")
    with pytest.raises(InvalidSchedule, match="soon"):
        beat.run_for("soon")


def test_changes_at_run_time_take_effect_at_the_timelines_time():
    beat = Timeline(app_with(job=every("hour")), "2026-03-02 09:30")
    beat.schedule.add("trial", "end_trial", at("2026-03-02 12:45"))
    beat.run_until("2026-03-02 10:10")
    beat.schedule.pause("job", "incident")
    beat.run_until("2026-03-02 12:20")
    beat.schedule.resume("job")
    beat.schedule.run_now("job")
    beat.run_until("2026-03-02 13:00")
    assert times(beat.runs()) == ["10:00", "12:20", "12:45", "13:00"]
    [skip] = beat.skips("job")
    assert (skip.reason, skip.count, skip.detail) == ("paused", 2, "incident")
    assert beat.schedule.get("trial") is None and not beat.skips("trial")


def test_an_entry_added_while_beat_is_down_is_owed_from_then():
    beat = Timeline(app_with(), "2026-03-02 09:30")
    beat.down_for("1 hour")
    beat.schedule.add("job", "task", every("hour"))
    beat.down_for("2 hours")
    assert times(beat.restart()) == ["11:00", "12:00"]


def test_a_celery_schedule_that_asks_the_time_gets_the_timelines():
    class EveryNinetyMinutes(BaseSchedule):
        def is_due(self, last_run_at):
            remaining = 5400 - (self.now() - last_run_at).total_seconds()
            return remaining <= 0, remaining if remaining > 0 else 5400

    app = app_with(job=EveryNinetyMinutes())
    assert times(Timeline(app, "2020-03-02 09:10").run_for("4 hours")) == ["10:40", "12:10"]
    assert app.now().year > 2020


def test_a_task_is_called_under_a_run():
    app = Celery(set_as_current=False)

    @app.task(shared=False)
    def ratio(divisor):
        return current_run(), 1 / divisor

    run = Run(
        "job", datetime(2026, 3, 2, tzinfo=PARIS), datetime(2026, 3, 1, tzinfo=UTC), None, "k"
    )
    assert call_task(ratio, run, [2]) == (run, 0.5)
    with pytest.raises(ZeroDivisionError):
        call_task(ratio, run, kwargs={"divisor": 0})
    assert ratio(1) == (None, 1)


def test_a_mistyped_name_is_refused():
    beat = Timeline(app_with(digest=cron("@daily")), "2026-03-02 09:00")
    assert beat.runs("digest") == beat.skips("digest") == []
    for ask in (beat.runs, beat.skips):
        with pytest.raises(LookupError, match="Did you mean 'digest'"):
            ask("digets")


def shop():
    app = Celery("shop", set_as_current=False)
    app.conf.result_expires = None
    app.conf.beat_schedule = {"sync": {"task": "t", "schedule": every("1 hour", overlap="skip")}}
    return app


def test_a_date_as_an_end_is_its_whole_day():
    beat = Timeline(shop(), "2026-03-01 20:30")
    assert [run.scheduled_at.hour for run in beat.run_until("2026-03-01")] == [21, 22, 23]
    beat.down_until("2026-03-02")
    assert f"{beat.now:%d %H:%M}" == "02 23:59"


def test_a_mistyped_duration_is_refused_when_time_passes():
    beat = Timeline(shop(), "2026-03-01", durations={"synk": "90 minutes"})
    with pytest.raises(UnknownEntry, match=r"'synk'.*Did you mean 'sync'"):
        beat.run_for("1 day")


def test_a_duration_may_be_for_an_entry_that_is_added_later():
    beat = Timeline(shop(), "2026-03-01 00:30", durations={"early": 60, "late": "90 minutes"})
    beat.schedule.add("early", "t", every("1 day"))
    with pytest.warns(UserWarning, match="'late', which names no entry") as caught:
        beat.run_for("10 minutes")
    assert len(caught) == 1
    beat.schedule.add("late", "t", every("1 hour", overlap="skip"))
    beat.run_for("3 hours")
    assert [run.scheduled_at.hour for run in beat.runs("late")] == [1, 3]
