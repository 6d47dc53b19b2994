"""Schedules in plain words, such as "last weekday of the month at 9am".

`phrase_tokens` gives each word one spelling, and `phrase_grammar` sorts the words into clauses.
This module turns the clauses into the interval or calendar rule that they mean.

A phrase is stored as its text, so one that is accepted must keep its meaning in every release.
"""

import re
from dataclasses import replace
from datetime import date
from functools import lru_cache

from anchorbeat.errors import InvalidSchedule
from anchorbeat.triggers import describe
from anchorbeat.triggers.datetimes import DEFAULT_ANCHOR, portable
from anchorbeat.triggers.instants import DAY, HOUR, MINUTE, SECOND, to_local, to_reading
from anchorbeat.triggers.intervals import Interval, Length
from anchorbeat.triggers.phrase_grammar import ALL_DAYS, Clauses, read_clauses
from anchorbeat.triggers.rrule import CalendarRule, ListedTimes, Parts
from anchorbeat.triggers.rrule_syntax import MOST_COUNTED

_SHORTEST_MONTH = 28
_ONE_DAY = Length(0, DAY, on_calendar=True)

_HALVES = {"morning": "am", "afternoon": "pm", "evening": "pm"}
_ONE_HOUR = Length(0, HOUR, on_calendar=False)


def read_phrase(value: str, start: date | None) -> Interval | CalendarRule:
    """Raise NotUnderstood for a text that is no phrase."""
    text = " ".join(value.split())
    said, times = _read(text)
    if length := _length_alone(said):
        return Interval(length)
    _check_frequency(said, times)
    if times and start and start.toordinal() == DEFAULT_ANCHOR.toordinal():
        raise InvalidSchedule("it has a time of day both in it and as start=: keep one")
    if said.period and _is_late_in_the_month(said, times, start):
        return Interval(said.period)
    if said.count is not None and not 1 <= said.count <= MOST_COUNTED:
        raise InvalidSchedule(f"it can run 1 to {MOST_COUNTED:,} times: for more, give an end")
    parts = _by_month(said) if said.picks else _by_period(said)
    text = text.lower().removeprefix("every ")
    return CalendarRule(text, replace(parts, count=said.count), said.skips_first, times)


@lru_cache(maxsize=4096)
def _read(text: str) -> tuple[Clauses, ListedTimes | None]:
    """Entries that differ only in their start or zone share this work, and their list of times."""
    said = read_clauses(text)
    # Beside anything else, "day" adds nothing.
    is_needed = said.months or said.offsets or said.frequency or said == Clauses(period=_ONE_DAY)
    if said.period == _ONE_DAY and not is_needed:
        said.period = None
    return said, None if _length_alone(said) else _times_of(said)


def _length_alone(said: Clauses) -> Length | None:
    length = said.step or said.period
    is_alone = replace(said, within="") in (Clauses(step=length), Clauses(period=length))
    return length if is_alone else None


def _check_frequency(said: Clauses, times: ListedTimes | None) -> None:
    days = len(said.weekdays) or len(said.picks) or 1
    runs = (len(times.times) if times else 1) * (1 if said.period == _ONE_DAY else days)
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
        and (not times or times.times == (to_reading(anchor) % DAY,))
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
    # "First day" to "fifth day" and "last day" could as well be BYMONTHDAY. But released versions
    # stored their fingerprints as BYSETPOS, and another form would look like an edit.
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


def _times_of(said: Clauses) -> ListedTimes | None:
    """Return the times of day that a phrase names, as a list or as steps through a window."""
    step = said.step or (_ONE_HOUR if said.offsets and not said.period else None)
    if len(said.window) == 1 and not (step or said.times):  # "Day starting at 9am".
        said = replace(said, times=said.window, window=[])
    if said.times and (step or said.window or said.offsets):
        raise InvalidSchedule(
            "it has both a time of day and a step: write 'day at 9:00', 'hour at :30' "
            "or 'hour from 9:00 to 17:00'"
        )
    if said.part_of_day and not (said.times or said.window):
        raise InvalidSchedule(f"a {said.part_of_day} is no one time: add one, such as 'at 21:00'")
    if step:
        return _steps(step, said)
    if said.window or said.offsets:
        raise InvalidSchedule("it does not say how often: start with a step, such as 'hour'")
    if not said.times:
        return None
    times = sorted(set(_read_times(said.times, said.part_of_day)))
    if said.part_of_day == "night" and said.weekdays and times[0] < 12 * HOUR:
        raise InvalidSchedule("a night spans two days: leave out 'night', and name the run's day")
    return ListedTimes(f"at {describe.listed([*map(_shown, times)])}", tuple(times))


def _steps(length: Length, said: Clauses) -> ListedTimes:
    step, words = length.microseconds, describe.period(str(length))
    if step % SECOND or step >= DAY:
        raise InvalidSchedule(f"{length} is no step within a day: use whole seconds, or days")
    if not said.window and DAY % step:
        raise InvalidSchedule(
            f"{length} does not divide a day: say where each day's steps start and end, "
            f"as in '{length} from 00:00 to 23:59'"
        )
    first, last = _window(said, length) if said.window else (0, DAY - 1)
    times = list(range(first, last + 1, step))
    if said.offsets:
        if (step % HOUR and step != MINUTE) or said.offsets[-1] > 59:
            raise InvalidSchedule("write ':00' to ':59', with whole hours or with 'minute'")
        unit = SECOND if step == MINUTE else MINUTE
        starts = range(first - first % (60 * unit), last + 1, step)
        times = [at for n in said.offsets for s in starts if first <= (at := s + n * unit) <= last]
        words += f" at {describe.listed([f':{n:02}' for n in said.offsets])}"
    if said.window:
        words += f" from {_shown(first)} to {_shown(last)}"
    # As in cron: hours that are named keep to the wall clock, and other steps to real time.
    in_real_time = step < HOUR or not said.window
    return ListedTimes(words, tuple(sorted({at % DAY for at in times})), in_real_time)


def _window(said: Clauses, step: Length) -> tuple[int, int]:
    first, *end = _read_times(said.window, said.part_of_day)
    if not end and (first >= step.microseconds or DAY % step.microseconds):
        raise InvalidSchedule(
            f"it could stop at midnight or go on: write '{step} from {_shown(first)} to 23:59', "
            f"or '{step} counted from {_shown(first)}'"
        )
    last = end[0] if end else DAY - 1 if said.offsets else first + DAY - step.microseconds
    if first < last or not end:
        return first, last
    if said.window[1] in ("24:00", "24") and not first:
        return 0, DAY - 1
    if first == last:
        raise InvalidSchedule("its window ends where it starts: widen it, or leave it out")
    if said.weekdays or said.picks or said.months or (said.period and said.period[:2] != (0, DAY)):
        raise InvalidSchedule(
            "its window passes midnight, so the later runs could belong to either day: "
            "end it at 23:59, and make another entry for the rest"
        )
    return first, last + DAY


def _read_times(texts: list[str], part_of_day: str) -> list[int]:
    """Read times that stand together, since each shows which clock the others are on."""
    fields = [[*map(int, re.findall(r"\d\d?", text)), 0, 0][:3] for text in texts]
    halves = [text[-2:] if text.endswith("m") else "" for text in texts]
    has_24 = any(hour > 12 for hour, _, _ in fields)
    times: list[int] = []
    for text, (hour, minute, second), half in zip(texts, fields, halves, strict=True):
        if not half and 1 <= hour <= 12:
            half = _HALVES.get(part_of_day, "")
            if part_of_day == "night" and 6 <= hour < 12 and text[0] != "0":
                half = "pm"
            is_bare = len(text) <= 2 or "." in text
            is_earlier = bool(times) and hour * HOUR < times[-1] - HOUR  # As in "9:00 to 5:00".
            is_open = is_bare or (hour < 8 and ("pm" in halves or is_earlier))
            if not half and text[0] != "0" and is_open and not has_24:
                raise InvalidSchedule(
                    f"{text!r} could be in either half of the day: write {text}am or {text}pm"
                )
        is_end_of_day = (hour, minute, second) == (24, 0, 0) and len(texts) == 2 and times
        is_wrong_half = (half == "am" and hour > 12) or (half == "pm" and not hour)
        if (hour > 23 and not is_end_of_day) or max(minute, second) > 59 or is_wrong_half:
            raise InvalidSchedule(f"{text!r} is not a time: use 00:00 to 23:59, or 1 to 12 with am")
        hour = hour % 12 + 12 * (half == "pm") if half else hour % 24
        times.append(hour * HOUR + minute * MINUTE + second * SECOND)
    return times


def _shown(time: int) -> str:
    return describe.time_of_day(to_local(time).time())
