"""What a phrase says, before it is checked for sense."""

from dataclasses import dataclass, field
from typing import NamedTuple

from anchorbeat.errors import InvalidSchedule
from anchorbeat.triggers.intervals.durations import Length

ALL_DAYS = frozenset(range(7))


class Pick(NamedTuple):
    """One day of a month: the nth of some weekdays, from the end if n is negative."""

    place: int
    among: frozenset[int]


@dataclass
class Clauses:
    # A period of less than a day is a step.
    step: Length | None = None
    period: Length | None = None
    weekdays: frozenset[int] = frozenset()
    picks: frozenset[Pick] = frozenset()
    # What the picks are counted in, if that is said: "month", "quarter" or "year".
    within: str = ""
    # Whether the picks only count when they fall on the weekdays.
    needs_both: bool = False
    months: frozenset[int] = frozenset()
    times: list[str] = field(default_factory=list)
    window: list[str] = field(default_factory=list)
    offsets: list[int] = field(default_factory=list)
    part_of_day: str = ""
    count: int | None = None
    # The 2 of "twice a day".
    frequency: int | None = None
    skips_first: str | None = None

    def fill(self, kind: str, value: object) -> bool:
        # "Monday at 9am and Friday at 5pm" must not turn into both times on both days.
        if getattr(self, kind) not in (value, getattr(Clauses(), kind)):
            raise InvalidSchedule(
                "it has two schedules in it: list the days together and the times together, "
                "or make an entry for each"
            )
        setattr(self, kind, value)
        return True
