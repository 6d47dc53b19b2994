"""The clauses of a phrase that choose days."""

import re
from collections.abc import Mapping

from anchorbeat.errors import InvalidSchedule
from anchorbeat.triggers.words.clauses import ALL_DAYS, Clauses, Pick
from anchorbeat.triggers.words.tokens import (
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

_DAY_GROUPS = {"weekday": range(5), "weekend": range(5, 7)}
ANY_DAY = f"(?:{DAY_NAME}|weekday|weekend)"
PLACE = rf"(?:(?:{ORDINAL} (?:to |- to - |- )?)?last|{ORDINAL})"
# Later words that show that "3rd Friday" is counted in the month.
_MONTHLY = rf"{AND} (?:the )?{PLACE}|.*\bmonth\w*"
_DAY_NUMBER = rf"\d\d?(?! (?:{UNIT}|times|[ap]m) )"


def read_weekdays(tokens: Tokens, said: Clauses) -> bool:
    days = _days(tokens)
    if tokens.take(f"(?:, )?except(?: on)?(?= {ANY_DAY} )"):
        if not (days := (days or ALL_DAYS) - _days(tokens)):
            raise InvalidSchedule("it leaves no day of the week: except fewer")
        # "Weekdays at 9am except Friday" narrows what was said before.
        said.weekdays, days = frozenset(), days & (said.weekdays or ALL_DAYS) or said.weekdays
    elif not days and tokens.take(f"if it (?:falls on|is)(?: a)?(?= {ANY_DAY} )"):
        days, said.needs_both = _days(tokens), True
    elif days and tokens.peek(f"the {ORDINAL}"):  # "Friday the 13th".
        said.needs_both = True
    return bool(days) and said.fill("weekdays", days)


def _days(tokens: Tokens) -> frozenset[int]:
    days: set[int] = set()
    tokens.take(f"from(?= {DAY_NAME} {TO} {DAY_NAME} )")
    while True:
        if match := tokens.take("(weekday|weekend)(?: days?)?"):
            days.update(_DAY_GROUPS[match[1]])
        else:
            days |= _range(tokens, DAY_NAME, DAYS)
        if not days or not (
            tokens.peek(ANY_DAY) or tokens.take(f"(?:{AND}|or)(?: on| every)?(?= {ANY_DAY} )")
        ):
            return frozenset(days)


def _range(tokens: Tokens, name: str, numbers: Mapping[str, int]) -> set[int]:
    """Read a name, or a range of names that may wrap around."""
    if not (match := tokens.take(f"({name})(?: {TO} ({name}))?")):
        return set()
    first, last, every = numbers[match[1]], numbers[match[2] or match[1]], set(numbers.values())
    return {n for n in every if (n - first) % len(every) <= (last - first) % len(every)}


def _month_names(tokens: Tokens) -> frozenset[int]:
    months = _range(tokens, MONTH_NAME, MONTHS)
    while months and tokens.take(f"{AND}(?= {MONTH_NAME} )"):
        months |= _range(tokens, MONTH_NAME, MONTHS)
    return frozenset(months)


def read_months(tokens: Tokens, said: Clauses) -> bool:
    tokens.take(f"(?:in|during|from)(?= {MONTH_NAME} )")
    months = _month_names(tokens)
    return bool(months) and said.fill("months", months)


def read_dates(tokens: Tokens, said: Clauses) -> bool:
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
    if not (places := _places(tokens, f"(?:{PLACE}|{_DAY_NUMBER})" if takes_numbers else PLACE)):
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
    while match := tokens.take(f"({place})(?: {TO} (?:the )?({place}))?"):
        first, last = _place(match[1]), _place(match[2] or match[1])
        if first > last or first * last <= 0 or max(-first, last) > 31:
            raise InvalidSchedule(f"{match[0].strip()!r} is not in a month: use 1st to 31st")
        places.update(range(first, last + 1))
        if not tokens.take(f"{AND}(?: the)?(?= {place} )"):
            break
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
