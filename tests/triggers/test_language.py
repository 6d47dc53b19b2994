import json
import os
import subprocess
import sys
from collections import Counter, deque
from datetime import UTC, date, datetime, time, timedelta
from zoneinfo import ZoneInfo

import holidays
import pytest
import pytz
from dateutil import tz
from dateutil.relativedelta import relativedelta

from anchorbeat import InvalidSchedule, at, cron, every
from anchorbeat.triggers import rule_from_json
from anchorbeat.triggers.instants import MINUTE, to_datetime
from tests.triggers.asking import bound, instant, runs

PARIS = ZoneInfo("Europe/Paris")

DESCRIBED = [
    (every(600), "every 10 minutes, UTC"),
    (every("1h30m", start="0:15"), "every 1 hour 30 minutes counted from 00:15, UTC"),
    (every("24 hours"), "every 24 hours, UTC"),
    (every("daily", start="13:47", tz="europe/paris"), "every day at 13:47, Europe/Paris"),
    (every("fortnight"), "every 2 weeks on Monday at 00:00, UTC"),
    (
        every("P1Y", start="2024-02-29"),
        "every year on the 29th of February at 00:00, from 2024-02-29 00:00, UTC",
    ),
    (
        every("quarter", until="2030-01-01"),
        "every 3 months on the 1st at 00:00, until the end of 2030-01-01, UTC",
    ),
    (every("Monday and Friday", start="9:00"), "at 09:00 on Monday and Friday, UTC"),
    (cron("0 18 L-2 * *"), "at 18:00 on the 3rd last day of the month, UTC"),
    (cron("0 18 1,L-1 * *"), "at 18:00 on the 1st and 2nd last day of the month, UTC"),
    (
        every("FREQ=DAILY;COUNT=1", start="2030-01-01"),
        "at 00:00 every day, once, from 2030-01-01 00:00, UTC",
    ),
    (every("weekday"), "at 00:00 on Monday to Friday, UTC"),
    (every("last weekday of the month"), "at 00:00 on the last weekday of the month, UTC"),
    (every("2nd tuesday of each month"), "at 00:00 on the 2nd Tuesday of the month, UTC"),
    (every("FREQ=WEEKLY;INTERVAL=2;BYDAY=TU;BYHOUR=8"), "at 08:00 on Tuesday every 2 weeks, UTC"),
    (every("FREQ=MONTHLY;BYMONTHDAY=1,-1"), "at 00:00 on the 1st and last day of the month, UTC"),
    (
        every("FREQ=YEARLY;BYMONTH=11;BYDAY=4TH"),
        "at 00:00 on the 4th Thursday of the month in November, UTC",
    ),
    (every("FREQ=HOURLY;INTERVAL=5"), "every 5 hours, UTC"),
    (every("FREQ=HOURLY;INTERVAL=5", start="9:20"), "every 5 hours counted from 09:20, UTC"),
    (every("FREQ=HOURLY", start="9:20"), "at minute 20 of every hour, UTC"),
    (every("FREQ=HOURLY;INTERVAL=2;BYHOUR=1,2,3,4"), "at 02:00 and 04:00, UTC"),
    (
        every("FREQ=MINUTELY;INTERVAL=15;BYHOUR=9,10;UNTIL=2030-01-01T09:00"),
        "every 15 minutes between 09:00 and 10:59, until 2030-01-01 09:00, UTC",
    ),
    (
        cron("@daily", exclude=[("2027-01-15T09:00+09:00", "2027-01-16T09:00+09:00")]),
        "at 00:00 every day, except 2027-01-15 00:00 to 2027-01-16 00:00, UTC",
    ),
    (
        every("FREQ=DAILY;COUNT=3", start="2030-01-01"),
        "at 00:00 every day, 3 times, from 2030-01-01 00:00, UTC",
    ),
    (cron("0 18 LW * *", tz=PARIS), "at 18:00 on the last weekday of the month, Europe/Paris"),
    (cron("0 9,17 * * *", tz="+05:30"), "at 09:00 and 17:00 every day, UTC+05:30"),
    (cron("* * * * *"), "every minute, UTC"),
    (cron("@hourly"), "every hour, UTC"),
    (cron("5 */2 * * *"), "at minute 5 of every 2nd hour, UTC"),
    (cron("5,35 * * * *"), "at minutes 5 and 35 of every hour, UTC"),
    (
        cron("*/15 9-17 * * mon-fri"),
        "every 15 minutes between 09:00 and 17:59 on Monday to Friday, UTC",
    ),
    (cron("*/45 * * * *"), "at minutes 0 and 45 of every hour, UTC"),
    (cron("* * * * *", second="*/15"), "every 15 seconds, UTC"),
    (cron("* * * * *", second=5), "at second 5 of every minute, UTC"),
    (cron("0 22 1-7 * 6"), "at 22:00 on the 1st to 7th of the month and on Saturday, UTC"),
    (
        cron("0 0 */15 * 1"),
        "at 00:00 on the 1st, 16th and 31st of the month if it falls on Monday, UTC",
    ),
    (
        cron("0 0 15W 1,7 *"),
        "at 00:00 on the weekday nearest the 15th of the month in January and July, UTC",
    ),
    (cron("0 0 * * 5L"), "at 00:00 on the last Friday of the month, UTC"),
    (
        cron("@daily", exclude=["2026-12-25", ("2027-08-01", "2027-08-15 12:00")]),
        "at 00:00 every day, except 2026-12-25 and 2027-08-01 to 2027-08-15 12:00, UTC",
    ),
    (at("2030-01-31 9:00", tz="Asia/Kolkata"), "once, at 2030-01-31 09:00, Asia/Kolkata"),
    (
        at(datetime(2026, 10, 25, 2, 30, fold=1, tzinfo=PARIS)),
        "once, at 2026-10-25 02:30, Europe/Paris",
    ),
]


@pytest.mark.parametrize(("recurrence", "words"), DESCRIBED, ids=[words for _, words in DESCRIBED])
def test_described_in_words_and_unchanged_by_json(recurrence, words):
    assert bound(recurrence).describe() == words
    copy = rule_from_json(json.loads(json.dumps(recurrence.rule.to_json())))
    assert copy == recurrence.rule
    assert copy.bind("job", UTC) == bound(recurrence)


@pytest.mark.parametrize(
    "spellings",
    [
        ["90s", "1m30s", "1.5 Minutes", "1 min, 30 sec", "pt1m30s", timedelta(seconds=90), 90.0],
        ["1 day 12 hours", "1.5 days", "P1DT12H", "1d and 12h", relativedelta(days=1, hours=12)],
        ["week", "every 7 days\r\n", "weekly", "P1W", relativedelta(weeks=1)],
        ["18 months", "1.5 years", "1y6mo", relativedelta(years=1, months=6)],
        [
            "Tuesday",
            "tuesdays",
            "every TUE",
            "FREQ=WEEKLY;BYDAY=TU",
            "rrule:freq=weekly; byday=tu;",
        ],
    ],
)
def test_spellings_of_one_trigger_share_it(spellings):
    assert len({bound(every(spelling)) for spelling in spellings}) == 1


def test_spellings_of_one_zone():
    zones = ["Europe/Paris", " europe/PARIS\n", PARIS, tz.gettz("Europe/Paris")]
    assert {every("1 day", tz=zone) for zone in zones} == {every("1 day", tz=PARIS)}
    assert every(5, tz=tz.tzutc()) == every(5, tz="utc") == every(5, tz=ZoneInfo("UTC"))


def test_an_aware_start_brings_its_zone():
    daily = every("1 day", start=datetime(2026, 3, 28, 9, tzinfo=PARIS))
    assert daily.next_after(datetime(2026, 3, 29, tzinfo=UTC)).hour == 7


def test_a_one_off_keeps_the_pass_of_a_repeated_hour():
    first, second = (datetime(2026, 10, 25, 2, 30, fold=fold, tzinfo=PARIS) for fold in (0, 1))
    assert bound(at(first)).after(0) == instant("2026-10-25 00:30")
    assert bound(at(second)).after(0) == instant("2026-10-25 01:30")
    assert runs(at("2026-03-29 02:30", tz=PARIS), "2026-01-01", 2) == ["2026-03-29 03:00"]


def test_a_rule_as_a_calendar_program_saves_it():
    text = (
        "DTSTART;TZID=America/New_York:20260301T090000\r\n"
        "RRULE:FREQ=WEEKLY;UNTIL=20260322\r\n"
        "EXDATE;TZID=America/New_York:20260315T090000\r\n"
    )
    expected = ["2026-03-01 09:00", "2026-03-08 09:00", "2026-03-22 09:00"]
    assert runs(every(text), "2026-01-01", 9) == expected
    assert rule_from_json(every(text).rule.to_json()) == every(text).rule


def test_a_holidays_calendar_is_asked_and_not_listed():
    working = every("weekday", start=time(9), exclude=[holidays.France(), date(2026, 12, 24)])
    assert runs(working, "2026-12-23 12:00", 2) == ["2026-12-28 09:00", "2026-12-29 09:00"]
    with pytest.raises(InvalidSchedule, match="list its dates"):
        working.rule.to_json()


@pytest.mark.parametrize("days", [{"2026-12-25": "Christmas"}, {date(2026, 12, 25): "Christmas"}])
def test_a_plain_container_is_listed_so_that_its_text_counts(days):
    for exclude in (days, days.keys(), deque(days), [days], [set(days)]):
        assert cron("@daily", exclude=exclude) == cron("@daily", exclude="2026-12-25")


@pytest.mark.parametrize(
    "moment",
    [
        "2030-01-31T08Z",
        "20300131T080000Z",
        "2030-W05-4 08:00:00,0",
        "2030-01-31 9:00 +01:00",
        "2030-01-31t03:00:00.000-0500",
        pytz.timezone("Europe/Paris").localize(datetime(2030, 1, 31, 9)),
    ],
)
def test_spellings_of_one_moment(moment):
    assert bound(at(moment)).after(0) == instant("2030-01-31 08:00")


def test_a_long_exclusion_is_stepped_over_at_once():
    trigger = every("1 ms", exclude=[("2026-01-01", "2125-12-31")])
    assert runs(trigger, "2026-06-01", 1) == ["2126-01-01 00:00"]


class Answering:
    def __init__(self, answer):
        self.next_after = answer


@pytest.mark.parametrize(
    "answer", [lambda at: at, lambda at: at - timedelta(1), lambda at: datetime.max, lambda at: 5]
)
def test_an_own_trigger_that_does_not_advance_is_reported(answer):
    with pytest.raises(InvalidSchedule, match="must return a later datetime"):
        every(Answering(answer)).next_after(datetime(2026, 1, 1, tzinfo=UTC))


def test_a_cron_that_only_names_skipped_times_has_no_run():
    assert runs(cron("* 2 * 3 0#2", tz="America/New_York"), "2026-01-01", 1) == []


def test_a_fingerprint_follows_the_runs_and_not_the_spelling():
    def fingerprint(recurrence):
        return bound(recurrence).fingerprint

    nine = fingerprint(cron("0 9 * * MON"))
    assert nine == fingerprint(cron("00 09 * * 1", until="2030-01-01", exclude=["2027-01-04"]))
    others = [cron("0 9 * * 2"), cron("0 9 * * 1", tz=PARIS), cron("0 9 * * 1", second=1)]
    assert len({nine, *map(fingerprint, others)}) == 4


def test_fingerprints_are_those_that_stores_hold():
    """A change here would make every entry look edited, and drop the runs that it is owed."""
    recurrences = every(60), every("1 month"), every("weekday"), cron("#daily"), at("2030-01-01")
    assert [bound(each).fingerprint for each in recurrences] == [
        "e693dc80052899c5",
        "63bfbfb3ea4a6a18",
        "6f4812543a2b7e72",
        "e4e9ccb8cda1bfc8",
        "at:1893456000000000",
    ]


NAMES = [f"tenant:{number}" for number in range(1000)]


def first_runs(recurrence):
    return [to_datetime(bound(recurrence, name).after(instant("2026-01-01") - 1)) for name in NAMES]


@pytest.mark.parametrize(
    ("expression", "part", "values"),
    [
        ("#hourly", "minute", range(60)),
        ("H/15 * * * *", "minute", range(15)),
        ("#(10-19) * * * *", "minute", range(10, 20)),
        ("#midnight", "hour", range(3)),
        ("0 H(22-1) * * *", "hour", [22, 23, 0, 1]),
        ("#monthly", "day", range(1, 29)),
        ("#weekly@midnight", "day", range(1, 8)),
        ("#yearly", "month", range(1, 13)),
    ],
)
def test_hashed_fields_spread_names_evenly(expression, part, values):
    assert_even(Counter(getattr(run, part) for run in first_runs(cron(expression))), values)


def assert_even(counts, values):
    assert counts.keys() == set(values)
    mean, freedom = len(NAMES) / len(values), len(values) - 1
    chi_squared = sum((each - mean) ** 2 / mean for each in counts.values())
    assert chi_squared < freedom + 4 * (2 * freedom) ** 0.5


SPREAD = """
from datetime import UTC
from anchorbeat import cron, every
from anchorbeat.declare import make_entry
for name in (f"tenant:{number}" for number in range(1000)):
    hashed = make_entry(name, "task", cron("#hourly"), UTC)
    print(hashed.trigger.after(-1), make_entry(name, "task", every(3600, jitter="1h"), UTC).due(0))
"""


def test_spread_is_even_and_the_same_in_every_process():
    first, second = (
        subprocess.check_output(
            [sys.executable, "-c", SPREAD], env={**os.environ, "PYTHONHASHSEED": seed}
        )
        for seed in ("1", "2")
    )
    assert first == second
    for column in (0, 1):
        minutes = (int(line.split()[column]) // MINUTE for line in first.splitlines())
        assert_even(Counter(minutes), range(60))
