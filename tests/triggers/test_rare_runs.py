"""Calendar rules whose runs are years or centuries apart."""

import random
from datetime import UTC, datetime, timedelta
from itertools import islice

import pytest
from dateutil.rrule import rrulestr

from anchorbeat import every
from anchorbeat.triggers.instants import to_instant
from anchorbeat.triggers.rrule import RuleCalendar
from tests.fast import sampled
from tests.triggers.asking import bound, instant, runs

END = instant("9990-01-01")


@pytest.mark.parametrize(
    ("rule", "second_run"),
    [
        ("FREQ=YEARLY;INTERVAL=100", "2120-01-01 00:00"),
        ("FREQ=MONTHLY;INTERVAL=1201", "2120-02-01 00:00"),
        ("FREQ=WEEKLY;INTERVAL=10000", "2211-08-28 00:00"),
        ("FREQ=DAILY;INTERVAL=10000;BYDAY=WE", "2211-08-28 00:00"),
        ("FREQ=HOURLY;INTERVAL=10000;BYDAY=WE;BYMONTH=1;BYMONTHDAY=1", None),
    ],
)
def test_a_rule_goes_on_after_any_wait(rule, second_run):
    start = datetime(2020, 1, 1)
    second_run = second_run or f"{rrulestr(rule, dtstart=start)[1]:%Y-%m-%d %H:%M}"
    recurrence = every(rule, start=start)
    assert runs(recurrence, "2020-01-02", 1) == [second_run]
    assert bound(recurrence).before(instant(second_run)) == instant("2020-01-01")


def test_a_count_is_found_without_visiting_each_day(monkeypatch):
    days, times_on = [], RuleCalendar.times_on
    monkeypatch.setattr(RuleCalendar, "times_on", lambda *a: days.append(a) or times_on(*a))
    rule = "FREQ=MINUTELY;INTERVAL=997;BYHOUR=9;BYMINUTE=0;COUNT=2000"
    trigger = bound(every(rule, start="2020-01-01 09:00"))
    last = datetime(2020, 1, 1, 9, tzinfo=UTC) + 1999 * timedelta(days=997)
    assert trigger.before(END) == to_instant(last)
    assert trigger.after(to_instant(last)) is None
    assert len(days) < 5000  # The runs span two million days.


@pytest.mark.parametrize("seed", sampled(range(40)))
def test_long_intervals_agree_with_dateutil(seed):
    draw = random.Random(seed)
    frequency, *filters = draw.choice(
        [
            ("YEARLY", "BYWEEKNO=1,53,-1;BYDAY=MO,SU", "BYYEARDAY=60,-1"),
            ("MONTHLY", "BYDAY=-1FR", "BYMONTHDAY=29,-1;BYSETPOS=1"),
            ("WEEKLY", "BYDAY=MO,SU;WKST=SU", "BYDAY=TU,SA;BYHOUR=1,2"),
            ("DAILY", "BYDAY=MO,TH", "BYMONTH=1,3,5,7,9,11"),
            ("HOURLY", "BYHOUR=3,4;BYMINUTE=5,6", "BYDAY=FR"),
            ("MINUTELY", "BYHOUR=9;BYSECOND=1,2", "BYMINUTE=0,7"),
            ("SECONDLY", "BYSECOND=0,9", "BYHOUR=23;BYMINUTE=1,59"),
        ]
    )
    interval = draw.choice([1, 11, 59] if frequency == "YEARLY" else [1, 11, 367, 997])
    rule = f"FREQ={frequency};INTERVAL={interval};{draw.choice(filters)};COUNT=25"
    start = datetime(1990, 1, 1, tzinfo=UTC) + timedelta(seconds=draw.randrange(10**9))
    expected = [to_instant(run) for run in islice(rrulestr(rule, dtstart=start), 25)]
    trigger = bound(every(rule, start=start))
    assert [trigger.after(run) for run in [0, *expected]] == [*expected, None]
    assert [trigger.before(run) for run in [*expected, END]] == [None, *expected]
    assert trigger.count(expected[1], expected[8]) == 7
