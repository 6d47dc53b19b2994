"""The text of RFC 5545 recurrence rules."""

import re
from contextlib import suppress
from datetime import date, datetime
from typing import Any

from anchorbeat.errors import InvalidSchedule, shown
from anchorbeat.triggers.datetimes import read_moment
from anchorbeat.triggers.rrule import FREQUENCIES, CalendarRule, Parts
from anchorbeat.triggers.zones import zone_of

DAY_CODES = ("MO", "TU", "WE", "TH", "FR", "SA", "SU")
MOST_COUNTED = 10_000

# Each part's lowest and highest number. Where negative ones count from the end, zero is invalid.
_LIMITS = {
    "INTERVAL": (1, 10_000),
    "COUNT": (1, MOST_COUNTED),
    "BYMONTH": (1, 12),
    "BYWEEKNO": (-53, 53),
    "BYYEARDAY": (-366, 366),
    "BYMONTHDAY": (-31, 31),
    "BYHOUR": (0, 23),
    "BYMINUTE": (0, 59),
    "BYSECOND": (0, 59),
    "BYSETPOS": (-366, 366),
}
# A line's name and parameters. Its value may have colons too.
_HEAD = re.compile(r'([\w-]+(?:;(?:"[^"]*"|[^:"])*)?):')
_BY_DAY = re.compile(rf"([+-]?(?:[1-4]?[1-9]|[1-5]0|5[1-3]))?({'|'.join(DAY_CODES)})")


def read_rrule(value: str) -> tuple[CalendarRule, dict[str, Any]] | None:
    """If a text is a rule, return it, and as keywords what DTSTART, UNTIL and EXDATE say."""
    if "FREQ" not in value.upper():
        return None
    rules, starts, excluded = [], [], []
    for line in re.sub(r"\s*([;,=:])\s*", r"\1", value).split():
        head = match[1] if (match := _HEAD.match(line)) else ""
        body = line.removeprefix(f"{head}:")
        name = head.partition(";")[0].upper()
        if name in ("", "RRULE"):
            rules.append(body.upper().strip(";"))
        elif name == "DTSTART":
            starts.append(_moment(name, head, body))
        elif name == "EXDATE":
            excluded += [_moment(name, head, item) for item in body.split(",")]
        else:
            raise InvalidSchedule(f"{shown(name)} is not supported: use DTSTART, RRULE and EXDATE")
    if len(rules) != 1 or len(starts) > 1:
        raise InvalidSchedule("write one RRULE and at most one DTSTART; stack decorators for more")
    items = rules[0].split(";")
    ends = [item for item in items if item.startswith("UNTIL=")][:1]
    text = ";".join(item for item in items if item not in ends)
    until = read_moment(ends[0].removeprefix("UNTIL="), "UNTIL") if ends else None
    spans = [(moment, moment) for moment in excluded]
    keywords = {"start": starts[0] if starts else None, "until": until, "exdates": spans}
    return CalendarRule(text, _parts(text)), {key: each for key, each in keywords.items() if each}


def _moment(name: str, head: str, text: str) -> date:
    moment = read_moment(text, name)
    zone = re.search(r';TZID="?([^;"]+)', head, re.IGNORECASE)
    if zone and isinstance(moment, datetime):
        return moment.replace(tzinfo=moment.tzinfo or zone_of(zone[1]))
    return moment


def _parts(text: str) -> Parts:
    values: dict[str, Any] = {}
    for item in text.split(";"):
        name, _, value = item.partition("=")
        if name.lower() in values:
            raise InvalidSchedule(f"{name} is given twice: keep one")
        values[name.lower()] = _value(name, value)
    if "freq" not in values:
        raise InvalidSchedule("FREQ is missing: start with one such as FREQ=WEEKLY")
    parts = Parts(**values)
    if parts.freq not in ("YEARLY", "MONTHLY") and (
        parts.bysetpos or any(n for _, n in parts.byday)
    ):
        raise InvalidSchedule("BYSETPOS and a numbered BYDAY need FREQ=MONTHLY or FREQ=YEARLY")
    if (parts.freq == "MONTHLY" or parts.bymonth) and any(abs(n) > 5 for _, n in parts.byday):
        raise InvalidSchedule("a weekday comes at most five times a month: number BYDAY up to 5")
    if parts.bysetpos and max(map(len, (parts.byhour, parts.byminute, parts.bysecond))) > 1:
        raise InvalidSchedule("BYSETPOS picks days here: give it a single time of day")
    if len({bool(n) for _, n in parts.byday}) > 1:  # dateutil would ask a day to match both.
        raise InvalidSchedule("BYDAY mixes numbered and plain days: write a rule for each kind")
    return parts


def _value(name: str, text: str) -> object:
    if name in ("FREQ", "WKST"):
        choices = tuple(FREQUENCIES) if name == "FREQ" else DAY_CODES
        if text in choices:
            return text if name == "FREQ" else choices.index(text)
        remedy = f"use one of {', '.join(choices)}"
    elif name == "BYDAY":
        matches = [_BY_DAY.fullmatch(item) for item in text.split(",")]
        if all(matches):
            return tuple(sorted({(DAY_CODES.index(m[2]), int(m[1] or 0)) for m in matches if m}))
        remedy = "use days such as MO,FR, or numbered ones such as 2TU or -1FR"
    elif name in _LIMITS:
        low, high = _LIMITS[name]
        with suppress(ValueError):
            numbers = sorted(set(map(int, text.split(","))))
            if all(low <= n <= high and (n or not low) for n in numbers):
                return tuple(numbers) if name.startswith("BY") else int(text)
        remedy = f"use whole numbers from {low} to {high}{', but not 0' * (low < 0)}"
    else:
        remedy = f"the parts are FREQ, UNTIL, WKST, BYDAY, {', '.join(_LIMITS)}"
    raise InvalidSchedule(f"{shown(f'{name}={text}')} is not valid: {remedy}")
