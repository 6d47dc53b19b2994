"""A year of Celery's own scheduler, on a fake clock, beside the triggers read from its entries."""

import random
from collections import defaultdict
from datetime import UTC, datetime, time, timedelta
from itertools import pairwise, product
from zoneinfo import ZoneInfo

import celery
import pytest
from celery import beat
from celery.schedules import crontab, schedule, solar

from anchorbeat.declare import declared_entries
from anchorbeat.testing import Timeline
from anchorbeat.triggers.instants import DAY, HOUR, MINUTE, SECOND, to_datetime, to_instant
from tests.fast import sampled

knows_clock_changes = pytest.mark.skipif(
    celery.VERSION < (5, 5, 3), reason="stock beat 5.5.0 is itself an hour off after a clock change"
)

START = to_instant(datetime(2026, 1, 7, 10, 17, 23, tzinfo=UTC))
END = START + 365 * DAY
ZONES = ["Europe/Berlin", "UTC", "America/New_York", "Asia/Kolkata", "Australia/Sydney"]


class StockBeat(beat.Scheduler):
    producer = None

    def apply_entry(self, entry, producer=None):
        self.sent[entry.name].append(self.app.instant)

    def schedules_equal(self, old, new):
        return True  # They never change, and comparing them is most of a tick's cost.

    def adjust(self, seconds):
        return seconds  # Waking early makes up for the delays of a real clock.


def on_fake_clock(app):
    app.instant = START
    app.now = lambda: to_datetime(app.instant, app.timezone)
    return app


def both(app, schedules):
    """Yield each schedule with stock beat's runs and ours."""
    items = {str(n): {"task": "t", "schedule": value} for n, value in enumerate(schedules)}
    app.conf.beat_schedule = items
    entries = declared_entries(app)
    stock = StockBeat(app, max_interval=10**9)
    stock.sent = defaultdict(list)
    while app.instant <= END:
        # A real clock has always moved a little by the next tick.
        app.instant += max(round((stock.tick() or 0) * SECOND), 0) + 1
    for name, item in items.items():
        ours, instant = [], START
        while (instant := entries[name].trigger.after(instant)) <= END:
            ours.append(instant)
        yield item["schedule"], stock.sent[name], ours


def whole_seconds(instants):
    return [instant // SECOND * SECOND for instant in instants]


def sparse_crontab(pick):
    days = pick(
        [
            {"day_of_week": pick([0, "mon", "6", [3]])},
            {"day_of_month": pick([1, 15, 31, "29-2", "*/10"])},
            {"day_of_month": pick(["1-7", "8-14", 13]), "day_of_week": pick([5, 6, "sat-mon"])},
            {
                "month_of_year": pick([3, 10, "11-1", "*/5"]),
                "day_of_week": pick(["sun", "fri-sun"]),
            },
        ]
    )
    minute = pick([0, 7, 30, 59, "0,30"])
    return crontab(minute=minute, hour=pick([0, 1, 2, 3, 9, 23, "23-0", "*/12"]), **days)


@pytest.mark.parametrize("zone", sampled(ZONES))
@knows_clock_changes
def test_crontabs_agree_except_while_the_clocks_change(new_app, zone):
    app = on_fake_clock(new_app(timezone=zone))
    pick = random.Random(zone).choice

    def settled(instants):
        return [
            instant
            for instant in whole_seconds(instants)
            if len({to_datetime(instant + s * HOUR, app.timezone).utcoffset() for s in (-2, 2)})
            == 1
        ]

    compared = 0
    for value, stock, ours in both(app, [sparse_crontab(pick) for _ in range(20)]):
        assert settled(stock) == settled(ours), value
        compared += len(ours)
    assert compared > 500


def test_a_crontabs_own_zone_is_kept(new_app):
    app = on_fake_clock(new_app(timezone="Asia/Kolkata"))
    tokyo = ZoneInfo("Asia/Tokyo")

    class InTokyo(crontab):
        tz = tokyo

    kinds = [InTokyo(0, 9, 1), InTokyo(0, 9, 1, nowfun=lambda: app.now().astimezone(tokyo))]
    for value, stock, ours in both(app, kinds):
        assert whole_seconds(stock) == ours, value
    assert to_datetime(ours[0], tokyo).hour == 9


def test_the_zone_of_nowfun_counts_although_celery_has_stopped_following_it(new_app):
    app, kolkata = on_fake_clock(new_app(timezone="UTC")), ZoneInfo("Asia/Kolkata")
    ((_, stock, ours),) = both(app, [crontab(0, 9, nowfun=lambda: app.now().astimezone(kolkata))])
    assert {to_datetime(run, kolkata).time() for run in ours} == {time(9)}
    assert (whole_seconds(stock) == ours) == (celery.VERSION < (5, 7))


@knows_clock_changes
def test_an_hourly_crontab_also_runs_in_the_hour_that_is_repeated(new_app):
    app = on_fake_clock(new_app(timezone="Europe/Berlin"))
    ((_, stock, ours),) = both(app, [crontab(30, "*", day_of_month=25, month_of_year=10)])
    assert len(ours) == 25 and len(stock) == 24 and set(whole_seconds(stock)) < set(ours)


def run_stock(app, until):
    stock = StockBeat(app, max_interval=300)
    stock.sent = defaultdict(list)
    tick_until(stock, until)
    return stock


def tick_until(stock, until):
    while stock.app.instant <= until:
        stock.app.instant += max(round((stock.tick() or 0) * SECOND), 0) + 1


def run_ours(app, until):
    app.conf.anchorbeat_store_url = "memory://"
    timeline = Timeline(app, start=to_datetime(START))
    timeline.run_until(to_datetime(until))
    return timeline


class AfterTheLast(schedule):
    def is_due(self, last_run_at):
        left = (last_run_at + self.run_every - self.now()).total_seconds()
        return (True, self.seconds) if left <= 0 else (False, left)


class OnWeekdays(crontab):
    def is_due(self, last_run_at):
        is_due, wait = super().is_due(last_run_at)
        return is_due and self.now().weekday() < 5, wait


class Always(schedule):
    def is_due(self, last_run_at):
        return True, self.seconds


class InOfficeHours(schedule):
    def is_due(self, last_run_at):
        return 9 <= self.now().hour < 17, self.seconds


# Older versions ask again at once after a yes, and so send these two without end.
trusts_the_wait = pytest.mark.skipif(celery.VERSION < (5, 7), reason="stock beat floods")


@pytest.mark.parametrize(
    "make",
    [
        lambda: AfterTheLast(5000),
        lambda: OnWeekdays(15, "*/6"),
        pytest.param(lambda: Always(3600), marks=trusts_the_wait),
        pytest.param(lambda: InOfficeHours(7000), marks=trusts_the_wait),
    ],
)
def test_a_schedule_with_its_own_is_due_runs_when_it_does_under_stock_beat(new_app, make):
    theirs, mine = (new_app(beat_schedule={"job": {"task": "t", "schedule": make()}}) for _ in "ab")
    stock = run_stock(on_fake_clock(theirs), START + 9 * DAY).sent["job"]
    ours = run_ours(mine, START + 9 * DAY - SECOND).runs()
    assert len(ours) > 20
    stock = [sent for sent in stock if sent < START + 9 * DAY - SECOND]
    for sent, run in zip(stock, ours, strict=True):
        assert abs(sent - to_instant(run.scheduled_at)) < SECOND


@pytest.mark.parametrize(("first", "second"), [*product([10, 30, 50], [5, 15, 40])])
def test_a_redrawn_crontab_runs_as_under_stock_beat(new_app, first, second):
    def drawn(minute):
        return new_app(beat_schedule={"job": {"task": "t", "schedule": crontab(minute, 0)}})

    midnight = (START // DAY + 2) * DAY
    restart, end = midnight + 20 * MINUTE, midnight + 2 * DAY - HOUR
    stock = run_stock(on_fake_clock(drawn(first)), restart - 5 * MINUTE)
    # What a restart does with the entries that stock beat has saved.
    stock.app.instant, stock._heap = restart, None
    stock.merge_inplace(drawn(second).conf.beat_schedule)
    tick_until(stock, end)
    timeline = run_ours(drawn(first), restart)
    timeline.restart(drawn(second))
    timeline.run_until(to_datetime(end))

    ours = [to_instant(run.sent_at) for run in timeline.runs()]
    assert set(ours) <= set(whole_seconds(stock.sent["job"]))
    assert {sent // DAY - midnight // DAY for sent in ours} == {-1, 0, 1}
    assert second < 20 or midnight + second * MINUTE in ours


def test_intervals_keep_their_length_and_only_move_to_the_grid(new_app):
    app = on_fake_clock(new_app())
    lengths = random.Random(1).sample(range(3 * 86_400, 40 * 86_400), 45)
    kinds = [int, float, lambda s: timedelta(seconds=s), schedule]
    values = [kinds[n % len(kinds)](length) for n, length in enumerate(lengths)]
    for value, stock, ours in both(app, values):
        (period,) = {later - earlier for earlier, later in pairwise(ours)}
        assert {round((b - a) / SECOND) * SECOND for a, b in pairwise(stock)} == {period}, value
        assert -period < stock[0] - ours[0] < period


@pytest.mark.parametrize("hours", [24, 36, 60, 168])
@pytest.mark.parametrize("zone", ["Europe/Berlin", "Asia/Kolkata"])
@knows_clock_changes
def test_relative_days_keep_their_time_of_day_and_spacing(new_app, zone, hours):
    app = on_fake_clock(new_app(timezone=zone))

    def pattern(instants):
        local = [to_datetime(instant, app.timezone) for instant in whole_seconds(instants)]
        return {
            (earlier.time(), later.date() - earlier.date()) for earlier, later in pairwise(local)
        }

    ((_, stock, ours),) = both(app, [schedule(hours * 3600, relative=True)])
    assert pattern(stock) == pattern(ours) == {(time(0), timedelta(days=hours // 24))}


def test_solar_events_agree_to_two_seconds(new_app):
    app = on_fake_clock(new_app())
    events = [("sunrise", 48.85, 2.35), ("dusk_civil", -37.8, 145), ("solar_noon", 40.7, -74)]
    for value, stock, ours in both(app, [solar(*event) for event in events]):
        # Stock beat may send an event twice: asked again, ephem can place it a little later.
        once = [now for before, now in pairwise([0, *stock]) if now - before > HOUR]
        assert max(abs(a - b) for a, b in zip(once, ours, strict=True)) < 2 * SECOND, value
