"""Phrases, each against runs that are found by asking a plain condition about every day."""

import json
from calendar import monthrange
from datetime import UTC, date, timedelta

import pytest

from anchorbeat import InvalidSchedule, cron, every
from anchorbeat.triggers import rule_from_json
from tests.triggers.asking import bound, instant, runs

MONDAY = date(2001, 1, 1)
DAYS = [date(2027, 1, 1) + timedelta(n) for n in range(800)]


def always(day):
    return True


def on(*names):
    return lambda day: f"{day:%a}" in names


def left_in_month(day):
    return monthrange(day.year, day.month)[1] - day.day


def nth(name, *places):
    return lambda day: on(name)(day) and (day.day + 6) // 7 in places


def steps(first, last, minutes):
    return " ".join(f"{n // 60:02}:{n % 60:02}" for n in range(first, last + 1, minutes))


def is_last_weekday(day):
    return weekday(day) and left_in_month(day) <= (2 if on("Fri")(day) else 0)


weekday = on("Mon", "Tue", "Wed", "Thu", "Fri")

PHRASES = [
    ("day at 10:30", always, "10:30"),
    ("every weekday at 9am", weekday, "09:00"),
    ("monday 09:00", on("Mon"), "09:00"),
    ("day at noon", always, "12:00"),
    ("day at 12am", always, "00:00"),
    ("hour at :42", always, steps(42, 1439, 60)),
    ("2 weeks on friday", lambda d: (d - MONDAY).days % 14 == 4, "00:00"),
    ("mon-fri", weekday, "00:00"),
    ("monday to friday", weekday, "00:00"),
    ("fri-mon", on("Fri", "Sat", "Sun", "Mon"), "00:00"),
    ("weekend", on("Sat", "Sun"), "00:00"),
    ("Tues and Thurs", on("Tue", "Thu"), "00:00"),
    ("15th of the month", lambda d: d.day == 15, "00:00"),
    ("31st of the month", lambda d: d.day == 31, "00:00"),
    ("1st,3rd monday of month", nth("Mon", 1, 3), "00:00"),
    ("every other day", lambda d: (d - MONDAY).days % 2 == 0, "00:00"),
    ("twenty minutes", always, steps(0, 1439, 20)),
    ("forty-five minutes", always, steps(0, 1439, 45)),
    ("twenty-first of the month at six pm", lambda d: d.day == 21, "18:00"),
    ("minutely", always, steps(0, 1439, 1)),
    ("5 minutes from 10:00 to 14:00", always, steps(600, 840, 5)),
    ("hour between 9am and 5pm on weekdays", weekday, steps(540, 1020, 60)),
    ("day at 9:00 and 17:30", always, "09:00 17:30"),
    ("mon, wed & fri at 8:15am, noon and 10.45pm", on("Mon", "Wed", "Fri"), "08:15 12:00 22:45"),
    ("45 minutes from 22:00 to 01:00", always, "00:15 01:00 22:00 22:45 23:30"),
    ("hour at :15 from 9am to 11:30am", always, "09:15 10:15 11:15"),
    ("6 hours starting at 2am", always, "02:00 08:00 14:00 20:00"),
    ("90 minutes except weekends", weekday, steps(0, 1439, 90)),
    ("weekdays at 9am except friday", on("Mon", "Tue", "Wed", "Thu"), "09:00"),
    ("other tuesday at 3pm", lambda d: (d - MONDAY).days % 14 == 1, "15:00"),
    ("other weekend", lambda d: (d - MONDAY).days % 14 in (5, 6), "00:00"),
    ("start of every hour between monday and friday", weekday, steps(0, 1439, 60)),
    ("3rd day at 4am", lambda d: (d - MONDAY).days % 3 == 0, "04:00"),
    ("last business day of the month at 18:00", is_last_weekday, "18:00"),
    ("second to last day of the month", lambda d: left_in_month(d) == 1, "00:00"),
    ("15th and last day of the month", lambda d: d.day == 15 or not left_in_month(d), "00:00"),
    ("end of every quarter", lambda d: not left_in_month(d) and not d.month % 3, "00:00"),
    ("2 months on the 2nd friday", lambda d: nth("Fri", 2)(d) and d.month % 2, "00:00"),
    ("1st monday and 3rd friday", lambda d: nth("Mon", 1)(d) or nth("Fri", 3)(d), "00:00"),
    ("4th thursday of november", lambda d: nth("Thu", 4)(d) and d.month == 11, "00:00"),
    ("jan 1 and jul 1 at 7am", lambda d: d.day == 1 and d.month in (1, 7), "07:00"),
    ("2 years on 25 december", lambda d: (d.year % 2, d.month, d.day) == (1, 12, 25), "00:00"),
    ("friday the 13th", lambda d: on("Fri")(d) and d.day == 13, "00:00"),
    ("day in december at 8am", lambda d: d.month == 12, "08:00"),
]


# This is over a week even of a schedule that runs every 20 minutes.
_MOST_COMPARED = 600


def expected(chosen, times):
    found = (f"{day} {time}" for day in DAYS if chosen(day) for time in times.split())
    return [run for run, _ in zip(found, range(_MOST_COMPARED), strict=False)]


def first_runs(recurrence, wanted):
    found = runs(recurrence, "2026-12-31 23:59:59", len(wanted) + 1)
    return [run for run in found if run[:10] <= str(DAYS[-1])][:_MOST_COMPARED]


@pytest.mark.parametrize(("phrase", "chosen", "times"), PHRASES, ids=[p for p, *_ in PHRASES])
def test_a_phrase_runs_when_it_says(phrase, chosen, times):
    wanted = expected(chosen, times)
    assert first_runs(every(phrase), wanted) == wanted
    trigger, day = bound(every(phrase)), wanted[0][:10]
    on_that_day = trigger.count(instant(day) - 1, instant(f"{day} 23:59:59"))
    assert on_that_day == len(times.split())
    stored = json.loads(json.dumps(every(phrase).rule.to_json()))
    assert rule_from_json(stored).bind("job", UTC) is trigger


@pytest.mark.parametrize("phrase", [phrase for phrase, *_ in PHRASES])
def test_case_spacing_and_punctuation_change_nothing(phrase):
    typed = [
        *(phrase.upper(), phrase.title(), f" {phrase}.\r\n", f"{phrase},", f"\ufeff{phrase}"),
        *(phrase.replace(" ", space) for space in ("  ", "\t", "\N{NO-BREAK SPACE}")),
        *(phrase.replace(",", comma) for comma in (" , ", ", ", ";")),
        *(phrase.replace("-", dash) for dash in (" - ", "\N{EN DASH}")),
        phrase.replace(" at ", ", at ").replace(" on ", ", on "),
        phrase.replace("9am", "9 A.M.").replace("5pm", "5\N{NARROW NO-BREAK SPACE}PM"),
    ]
    assert {bound(every(text)) for text in typed} == {bound(every(phrase))}


@pytest.mark.parametrize(
    ("phrase", "message"),
    [
        ("day at 5", "5am or 5pm"),
        ("hour from 9 to 5pm", "9am or 9pm"),
        ("hour from 9:00 to 5:00", "5:00am or 5:00pm"),
        ("day at 2:00 and 4:00pm", "2:00am or 2:00pm"),
        ("biweekly", "'2 weeks', or two days"),
        ("bi-monthly", "'2 months' or '1st and 15th'"),
        ("second tuesday", "'of the month'.*'2 weeks on tuesday'"),
        ("twice a day", "which 2 times"),
        ("twice a day at 9am", "which 2 times"),
        ("monthly on the 31st", "'31st of the month'.*'last day of the month'"),
        ("monthly on monday", "which week"),
        ("monday at 9am and friday at 5pm", "two schedules"),
        ("jan 15 and jul 1", "different days"),
        ("1st of the month and saturday", "both kinds of day or either"),
        ("hour from 22:00 to 02:00 on friday", "passes midnight"),
        ("15 minutes starting at 9am", "from 09:00 to 23:59.*counted from 09:00"),
        ("7 minutes on weekdays", "does not divide a day"),
        ("24 hours at 9am", "both a time of day and a step"),
        ("morning", "no one time"),
        ("january", "no day"),
        ("day at 25:00", "not a time"),
        ("day at 13am", "not a time"),
        ("32nd of the month", "1st to 31st"),
        ("30 february", "no run in 50 years"),
        ("6th monday of the month", "at most five"),
        ("1M on weekdays", "minutes or months"),
        ("day at 9am EST", "America/New_York"),
        ("day at 9am Europe/Pariss", "did you mean 'Europe/Paris'"),
        ("wendesday", "did you mean 'wednesday'"),
        ("end of day", "not understood"),
        ("10th of every hour", "not understood"),
        ("in 5 minutes", "not understood"),
        ("day at 9am, 3 times", "start= with a date"),
    ],
)
def test_what_is_ambiguous_or_wrong_is_refused_with_the_choices(phrase, message):
    with pytest.raises(InvalidSchedule, match=message):
        every(phrase)


@pytest.mark.parametrize(
    ("phrase", "fingerprint"),
    [
        ("mon, wed and fri", "43eeadbc597a0b47"),
        ("next tuesdays", "429ca0ba31387210"),
        ("1 weekday and sat", "ab5c0efad70dc900"),
        ("first day of the month", "8c759ec586266b83"),
        ("second monday of each month", "5554d8962fc3ff4f"),
        ("last weekday of next month", "8555300e5e575f26"),
    ],
)
def test_stored_phrases_keep_their_text_and_fingerprint(phrase, fingerprint):
    assert every(phrase).rule.to_json() == {"every": phrase}
    assert bound(every(phrase)).fingerprint == fingerprint


def test_a_fingerprint_follows_the_times_and_not_their_spelling():
    phrases = "day at 9:00 and 17:30", "5:30pm and 9am daily", "day at 9:30 and 17:00"
    first, same, other = (bound(every(phrase)).fingerprint for phrase in phrases)
    assert first == same != other


def test_a_time_or_zone_is_not_given_twice():
    with pytest.raises(InvalidSchedule, match="keep one"):
        every("day at 9am", start="10:00")
    with pytest.raises(InvalidSchedule, match="keep one"):
        cron("0 9 * * * Europe/Paris", tz="Asia/Tokyo")


@pytest.mark.parametrize(
    ("phrase", "expression"),
    [
        ("day at 2:30", "30 2 * * *"),
        ("hour at :42", "42 * * * *"),
        ("15 minutes from 01:00 to 03:59", "*/15 1-3 * * *"),
        ("hour from 1am to 4am", "0 1-4 * * *"),
    ],
)
@pytest.mark.parametrize("day", ["2027-03-27", "2027-10-30"])
def test_clock_changes_are_as_in_cron(phrase, expression, day):
    zone = "Europe/Paris"
    assert runs(every(phrase, tz=zone), day, 60) == runs(cron(expression, tz=zone), day, 60)


@pytest.mark.parametrize(
    "expression",
    ["CRON_TZ=Asia/Tokyo 0 9 * * *", "TZ=asia/tokyo\n0 9 * * *", "0 9 * * * Asia/Tokyo"],
)
def test_cron_takes_a_zone_in_its_text(expression):
    assert cron(expression) == cron("0 9 * * *", tz="Asia/Tokyo")
    assert bound(cron(expression)).after(instant("2027-01-01 12:00")) == instant("2027-01-02")


@pytest.mark.parametrize(
    ("recurrence", "chosen", "times"),
    [
        (cron("0 9 L-2 * *"), lambda d: left_in_month(d) == 2, "09:00"),
        (cron("0 9 L-30 * *"), lambda d: left_in_month(d) == 30, "09:00"),
        (cron("cron(0 12 * * ? *)"), always, "12:00"),
        (cron("cron(0 12 ? * 2-6 *)"), weekday, "12:00"),
        (every("@every 1h30m"), always, steps(0, 1439, 90)),
        (every("rate(5 minutes)"), always, steps(0, 1439, 5)),
    ],
)
def test_other_tools_forms_are_read(recurrence, chosen, times):
    wanted = expected(chosen, times)
    assert first_runs(recurrence, wanted) == wanted


@pytest.mark.parametrize(
    ("declare", "text", "advice"),
    [
        (cron, "@every 1h30m", "every('@every 1h30m')"),
        (cron, "rate(5 minutes)", "every('rate(5 minutes)')"),
        (cron, "Mon..Fri *-*-* 09:00:00", "cron('00 09 * * MON-FRI')"),
        (every, "*-02~03 8:00:30", "cron('*-02~03 8:00:30')"),
        (cron, "*-02~03 8:00:30", "cron('00 8 L-2 02 *', second='30')"),
        (cron, "weekday at 9am", "every('weekday at 9am')"),
        (cron, "last friday of the month", "every('last friday of the month')"),
        (cron, "0 9 * * 1-5 /usr/bin/backup", "command, leave it out"),
    ],
)
def test_a_form_for_the_other_function_gets_its_equivalent(declare, text, advice):
    with pytest.raises(InvalidSchedule) as refusal:
        declare(text)
    assert advice in str(refusal.value)
