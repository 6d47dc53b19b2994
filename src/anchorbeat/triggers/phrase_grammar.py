"""The grammar of phrases. A phrase is some clauses in any order, and each kind comes once.

    period    10 minutes | other week | daily | 3rd day
    weekdays  mon-fri | tuesday and thursday | except weekends
    dates     15th | 1st and 3rd monday of the month | last weekday of the quarter | 25 december
    months    in january to march
    times     at 9am and 17:30
    window    from 10:00 to 14:00 | between 9am and 5pm
    offsets   at :15 and :45 | 10 minutes past the hour
    count     3 times

Each kind has a function here. It takes its clause off the front of the tokens, notes it in
`Clauses`, and returns whether it found one. `read_clauses` tries them in turn.
"""

import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

from anchorbeat.errors import InvalidSchedule
from anchorbeat.triggers.intervals import Length, read_length
from anchorbeat.triggers.phrase_tokens import (
    AND,
    DAY_NAME,
    DAYS,
    MONTH_NAME,
    MONTHS,
    ORDINAL,
    TO,
    UNIT,
    Tokens,
)

ALL_DAYS = frozenset(range(7))

_DAY_GROUPS = {"weekday": range(5), "weekend": range(5, 7)}
_ANY_DAY = f"(?:{DAY_NAME}|weekday|weekend)"
_PLACE = rf"(?:(?:{ORDINAL} (?:to |- to - |- )?)?last|{ORDINAL})"
# Later words that show that "3rd Friday" is counted in the month.
_MONTHLY = rf"{AND} (?:the )?{_PLACE}|.*\bmonth\w*"
_DAY_NUMBER = rf"\d\d?(?! (?:{UNIT}|times|[ap]m) )"

_FULL_TIME = r"(?:\d\d?(?:[:.]\d\d){0,2} [ap]m|\d\d?(?::\d\d){1,2})"
# A number is a time only where a word such as "at" says so, and nothing after it says otherwise.
_TIME = (
    rf"(?:{_FULL_TIME}|\d\d?\.\d\d|\d\d? h(?: \d\d)?|\d{{4}}"
    rf"|\d\d?(?! (?:{UNIT}|{MONTH_NAME}|of|times|past|[ap]m) ))"
)
_TERM = rf"[\d.]+ (?:- )?{UNIT}"
_AMBIGUOUS = {
    "bi (?:- )?weekly|biweekly": "write '2 weeks', or two days such as 'monday and thursday'",
    "(?:bi|semi) (?:- )?monthly|(?:bi|semi)monthly": "write '2 months' or '1st and 15th'",
    "bi (?:- )?annually|biannual(?:ly)?": "write '6 months' or '2 years'",
    "(?:during )?(?:business|office|working) hours": "write 'from 9am to 5pm on weekdays'",
}


class Pick(NamedTuple):
    """One day of a month: the nth of some weekdays, from the end if n is negative."""

    place: int
    among: frozenset[int]


@dataclass
class Clauses:
    """What a phrase says, before it is checked for sense."""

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


def _weekdays(tokens: Tokens, said: Clauses) -> bool:
    days = _days(tokens)
    if tokens.take(f"(?:, )?except(?: on)?(?= {_ANY_DAY} )"):
        if not (days := (days or ALL_DAYS) - _days(tokens)):
            raise InvalidSchedule("it leaves no day of the week: except fewer")
        # "Weekdays at 9am except Friday" narrows what was said before.
        said.weekdays, days = frozenset(), days & (said.weekdays or ALL_DAYS) or said.weekdays
    elif not days and tokens.take(f"if it (?:falls on|is)(?: a)?(?= {_ANY_DAY} )"):
        days, said.needs_both = _days(tokens), True
    elif days and tokens.peek(f"the {ORDINAL}"):  # "Friday the 13th".
        said.needs_both = True
    return bool(days) and said.fill("weekdays", days)


def _days(tokens: Tokens) -> frozenset[int]:
    tokens.take(f"from(?= {DAY_NAME} {TO} {DAY_NAME} )")
    items = tokens.take_list(
        f"({DAY_NAME})(?: {TO} ({DAY_NAME}))?|(weekday|weekend)(?: days?)?",
        separator=f"(?:(?:{AND}|or)(?: on| every)? )?",
    )
    return frozenset(
        day for item in items for day in _DAY_GROUPS.get(item[3]) or _range(item, DAYS)
    )


def _month_names(tokens: Tokens) -> frozenset[int]:
    items = tokens.take_list(f"({MONTH_NAME})(?: {TO} ({MONTH_NAME}))?", separator=f"{AND} ")
    return frozenset(month for item in items for month in _range(item, MONTHS))


def _range(item: re.Match[str], numbers: Mapping[str, int]) -> set[int]:
    """Return the numbers for a name, or for a range of names that may wrap around."""
    first, last, every = numbers[item[1]], numbers[item[2] or item[1]], set(numbers.values())
    return {n for n in every if (n - first) % len(every) <= (last - first) % len(every)}


def _months(tokens: Tokens, said: Clauses) -> bool:
    tokens.take(f"(?:in|during|from)(?= {MONTH_NAME} )")
    months = _month_names(tokens)
    return bool(months) and said.fill("months", months)


def _dates(tokens: Tokens, said: Clauses) -> bool:
    dates: set[tuple[Pick, int]] = set()
    while True:
        before = tokens.rest
        if dates and not tokens.take(f"{AND}(?: on)?"):
            break
        if not (more := _date(tokens, said, is_listed=bool(dates))):
            tokens.rest = before
            break
        dates |= more
    picks, months = {pick for pick, _ in dates}, {month for _, month in dates} - {0}
    if months and {(pick, month) for pick in picks for month in months} - dates:
        raise InvalidSchedule("its months have different days: make an entry for each")
    if months:
        said.fill("months", frozenset(months))
    return bool(picks) and said.fill("picks", frozenset(picks))


def _date(tokens: Tokens, said: Clauses, *, is_listed: bool) -> set[tuple[Pick, int]]:
    """Return some picks, each with its month or with 0."""
    months = _month_names(tokens)
    tokens.take("the")
    # A plain number is a day of the month only beside a word that makes it one.
    takes_numbers = (
        tokens.take(rf"days?(?= {_DAY_NUMBER} )")
        or tokens.peek(rf"\d\d?(?: (?:{AND}|{TO}) \d\d?)* (?:of|{MONTH_NAME})")
        or months
        or (said.period and said.period.months)
    )
    if not (places := _places(tokens, f"(?:{_PLACE}|{_DAY_NUMBER})" if takes_numbers else _PLACE)):
        return set()
    kind = tokens.rest
    among = [ALL_DAYS] if tokens.take("days?") else _kinds_of_day(tokens)
    kind = kind.removesuffix(tokens.rest).strip()
    if match := tokens.take("(?:of|in) (?:(the|every|next|a) )?(month|quarter|year)"):
        said.within = match[2]
        said.skips_first = "month" if match.groups() == ("next", "month") else said.skips_first
    elif not months and tokens.peek(f"(?:of |in )?(?:every )?{MONTH_NAME}"):
        tokens.take("(?:of|in)(?: every)?|every")
        months = _month_names(tokens)
    elif tokens.peek(f"of (?:the |every )?(?!month){UNIT}"):
        return set()  # Such as "10th of every hour", which is no day.
    elif kind and not (is_listed or months or said.period or said.within or tokens.peek(_MONTHLY)):
        if tokens.peek(UNIT) or (kind == "day" and len(places) == 1 and min(places) > 1):
            return set()  # "Every 3rd day" is a period.
        if len(places) == 1 and (place := min(places)) > 1:
            other = f", or write '{place} weeks on {kind}'" if kind in DAYS else ""
            raise InvalidSchedule(
                f"it could count in the month or from run to run: add 'of the month'{other}"
            )
    elif not kind and tokens.peek(rf"(?!\w+ly ){UNIT}"):
        return set()
    return {(Pick(n, days), month) for n in places for days in among for month in months or [0]}


def _places(tokens: Tokens, place: str) -> set[int]:
    places: set[int] = set()
    for item in tokens.take_list(f"(({place})(?: {TO} (?:the )?({place}))?)", f"{AND}(?: the)? "):
        first, last = _place(item[2]), _place(item[3] or item[2])
        if first > last or first * last <= 0 or max(-first, last) > 31:
            raise InvalidSchedule(f"{item[1]!r} is not in a month: use 1st to 31st")
        places.update(range(first, last + 1))
    return places


def _place(words: str) -> int:
    number = int(re.sub(r"\D", "", words) or 1)
    return -number if words.endswith("last") else number


def _kinds_of_day(tokens: Tokens) -> list[frozenset[int]]:
    """The first "Monday and Friday" is two days, and the first "Monday or Friday" is one."""
    if tokens.peek("weekend(?! day)"):
        raise InvalidSchedule("a weekend may span two months: name its Saturday or its Sunday")
    is_one = tokens.peek(f"weekday|weekend|{DAY_NAME} (?:, {DAY_NAME} )*(?:or|{TO})")
    days = _days(tokens)
    return [days] if is_one else [frozenset([day]) for day in days] or [ALL_DAYS]


def read_clauses(text: str) -> Clauses:
    tokens, said = Tokens(text), Clauses()
    tokens.take("(?:runs?|repeats?)")
    while tokens.rest:
        for pattern, choices in _AMBIGUOUS.items():
            if match := tokens.peek(pattern):
                raise InvalidSchedule(f"{match[0].strip()!r} has more than one meaning: {choices}")
        if not any(clause(tokens, said) for clause in _CLAUSES):
            raise tokens.not_understood()
    if said == Clauses(count=said.count, skips_first=said.skips_first):
        raise tokens.not_understood()
    return said


def _offsets(tokens: Tokens, said: Clauses) -> bool:
    numbers = rf"\d\d?(?: {AND} \d\d?)*"
    match = tokens.take(
        rf"(?:at )?:\d\d(?: {AND} :\d\d)*|at minutes? {numbers}"
        rf"|(?:at )?(?:{numbers}(?: minutes?| mins?)?|half|quarter) (?:past|after)(?! \d)"
    )
    if not match:
        return False
    words = match[0].replace("half", "30").replace("quarter", "15")
    return said.fill("offsets", sorted(set(map(int, re.findall(r"\d+", words)))))


def _window(tokens: Tokens, said: Clauses) -> bool:
    match = (
        tokens.take(f"between ({_TIME}) (?:and|{TO}) ({_TIME})")
        or tokens.take(f"from ({_TIME}) {TO} ({_TIME})")
        or tokens.take(rf"({_FULL_TIME}|\d\d?) {TO} ({_FULL_TIME})")
        or tokens.take(f"(?:(?:starting|beginning)(?: ,)?(?: at| from)?|from) ({_TIME})")
    )
    return bool(match and said.fill("window", list(match.groups())))


def _times(tokens: Tokens, said: Clauses) -> bool:
    times = []
    match = tokens.take(f"at ({_TIME})") or tokens.take(f"({_FULL_TIME})")
    while match:
        times.append(match[1])
        match = tokens.take(f"{AND} (?:at )?({_TIME})") or tokens.take(f"({_FULL_TIME})")
    return bool(times) and said.fill("times", times)


def _part_of_day(tokens: Tokens, said: Clauses) -> bool:
    match = tokens.take("(?:in the |at )?(morning|afternoon|evening|night)s?")
    return bool(match and said.fill("part_of_day", match[1]))


def _count(tokens: Tokens, said: Clauses) -> bool:
    if tokens.take(rf"once(?= (?:an?|every|{UNIT}) )"):
        return True
    if not (match := tokens.take(r"(?:for )?(\d+) (?:times?|x)|twice")):
        return False
    is_frequency = tokens.peek(f"(?:an? |every )?{UNIT}")
    return said.fill("frequency" if is_frequency else "count", int(match[1] or 2))


def _next(tokens: Tokens, said: Clauses) -> bool:
    match = tokens.take(f"next(?= {_ANY_DAY} )|skipping the 1st (day|month)")
    return bool(match and said.fill("skips_first", match[1] or "day"))


def _period(tokens: Tokens, said: Clauses) -> bool:
    if match := tokens.take(
        rf"([12])(?= (?:{DAY_NAME}|weekend) )|1(?= weekday )"
    ):  # "Other Friday".
        return match[1] != "2" or said.fill("period", read_length("2 weeks"))
    if match := tokens.take(rf"(?!1st)(\d+)(?:st|nd|rd|th) ({UNIT})(?! (?:of|in) )"):
        words = f"{match[1]} {match[2]}"
    elif match := tokens.take(rf"{_TERM}(?: (?:and )?{_TERM})*|(?:an? )?(?=\w\w\w){UNIT}"):
        words = re.sub("^an? |- ", "", match[0])
    else:
        return False
    # A capital M may be months, which the reader of lengths knows how to settle.
    length = read_length(words.upper() if re.search(r"\d ?M\b", tokens.text) else words)
    if length is None:
        tokens.rest = match[0] + tokens.rest
        return False
    if words.strip() in ("quarter", "quarterly"):
        said.within = said.within or "quarter"
    return said.fill("period" if length.on_calendar else "step", length)


def _filler(tokens: Tokens, said: Clauses) -> bool:
    return bool(tokens.take(f",|and|every|on|the|of|only|at(?= (?:the )?{_PLACE} )"))


# Where two could start at the same word, the more specific is first.
_CLAUSES: tuple[Callable[[Tokens, Clauses], bool], ...] = (
    *(_offsets, _window, _times, _part_of_day, _count, _next),
    *(_dates, _months, _period, _weekdays, _filler),
)
