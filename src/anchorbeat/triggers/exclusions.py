"""Days and spans on which a trigger does not run."""

from bisect import bisect_right
from collections.abc import Callable, Container, Iterable, Iterator, Mapping, Set
from dataclasses import dataclass
from datetime import UTC, date, datetime, tzinfo
from itertools import chain, islice
from operator import itemgetter
from typing import Any

from anchorbeat.errors import InvalidSchedule, shown
from anchorbeat.triggers import describe
from anchorbeat.triggers.base import LONGEST_WAIT, Series
from anchorbeat.triggers.custom import Foreign
from anchorbeat.triggers.datetimes import (
    instant_of,
    last_instant_of,
    portable,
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

    def instants(self, zone: tzinfo) -> list[Span]:
        """Return the spans in order, without overlaps."""
        merged: list[Span] = []
        for first, last in sorted(_instants(span, zone) for span in self.spans):
            if merged and first <= merged[-1][1] + 1:
                earlier = merged.pop()
                first, last = earlier[0], max(earlier[1], last)
            merged.append((first, last))
        return merged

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


class Excluding(Series):
    __slots__ = ("_calendars", "_clock", "_series", "_spans")

    def __init__(self, series: Series, exclusions: Exclusions, clock: WallClock) -> None:
        self._series, self._clock = series, clock
        self._spans = exclusions.instants(clock.zone)
        self._calendars: list[Container[date]] = [each.value for each in exclusions.calendars]

    def after(self, instant: int) -> int | None:
        run = self._first_allowed(self._series.after, instant, end=1)
        if run is not None and self._excluded_day(run):
            raise InvalidSchedule(
                f"exclude= leaves no run up to {self._date(run)}: make the calendar leave some days"
            )
        return run

    def before(self, instant: int) -> int | None:
        run = self._first_allowed(self._series.before, instant, end=0)
        return None if run is None or self._excluded_day(run) else run

    def count(self, after: int, until: int) -> int:
        total = 0
        for first, last in sorted([*self._spans, *self._excluded_days(after, until)]):
            if after < first - 1 and after < until:
                total += self._series.count(after, min(first - 1, until))
            after = max(after, last)
        return total + (self._series.count(after, until) if after < until else 0)

    def _first_allowed(self, step: Callable[[int], int | None], start: int, end: int) -> int | None:
        """Step over what is excluded. A calendar may never end, so give up on one of its days."""
        run, days = step(start), 0
        while run is not None:
            if not (span := self._excluded_span(run)):
                span, days = self._excluded_day(run), days + 1
                if not span or days > _MOST_DAYS_IN_A_ROW or abs(run - start) > LONGEST_WAIT:
                    break
            run = step(span[end])
        return run

    def _excluded_span(self, run: int) -> Span | None:
        index = bisect_right(self._spans, run, key=itemgetter(0))
        return self._spans[index - 1] if index and run <= self._spans[index - 1][1] else None

    def _excluded_day(self, run: int) -> Span | None:
        day = self._date(run)
        is_excluded = any(day in calendar for calendar in self._calendars)
        return _instants((day, day), self._clock.zone) if is_excluded else None

    def _excluded_days(self, after: int, until: int) -> Iterator[Span]:
        if self._calendars:
            first, last = (self._clock.highest_reading(each) // DAY for each in (after, until))
            midnights = (self._clock.first_reaches(day * DAY) for day in range(first, last + 1))
            yield from filter(None, map(self._excluded_day, midnights))

    def _date(self, instant: int) -> date:
        return to_local(self._clock.highest_reading(instant)).date()


def read_exclusions(
    value: object, more: Iterable[tuple[date, date]], zone: tzinfo | None
) -> Exclusions | None:
    spans, calendars = [], []
    for item in (*_items(value), *more):
        if _is_calendar(item):
            calendars.append(Foreign(item))
        else:
            first, last = (portable_end(end, zone) for end in _ends(item))
            spans.append((first, last))
    if not spans and not calendars:
        return None
    return Exclusions(tuple(sorted(set(spans), key=str)), tuple(calendars))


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
        start, end = _instants((first, last), getattr(first, "tzinfo", None) or UTC)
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


def _instants(span: tuple[date, date], zone: tzinfo) -> Span:
    first, last = span
    return instant_of(portable(first, None), zone), last_instant_of(last, zone)
