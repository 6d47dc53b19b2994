"""What people write by habit works, or is answered with its cause."""

from datetime import UTC, date, datetime

import pytest

from anchorbeat import InvalidSchedule, Schedule, at, cron, every
from anchorbeat.declare import declared_entries
from anchorbeat.declare.reading import ignored_keys


@pytest.mark.parametrize("until", ["9999-12-31", date.max, datetime.max])
def test_a_databases_last_day_is_no_end(until):
    assert every("day", until=until).rule == every("day").rule


def test_a_wrong_weekday_is_named():
    with pytest.raises(InvalidSchedule, match="wrong weekday: 2030-02-03 is a Sunday"):
        at("Mon 3 Feb 2030")


def test_a_calendar_rule_is_sent_to_every():
    with pytest.raises(InvalidSchedule, match=r"write every\('FREQ=DAILY'\)"):
        cron("FREQ=DAILY")


def test_an_expression_from_aws_keeps_its_weekdays():
    saturday = datetime(2027, 1, 2, tzinfo=UTC)
    monday = datetime(2027, 1, 4, 9, tzinfo=UTC)
    assert cron("cron(0 9 ? * 2-6 *)", tz="UTC").next_after(saturday) == monday


def test_a_datetime_can_be_previewed(new_app):
    moment = datetime(2090, 1, 1, tzinfo=UTC)
    assert Schedule(new_app()).preview(moment)[1] == [moment]


@pytest.mark.parametrize(
    ("options", "advice"),
    [
        ({"queue_name": "mail"}, "'queue'"),
        ({"expires": "50"}, "a number of seconds"),
    ],
)
def test_check_reports_an_option_that_would_do_nothing(new_app, options, advice):
    entry = {"task": "celery.accumulate", "schedule": 60, "options": options}
    app = new_app(beat_schedule={"job": entry}, anchorbeat_store_url="memory://")
    [problem] = Schedule(app).check()
    assert advice in problem


@pytest.mark.parametrize("key", [{"apply_offset": True}, {"enabled": True}, {"one_off": False}])
def test_a_key_for_another_scheduler_is_only_a_warning(app, key):
    app.conf.beat_schedule = {name: {"task": "t", "schedule": 60, **key} for name in "ab"}
    assert declared_entries(app).keys() == {"a", "b"}
    [warning] = ignored_keys(app)
    assert warning.startswith(f"Entry 'a': anchorbeat does not know the key {next(iter(key))!r}")


@pytest.mark.parametrize(
    ("key", "remedy"),
    [
        ({"kwarg": {}}, "did you mean 'kwargs'"),
        ({"overlaps": "skip"}, "did you mean 'overlap'"),
        ({"queue": "mail"}, "put it in options"),
        ({"enabled": False}, "schedule pause"),
        ({"one_off": True}, "write at"),
        ({"start_time": "2030-01-01"}, "start="),
    ],
)
def test_a_near_miss_or_a_key_that_means_do_not_run_stops_start_up(app, key, remedy):
    app.conf.beat_schedule = {"a": {"task": "t", "schedule": 60, **key}}
    with pytest.raises(InvalidSchedule, match=remedy):
        declared_entries(app)
