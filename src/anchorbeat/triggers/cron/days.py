"""The days that the last three fields of a cron expression choose."""

from collections.abc import Iterable
from dataclasses import dataclass
from datetime import datetime, timedelta
from functools import cache, lru_cache
from itertools import takewhile

from croniter import croniter

from anchorbeat.triggers import describe
from anchorbeat.triggers.calendar.days import day_of, start_of
from anchorbeat.triggers.cron.fields import Choice


@dataclass(frozen=True, slots=True)
class CronDays:
    days: Choice
    months: tuple[int, ...]
    weekdays: Choice
    # Whether a day must match both its fields, or either.
    needs_both: bool

    def in_month(self, month: int) -> tuple[int, ...]:
        return _in_month(self, month) if month % 12 + 1 in self.months else ()

    def identity(self) -> tuple[object, ...]:
        return *self.days, self.months, *self.weekdays, self.needs_both

    def describe(self) -> str:
        """Return nothing if it is every day."""
        any_day, any_weekday = len(self.days.numbers) == 31, len(self.weekdays.numbers) == 7
        days = describe.ranges(self.days.numbers, describe.ordinal)
        days += map(_special_day, self.days.specials)
        weekdays = describe.weekdays(self.weekdays.numbers)
        weekdays += map(_special_weekday, self.weekdays.specials)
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


@lru_cache(maxsize=65536)
def _in_month(fields: CronDays, month: int) -> tuple[int, ...]:
    # croniter is slow, and there are only 28 kinds of month to ask it about.
    whole = _whole(month)
    alike = _month_like(whole[0] % 7, len(whole))
    shift = whole[0] - _whole(alike)[0]
    return tuple(day + shift for day in _chosen(fields, alike))


@cache
def _month_like(weekday: int, length: int) -> int:
    months = ((month, _whole(month)) for month in range(12 * 2001, 12 * 2029))
    return next(month for month, days in months if (days[0] % 7, len(days)) == (weekday, length))


@lru_cache(maxsize=16384)
def _chosen(fields: CronDays, month: int) -> tuple[int, ...]:
    whole = _whole(month)
    by_day = {whole[day - 1] for day in fields.days.numbers if day <= len(whole)}
    for special in fields.days.specials:
        if special == "LW":
            by_day.add(max(_matching("* * 1-5", month)))
        elif special.startswith("L-"):
            by_day.update(whole[::-1][int(special[2:]) :][:1])
        elif special == "L" or int(special[:-1]) <= len(whole):
            by_day |= _matching(f"{special} * *", month)
    weekdays: Iterable[object] = (*fields.weekdays.numbers, *fields.weekdays.specials)
    by_weekday = set[int]().union(*(_matching(f"* * {each}", month) for each in weekdays))
    return tuple(sorted(by_day & by_weekday if fields.needs_both else by_day | by_weekday))


@lru_cache(maxsize=4096)
def _whole(month: int) -> tuple[int, ...]:
    return tuple(range(day_of(start_of(month)), day_of(start_of(month + 1))))


@lru_cache(maxsize=16384)
def _matching(fields: str, month: int) -> frozenset[int]:
    """Ask croniter about one item at a time: it does not combine special days as cron does."""
    midnights = croniter(f"0 0 {fields}", start_of(month) - timedelta(minutes=1)).all_next(datetime)
    return frozenset(map(day_of, takewhile(start_of(month + 1).__gt__, midnights)))


def _special_day(special: str) -> str:
    if special.startswith("L-"):
        return f"{describe.ordinal(-1 - int(special[2:]))} last day"
    if special.startswith("L"):
        return "last day" if special == "L" else "last weekday"
    return f"weekday nearest the {describe.ordinal(int(special[:-1]))}"


def _special_weekday(special: str) -> str:
    weekday, position = (special[1], "-1") if special.startswith("L") else special.split("#")
    return f"the {describe.ordinal(int(position))} {describe.WEEKDAYS[int(weekday)]} of the month"
