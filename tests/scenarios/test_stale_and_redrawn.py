"""Missed runs that would have expired, and crontabs that are drawn anew at each start."""

import random
from collections import Counter
from datetime import timedelta

import pytest
from celery import Celery
from celery.schedules import crontab

from anchorbeat import cron, every
from anchorbeat.declare import read_schedule
from anchorbeat.triggers.instants import DAY, HOUR, MINUTE, to_datetime
from tests.beat.rig import Rig, clock_times, instant, instants


@pytest.mark.parametrize(
    ("period", "expires", "back_at", "sent"),
    [
        ("minute", 50, "10:00:30", ["10:00"]),
        ("minute", timedelta(minutes=3), "10:00:30", ["09:58", "09:59", "10:00"]),
        ("hour", 50, "10:30", ["10:00"]),
        ("hour", 2 * 3600, "10:30", ["09:00", "10:00"]),
        ("3 hours", None, "10:30", ["03:00", "06:00", "09:00"]),
        ("3 hours", 0, "10:30", ["03:00", "06:00", "09:00"]),
    ],
)
def test_of_missed_runs_that_would_have_expired_at_most_the_newest_is_sent(
    period, expires, back_at, sent
):
    rig, code = Rig("00:00:30"), {"job": every(period, options={"expires": expires})}
    trigger = rig.start(code).context.declared["job"].trigger
    rig.restart(code, at=back_at)
    assert clock_times(rig.sent("job")) == sent
    skipped = sum(runs for kind, *_, runs in rig.skips("job") if kind == "missed")
    assert skipped + len(sent) == trigger.count(instant("00:00:30"), instant(back_at))


def drawn(**fields):
    return {"job": read_schedule(crontab(**fields), Celery(set_as_current=False))}


def redrawn(first, second, at):
    rig = Rig("2026-03-01 23:45")
    rig.start(first)
    rig.run_until(at)
    rig.restart(second)
    rig.run_until("23:00")
    return rig


@pytest.mark.parametrize(
    ("first", "second", "sent"),
    [(30, 10, ["00:10"]), (30, 40, ["00:40"]), (10, 30, ["00:10", "00:30"]), (10, 5, ["00:10"])],
)
def test_a_minute_that_is_redrawn_loses_no_run_and_holds_none_back(first, second, sent):
    rig = redrawn(drawn(hour=0, minute=first), drawn(hour=0, minute=second), at="00:20")
    assert rig.sent("job") == instants(*sent)


def test_a_redrawn_hour_does_not_cost_the_days_run():
    rig = redrawn(drawn(hour=5, minute=30), drawn(hour=1, minute=10), at="03:00")
    assert rig.sent("job") == instants("01:10")


@pytest.mark.parametrize(
    ("first", "second"),
    [
        (drawn(hour=0, minute=30, day_of_week="fri"), drawn(hour=0, minute=10)),
        (drawn(hour=0, minute="30,40"), drawn(hour=0, minute=10)),
        ({"job": cron("30 0 * * *")}, {"job": cron("10 0 * * *")}),
    ],
)
def test_any_other_edit_sends_nothing_from_before_it(first, second):
    assert redrawn(first, second, at="00:20").sent("job") == []


@pytest.mark.parametrize(("hour", "period"), [(0, DAY), ("*", HOUR)])
def test_however_often_it_is_redrawn_each_period_has_a_run(hour, period):
    rig, pick = Rig("2026-03-01 23:59:30"), random.Random(period).randrange
    rig.start(drawn(hour=hour, minute=30))
    for number in range(15):
        for minute in sorted(pick(60) for _ in range(pick(4))):
            rig.run_until(as_text(instant("00:00") + number * period + minute * MINUTE))
            rig.restart(drawn(hour=hour, minute=pick(60)))
    rig.run_until(as_text(instant("00:00") + 15 * period - 1))
    periods = Counter((planned - instant("00:00")) // period for planned in rig.sent("job"))
    assert periods.keys() == set(range(15))


@pytest.mark.parametrize(("hour", "minute"), [(10, 8), (15, 0)])
def test_a_later_time_that_is_typed_after_the_days_run_is_kept_to(hour, minute):
    rig = redrawn(drawn(hour=10, minute=5), drawn(hour=hour, minute=minute), at="10:06")
    assert rig.sent("job") == instants("10:05", f"{hour}:{minute:02}")


@pytest.mark.parametrize(
    ("at", "sent"),
    [("00:20", ["00:05", "00:35"]), ("00:30", ["00:25", "00:35"]), ("00:56", ["00:25", "00:55"])],
)
def test_two_redrawn_minutes_give_two_runs_in_that_hour(at, sent):
    rig = redrawn(drawn(hour=0, minute="25,55"), drawn(hour=0, minute="5,35"), at=at)
    assert rig.sent("job") == instants(*sent)


def test_however_often_the_hour_is_redrawn_each_day_has_a_run():
    rig, pick = Rig("2026-03-01 23:59:30"), random.Random(1).randrange
    rig.start(drawn(hour=1, minute=30))
    for number in range(1, 60):
        rig.run_until(as_text(instant("00:00") + number * 2 * HOUR))
        rig.restart(drawn(hour=pick(24), minute=pick(60)))
    rig.run_until(as_text(instant("00:00") + 5 * DAY - 1))
    assert {(planned - instant("00:00")) // DAY for planned in rig.sent("job")} == {0, 1, 2, 3, 4}


def as_text(moment):
    return to_datetime(moment).isoformat()
