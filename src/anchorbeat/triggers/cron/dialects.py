"""What the schedules of Quartz, Spring, AWS and systemd are as five cron fields."""

import re
from collections.abc import Iterator
from typing import NamedTuple

from anchorbeat.triggers import describe

# A number in the weekday field, unless it is a step or says which one of the month.
_WEEKDAY_NUMBER = re.compile(r"(?<![/#\d])\d+")
_YEARS = re.compile(r"(\d{4})(?:-(\d{4}))?")
_SYSTEMD = re.compile(
    r"(?:ONCALENDAR ?= ?)?(?:(?P<weekday>[A-Z][A-Z,.-]+) )?"
    r"(?:(?:\*-)?(?P<month>[\d*,./]+)(?P<direction>[-~])(?P<day>[\d*,./]+)(?: |$))?"
    r"(?:(?P<hour>[\d*,./]+):(?P<minute>[\d*,./]+)(?::(?P<second>[\d*,./]+))?)?"
)


class Equivalent(NamedTuple):
    tool: str
    expression: str
    second: str
    bounds: str

    def __str__(self) -> str:
        second = f", second={self.second!r}" * (self.second != "0")
        return f"cron({self.expression!r}{second}{self.bounds})"


def equivalents(fields: list[str]) -> Iterator[Equivalent]:
    """Quartz and AWS need a ? for one of the day fields, and its place tells them apart."""
    if len(fields) == 6 and "?" in (fields[2], fields[4]):
        yield from _translated("AWS", ["0", *fields], sunday=1)
    elif len(fields) in (6, 7):
        if "?" in (fields[3], fields[5]):
            yield from _translated("Quartz", fields, sunday=1)
        # Spring wants both day fields to match, which five fields cannot always say.
        if len(fields) == 6 and {fields[3], fields[5]} & {"*", "?"}:
            yield from _translated("Spring", fields, sunday=0)


def from_systemd(text: str) -> Equivalent | None:
    """Return the equivalent of a calendar event, unless it has a year or could be plain words."""
    text = " ".join(text.upper().split())
    match = _SYSTEMD.fullmatch(text)
    if not match or not re.search(r"\*|\d(/|\.\.)\d+:|:\d+/", text):
        return None
    field = {name: value.replace("..", "-") for name, value in match.groupdict("").items()}
    day, weekday = field["day"] or "*", field["weekday"] or "*"
    if field["direction"] == "~":
        if not day.isdecimal():
            return None
        day = f"L-{int(day) - 1}"
    if "*" not in (day, weekday):
        # systemd wants both to match. Cron can say that of a weekday in one week of the month.
        weeks = {f"{7 * n - 6}-{7 * n}": n for n in range(1, 5)}
        if not (week := weeks.get(re.sub(r"\b0", "", day))) or not weekday.isalpha():
            return None
        day, weekday = "*", f"{weekday}#{week}"
    fields = field["minute"] or "0", field["hour"] or "0", day, field["month"] or "*", weekday
    return Equivalent("systemd", " ".join(fields), field["second"].replace("00", "0") or "0", "")


def _translated(tool: str, fields: list[str], sunday: int) -> Iterator[Equivalent]:
    second, minute, hour, day, month, weekday, year = [*fields, "*"][:7]
    names = {str(n): describe.WEEKDAYS[n - sunday][:3].upper() for n in range(sunday, 8)}
    years = _YEARS.fullmatch(year)
    if (year != "*" and not years) or set(_WEEKDAY_NUMBER.findall(weekday)) - names.keys():
        return
    if tool == "Spring" and "/" in weekday:  # Its steps count from Monday.
        return
    weekday = _WEEKDAY_NUMBER.sub(lambda number: names[number[0]], weekday)
    days = [day, month, "SAT" if weekday == "L" and sunday else weekday]
    expression = " ".join([minute, hour, *("*" if each == "?" else each for each in days)])
    bounds = f", start='{years[1]}-01-01', until='{years[2] or years[1]}-12-31'" if years else ""
    yield Equivalent(tool, expression, second, bounds)
