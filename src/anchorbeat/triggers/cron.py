"""Cron expressions and their runs: by the Unix rules, or by those of Celery's `crontab`."""

import re
from array import array
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import lru_cache
from itertools import product
from typing import Any

from msgspec import Struct

from anchorbeat.errors import InvalidSchedule, shown
from anchorbeat.triggers import describe
from anchorbeat.triggers.base import (
    YEARS_OF_EVERY_KIND,
    Anchor,
    Calendar,
    FixedTimes,
    Pattern,
    RealTime,
    Series,
    Times,
    first_day_of,
    weekday_of,
)
from anchorbeat.triggers.cron_syntax import (
    DAY,
    FIELDS,
    HOUR,
    MINUTE,
    MONTH,
    SECOND,
    WEEKDAY,
    Choice,
    Field,
    equivalents,
    from_systemd,
    hashed_variants,
    is_hashed,
    read_field,
    without_hashes,
)

_LONGEST_EXPRESSION = 1000
_CRON = re.compile(r"@(?!EVERY| ?\d)|#|CRON ?\(|.*\*|[\dH?,/()-]+ [\dH#?,/()-]+( \S+){3}")
_WIDELY_READ = re.compile(r"\*(/\d+)?|(,?(\d+(-\d+|#\d|L)?|LW?)\b)+")
_WRAPPED = re.compile(r"CRON ?\( ?(.*?) ?\)")
_HASHED_DATES = {"WEEKLY": "* * H", "MONTHLY": "H * *", "YEARLY": "H H *", "ANNUALLY": "H H *"}
_ALIASES = {
    "@HOURLY": "0 * * * *",
    "@DAILY": "0 0 * * *",
    "@MIDNIGHT": "0 0 * * *",
    "@WEEKLY": "0 0 * * 0",
    "@MONTHLY": "0 0 1 * *",
    "@YEARLY": "0 0 1 1 *",
    "@ANNUALLY": "0 0 1 1 *",
    "#HOURLY": "H * * * *",
    "#DAILY": "H H * * *",
    "#MIDNIGHT": "H H(0-2) * * *",
    **{f"#{word}": f"H H {days}" for word, days in _HASHED_DATES.items()},
    **{f"#{word}@MIDNIGHT": f"H H(0-2) {days}" for word, days in _HASHED_DATES.items()},
}


class Cron(Pattern, Struct, frozen=True):
    # Five fields in capitals, with one space between them.
    expression: str
    second: str = "0"
    # Celery's meaning: a day must match both the day of month and the weekday.
    is_celerys: bool = False

    def for_entry(self, name: str | None) -> "Cron":
        if not (hashed := _hashed_fields(self.expression, self.second)):
            return self
        texts = [*self.expression.split(), self.second]
        for place, field in hashed:
            texts[place] = without_hashes(field, texts[place], name)
        return Cron(" ".join(texts[:-1]), texts[-1])

    def runs(self, anchor: Anchor) -> Series:
        return (RealTime if self._follows_real_time() else FixedTimes)(self._read(), anchor.clock)

    def identity(self, anchor: Anchor) -> tuple[object, ...]:
        days, times = (calendar := self._read()).dates, calendar.times
        when = *days.identity(), times.hours, times.minutes, times.seconds
        return "cron", *when, self._follows_real_time(), str(anchor.clock.zone)

    def describe(self, anchor: Anchor) -> str:
        calendar = self._read()
        days = calendar.dates.describe() or (
            "every day" if describe.are_few(calendar.times) else ""
        )
        return f"{describe.times_of_day(calendar.times)} {days}".strip()

    def to_json(self) -> dict[str, Any]:
        data = {"crontab" if self.is_celerys else "cron": self.expression}
        return data if self.second == "0" else {**data, "second": self.second}

    def as_unix(self) -> str | None:
        """Return the five fields in a spelling that other crons read alike, if there is one."""
        texts = self.expression.replace("?", "*").split()
        if self.is_celerys and "*" not in (texts[2], texts[4]):
            return None  # Celery wants a day to match both fields, and Unix cron either.
        if self.is_celerys and texts[0] == "*" and texts[1] != "*":
            texts[0] = "0-59"
        fields = []
        for field, text in zip(FIELDS, texts, strict=True):
            choice = read_field(field, text)
            # A leading star changes how a field combines, so it has to stay as it is.
            if text[0] != "*":
                text = ",".join([*describe.ranges(choice.numbers, to="-"), *choice.spellings])
                text = re.sub(r"L(\d)", r"\1L", text)
            if not _WIDELY_READ.fullmatch(text):
                return None
            fields.append(text)
        return " ".join(fields)

    def _follows_real_time(self) -> bool:
        minute, hour, _ = self.expression.split(maxsplit=2)
        # Celery's `crontab` keeps only the values of its fields, so a `*` cannot be seen.
        if self.is_celerys:
            return len(read_field(HOUR, hour).numbers) == 24
        return "*" in (minute[0], hour[0])

    @lru_cache(maxsize=16384)  # noqa: B019
    def _read(self) -> "_CronCalendar":
        minute, hour, day, month, weekday = self.expression.split()
        needs_both = self.is_celerys or day[0] in "*?" or weekday[0] in "*?"
        hours, minutes = read_field(HOUR, hour).numbers, read_field(MINUTE, minute).numbers
        times = Times(hours, minutes, read_field(SECOND, self.second).numbers)
        return _CronCalendar(_possible_days(day, month, weekday, needs_both), times)


@dataclass(frozen=True)
class _CronCalendar(Calendar):
    dates: "CronDays"
    times: Times

    def days_in(self, year: int) -> Sequence[int]:
        return self.dates.in_year(year)

    def times_on(self, day: int) -> Sequence[int]:
        return self.times


def read_cron(expression: object, second: object = None, *, is_celerys: bool = False) -> Cron:
    second = "0" if second is None else str(second) if type(second) is int else second
    for text, example in ((expression, "'0 9 * * *'"), (second, "second='*/15'")):
        if not isinstance(text, str) or len(text) > _LONGEST_EXPRESSION:
            raise InvalidSchedule(
                f"{shown(text)} is not valid in cron(): "
                f"use a text of at most {_LONGEST_EXPRESSION} characters, such as {example}"
            )
    return _read_cron(expression, second, is_celerys)


def looks_like_cron(text: str) -> bool:
    """An alias, a star, or a minute and an hour: no interval or phrase starts so."""
    return bool(_CRON.match(_tidied(text[:_LONGEST_EXPRESSION])))


@lru_cache(maxsize=4096)
def _read_cron(expression: str, second: str, is_celerys: bool) -> Cron:
    text = _unwrapped(_tidied(expression))
    cron = Cron(_ALIASES.get(text, text), _tidied(second), is_celerys)
    try:
        if len(cron.expression.split()) != len(FIELDS):
            raise InvalidSchedule(_about_length(text))
        cron.for_entry(None)._read()
        _check_hashed_dates(cron)
    except InvalidSchedule as error:
        in_every = f". For words, a length or a calendar rule, write every({shown(expression)})"
        advice = "" if looks_like_cron(text) else in_every
        raise InvalidSchedule(f"cron({shown(expression)}): {error}{advice}") from None
    return cron


def _check_hashed_dates(cron: Cron) -> None:
    """Refuse a date that only some names would draw, such as the 31st of a hashed month."""
    _, _, day, month, _ = cron.expression.split()
    if is_hashed(day) or is_hashed(month):
        weekday = cron.for_entry(None).expression.split()[-1]
        for date in product(hashed_variants(DAY, day), hashed_variants(MONTH, month)):
            Cron(" ".join(["0 0", *date, weekday]))._read()


def _tidied(text: str) -> str:
    return re.sub(" ?, ?", ",", " ".join(text.upper().split()))


def _unwrapped(text: str) -> str:
    """Only AWS writes cron(...) around six fields, so those can be read without a guess."""
    if not (match := _WRAPPED.fullmatch(text)):
        return text
    found = (each for each in equivalents(match[1].split()) if each.tool == "AWS")
    return next((each.expression for each in found if not each.bounds), match[1])


def _about_length(text: str) -> str:
    if (fields := len(text.split())) > len(FIELDS):
        return f"it has {fields} fields, which tools read differently: {_in_five(text)}"
    if systemd := from_systemd(text):
        return f"it is from systemd: write {systemd}"
    if fields == 1 and text[0] in "@#":
        return f"there is no such alias: use one of {', '.join(_ALIASES).lower()}"
    return "write five fields (minute, hour, day of month, month, weekday), as in '0 9 * * MON'"


def _in_five(text: str) -> str:
    tools: dict[str, list[str]] = {}
    for each in equivalents(text.split()):
        with suppress(InvalidSchedule):
            _read_cron(each.expression, each.second, False)
            tools.setdefault(str(each), []).append(each.tool)
    advice = [f"if it is from {' or '.join(names)}, write {call}" for call, names in tools.items()]
    return "; ".join(advice) or (
        "if the rest is a command, leave it out. "
        "Otherwise write five, with weekdays by name, since Quartz and AWS count Sunday as 1. "
        "Give seconds as second=, and years as start= and until="
    )


@lru_cache(maxsize=4096)
def _hashed_fields(expression: str, second: str) -> list[tuple[int, Field]]:
    """Return the fields that depend on the entry's name, each with its place. Seconds come last."""
    pairs = zip((*FIELDS, SECOND), (*expression.split(), second), strict=True)
    return [(place, field) for place, (field, text) in enumerate(pairs) if is_hashed(text)]


@lru_cache(maxsize=65536)
def _possible_days(day: str, month: str, weekday: str, needs_both: bool) -> "CronDays":
    months = read_field(MONTH, month).numbers
    days = CronDays(read_field(DAY, day), months, read_field(WEEKDAY, weekday), needs_both)
    if any(map(days.in_year, YEARS_OF_EVERY_KIND)):
        return days
    raise InvalidSchedule(
        f"no date is {days.describe()}: choose a day that exists, or L for a month's last"
    )


# `_possible_days` shares these objects, so they are compared and hashed by identity.
@dataclass(frozen=True, slots=True, eq=False)
class CronDays:
    """The days that the last three fields of a cron expression choose."""

    days: Choice
    months: tuple[int, ...]
    weekdays: Choice
    # Whether a day must match both its fields, or either.
    needs_both: bool

    @lru_cache(maxsize=65536)  # noqa: B019
    def in_year(self, year: int) -> Sequence[int]:
        chosen = array("i")
        for number in self.months:
            month = range(first_day_of(12 * year + number - 1), first_day_of(12 * year + number))
            by_date = {month[date - 1] for date in self.days.numbers if date <= len(month)}
            by_date.update(*(special.within(month) for special in self.days.specials))
            by_weekday = {day for day in month if weekday_of(day) in self.weekdays.numbers}
            by_weekday.update(*(special.within(month) for special in self.weekdays.specials))
            chosen.extend(sorted(by_date & by_weekday if self.needs_both else by_date | by_weekday))
        return chosen

    def identity(self) -> tuple[object, ...]:
        days, weekdays = ((each.numbers, each.spellings) for each in (self.days, self.weekdays))
        return *days, self.months, *weekdays, self.needs_both

    @lru_cache(maxsize=4096)  # noqa: B019
    def describe(self) -> str:
        """Return nothing if it is every day."""
        any_day, any_weekday = len(self.days.numbers) == 31, len(self.weekdays.numbers) == 7
        days = describe.ranges(self.days.numbers, describe.ordinal)
        days += [special.words for special in self.days.specials]
        weekdays = describe.weekdays(self.weekdays.numbers)
        weekdays += [special.words for special in self.weekdays.specials]
        parts = []
        if self.needs_both or not (any_day or any_weekday):
            if not any_day:
                parts.append(f"on the {describe.listed(days)} of the month")
            if parts and self.needs_both and not any_weekday:
                parts.append(f"if it falls on {describe.listed(weekdays, 'or')}")
            elif not any_weekday:
                parts.append(f"{'and ' * len(parts)}on {describe.listed(weekdays)}")
        if len(self.months) < 12:
            parts.append(f"in {describe.months(self.months)}")
        return " ".join(parts)
