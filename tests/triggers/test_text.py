"""Rules from any text, and the two ways back to text: for editing, and as a description."""

import random
from contextlib import suppress
from datetime import UTC, datetime
from pathlib import Path
from zoneinfo import ZoneInfo

import pytest

from anchorbeat import InvalidSchedule, at, cron, every
from anchorbeat.triggers import crontab_rule, rule_from_text, rule_to_text
from tests.fast import sampled
from tests.triggers.asking import instant

LINES = Path(__file__).with_name("schedules.txt").read_text("utf-8").splitlines()
SCHEDULES = [line.split(" => ") for line in LINES if not line.startswith("# ")]


@pytest.mark.parametrize(("text", "meant"), SCHEDULES, ids=[text for text, _ in SCHEDULES])
def test_schedules_as_written_for_other_tools_and_in_tickets(text, meant):
    for typed in (text, text.upper(), text.lower(), f" {text.replace(' ', '  ')}\r\n"):
        if meant.startswith("refused: "):
            with pytest.raises(InvalidSchedule, match=f"(?i){meant.removeprefix('refused: ')}"):
                rule_from_text(typed)
        else:
            assert rule_from_text(typed).bind("", UTC).describe().removesuffix(", UTC") == meant


@pytest.mark.parametrize(
    ("text", "recurrence"),
    [
        ("600", every(600)),
        ("15 9 1 1 1", cron("15 9 1 1 1")),
        ("H H(0-2) * * *", cron("H H(0-2) * * *")),
        ("#daily", cron("#daily")),
        ("@daily Europe/Paris", cron("@daily", tz="Europe/Paris")),
        ("cron('* * * * *', second='*/15')", cron("* * * * *", second="*/15")),
        ("every('1, 15 of the month')", every("1st and 15th")),
        ("DTSTART:20300101\nRRULE:FREQ=DAILY", every("FREQ=DAILY", start="2030-01-01")),
        ("2030-01-31T09:00:00Z", at("2030-01-31 09:00", tz="UTC")),
        ("once, at 3 Feb 2030 9pm, Asia/Tokyo", at("2030-02-03 21:00", tz="Asia/Tokyo")),
        ("Sun, 03 Feb 2030 09:00:00 +0100", at("2030-02-03 09:00+01:00")),
        ("at(2030-01-31T09:00:00)", at("2030-01-31 09:00")),
    ],
)
def test_each_kind_of_text_is_told_apart(text, recurrence):
    assert rule_from_text(text) == recurrence.rule


@pytest.mark.parametrize("text", ["", " ", None, "next tuesday", "20300131", "03/04/2030", "* *"])
def test_a_text_without_one_meaning_is_refused(text):
    with pytest.raises(InvalidSchedule):
        rule_from_text(text)


def test_keywords_go_with_any_text():
    given = {"tz": "Asia/Tokyo", "start": None, "until": "2030-01-01"}
    assert rule_from_text("0 9 * * *", **given) == cron("0 9 * * *", **given).rule


CLOSED = ["2030-12-25", ("2030-08-01", "2030-08-15 12:00"), ("2030-01-01 09:00",) * 2, "2030-05-01"]


@pytest.mark.parametrize(
    "rule",
    [
        every(0.25).rule,
        every("1 day", start="13:47", tz="EST").rule,
        every("month", start="2030-01-31 09:00:30.5", until="2031-01-01 00:00", tz="-05:00").rule,
        every("next tuesday", start="2030-01-01", until="2031-01-01", exclude=CLOSED).rule,
        every("FREQ=DAILY;COUNT=3", start="2030-01-01T09:00+01:00", tz="Asia/Tokyo").rule,
        cron("#daily", second="H", start="2001-01-01", tz="UTC", exclude=CLOSED).rule,
        crontab_rule([[0], [9], [13], range(1, 13), [5]]),
        at("2030-01-31").rule,
        at(datetime(2026, 10, 25, 2, 30, fold=1, tzinfo=ZoneInfo("Europe/Paris"))).rule,
    ],
    ids=rule_to_text,
)
def test_a_rule_as_text_reads_back_as_itself(rule):
    assert rule_from_text(rule_to_text(rule)) == rule


def test_a_phrase_comes_back_in_its_own_words():
    rule = rule_from_text("Every weekday at 9am Europe/Paris")
    assert rule_to_text(rule) == "every weekday at 9am, Europe/Paris"


def random_phrase(draw):
    def time():
        hour, minute = draw.randrange(24), draw.choice([0, 0, 30, draw.randrange(60)])
        twelve = f"{hour % 12 or 12}:{minute:02}{'ap'[hour // 12]}m"
        return draw.choice([twelve, f"{hour:02}:{minute:02}", f"{hour:02}:{minute:02}:15"])

    def some(words, most=3):
        return " and ".join(draw.sample(words.split("|"), draw.randint(1, most)))

    names, n = "mon|tue|wed|thu|fri|sat|sun", draw.choice([1, 1, 2, 3, 7, 12])
    weekdays = draw.choice([some(names, 7), "weekday", "weekend", "fri-tue"])
    kind = draw.choice(["day", "weekday", "weekend day", "mon or thu", some(names, 2)])
    picks = f"{some('1st|2nd|3rd|5th|last|2nd last')} {kind}"
    dates = some("1st|2nd|3rd|13th|29th|31st|last", 4)
    days = [
        *(f"{n} {draw.choice(['days', 'weeks', 'months', 'years'])}", weekdays, ""),
        *(f"{n} {draw.choice(['days', 'weeks'])} on {weekdays}", f"next {weekdays}"),
        f"{picks} of {draw.choice(['the month', 'next month', 'the quarter', 'the year'])}",
        f"{n} {draw.choice(['months', 'years'])} on the {draw.choice([picks, dates])}",
        *(f"{dates} of the month", f"{dates} of the month if it falls on {weekdays}"),
    ]
    step = draw.choice(["20 seconds", "minute", "7 minutes", "90 minutes", "hour", "12 hours"])
    times = [
        *("", step, f"{step} at :05 and :40", f"{step} from {time()} to {time()}"),
        *(f"at {time()}", f"at {', '.join(time() for _ in range(draw.randint(2, 6)))}"),
    ]
    months = f"in {some('jan|feb|mar|apr|oct|dec', 4)}"
    clauses = [draw.choice(days), draw.choice(times)]
    draw.shuffle(clauses)
    return ", ".join([*clauses, *draw.choice([[], [], [], [months], ["40 times"]])])


def random_keywords(draw):
    return {
        "tz": draw.choice([None, "Europe/Paris", "America/Santiago", "-03:30"]),
        "start": draw.choice([None, None, "9:20", "2027-01-31 09:20", "2027-03-09", "2024-02-29"]),
        "until": draw.choice([None, None, "2029-06-30", "2030-01-01 12:00"]),
        "exclude": draw.choice([None, None, ["2027-04-01", ("2027-05-01", "2027-05-20")]]),
    }


def sampled_runs(trigger):
    found = []
    for day in ("2027-01-01", "2027-03-27 23:00", "2027-09-04 22:00", "2027-10-30 23:00"):
        run = instant(day)
        found += [trigger.before(run), trigger.count(run, instant("2028-04-10"))]
        found += [run := run and trigger.after(run) for _ in range(6)]
    return found


@pytest.mark.parametrize("seed", sampled(range(4)))
def test_what_describes_a_phrase_reads_back_as_the_same_runs(seed):
    draw, tried = random.Random(seed), 0
    while tried < 25:
        phrase, keywords = random_phrase(draw), random_keywords(draw)
        try:
            rule = every(phrase, **keywords).rule
        except InvalidSchedule:
            continue
        tried += 1
        trigger = rule.bind("", UTC)
        again = every(trigger.describe()).rule.bind("", UTC)
        assert sampled_runs(again) == sampled_runs(trigger), (phrase, keywords, trigger.describe())
        assert rule_from_text(rule_to_text(rule)) == rule


def test_shuffled_words_are_read_or_refused():
    draw, words = random.Random(0), " ".join(text for text, _ in SCHEDULES).split()
    for _ in sampled(range(1000)):
        with suppress(InvalidSchedule):
            rule = rule_from_text(" ".join(draw.choices(words, k=draw.randint(1, 5))))
            text = rule_to_text(rule)
            try:
                assert rule_from_text(text) == rule
            except InvalidSchedule as error:
                pytest.fail(f"{text}: {error}")
