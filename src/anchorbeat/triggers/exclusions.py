"""Days and spans on which a trigger does not run."""

from bisect import bisect_right
from collections.abc import Iterable, Iterator, Mapping, Set
from dataclasses import dataclass
from datetime import UTC, date, datetime, tzinfo
from itertools import accumulate, chain, islice
from operator import itemgetter
from typing import Any

from anchorbeat.errors import InvalidSchedule, shown
from anchorbeat.triggers import describe
from anchorbeat.triggers.base import LONGEST_WAIT, Series
from anchorbeat.triggers.custom import Foreign
from anchorbeat.triggers.datetimes import (
    instant_of,
    last_instant_of,
    portable_end,
    read_moment,
)
from anchorbeat.triggers.instants import DAY, to_local
from anchorbeat.triggers.zones import WallClock

_MOST_ITEMS = 10_000
_MOST_NAMED = 3
_MOST_DAYS_IN_A_ROW = 3660

# Two instants, both included.
Span = tuple[int, int]


@dataclass(frozen=True, slots=True)
class Exclusions:
    # Both ends are included, and a date stands for all of its day.
    spans: tuple[tuple[date, date], ...]
    # Containers of dates, which can only be asked about one day at a time.
    calendars: tuple[Foreign, ...]

    def applied_to(self, series: Series, clock: WallClock) -> Series:
        spans = sorted(_instants(*span, clock.zone) for span in self.spans)
        reaching = accumulate(spans, lambda earlier, span: (span[0], max(earlier[1], span[1])))
        return _Excluding(series, list(reaching), self.calendars, clock)

    def describe(self, zone: tzinfo) -> str:
        def local(end: date) -> str:
            if isinstance(end, datetime) and end.tzinfo:
                end = end.astimezone(zone)
            return describe.moment(end)

        named = [" to ".join(dict.fromkeys(map(local, span))) for span in self.spans]
        if len(named) > _MOST_NAMED:
            named = [f"{len(named):,} dates or spans"]
        named += [f"the days in {type(each.value).__name__}" for each in self.calendars]
        return f"except {describe.listed(named)}"

    def to_json(self) -> list[Any]:
        for calendar in self.calendars:
            raise InvalidSchedule(
                f"exclude={type(calendar.value).__name__}(...) is an object, which cannot be "
                "stored: list its dates, or declare the entry in code"
            )
        return [
            first.isoformat()
            if first == last and not isinstance(first, datetime)
            else [first.isoformat(), last.isoformat()]
            for first, last in self.spans
        ]


@dataclass(frozen=True, slots=True)
class _Excluding(Series):
    series: Series
    # In the order of their starts. A span that lies inside an earlier one is stretched to that
    # one's end, so only the last span that starts before a run has to be looked at.
    spans: list[Span]
    calendars: tuple[Foreign, ...]
    clock: WallClock

    def after(self, instant: int) -> int | None:
        run, days = self.series.after(instant), 0
        while run is not None:
            if not (span := self._excluded_span(run)):
                if not (span := self._excluded_day(run)):
                    break
                # A calendar may exclude every day to come, so the search has to give up somewhere.
                days += 1
                if days > _MOST_DAYS_IN_A_ROW or run - instant > LONGEST_WAIT:
                    raise InvalidSchedule(
                        f"exclude= leaves no run up to {self._date(run)}: "
                        "make the calendar leave some days"
                    )
            run = self.series.after(span[1])
        return run

    def count(self, after: int, until: int) -> int:
        total = 0
        for first, last in sorted([*self.spans, *self._excluded_days(after, until)]):
            if after < first - 1 and after < until:
                total += self.series.count(after, min(first - 1, until))
            after = max(after, last)
        return total + (self.series.count(after, until) if after < until else 0)

    def _excluded_span(self, run: int) -> Span | None:
        index = bisect_right(self.spans, run, key=itemgetter(0))
        return self.spans[index - 1] if index and run <= self.spans[index - 1][1] else None

    def _excluded_day(self, run: int) -> Span | None:
        day = self._date(run)
        is_excluded = any(day in calendar.value for calendar in self.calendars)
        return _instants(day, day, self.clock.zone) if is_excluded else None

    def _excluded_days(self, after: int, until: int) -> Iterator[Span]:
        if self.calendars:
            first, last = (self.clock.highest_reading(each) // DAY for each in (after, until))
            midnights = (self.clock.first_reaches(day * DAY) for day in range(first, last + 1))
            yield from filter(None, map(self._excluded_day, midnights))

    def _date(self, instant: int) -> date:
        return to_local(self.clock.highest_reading(instant)).date()


def read_exclusions(
    value: object, more: Iterable[tuple[date, date]], zone: tzinfo | None
) -> Exclusions | None:
    items = [*_items(value), *more]
    calendars = tuple(Foreign(item) for item in items if _is_calendar(item))
    ends = (_ends(item) for item in items if not _is_calendar(item))
    spans = {(portable_end(first, zone), portable_end(last, zone)) for first, last in ends}
    return Exclusions(tuple(sorted(spans, key=str)), calendars) if items else None


def _items(value: Any) -> list[Any]:
    if value is None:
        return []
    if isinstance(value, str) or _is_calendar(value) or not isinstance(value, Iterable):
        return [value]
    items = list(islice(chain.from_iterable(map(_members, value)), _MOST_ITEMS + 1))
    if len(items) > _MOST_ITEMS:
        raise InvalidSchedule(f"exclude= has over {_MOST_ITEMS:,} items: use spans, or a calendar")
    is_pair = isinstance(value, tuple) and len(value) == 2
    if is_pair and all(isinstance(item, str | date) for item in items):
        raise InvalidSchedule(
            f"exclude={shown(value)} could be two days or a span: "
            "write [first, second] for two days, or [(first, last)] for a span"
        )
    return items


def _members(item: Any) -> Iterable[Any]:
    return item if isinstance(item, Set | Mapping) and not _is_calendar(item) else [item]


def _is_calendar(value: object) -> bool:
    # A `holidays` calendar is a dict that fills itself when asked, so it must not be listed.
    # A plain container must: asked for a date, it would not find that date written as text.
    owner = next((kind for kind in type(value).__mro__ if "__contains__" in vars(kind)), list)
    return owner.__module__ not in ("builtins", "collections")


def _ends(item: Any) -> tuple[date, date]:
    if isinstance(item, list | tuple) and len(item) == 2:
        first, last = (read_moment(end, "exclude") for end in item)
        start, end = _instants(first, last, getattr(first, "tzinfo", None) or UTC)
        if end < start:
            raise InvalidSchedule(f"exclude={shown(item)} ends before it starts: swap its ends")
        return first, last
    day = read_moment(item, "exclude")
    if isinstance(day, datetime):
        raise InvalidSchedule(
            f"exclude={shown(item)} could mean that instant or its day: "
            "give a date, or a span as (first, last)"
        )
    return day, day


def _instants(first: date, last: date, zone: tzinfo) -> Span:
    return instant_of(first, zone), last_instant_of(last, zone)
