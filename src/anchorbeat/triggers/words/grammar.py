"""The grammar of phrases. A phrase is some clauses in any order, and each kind comes once.

period    10 minutes | other week | daily | 3rd day
weekdays  mon-fri | tuesday and thursday | except weekends
dates     15th | 1st and 3rd monday of the month | last weekday of the quarter | 25 december
months    in january to march
times     at 9am and 17:30
window    from 10:00 to 14:00 | between 9am and 5pm
offsets   at :15 and :45 | 10 minutes past the hour
count     3 times
"""

import re
from collections.abc import Callable

from anchorbeat.errors import InvalidSchedule
from anchorbeat.triggers.intervals.durations import read_length
from anchorbeat.triggers.words.clauses import Clauses
from anchorbeat.triggers.words.day_grammar import (
    ANY_DAY,
    PLACE,
    read_dates,
    read_months,
    read_weekdays,
)
from anchorbeat.triggers.words.tokens import (
    AND,
    DAY_NAME,
    MONTH_NAME,
    TO,
    UNIT,
    Tokens,
)

_FULL_TIME = r"(?:\d\d?(?:[:.]\d\d){0,2} [ap]m|\d\d?(?::\d\d){1,2})"
# A number is a time only where a word such as "at" says so, and nothing after it says otherwise.
_TIME = (
    rf"(?:{_FULL_TIME}|\d\d?\.\d\d|\d\d? h(?: \d\d)?|\d{{4}}"
    rf"|\d\d?(?! (?:{UNIT}|{MONTH_NAME}|of|times|past|[ap]m) ))"
)
_TERM = rf"[\d.]+ (?:- )?{UNIT}"
_CHOICES = {
    "bi (?:- )?weekly|biweekly": "write '2 weeks', or two days such as 'monday and thursday'",
    "(?:bi|semi) (?:- )?monthly|(?:bi|semi)monthly": "write '2 months' or '1st and 15th'",
    "bi (?:- )?annually|biannual(?:ly)?": "write '6 months' or '2 years'",
    "(?:during )?(?:business|office|working) hours": "write 'from 9am to 5pm on weekdays'",
}


def read_clauses(text: str) -> Clauses:
    tokens, said = Tokens(text), Clauses()
    tokens.take("(?:runs?|repeats?)")
    while tokens.rest:
        if not any(clause(tokens, said) for clause in _CLAUSES):
            raise tokens.not_understood()
    if said == Clauses(count=said.count, skips_first=said.skips_first):
        raise tokens.not_understood()
    return said


def _ambiguous(tokens: Tokens, said: Clauses) -> bool:
    for pattern, choices in _CHOICES.items():
        if match := tokens.peek(pattern):
            raise InvalidSchedule(f"{match[0].strip()!r} has more than one meaning: {choices}")
    return False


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
    )
    match = match or tokens.take(f"(?:(?:starting|beginning)(?: ,)?(?: at| from)?|from) ({_TIME})")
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
    match = tokens.take(f"next(?= {ANY_DAY} )|skipping the 1st (day|month)")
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
    return bool(tokens.take(f",|and|every|on|the|of|only|at(?= (?:the )?{PLACE} )"))


# Where two could start at the same word, the more specific is first.
_CLAUSES: tuple[Callable[[Tokens, Clauses], bool], ...] = (
    *(_ambiguous, _offsets, _window, _times, _part_of_day, _count, _next),
    *(read_dates, read_months, _period, read_weekdays, _filler),
)
