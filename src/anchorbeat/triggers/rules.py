"""From what a user wrote, or what a store holds, to a checked rule, and from a rule back to text.

`every_rule`, `cron_rule` and `at_rule` are behind the decorators. `rule_from_json` reads stored
rules. `rule_from_text` and `rule_to_text` serve forms, pages and the command line.

A text may also hold a zone, bounds and exclusions, which `_split_keywords` takes off first.
"""

import re
from collections.abc import Callable, Collection, Iterable
from datetime import UTC, date, datetime
from functools import lru_cache
from typing import Any

from anchorbeat.errors import InvalidSchedule, shown
from anchorbeat.triggers import describe
from anchorbeat.triggers.base import Pattern, Rule
from anchorbeat.triggers.cron import Cron, looks_like_cron, read_cron
from anchorbeat.triggers.cron_syntax import from_systemd
from anchorbeat.triggers.custom import Foreign, OwnPattern
from anchorbeat.triggers.datetimes import (
    DEFAULT_ANCHOR,
    instant_of,
    is_endless,
    last_instant_of,
    own_zone,
    portable,
    portable_end,
    read_moment,
)
from anchorbeat.triggers.exclusions import read_exclusions
from anchorbeat.triggers.instants import to_instant
from anchorbeat.triggers.intervals import Interval, read_length
from anchorbeat.triggers.kinds import OneOff, Repeating
from anchorbeat.triggers.phrase_tokens import DAY_NAME, MONTH_NAME, NotUnderstood
from anchorbeat.triggers.phrases import read_phrase
from anchorbeat.triggers.rrule import CalendarRule
from anchorbeat.triggers.rrule_syntax import read_rrule
from anchorbeat.triggers.solar import read_solar
from anchorbeat.triggers.zones import looks_like_zone, zone_of

# To see whether a rule has any run, it is asked for one after its start. This stands in for a
# missing start, since this package never reads the clock.
_TRIED_FROM = to_instant(datetime(2026, 1, 1, tzinfo=UTC))

# Our errors advise calls such as cron('0 9 * * *'), and people paste those into forms.
_CALL = re.compile(r"(?i)(every|at|crontab|cron) ?\( ?(['\"]?)([^'\"]*)\2(?:, ?(second=.*))? ?\)")
_SOLAR = re.compile(r"""solar ?\( ?['"]?(\w+)['"]?, ?([^ ,]+), ?([^ ,]+) ?\)""")
_SECOND = re.compile(r"(?i),? second ?= ?['\"]?([^\s'\"]+)['\"]?$")
_FROM_TODAY = re.compile(r"(?i)(?:now|today|tonight|tomorrow|next|this|in \d+|in an?)\b")
_NEEDS_NO_EVERY = re.compile(r"(?:at|on|the|once|twice|runs?|\w+ly)\b|.*(?:every|each|FREQ=)")

_DAY = r"\d\d?(?:st|nd|rd|th)?"
# The start of a date that has a year.
_DATE = (
    rf"(?:{DAY_NAME},? )?(?:\d{{4}}[-/.][\dW]|\d{{8}}|\d\d?[-/.]\d\d?[-/.]\d{{4}}"
    rf"|(?:{_DAY}[- ](?:of )?{MONTH_NAME}|{MONTH_NAME}\.? {_DAY})[-.,]? ?\d{{4}})"
)

# A long number, with or without a unit, is a length and no date.
_ONE_OFF = re.compile(rf"(?i)(?![\d.]+ ?(?-i:[a-z]*)$)(?:once,? )?(?:at |on )?({_DATE}.*)")

_ASSIGNED_ZONE = re.compile(r"(?:^|,? )(?:CRON_)?TZ ?= ?[\"']?([^\s\"']+)[\"']?", re.IGNORECASE)
_WORD = re.compile(
    r"(?: ?, ?| )(?:in )?\(?([^\s,()]+?)(?: time)?\)?(?:\.?$|(?=[ ,]))", re.IGNORECASE
)
_OFFSET = re.compile(r"(?:\+|(?:UTC|GMT)[+-])[\d:]+", re.IGNORECASE)
# Each is only half of a zone's year, or belongs to several zones.
_VAGUE_ZONE = re.compile(
    r"[ECMP][SD]?T|A[ECW][SD]T|[BIJ]ST|[CEW]EST|Eastern|Central|Mountain|Pacific", re.IGNORECASE
)
_LONGEST_SEARCHED = 300
_LONGEST_RULE = 10_000
_BOUND = re.compile(
    rf"(?: ?, ?| )(?:(from|starting|until|ending|except)(?: on| at| from| the end of)? (?={_DATE})"
    r"|(counted) from )",
    re.IGNORECASE,
)
_KEYWORDS = {"until": "until", "ending": "until", "except": "exclude"}

# A dateutil `rrule` is not taken as an object. Without a dtstart it starts when it is made, and
# nothing shows whether it was given one.
_USE_INSTEAD = (
    "use seconds, a timedelta, a length such as '10 minutes' or 'PT1H', a phrase such as "
    "'monday at 9am' or 'last weekday of the month', an RFC 5545 rule as text, "
    "or an object with next_after"
)


def every_rule(value: object, **keywords: Any) -> Rule:
    """The keywords, here and for `cron_rule`, are `tz`, `start`, `until` and `exclude`."""
    if length := read_length(value):
        return _repeating(Interval(length), **keywords)
    if isinstance(value, str):
        return _from_text(value, keywords)
    if callable(getattr(value, "next_after", None)) and not isinstance(value, type):
        return _repeating(OwnPattern(Foreign(value)), **keywords)
    remedy = "to run once, write at(...)" if isinstance(value, date) else _USE_INSTEAD
    raise InvalidSchedule(f"{shown(value)} is not an interval: {remedy}")


def cron_rule(expression: object, *, second: Any = None, **keywords: Any) -> Rule:
    # Five fields or an alias alone are the usual case, and need no list of zones.
    if isinstance(expression, str) and (len(expression.split()) not in (1, 5) or "=" in expression):
        text, written = split_zone(expression)
        expression, keywords = text, _merged(expression, written, keywords)
    return _repeating(read_cron(expression, second), **keywords)


def crontab_rule(fields: Iterable[Collection[int]], *, tz: Any = None) -> Rule:
    """Return the rule for the five fields of a Celery `crontab`, in the order of cron's."""
    sized = zip(fields, (60, 24, 31, 12, 7), strict=True)
    return _crontab(" ".join(_field(frozenset(each), size) for each, size in sized), tz=tz)


def at_rule(moment: object, *, tz: Any = None) -> Rule:
    read = read_moment(moment, "at")
    zone = own_zone(read) if tz is None else zone_of(tz)
    return OneOff(portable(read, zone), zone)


def rule_from_json(data: object) -> Rule:
    if not isinstance(data, dict) or len(kinds := data.keys() & _KINDS) != 1:
        raise InvalidSchedule(
            f"{shown(data)} is not a trigger: write one such as "
            '{"every": "10 minutes"}, {"cron": "0 9 * * *"} or {"at": "2030-01-31"}'
        )
    [kind] = kinds
    _, known = _KINDS[kind]
    for key in data.keys() - known - kinds:
        keys = describe.listed(sorted(known), "or")
        raise InvalidSchedule(f"{shown(key)} does not go with {kind!r}: use {keys}")
    # Most repeating rules are shared by many entries, and hardly any one-off is.
    is_common = kind != "at" and all(type(value) is str for value in data.values())
    return (_built_once if is_common else _built)(kind, **data)


def _from_text(value: str, given: dict[str, Any]) -> Rule:
    text, written = _split_keywords(value)
    keywords = _merged(value, written, given)
    if length := read_length(text):
        return _repeating(Interval(length), **keywords)
    if len(text) > _LONGEST_RULE:
        raise InvalidSchedule(
            f"{shown(text)} is not an interval: use at most {_LONGEST_RULE:,} characters"
        )
    start = _start(keywords.get("start"))
    try:
        pattern, written = read_rrule(text) or (read_phrase(text, start), {})
    except NotUnderstood as error:
        remedy = _other_kind(text) or f"{error}; {_USE_INSTEAD}"
        raise InvalidSchedule(f"{shown(value)} is not an interval: {remedy}") from None
    except InvalidSchedule as error:
        raise InvalidSchedule(f"every({shown(text)}): {error}") from None
    return _repeating(pattern, **_merged(text, written, keywords))


def _start(start: object, *, time_alone: bool = True) -> date | None:
    return None if start is None else read_moment(start, "start", time_alone=time_alone)


def _built(kind: str, /, **data: Any) -> Rule:
    make, _ = _KINDS[kind]
    return make(data.pop(kind), **data)


_built_once = lru_cache(maxsize=4096)(_built)


@lru_cache(maxsize=4096)
def _field(numbers: frozenset[int], size: int) -> str:
    return "*" if len(numbers) == size else ",".join(describe.ranges(numbers, to="-")) or "none"


def _crontab(expression: object, **keywords: Any) -> Rule:
    return _repeating(read_cron(expression, is_celerys=True), **keywords)


def _solar(event: object, *, latitude: Any = None, longitude: Any = None, **keywords: Any) -> Rule:
    return _repeating(read_solar(event, latitude, longitude), **keywords)


def _repeating(
    pattern: Pattern,
    *,
    tz: Any = None,
    start: Any = None,
    until: Any = None,
    exclude: Any = None,
    exdates: Iterable[tuple[date, date]] = (),
) -> Rule:
    # A time alone sets where the runs are counted from, and a cron expression is not counted.
    start = _start(start, time_alone=not isinstance(pattern, Cron))
    # A time alone is on the default anchor's day, so a count would have run out long ago.
    has_date = start and start.toordinal() != DEFAULT_ANCHOR.toordinal()
    if isinstance(pattern, CalendarRule) and pattern.parts.count and not has_date:
        raise InvalidSchedule(
            f"{shown(pattern.text)} counts from a start: add DTSTART, or start= with a date"
        )
    zone = own_zone(start) if tz is None else zone_of(tz)
    rule = Repeating(
        pattern,
        zone,
        None if start is None else portable(start, zone),
        None
        if until is None or is_endless(until)
        else portable_end(read_moment(until, "until"), zone),
        None if exclude is None and not exdates else read_exclusions(exclude, exdates, zone),
    )
    if rule.until or rule.exclusions or isinstance(pattern, CalendarRule):
        _refuse_if_empty(rule)
    return rule


def _refuse_if_empty(rule: Repeating) -> None:
    # The app's zone is not known yet, so that of an aware `until` is the best stand-in.
    zone = rule.zone or own_zone(rule.until) or UTC
    first = _TRIED_FROM if rule.start is None else instant_of(rule.start, zone)
    if rule.start and rule.until and last_instant_of(rule.until, zone) < first:
        raise InvalidSchedule(f"until={rule.until} is before start={rule.start}: swap or move them")
    # Whether these have a run depends on the entry's name, or on code that may not be ready.
    if isinstance(rule.pattern, OwnPattern) or rule.depends_on_name:
        return
    trigger = rule.bind("", zone)
    if trigger.after(first - 1) is None and rule.start:
        raise InvalidSchedule(
            f"'{trigger.describe()}' would never run: widen start and until, or exclude less"
        )


def _other_kind(text: str) -> str | None:
    """Return advice for a text that was given to `every()`, but is meant for `at()` or `cron()`."""
    if _ONE_OFF.fullmatch(text):
        return f"to run once, write at({shown(text)})"
    return f"it looks like cron, so write cron({shown(text)})" if looks_like_cron(text) else None


# What makes each kind of rule, and the keys that go with it.
_KINDS: dict[str, tuple[Callable[..., Rule], set[str]]] = {
    "every": (every_rule, {"tz", "start", "until", "exclude"}),
    "cron": (cron_rule, {"tz", "start", "until", "exclude", "second"}),
    "crontab": (_crontab, {"tz", "start", "until"}),
    "solar": (_solar, {"latitude", "longitude", "tz", "start", "until"}),
    "at": (at_rule, {"tz"}),
}


def rule_from_text(text: str, **keywords: Any) -> Rule:
    """Read cron, words, an interval, an RFC 5545 rule, or one date and time.

    The keywords are `tz`, `start`, `until` and `exclude`, which the text may also hold.
    """
    if not isinstance(text, str) or not text.strip():
        raise InvalidSchedule(
            f"{shown(text)} is not a schedule: write one such as '10 minutes', "
            "'weekday at 9am', '0 9 * * *' or '2030-01-31 09:00'"
        )
    body, written = _split_keywords(text)
    return rule_from_json(_kind(body) | _merged(text, written, keywords))


def rule_to_text(rule: Rule) -> str:
    """Return a text that `rule_from_text` reads as an equal rule. Raise for a rule in code."""
    data = rule.to_json()
    if "every" in data:
        parts = ["every " * (not _NEEDS_NO_EVERY.match(data["every"])) + data["every"]]
    elif "solar" in data:
        parts = ["solar({solar}, {latitude}, {longitude})".format(**data)]
    elif "crontab" in data:
        parts = [f"crontab({data['crontab']})"]
    else:
        parts = [data.get("cron") or _moment(data["at"])]
    if "second" in data:
        parts.append(f"second={data['second']}")
    if "start" in data:
        day, _, time = (start := _moment(data["start"])).partition(" ")
        is_time_alone = "every" in data and day == str(DEFAULT_ANCHOR.date())
        parts.append(f"counted from {time}" if is_time_alone else f"from {start}")
    if "until" in data:
        parts.append(f"until {_moment(data['until'])}")
    if "exclude" in data:
        spans = ([each] if isinstance(each, str) else each for each in data["exclude"])
        parts.append(f"except {describe.listed([' to '.join(map(_moment, s)) for s in spans])}")
    if zone := data.get("tz"):
        parts.append(zone if "/" in zone or zone == "UTC" else f"TZ={zone}")
    return ", ".join(parts)


def _kind(text: str) -> dict[str, str]:
    if solar := _SOLAR.fullmatch(text):
        return {"solar": solar[1], "latitude": solar[2], "longitude": solar[3]}
    if (call := _CALL.fullmatch(text)) and call[1].lower() != "cron":
        return {call[1].lower(): call[3]}
    if call and call[2]:
        text = f"{call[3]} {call[4] or ''}".strip()
    text = text.strip("'\"`") if text[:1] == text[-1:] else text
    if systemd := from_systemd(text):
        return {"cron": systemd.expression, "second": systemd.second}
    text = re.sub("(?i)^OnCalendar ?= ?", "", text)
    if re.fullmatch(r"(?:19|20)\d\d[01]\d[0-3]\d", text):
        raise InvalidSchedule(
            f"{shown(text)} could be a date or a length: "
            f"write '{text[:4]}-{text[4:6]}-{text[6:]}' or '{text} seconds'"
        )
    if once := _ONE_OFF.fullmatch(text):
        return {"at": once[1]}
    if _FROM_TODAY.match(text):
        raise InvalidSchedule(
            f"{shown(text)} depends on when it is read: write a date such as '2030-01-31 09:00', "
            "or start with 'every' if it repeats"
        )
    if looks_like_cron(text):
        second = _SECOND.search(text)
        return {"cron": text[: second.start()], "second": second[1]} if second else {"cron": text}
    return {"every": text}


def _moment(iso: str) -> str:
    return re.sub(r"(T\d\d:\d\d):00(?!\.)", r"\1", iso).replace("T", " ")


def split_zone(text: str) -> tuple[str, dict[str, Any]]:
    """Return the text without its zone, and the zone as a keyword."""
    text = " ".join(text.split())
    if match := _ASSIGNED_ZONE.search(text):
        return (text[: match.start()] + text[match.end() :]).strip(), {"tz": match[1]}
    for match in reversed([*_WORD.finditer(text, max(len(text) - _LONGEST_SEARCHED, 0))]):
        if _VAGUE_ZONE.fullmatch(name := match[1]):
            raise InvalidSchedule(
                f"{shown(name)} could be several zones, or keep one offset all year: "
                "write a name such as 'America/New_York', or an offset such as 'UTC-05:00'"
            )
        # After "=" it is the zone of one date in an RFC 5545 rule.
        if (looks_like_zone(name) or _OFFSET.fullmatch(name)) and text[match.start() - 1] != "=":
            zone = re.sub(r"(?i)^(?:UTC|GMT)?([+-]\d\d):?(\d\d)$", r"\1:\2", name)
            return text[: match.start()] + text[match.end() :], {"tz": zone}
    return text, {}


def _split_keywords(text: str) -> tuple[str, dict[str, Any]]:
    """Also take off such as ", from 2030-01-01, until 2030-06-30, except 2030-05-01"."""
    text, keywords = split_zone(text)
    body, *pieces = _BOUND.split(text)
    for word, value in zip(pieces[::3], pieces[2::3], strict=True):
        keyword = _KEYWORDS.get((word or "").lower(), "start")
        found: dict[str, Any] = dict(zip((keyword, "until"), _span(value), strict=False))
        if keyword == "exclude":
            spans = map(_span, re.split(rf"(?i)(?:,? and |, ?)(?={_DATE})", value))
            found = {keyword: [(span[0], span[-1]) for span in spans]}
        keywords = _merged(text, keywords, found)
    return body, keywords


def _merged(text: str, written: dict[str, Any], given: dict[str, Any]) -> dict[str, Any]:
    """Return the keywords from two places, which must not disagree."""
    given = {key: value for key, value in given.items() if value is not None}
    for key in sorted(written.keys() & given.keys()):
        if key != "tz" or zone_of(written[key]) != zone_of(given[key]):
            raise InvalidSchedule(
                f"{shown(text)} has its own {key}, and {key}={shown(given[key])} too: keep one"
            )
    return written | given


def _span(text: str) -> list[str]:
    return re.split(r"(?i) (?:to|through) ", text.strip(" ,."), maxsplit=1)
