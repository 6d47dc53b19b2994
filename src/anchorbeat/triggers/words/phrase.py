"""From the clauses of a phrase to the interval or calendar rule that they mean.

A phrase is stored as its text, so one that is accepted must keep its rule in every release.
"""

from dataclasses import replace
from datetime import date
from functools import lru_cache

from anchorbeat.errors import InvalidSchedule
from anchorbeat.triggers import describe
from anchorbeat.triggers.calendar.days import ListedTimes
from anchorbeat.triggers.calendar.syntax import MOST_COUNTED, Parts, Written
from anchorbeat.triggers.clocks.datetimes import DEFAULT_ANCHOR, portable
from anchorbeat.triggers.instants import DAY, to_reading
from anchorbeat.triggers.intervals.durations import Length
from anchorbeat.triggers.words.clauses import ALL_DAYS, Clauses
from anchorbeat.triggers.words.grammar import read_clauses
from anchorbeat.triggers.words.times import times_of
from anchorbeat.triggers.words.tokens import NotUnderstood

_LONGEST_PHRASE = 1000
_SHORTEST_MONTH = 28
_ONE_DAY = Length(0, DAY, on_calendar=True)


def read_phrase(value: str, start: date | None) -> Length | Written:
    """Raise NotUnderstood for a text that is no phrase."""
    text = " ".join(value.split())
    if len(text) > _LONGEST_PHRASE:
        raise NotUnderstood("it is too long")
    said, times = _read(text)
    if length := _length_alone(said):
        return length
    _check_frequency(said, times)
    if times and start and start.toordinal() == DEFAULT_ANCHOR.toordinal():
        raise InvalidSchedule("it has a time of day both in it and as start=: keep one")
    if said.period and _is_late_in_the_month(said, times, start):
        return said.period
    if said.count is not None and not 1 <= said.count <= MOST_COUNTED:
        raise InvalidSchedule(f"it can run 1 to {MOST_COUNTED:,} times: for more, give an end")
    parts = _by_month(said) if said.picks else _by_period(said)
    text = text.lower().removeprefix("every ")
    return Written(
        text, replace(parts, count=said.count), skips_first=said.skips_first, times=times
    )


@lru_cache(maxsize=4096)
def _read(text: str) -> tuple[Clauses, ListedTimes | None]:
    """Entries that differ only in their start or zone share this work, and their list of times."""
    said = read_clauses(text)
    # Beside anything else, "day" adds nothing.
    is_needed = said.months or said.offsets or said.frequency or said == Clauses(period=_ONE_DAY)
    if said.period == _ONE_DAY and not is_needed:
        said.period = None
    return said, None if _length_alone(said) else times_of(said)


def _length_alone(said: Clauses) -> Length | None:
    length = said.step or said.period
    is_alone = replace(said, within="") in (Clauses(step=length), Clauses(period=length))
    return length if is_alone else None


def _check_frequency(said: Clauses, times: ListedTimes | None) -> None:
    days = len(said.weekdays) or len(said.picks) or 1
    runs = len(times or [0]) * (1 if said.period == _ONE_DAY else days)
    if said.frequency not in (None, len(said.offsets) or runs):
        raise InvalidSchedule(
            f"it does not say which {said.frequency} times: name them, as in "
            "'day at 9am and 5pm' or 'monday and thursday', or write a length such as '12 hours'"
        )


def _is_late_in_the_month(said: Clauses, times: ListedTimes | None, start: date | None) -> bool:
    """In a month that is too short, an interval takes the last day and a calendar rule has no run.

    "Month on the 31st" could be either, unless it only repeats what `start` says of an interval.
    """
    anchor = portable(start or DEFAULT_ANCHOR, None).replace(tzinfo=None)
    days = {pick.place for pick in said.picks if pick.among == ALL_DAYS}
    days = days if said.picks else {anchor.day}
    is_by_months = said.period and said.period.months and not (said.picks and said.within)
    if not is_by_months or max(days, default=0) <= _SHORTEST_MONTH:
        return False
    is_plain = len(said.picks) <= 1 and not (said.weekdays or said.count or said.step)
    is_yearly = said.period is not None and said.period.months % 12 == 0
    if (
        is_plain
        and days == {anchor.day}
        and (not said.months or (is_yearly and said.months == {anchor.month}))
        and (not times or list(times) == [to_reading(anchor) % DAY])
    ):
        return True
    if said.months or (is_yearly and not said.picks and anchor.month != 2):
        return False
    day = describe.ordinal(max(days))
    raise InvalidSchedule(
        f"some months have no {day}: write '{day} of the month' to pass them over, or "
        f"'last day of the month', or 'month' with a start on a {day} to use their last day"
    )


def _frequency(period: Length) -> tuple[str, int]:
    months, days = period.months, period.microseconds // DAY
    if period.microseconds % DAY or (months and days):
        raise InvalidSchedule(f"{period} goes with no day or time: give its first run as start=")
    if months:
        return ("MONTHLY", months) if months % 12 else ("YEARLY", months // 12)
    return ("DAILY", days) if days % 7 else ("WEEKLY", days // 7)


def _by_period(said: Clauses) -> Parts:
    if said.months and not (said.period or said.weekdays or said.step):
        raise InvalidSchedule("it names a month and no day: write '1 january' or 'day in january'")
    freq, interval = _frequency(said.period or _ONE_DAY)
    if said.weekdays and freq in ("MONTHLY", "YEARLY"):
        raise InvalidSchedule("it does not say which week: write 'first monday of the month'")
    if said.weekdays and interval == 1:
        freq = "WEEKLY"
    return Parts(freq, interval, bymonth=tuple(sorted(said.months)), byday=_plain(said.weekdays))


def _by_month(said: Clauses) -> Parts:
    places = tuple(sorted({pick.place for pick in said.picks}))
    kinds = {pick.among for pick in said.picks}
    parts = _months(said, places)
    if said.weekdays and not (said.needs_both and kinds == {ALL_DAYS}):
        raise InvalidSchedule(
            "it could mean both kinds of day or either: write '13th if it falls on friday', "
            "or make an entry for each"
        )
    if any(abs(place) > 5 * len(among) for place, among in said.picks):
        raise InvalidSchedule("a weekday comes at most five times a month: use 1st to 5th, or last")
    # Stored fingerprints have "first day" to "fifth day" and "last day" as positions.
    is_position = len(places) == 1 and -1 <= places[0] <= 5 and not said.weekdays
    is_monthly = parts.freq == "MONTHLY"
    if kinds == {ALL_DAYS} and not (is_position and is_monthly):
        return replace(parts, bymonthday=places, byday=_plain(said.weekdays))
    if len(kinds) == 1 and is_monthly:
        return replace(parts, byday=_plain(*kinds), bysetpos=places)
    if any(len(among) > 1 for among in kinds):
        raise InvalidSchedule("its kinds of day do not go together: make an entry for each")
    return replace(parts, byday=tuple(sorted((min(among), n) for n, among in said.picks)))


def _months(said: Clauses, places: tuple[int, ...]) -> Parts:
    """Return a rule for the months in which days are picked."""
    freq, interval = _frequency(said.period) if said.period else ("MONTHLY", 1)
    if freq not in ("MONTHLY", "YEARLY"):
        raise InvalidSchedule(f"{said.period} goes with no day of the month: leave one of them out")
    months = tuple(sorted(said.months))
    size = 12 if freq == "YEARLY" else {"quarter": 3, "year": 12}.get(said.within, 1)
    if size > 1 and not months:
        # Every month has four of each weekday, so these are all in the first month or the last.
        if places[0] * places[-1] < 0 or any(abs(n) > 4 * len(days) for n, days in said.picks):
            raise InvalidSchedule("its days are in different months: name the months")
        months = tuple(range(1 if places[0] > 0 else size, 13, size))
        interval = 1 if (freq, interval) == ("MONTHLY", size) else interval
    return Parts(freq if interval > 1 else "MONTHLY", interval, bymonth=months)


def _plain(weekdays: frozenset[int]) -> tuple[tuple[int, int], ...]:
    return tuple((weekday, 0) for weekday in sorted(weekdays))
