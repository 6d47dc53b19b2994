"""The interfaces of this package, and the series that its patterns are built from.

A `Rule` is what the user declared, checked but not yet tied to an entry. `Rule.bind` adds the
entry's name and the app's zone, and gives a `Trigger`, which answers "when is the next run?". A
repeating rule is a `Pattern` (an interval, a cron expression or an RFC 5545 rule) plus a zone,
bounds and exclusions.

A `Calendar` chooses readings of a wall clock: first the days, then the times of day. `FixedTimes`
or `RealTime` turns those readings into instants. The two differ only when the clocks change.
`Bounded` cuts off the ends of any series.

Reading a large store makes and hashes several of these values for each entry. The common ones are
therefore msgspec structs, which do that in C. A struct cannot inherit from `ABC`, so only the type
checker enforces the abstract methods.

Days are numbered from 1 January 1970, and months from January of the year 0.
"""

from abc import abstractmethod
from bisect import bisect_left, bisect_right
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from datetime import datetime, tzinfo
from functools import lru_cache
from typing import Any, NamedTuple

from msgspec import Struct

from anchorbeat.errors import InvalidSchedule
from anchorbeat.triggers.instants import DAY, HOUR, MINUTE, SECOND, to_local, to_reading
from anchorbeat.triggers.zones import WallClock

# The rarest date, a leap day on a given weekday, comes within 40 years.
YEARS_SEARCHED = 50
LONGEST_WAIT = YEARS_SEARCHED * 366 * DAY
# Any year has the same calendar as one of these.
YEARS_OF_EVERY_KIND = range(2001, 2029)

# No search goes beyond these. They leave room for any offset, before the earliest `start` and
# before the end of Python's calendar.
EARLIEST = to_reading(datetime(1899, 1, 1))
LATEST = to_reading(datetime(9999, 1, 1)) - 1

# `RealTime` has to try again whenever a reading falls in an hour that the clocks skip. A series
# may have only such readings, about one a year, so the search needs an end.
_MOST_TRIES = 2 * YEARS_SEARCHED


class Series:
    """An ordered set of instants, or of readings of a wall clock."""

    __slots__ = ()

    @abstractmethod
    def after(self, instant: int) -> int | None:
        """Return the first run strictly after an instant."""

    def before(self, instant: int) -> int | None:
        """Return the last run strictly before an instant, by a search with `after`."""

        def run_after(earlier: int) -> int | None:
            try:
                run = self.after(earlier)
            except InvalidSchedule:  # The runs before the point where it is stuck are still good.
                return None
            return run if run is not None and run < instant else None

        reach = MINUTE
        while (found := run_after(max(instant - reach, EARLIEST))) is None:
            if instant - reach <= EARLIEST:
                return None
            reach *= 4
        # No run lies between `empty` and the instant. Halve what is left until none follows.
        empty = instant
        while (following := run_after(found)) is not None:
            middle = (following + empty) // 2
            later = run_after(middle)
            found, empty = (following, middle) if later is None else (later, empty)
        return found

    @abstractmethod
    def count(self, after: int, until: int) -> int:
        """Return the number of runs in (after, until]."""


class Trigger(Series):
    """When an entry runs. Its answers depend on nothing but the question."""

    __slots__ = ()

    # True for a one-off.
    once = False

    @property
    @abstractmethod
    def zone(self) -> tzinfo:
        """The zone in which people think of these instants."""

    @property
    @abstractmethod
    def fingerprint(self) -> str:
        """A short text, the same in every process and release, that changes with the runs."""

    @abstractmethod
    def describe(self) -> str:
        """Say when it runs, in plain words."""

    def outline(self) -> dict[str, Any]:
        """Return a repeating rule as data, with its zone and hashes filled in, if it has such."""
        return {}


class Rule:
    """A checked declaration that still lacks what only its entry knows."""

    __slots__ = ()

    @property
    def depends_on_name(self) -> bool:
        return False

    @abstractmethod
    def bind(self, name: str, zone: tzinfo) -> Trigger:
        """Return the trigger for an entry's name and the app's zone. Equal ones are shared."""

    @abstractmethod
    def to_json(self) -> dict[str, Any]:
        """Return plain data for `rule_from_json`, or raise InvalidSchedule if there is none."""


class Anchor(NamedTuple):
    """Where a pattern counts from: its start as a local time and as an instant, and its clock."""

    clock: WallClock
    local: datetime
    instant: int


class Pattern:
    """The part of a rule that repeats: an interval, a cron expression or a calendar rule."""

    __slots__ = ()

    def for_entry(self, name: str) -> "Pattern":
        """Return the pattern with whatever depends on the entry's name filled in."""
        return self

    @abstractmethod
    def runs(self, anchor: Anchor) -> Series: ...

    @abstractmethod
    def identity(self, anchor: Anchor) -> tuple[object, ...]:
        """Return the plain values that decide the runs. Stored fingerprints depend on them."""

    @abstractmethod
    def describe(self, anchor: Anchor) -> str: ...

    @abstractmethod
    def to_json(self) -> dict[str, Any]: ...


class Calendar(Series):
    """Readings of a wall clock, given as some days of each year and some times of each day."""

    @abstractmethod
    def days_in(self, year: int) -> Sequence[int]:
        """Return the chosen days of a year, in order."""

    @abstractmethod
    def times_on(self, day: int) -> Sequence[int]:
        """Return the microseconds after midnight of a chosen day, in order. There may be none."""

    def after(self, instant: int, limit: int = LATEST) -> int | None:
        for day in self.days(instant // DAY, limit // DAY):
            times = self.times_on(day)
            if (index := bisect_right(times, instant - day * DAY)) < len(times):
                return day * DAY + times[index]
        return None

    def count(self, after: int, until: int) -> int:
        whole_days = sum(len(self.times_on(d)) for d in self.days(after // DAY, until // DAY - 1))
        return whole_days - self._count_since_midnight(after) + self._count_since_midnight(until)

    def _count_since_midnight(self, reading: int) -> int:
        day, time = divmod(reading, DAY)
        return bisect_right(self.times_on(day), time) if day in self.days(day, day) else 0

    def days(self, first: int, last: int) -> Iterator[int]:
        """Yield the chosen days from the first to the last."""
        for year in range(month_of(first) // 12, month_of(min(last, LATEST // DAY)) // 12 + 1):
            days = self.days_in(year)
            yield from days[bisect_left(days, first) : bisect_right(days, last)]


@dataclass(frozen=True, slots=True)
class Times(Sequence[int]):
    """Every combination of some hours, minutes and seconds, without a list of up to 86,400."""

    hours: tuple[int, ...]
    minutes: tuple[int, ...]
    seconds: tuple[int, ...]
    fraction: int = 0

    def __len__(self) -> int:
        return len(self.hours) * len(self.minutes) * len(self.seconds)

    def __getitem__(self, index: Any) -> Any:
        index, second = divmod(index, len(self.seconds))
        hour, minute = divmod(index, len(self.minutes))
        whole = self.hours[hour] * HOUR + self.minutes[minute] * MINUTE
        return whole + self.seconds[second] * SECOND + self.fraction


@lru_cache(maxsize=4096)
def month_of(day: int) -> int:
    local = to_local(day * DAY)
    return 12 * local.year + local.month - 1


def first_day_of(month: int) -> int:
    return day_of(datetime(month // 12, month % 12 + 1, 1))


def weekday_of(day: int) -> int:
    """Count from Sunday as 0. The first day of 1970 was a Thursday."""
    return (day + 4) % 7


def day_of(local: datetime) -> int:
    return to_reading(local) // DAY


class Bounded(Series, Struct, frozen=True):
    """The part of a series between two bounds, both included."""

    series: Series
    first: int
    last: int

    def after(self, instant: int) -> int | None:
        run = self.series.after(max(instant, self.first - 1)) if instant < self.last else None
        return run if run is not None and run <= self.last else None

    def count(self, after: int, until: int) -> int:
        after, until = max(after, self.first - 1), min(until, self.last)
        return self.series.count(after, until) if after < until else 0


class FixedTimes(Series, Struct, frozen=True):
    """Each time runs once: at the end of a gap that skips it, or the first time it is shown."""

    readings: Series
    clock: WallClock

    def after(self, instant: int) -> int | None:
        reading = self.readings.after(self.clock.highest_reading(instant))
        return None if reading is None else self.clock.first_reaches(reading)

    def count(self, after: int, until: int) -> int:
        count, highest = self.readings.count, self.clock.highest_reading
        # The times in a gap, and the one that ends it, are a single run.
        merged = sum(
            max(count(at + old_offset - 1, at + new_offset) - 1, 0)
            for at, old_offset, new_offset in self.clock.changes(after, until)
            if new_offset > old_offset
        )
        return count(highest(after), highest(until)) - merged


class RealTime(Series, Struct, frozen=True):
    """A time runs whenever the clock shows it: twice in a repeated hour, and never in a gap."""

    readings: Series
    clock: WallClock

    def after(self, instant: int) -> int | None:
        for _ in range(_MOST_TRIES):
            for after, until, offset in self.clock.steady_spans(instant, instant + 2 * DAY):
                reading = self.readings.after(after + offset)
                if reading is not None and reading - offset <= until:
                    return reading - offset
            # A reading is within a day of its instant, so the days up to the next can be passed.
            if (reading := self.readings.after(instant + DAY)) is None:
                break
            instant = max(instant + 2 * DAY, reading - DAY)
        return None

    def count(self, after: int, until: int) -> int:
        spans = self.clock.steady_spans(after, until)
        return sum(self.readings.count(low + offset, high + offset) for low, high, offset in spans)
