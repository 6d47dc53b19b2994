from datetime import UTC, date, datetime, time
from itertools import count

import pytest
import pytz
from dateutil import rrule
from dateutil.relativedelta import relativedelta

from anchorbeat import InvalidSchedule, at, cron, every
from anchorbeat.triggers import rule_from_json

PYTZ_PARIS = pytz.timezone("Europe/Paris")


class Everything:
    def __contains__(self, day):
        return True


REFUSED = [
    (lambda: every(True), "True is not an interval"),
    (lambda: every(float("nan")), "nan is not an interval"),
    (lambda: every(1e-9), "zero or negative"),
    (lambda: every(10**30), "at most 100 years"),
    (lambda: every("1,5 hours"), "'1,5 hours' is not"),
    (lambda: every("1h30"), "'1h30' is not"),
    (lambda: every("1 hour 2 hours"), "is not an interval"),
    (lambda: every("2 weekdays"), "a phrase such as"),
    (lambda: every("1" * 10**6), "is not an interval"),
    (lambda: every("3 March 2030 9pm"), r"write at\('3 March 2030 9pm'\)"),
    (lambda: every("@daily"), r"write cron\('@daily'\)"),
    (lambda: every(relativedelta(months=1, day=31)), "start="),
    (lambda: every(relativedelta(months=1, days=-1)), "zero or negative"),
    (lambda: every(rrule.rrule(rrule.DAILY)), "as text"),
    (lambda: every(5, tz="Paris"), "did you mean 'Europe/Paris'"),
    (lambda: every(5, tz="UTC+2"), r"offset such as '\+02:00'"),
    (lambda: every(5, tz="../zoneinfo/UTC"), "not a time zone"),
    (lambda: every(5, until="17:00"), "has no date"),
    (lambda: every(5, start=1767225600), "year first"),
    (lambda: every(5, exclude=("2026-12-24", "2026-12-26")), "two days or a span"),
    (lambda: every(5, exclude=[("2026-12-26", "2026-12-24")]), "ends before it starts"),
    (lambda: every(5, exclude=[datetime(2026, 12, 24)]), "that instant or its day"),
    (lambda: every(5, exclude=Everything()), "leaves no run"),
    (lambda: every("1 year", exclude=Everything()), "leaves no run"),
    (lambda: every(5, exclude=(date.fromordinal(700_000 + n) for n in count())), "over 10,000"),
    (lambda: every(5, start="2026-01-01", until="2026-01-01 12:00", exclude="2026-01-01"), "never"),
    (lambda: every("FREQ=SECONDLY;BYMONTH=2;BYMONTHDAY=30"), "no run in 50 years"),
    (lambda: every("FREQ=HOURLY;INTERVAL=2;BYHOUR=1"), "no run in 50 years"),
    (lambda: every("FREQ=DAILY;INTERVAL=0"), "from 1 to"),
    (lambda: every("FREQ=DAILY;BYEASTER=0"), "the parts are"),
    (lambda: every("FREQ=DAILY;COUNT=3"), "add DTSTART"),
    (lambda: every("FREQ=WEEKLY;BYDAY=2TU"), "need FREQ=MONTHLY"),
    (lambda: every("DTSTART:20260101\nRRULE:FREQ=DAILY", start="9:00"), "keep one"),
    (lambda: cron("0 0 * * *", start="09:00"), "has no date"),
    (lambda: cron("0 9 * * 1", start="2026-01-06", until="2026-01-08"), "would never run"),
    (lambda: cron("0 0 31W 4 *"), "no date is"),
    (lambda: cron("0 0 * * 5#6"), "#1 to #5"),
    (lambda: cron("0 0 * * L"), "a name such as SUN"),
    (lambda: cron("? 0 * * *"), "not a valid minute"),
    (lambda: cron("H(0-99) 0 * * *"), "0 to 59"),
    (lambda: cron("0,,5 0 * * *"), "not a valid minute"),
    (lambda: cron("* * * * *", second="60"), "not a valid second"),
    (lambda: cron("* * * * *", second=""), "not a valid second"),
    (lambda: cron("0," * 10**6), "at most 1000 characters"),
    (lambda: cron(5), "use a text"),
    (lambda: at("09:00"), "has no date"),
    (lambda: at(datetime.max), "out of range"),
    (lambda: every(5, jitter="1 month"), "not a fixed length"),
    (lambda: rule_from_json({"every": "1 day", "timezone": "UTC"}), "'timezone' does not go with"),
    (lambda: rule_from_json({"every": "1 day", "cron": "@daily"}), "is not a trigger"),
    (lambda: at(datetime(2030, 1, 1, 9, tzinfo=PYTZ_PARIS)), "localize"),
    (lambda: every("day", start=time(9, tzinfo=PYTZ_PARIS)), "localize"),
    (lambda: at("2030-01-01 09.30"), "year first"),
    (lambda: at("2030-01-01 09:30.15"), "year first"),
    (lambda: at("2030-01-01 09-10"), "year first"),
    (lambda: at("2030-01-01+02:00"), "year first"),
    (lambda: every("hour", start="09:00-17:00"), "a single time"),
    (lambda: every("day").next_after(datetime.max.replace(tzinfo=UTC)), "out of range"),
    (lambda: every("day").next_after(datetime.min.replace(tzinfo=UTC)), "out of range"),
    (lambda: cron("0 0 31 H *"), "no date is on the 31st of the month in February"),
    (lambda: cron("0 0 H(28-31) 4 *"), "no date is on the 31st of the month in April"),
    (lambda: every("FREQ=MONTHLY;BYDAY=20MO"), "five times a month"),
    (lambda: every("FREQ=YEARLY;BYMONTH=12;BYDAY=53MO"), "five times a month"),
    (lambda: every("FREQ=DAILY;COUNT=3", start="09:00"), "start= with a date"),
    (lambda: every(cron("@daily", overlap="skip")), "already a schedule"),
    (lambda: every(5, options={"overlap": "skip"}), "give it as overlap="),
]


@pytest.mark.parametrize(("declare", "message"), REFUSED)
def test_refused_with_a_remedy(declare, message):
    with pytest.raises(InvalidSchedule, match=message) as refusal:
        declare()
    assert len(str(refusal.value)) < 500
