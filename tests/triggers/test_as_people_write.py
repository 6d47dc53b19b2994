"""Dates, lengths and cron expressions in the ways that people bring from elsewhere."""

import re
from datetime import UTC, date

import pytest

from anchorbeat import InvalidSchedule, at, cron, every
from anchorbeat.declare.stored import load_entry
from anchorbeat.triggers import rule_from_json
from tests.triggers.asking import bound, instant, runs

FAR = instant("2100-01-01")


@pytest.mark.parametrize(
    "recurrence",
    [
        cron("0 9 * * *", until="2027-03-31"),
        cron("0 9 * * *", until=date(2027, 3, 31), tz="Pacific/Auckland"),
        every("1 day", start="2027-03-31 09:00", until="31 March 2027"),
        every("FREQ=DAILY;BYHOUR=9;UNTIL=20270331"),
    ],
)
def test_a_date_as_an_end_is_its_whole_day(recurrence):
    assert runs(recurrence, "2027-03-30 12:00", 5) == ["2027-03-31 09:00"]
    assert rule_from_json(recurrence.rule.to_json()) == recurrence.rule


@pytest.mark.parametrize(
    ("zone", "day", "last"),
    [
        ("UTC", "2027-03-31", "2027-03-31 23:30+00:00"),
        ("America/Santiago", "2026-04-04", "2026-04-04 23:30-04:00"),
        ("America/Nuuk", "2026-03-28", "2026-03-28 22:30-02:00"),
    ],
)
def test_a_day_ends_at_midnight_even_if_its_last_hour_is_repeated_or_skipped(zone, day, last):
    assert bound(every("30 minutes", until=day), zone=zone).before(FAR) == instant(last)


@pytest.mark.parametrize(
    ("trigger", "last"),
    [
        ('{"cron":"0 9 * * *","until":"2027-03-31T00:00:00"}', "2027-03-30 09:00"),
        ('{"every":"1 minute","until":"2027-03-31T00:00:00"}', "2027-03-31 00:00"),
        ('{"every":"FREQ=HOURLY","until":"2027-03-31T23:59:59.999999"}', "2027-03-31 23:00"),
    ],
)
def test_rows_of_format_1_keep_their_last_run(trigger, last):
    entry = load_entry("a", f'{{"since":0,"task":"t","trigger":{trigger}}}', UTC)
    assert entry.trigger.before(FAR) == instant(last)


@pytest.mark.parametrize(
    ("text", "meant"),
    [
        ("3 Feb 2030", "2030-02-03"),
        ("2030/02/03", "2030-02-03"),
        ("2030-2-3 9:05", "2030-02-03 09:05"),
        ("2030.02.03", "2030-02-03"),
        ("03-feb-2030", "2030-02-03"),
        ("February 3rd, 2030 at 9pm", "2030-02-03 21:00"),
        ("1st of August 2030, 12:30 a.m.", "2030-08-01 00:30"),
        ("2030-02-03 12 PM", "2030-02-03 12:00"),
        ("Sun, 03 Feb 2030 09:00:00 +0100", "2030-02-03 08:00"),
        ("Sunday 03/02/2030", "2030-02-03"),
        ("Sat 03/02/2030", "2030-03-02"),
        ("Sept 3 2030 09:00 UTC", "2030-09-03 09:00"),
        ("31/01/2030", "2030-01-31"),
        ("1/31/2030", "2030-01-31"),
        ("03.03.2030", "2030-03-03"),
    ],
)
def test_a_date_with_one_meaning_is_read(text, meant):
    assert bound(at(text)).before(FAR) == instant(meant)


@pytest.mark.parametrize(
    "text",
    [
        *("3 Feb", "Feb 2030", "3 Feb 30", "30/02/03", "30 Feb 2030", "2030/13/02"),
        *("3 Feb 2030 09:00 CST", "3 Feb 2030 13:00 pm", "tomorrow"),
    ],
)
def test_a_date_that_needs_a_guess_is_refused(text):
    with pytest.raises(InvalidSchedule, match="year first"):
        at(text)


def test_a_date_with_two_meanings_is_refused_with_both():
    with pytest.raises(InvalidSchedule, match="'2030-02-03' or '2030-03-02'"):
        at("03/02/2030")


@pytest.mark.parametrize("text", ["1M", "every 1 M", "M", "1Y1M", "1y 1m", "1m15d", "2d1M"])
def test_an_m_that_could_be_months_is_refused(text):
    with pytest.raises(InvalidSchedule, match=r"'1m(in)?' for minutes, or '1mo' for months"):
        every(text)


@pytest.mark.parametrize(
    ("text", "stored"),
    [
        ("1m", "1 minute"),
        ("1MIN", "1 minute"),
        ("1MO", "1 month"),
        ("1H30M", "1 hour 30 minutes"),
        ("5M30S", "5 minutes 30 seconds"),
        ("1d30m", "1 day 30 minutes"),
        ("P1M", "1 month"),
        ("PT1M", "1 minute"),
    ],
)
def test_an_m_that_is_clear_is_stored_in_words(text, stored):
    assert every(text).rule.to_json() == {"every": stored}


@pytest.mark.parametrize(
    ("expression", "tool", "first_runs"),
    [
        ("0 15 10 ? * 6L", "Quartz", ["2027-01-29 10:15", "2027-02-26 10:15"]),
        ("0 0 9 ? * 2-6", "Quartz", ["2027-01-01 09:00", "2027-01-04 09:00"]),
        ("0 0 9 ? * 2-6", "Spring", ["2027-01-01 09:00", "2027-01-02 09:00"]),
        ("0 0 9 ? * 6#3", "Quartz", ["2027-01-15 09:00", "2027-02-19 09:00"]),
        ("0 0 9 ? * L", "Quartz", ["2027-01-02 09:00", "2027-01-09 09:00"]),
        ("0 0 9 ? * 2/3", "Quartz", ["2027-01-04 09:00", "2027-01-07 09:00"]),
        ("0/30 0 9 L * ?", "Quartz", ["2027-01-31 09:00", "2027-01-31 09:00"]),
        ("0 0 9 31 12 ? 2030", "Quartz", ["2030-12-31 09:00"]),
        ("0 9 ? * 1,7 *", "AWS", ["2027-01-02 09:00", "2027-01-03 09:00"]),
    ],
)
def test_the_advice_for_another_tools_cron_gives_the_same_runs(expression, tool, first_runs):
    with pytest.raises(InvalidSchedule) as refusal:
        cron(expression)
    advice = re.search(rf"{tool}[^;]*, write (cron\(.*?\))", str(refusal.value))[1]
    assert runs(eval(advice, {"cron": cron}), "2027-01-01", 2) == first_runs


@pytest.mark.parametrize(
    ("expression", "advice"),
    [
        ("0 15 10 ? * 6L", "Quartz, write cron('15 10 * * FRIL')"),
        ("0 0 9 ? * 2-6", "Quartz, write cron('0 9 * * MON-FRI')"),
        ("0 0 9 L-2 * ?", "write cron('0 9 L-2 * *')"),
        ("0 0 9 5C * ?", "write five, with weekdays by name"),
    ],
)
def test_the_advice_names_the_days(expression, advice):
    with pytest.raises(InvalidSchedule, match=re.escape(advice)):
        cron(expression)
