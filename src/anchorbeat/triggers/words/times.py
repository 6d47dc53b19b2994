"""The times of day that a phrase names, as a list or as steps through a window."""

import re
from dataclasses import replace

from anchorbeat.errors import InvalidSchedule
from anchorbeat.triggers import describe
from anchorbeat.triggers.calendar.days import ListedTimes
from anchorbeat.triggers.instants import DAY, HOUR, MINUTE, SECOND, to_local
from anchorbeat.triggers.intervals.durations import Length
from anchorbeat.triggers.words.clauses import Clauses

_HALVES = {"morning": "am", "afternoon": "pm", "evening": "pm"}
_ONE_HOUR = Length(0, HOUR, on_calendar=False)


def times_of(said: Clauses) -> ListedTimes | None:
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
    times = sorted(set(_read(said.times, said.part_of_day)))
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
    if not times:
        raise InvalidSchedule("no run falls in its window: widen it")
    # As in cron: hours that are named keep to the wall clock, and other steps to real time.
    in_real_time = step < HOUR or not said.window
    return ListedTimes(words, tuple(sorted({at % DAY for at in times})), in_real_time)


def _window(said: Clauses, step: Length) -> tuple[int, int]:
    first, *end = _read(said.window, said.part_of_day)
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


def _read(texts: list[str], part_of_day: str) -> list[int]:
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
