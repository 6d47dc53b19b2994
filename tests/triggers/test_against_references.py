"""Random triggers around clock changes, against references that try every minute or every run."""

import random
from bisect import bisect_left, bisect_right
from calendar import monthrange
from datetime import UTC, date, datetime, timedelta
from functools import cache, cached_property
from itertools import islice, pairwise, takewhile
from zoneinfo import ZoneInfo

import pytest
from croniter import croniter
from dateutil.relativedelta import relativedelta
from dateutil.rrule import rrulestr

from anchorbeat import cron, every
from anchorbeat.triggers.instants import DAY, HOUR, MINUTE, to_datetime, to_instant
from tests.fast import sampled
from tests.triggers.asking import bound

# A zone, and a year in which its clocks changed. Apia lost a whole day, and Troll moves two hours.
ZONES = [
    *[("America/New_York", 2026), ("Europe/Berlin", 2026), ("Europe/Dublin", 2027)],
    *[("Australia/Lord_Howe", 2026), ("America/Sao_Paulo", 2018), ("Africa/Cairo", 2026)],
    *[("America/Santiago", 2026), ("Pacific/Apia", 2011), ("Antarctica/Troll", 2026)],
    *[("Pacific/Chatham", 2026), ("America/Havana", 2026), ("Africa/Casablanca", 2025)],
    *[("America/St_Johns", 2010), ("Asia/Pyongyang", 2015), ("America/Nuuk", 2024)],
]


def local(instant, zone):
    return to_datetime(instant, zone).replace(tzinfo=None, fold=0)


class Minutes(list):
    @cached_property
    def reached(self):
        """Each local time, with the instant at which the clock first gets to it or past it."""
        found, highest, minute = [], self[0][1], timedelta(minutes=1)
        for instant, shown in self[1:]:
            while highest < shown:
                found.append((instant, highest := highest + minute))
        return found


@cache
def minutes_around_changes(name, year):
    """Return, for each change of the year, (instant, local time) for three days of minutes."""
    zone, first = ZoneInfo(name), to_instant(datetime(year, 1, 1, tzinfo=UTC))
    days = [
        (day, to_datetime(day, zone).utcoffset()) for day in range(first, first + 366 * DAY, DAY)
    ]
    changes = [day for (day, old), (_, new) in pairwise(days) if old != new]
    assert changes
    spans = (range(day - DAY, day + 2 * DAY, MINUTE) for day in changes)
    return [Minutes((instant, local(instant, zone)) for instant in span) for span in spans]


def by_the_minute(minutes, matches, is_fixed):
    times = minutes.reached if is_fixed else minutes[1:]
    return list(dict.fromkeys([instant for instant, shown in times if matches(shown)]))


def agree(trigger, expected, low, high, chance):
    """Check all three questions, asked from anywhere between two instants."""
    near = [run + step for run in expected for step in (-1, 0, 1) if low <= run + step <= high]
    points = [chance.randint(low, high) for _ in range(20)]
    points += chance.sample(near, min(len(near), 30))
    for point in points:
        following, earlier = bisect_right(expected, point), bisect_left(expected, point)
        after, before = trigger.after(point), trigger.before(point)
        if following < len(expected):
            assert after == expected[following], to_datetime(point)
        else:
            assert after is None or after > high
        if earlier:
            assert before == expected[earlier - 1], to_datetime(point)
        else:
            assert before is None or before <= low
        other = chance.choice(points)
        assert trigger.count(point, other) == max(bisect_right(expected, other) - following, 0)


def field(chance, size, likely):
    low, high = sorted(chance.choices([*likely, chance.randrange(size)], k=2))
    step = chance.choice([2, 3, 7, 15])
    text, numbers = chance.choice(
        [
            ("*", range(size)),
            (f"*/{step}", range(0, size, step)),
            (f"{low}", [low]),
            (f"{low},{high}", [low, high]),
            (f"{low}-{high}", range(low, high + 1)),
            (f"{low}-{high}/{step}", range(low, high + 1, step)),
        ]
    )
    return text, frozenset(numbers)


@pytest.mark.parametrize(("zone", "year"), sampled(ZONES))
def test_cron_across_clock_changes(zone, year):
    chance = random.Random(zone)
    for minutes in minutes_around_changes(zone, year) * 5:
        minute, chosen_minutes = field(chance, 60, [0, 15, 30, 45, 59])
        hour, hours = field(chance, 24, [0, 1, 2, 3, 23])
        weekday, weekdays = chance.choice([("*", range(7)), field(chance, 7, [0, 5, 6])])
        weekday = weekday.replace("/15", "/7")

        def matches(shown, minutes=chosen_minutes, hours=hours, days=weekdays):
            return (
                shown.hour in hours and shown.minute in minutes and shown.isoweekday() % 7 in days
            )

        expected = by_the_minute(minutes, matches, "*" not in minute + hour)
        trigger = bound(cron(f"{minute} {hour} * * {weekday}", tz=zone))
        agree(trigger, expected, minutes[0][0], minutes[-1][0], chance)


@pytest.mark.parametrize(("zone", "year"), sampled(ZONES))
def test_intervals_across_clock_changes(zone, year):
    chance = random.Random(zone)
    for minutes in minutes_around_changes(zone, year) * 4:
        start = datetime(2009, 1, 5, chance.choice([0, 1, 2, 3, 23]), chance.choice([0, 30, 45]))
        days, hours = chance.choice([(1, 0), (1, 0), (2, 0), (1, 1), (0, 1), (0, 5), (0, 24)])
        step = timedelta(days=days, hours=hours)
        if days:
            expected = by_the_minute(minutes, lambda at, s=start, n=step: not (at - s) % n, True)
        else:
            anchor = to_instant(start.replace(tzinfo=ZoneInfo(zone)))
            expected = [at for at, _ in minutes[1:] if (at - anchor) % (hours * HOUR) == 0]
        trigger = bound(every(f"{days} days {hours} hours", tz=zone, start=start))
        agree(trigger, expected, minutes[0][0], minutes[-1][0], chance)


@pytest.mark.parametrize(("zone", "year"), sampled(ZONES))
def test_calendar_rules_and_exclusions_across_clock_changes(zone, year):
    chance = random.Random(zone)
    for minutes in minutes_around_changes(zone, year) * 2:
        day, asked = (chance.choice(minutes)[1].date() for _ in range(2))
        first, last = sorted(chance.choice(minutes)[0] for _ in range(2))
        last = min(last, first + DAY)
        exclude = [day, (to_datetime(first), to_datetime(last)), {asked: "a holiday"}]
        rule = every("FREQ=DAILY;BYHOUR=0,1,2,12,23;BYMINUTE=30", tz=zone, exclude=exclude)
        planned = by_the_minute(
            minutes, lambda at: at.minute == 30 and at.hour in (0, 1, 2, 12, 23), True
        )
        expected = [
            at
            for at in planned
            if not first <= at <= last and local(at, ZoneInfo(zone)).date() not in (day, asked)
        ]
        agree(bound(rule), expected, minutes[0][0], minutes[-1][0], chance)


def utc(moments):
    return [to_instant(moment.replace(tzinfo=UTC)) for moment in moments]


def test_months_are_counted_from_the_anchor():
    chance = random.Random(1)
    for _ in sampled(range(30)):
        start = datetime(2020, chance.choice([1, 3, 8]), chance.choice([1, 15, 29, 30, 31]), 9)
        months, days = chance.choice([1, 2, 3, 12, 18]), chance.choice([0, 0, 1, 15])
        steps = (relativedelta(months=n * months, days=n * days) for n in range(60))
        expected = utc(start + step for step in steps)
        trigger = bound(every(f"{months} months {days} days", start=start))
        agree(trigger, expected, expected[0] - DAY, expected[-1], chance)


def test_ordinary_cron_dates_agree_with_croniter():
    chance = random.Random(2)
    for _ in sampled(range(100)):
        day = chance.choice(["*", "*/2", "1", "13,28", "1-7", "10-20/3", "L", "25-3"])
        month = chance.choice(["*", "*", "*/3", "2", "NOV-FEB", "1,7"])
        weekday = chance.choice(["*", "*", "*/2", "0", "7", "MON-FRI", "5-7", "FRI-MON"])
        expression = f"15 9,17 {day} {month} {weekday}"
        theirs = croniter(expression, datetime(2026, 1, 1), implement_cron_bug=True)
        expected = utc(islice(theirs.all_next(datetime), 30))
        agree(bound(cron(expression)), expected, expected[0] - 1, expected[-1], chance)


@cache
def weekday_nearest_to(target, year, month):
    length = monthrange(year, month)[1]
    weekdays = [n for n in range(1, length + 1) if date(year, month, n).weekday() < 5]
    return min(weekdays, key=lambda n: abs(n - target)) if target <= length else None


def nearest_weekday(target, day):
    return day.day == weekday_nearest_to(target, day.year, day.month)


def is_last(day, step):
    return (day + timedelta(days=step)).month != day.month


@pytest.mark.parametrize(
    ("fields", "matches"),
    [
        ("1W * *", lambda day: nearest_weekday(1, day)),
        ("15W * *", lambda day: nearest_weekday(15, day)),
        ("31W * *", lambda day: nearest_weekday(31, day)),
        ("LW * ?", lambda day: nearest_weekday(monthrange(day.year, day.month)[1], day)),
        ("15W * 0", lambda day: nearest_weekday(15, day) or day.weekday() == 6),
        ("1,L * *", lambda day: day.day == 1 or is_last(day, 1)),
        ("1 * FRI#3", lambda day: day.day == 1 or (day.weekday(), (day.day + 6) // 7) == (4, 3)),
        ("* 2 1#5", lambda day: (day.month, day.day, day.weekday()) == (2, 29, 0)),
        ("? * 7L,WED", lambda day: day.weekday() == 2 or (day.weekday() == 6 and is_last(day, 7))),
        ("* * 0#1", lambda day: day.weekday() == 6 and day.day < 8),
    ],
)
def test_special_days(fields, matches):
    years = 40 if "#5" in fields else 7
    days = [date(2015, 1, 1) + timedelta(days=n) for n in range(years * 365)]
    expected = utc(datetime(day.year, day.month, day.day) for day in days if matches(day))
    agree(bound(cron(f"0 0 {fields}")), expected, expected[0], expected[-1], random.Random(3))


RULES = [
    "FREQ=YEARLY",
    "FREQ=YEARLY;BYWEEKNO=1,20,-1;BYDAY=MO,SU",
    "FREQ=YEARLY;BYYEARDAY=1,100,-1",
    "FREQ=YEARLY;BYDAY=20MO,-1FR",
    "FREQ=YEARLY;BYMONTH=11;BYDAY=TU;BYMONTHDAY=2,3,4,5,6,7,8",
    "FREQ=YEARLY;BYMONTH=3,6;BYDAY=MO,TU;BYSETPOS=2,-1",
    "FREQ=MONTHLY",
    "FREQ=MONTHLY;BYMONTHDAY=-1,15;BYHOUR=6,18",
    "FREQ=MONTHLY;BYDAY=2TU,-1FR;COUNT=9",
    "FREQ=MONTHLY;BYDAY=MO,TU,WE,TH,FR;BYSETPOS=-2",
    "FREQ=WEEKLY",
    "FREQ=WEEKLY;BYDAY=TU,SU;WKST=SU",
    "FREQ=WEEKLY;BYDAY=TU,SU;BYMONTH=1,2,12",
    "FREQ=DAILY;BYMINUTE=0,20;COUNT=33",
    "FREQ=DAILY;BYMONTH=1,2,7;UNTIL=20270301T000000",
    "FREQ=HOURLY",
    "FREQ=HOURLY;BYHOUR=9,10,11,12,13,14,15;BYMINUTE=5,35;BYDAY=MO,TU",
    "FREQ=MINUTELY;BYHOUR=9;BYSECOND=1,2",
    "FREQ=SECONDLY;BYMINUTE=7",
]


@pytest.mark.parametrize("rule", sampled(RULES))
def test_calendar_rules_agree_with_dateutil_walking_from_the_start(rule):
    chance = random.Random(rule)
    for interval in (1, 2, 5, 7):
        start = datetime(2026, 1, 1) + timedelta(seconds=chance.randrange(300 * 86400))
        text = f"{rule};INTERVAL={interval}"
        theirs = takewhile(lambda run: run.year < 2100, rrulestr(text, dtstart=start))
        expected = utc(islice(theirs, 80))
        ends = "COUNT" in rule or "UNTIL" in rule
        low, high = expected[0] - 40 * DAY, expected[-1] + 400 * DAY * ends
        agree(bound(every(text, start=start)), expected, low, high, chance)


def test_an_own_trigger_is_also_asked_backwards_and_counted():
    chance = random.Random(4)
    first = to_instant(datetime(2026, 1, 1, tzinfo=UTC))
    expected = sorted({first + chance.randrange(10 ** chance.randint(1, 13)) for _ in range(80)})

    class Listed:
        def next_after(self, instant):
            index = bisect_right(expected, to_instant(instant))
            return to_datetime(expected[index]) if index < len(expected) else None

    agree(bound(every(Listed())), expected, first - DAY, expected[-1] + DAY, chance)
