from datetime import UTC, datetime, timedelta
from zoneinfo import ZoneInfo

import ephem
import pytest
from celery.schedules import crontab, schedule, solar

from anchorbeat import InvalidSchedule
from anchorbeat.declare import read_schedule
from anchorbeat.model.entry import Polled
from anchorbeat.triggers import rule_from_json, rule_from_text, rule_to_text
from anchorbeat.triggers.instants import DAY, HOUR, SECOND, to_datetime, to_instant
from tests.fast import sampled

NEW_YEAR = to_instant(datetime(2026, 1, 1, tzinfo=UTC))


def trigger_of(value, app, name="n"):
    return read_schedule(value, app).rule.bind(name, app.timezone)


def runs(trigger, count, instant=NEW_YEAR):
    return [instant := trigger.after(instant) for _ in range(count)]


def test_crontab_wants_both_the_day_and_the_weekday(app):
    trigger = trigger_of(crontab(minute=0, hour=22, day_of_month="1-7", day_of_week=6), app)
    assert [f"{to_datetime(run):%a %d %b %H:%M}" for run in runs(trigger, 3)] == [
        "Sat 03 Jan 22:00",
        "Sat 07 Feb 22:00",
        "Sat 07 Mar 22:00",
    ]


def test_django_celery_beats_crontab_keeps_its_zone(app):
    tzcrontab = pytest.importorskip("django_celery_beat.tzcrontab")
    trigger = trigger_of(tzcrontab.TzAwareCrontab(0, 10, tz=ZoneInfo("Asia/Tokyo")), app)
    assert trigger.after(NEW_YEAR) == NEW_YEAR + HOUR


def test_without_utc_or_a_timezone_the_zone_is_the_machines(new_app):
    trigger = trigger_of(crontab(0, 10), new_app(enable_utc=False))
    assert datetime.fromtimestamp(trigger.after(NEW_YEAR) / SECOND).hour == 10


@pytest.mark.parametrize(("seconds", "grace"), [(300, 60), (10, 10)])
def test_the_starting_deadline_is_for_crontabs_only(new_app, seconds, grace):
    app = new_app(beat_cron_starting_deadline=seconds)
    policy = read_schedule(crontab(), app).policy
    assert (policy.starting_deadline, policy.grace) == (seconds * SECOND, grace * SECOND)
    assert read_schedule(60, app).policy.starting_deadline is None


@pytest.mark.parametrize(
    ("length", "period"), [(90, 60), (5400, 3600), (129_600, 86_400), (2.5, 2), (0.5, 0.5)]
)
def test_relative_rounds_down_to_the_local_unit(new_app, length, period):
    app = new_app(timezone="Asia/Colombo")  # Its offset has moved by half an hour since 2001.
    first, second = runs(trigger_of(schedule(length, relative=True), app), 2)
    assert second - first == period * SECOND
    assert (first + 5.5 * HOUR) % (period * SECOND) == 0


class AfterAnHour(schedule):
    def is_due(self, last_run_at):
        return self.now() - last_run_at >= timedelta(hours=1), 5


@pytest.mark.parametrize(
    "nowfun", [None, lambda: datetime.now() + timedelta(hours=3)], ids=["app", "naive and ahead"]
)
def test_a_subclass_with_its_own_timing_is_polled_on_its_own_clock(app, nowfun):
    trigger = trigger_of(AfterAnHour(1, nowfun=nowfun), app)
    now = to_instant(datetime.now(UTC))
    assert isinstance(trigger, Polled)
    assert trigger.is_due(now - HOUR - SECOND) == (True, 5)
    assert trigger.is_due(now - HOUR // 2) == (False, 5)
    assert trigger.fingerprint == trigger_of(AfterAnHour(1), app).fingerprint


def test_a_crontab_on_a_shifted_clock_is_polled_and_a_plain_subclass_is_not(app):
    class Named(crontab):
        label = "nightly"

    shifted = crontab(nowfun=lambda: datetime.now(UTC) + timedelta(hours=2))
    assert isinstance(trigger_of(shifted, app), Polled)
    assert trigger_of(Named(0, 1), app).after(NEW_YEAR) == NEW_YEAR + HOUR


def test_what_is_code_cannot_be_stored(app):
    with pytest.raises(InvalidSchedule, match="declare it in beat_schedule"):
        read_schedule(AfterAnHour(1), app).rule.to_json()


def test_a_solar_schedule_has_a_form_as_data_and_as_text(app):
    rule = read_schedule(solar("dusk_civil", -37.8, 144.96), app).rule
    assert rule.to_json() == {"solar": "dusk_civil", "latitude": -37.8, "longitude": 144.96}
    bounded = rule_from_json({**rule.to_json(), "until": "2026-01-02", "tz": "UTC"})
    assert bounded.bind("", UTC).count(NEW_YEAR, NEW_YEAR + 9 * DAY) == 2
    assert [rule_from_text(rule_to_text(each)) for each in (rule, bounded)] == [rule, bounded]
    with pytest.raises(InvalidSchedule, match="latitude from -90 to 90"):
        rule_from_text("solar(sunrise, 91, 0)")


@pytest.mark.parametrize(
    "place", sampled([(48.85, 2.35), (-37.8, 144.96), (0, -180), (90, 0), (78.2, 15.6), (0, 180)])
)
@pytest.mark.parametrize("event", ["sunrise", "solar_noon", "dusk_civil"])
def test_a_solar_run_is_the_same_from_wherever_it_is_asked(app, event, place):
    trigger = trigger_of(solar(event, *place), app)
    first, second, third = runs(trigger, 3)
    assert second % SECOND == 0
    assert second - first > 23 * HOUR
    for instant in (first, first + 1, (first + second) // 2, second - 1):
        assert trigger.after(instant) == second
    for instant in (third, second + 1):
        assert trigger.before(instant) == second
    assert trigger.count(first, third) == 2


def test_the_sun_rises_again_after_the_polar_night(app):
    trigger = trigger_of(solar("sunrise", 78.2, 15.6), app)
    sunrise = trigger.after(NEW_YEAR)
    observer = ephem.Observer()
    observer.lat, observer.lon, observer.horizon, observer.pressure = "78.2", "15.6", "-0:34", 0
    expected = observer.next_rising(ephem.Sun(), start=to_datetime(sunrise - HOUR))
    assert f"{to_datetime(sunrise):%B}" == "February"
    assert abs(to_instant(ephem.to_timezone(expected, UTC)) - sunrise) < 30 * SECOND
    assert sunrise - trigger.before(sunrise) > 100 * DAY
