"""The two ways in which times on a wall clock become instants. They differ at clock changes."""

from dataclasses import dataclass

from anchorbeat.triggers.base import Series
from anchorbeat.triggers.calendar.days import YEARS_SEARCHED
from anchorbeat.triggers.clocks.wall_clock import WallClock
from anchorbeat.triggers.instants import DAY

# Each try after the first is at a time that the clocks skip, which they do about once a year.
_MOST_TRIES = 2 * YEARS_SEARCHED


@dataclass(frozen=True, slots=True)
class FixedTimes(Series):
    """Each time runs once: at the end of a gap that skips it, or the first time it is shown."""

    readings: Series
    clock: WallClock

    def after(self, instant: int) -> int | None:
        reading = self.readings.after(self.clock.highest_reading(instant))
        return None if reading is None else self.clock.first_reaches(reading)

    def before(self, instant: int) -> int | None:
        reading = self.readings.before(self.clock.highest_reading(instant - 1) + 1)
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


@dataclass(frozen=True, slots=True)
class RealTime(Series):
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

    def before(self, instant: int) -> int | None:
        for _ in range(_MOST_TRIES):
            spans = list(self.clock.steady_spans(instant - 2 * DAY - 1, instant - 1))
            for after, until, offset in reversed(spans):
                reading = self.readings.before(until + offset + 1)
                if reading is not None and reading - offset > after:
                    return reading - offset
            if (reading := self.readings.before(instant - DAY)) is None:
                break
            instant = min(instant - 2 * DAY, reading + DAY)
        return None

    def count(self, after: int, until: int) -> int:
        spans = self.clock.steady_spans(after, until)
        return sum(self.readings.count(low + offset, high + offset) for low, high, offset in spans)
