"""From what a user wrote, or what a store holds, to a checked rule."""

from collections.abc import Callable, Collection, Iterable
from contextlib import suppress
from datetime import UTC, date, datetime, tzinfo
from functools import lru_cache
from typing import Any

from dateutil.rrule import rrulebase

from anchorbeat.errors import InvalidSchedule, shown
from anchorbeat.triggers import describe
from anchorbeat.triggers.base import Pattern, Rule, Trigger
from anchorbeat.triggers.calendar.rule import CalendarRule
from anchorbeat.triggers.calendar.syntax import Written, read_rrule
from anchorbeat.triggers.clocks.datetimes import (
    DEFAULT_ANCHOR,
    instant_of,
    is_endless,
    last_instant_of,
    own_zone,
    portable,
    portable_end,
    read_moment,
)
from anchorbeat.triggers.clocks.zones import zone_of
from anchorbeat.triggers.cron.dialects import from_systemd
from anchorbeat.triggers.cron.expression import looks_like_cron, read_cron
from anchorbeat.triggers.custom import Foreign, OwnPattern
from anchorbeat.triggers.exclusions import read_exclusions
from anchorbeat.triggers.instants import to_instant
from anchorbeat.triggers.intervals.durations import Length, read_length
from anchorbeat.triggers.intervals.interval import Interval
from anchorbeat.triggers.keywords import merged, split_keywords, split_zone
from anchorbeat.triggers.once import OneOff
from anchorbeat.triggers.repeating import Repeating
from anchorbeat.triggers.words.phrase import read_phrase
from anchorbeat.triggers.words.tokens import NotUnderstood

# A rule with no start is tried from here, since a trigger may not look at the clock.
_TRIED_FROM = to_instant(datetime(2026, 1, 1, tzinfo=UTC))


def every_rule(
    value: object, *, tz: Any = None, start: Any = None, until: Any = None, exclude: Any = None
) -> Rule:
    length = read_length(value)
    if isinstance(value, str) and not length:
        return _from_text(value, {"tz": tz, "start": start, "until": until, "exclude": exclude})
    start = _start(start)
    if length:
        return _repeating(Interval(length), tz, start, until, exclude)
    if callable(getattr(value, "next_after", None)) and not isinstance(value, type):
        return _repeating(OwnPattern(Foreign(value)), tz, start, until, exclude)
    raise InvalidSchedule(f"{shown(value)} is not an interval: {_remedy(value)}")


def cron_rule(
    expression: object,
    *,
    second: Any = None,
    tz: Any = None,
    start: Any = None,
    until: Any = None,
    exclude: Any = None,
) -> Rule:
    start = None if start is None else read_moment(start, "start")
    # Five fields or an alias alone are the usual case, and need no list of zones.
    if isinstance(expression, str) and (len(expression.split()) not in (1, 5) or "=" in expression):
        text, written = split_zone(expression)
        expression, tz = text, merged(expression, written, {"tz": tz}).get("tz")
    try:
        pattern = read_cron(expression, second)
    except InvalidSchedule:
        if isinstance(expression, str) and _is_phrase(expression):
            raise InvalidSchedule(
                f"cron({shown(expression)}): it is in words: write every({shown(expression)})"
            ) from None
        raise
    return _repeating(pattern, tz, start, until, exclude)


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


def trigger_from_json(data: Any, name: str, zone: tzinfo) -> Trigger:
    """Entries that are due together mostly have the same few triggers, which are read once."""
    with suppress(TypeError):  # A list of exclusions cannot be hashed.
        if trigger := _for_any_name(zone, **data):
            return trigger
    return rule_from_json(data).bind(name, zone)


@lru_cache(maxsize=8192, typed=True)
def _for_any_name(zone: tzinfo, /, **data: Any) -> Trigger | None:
    rule = rule_from_json(data)
    return None if rule.depends_on_name else rule.bind("", zone)


def _start(start: object) -> date | None:
    return None if start is None else read_moment(start, "start", time_alone=True)


def _from_text(value: str, given: dict[str, Any]) -> Rule:
    text, written = split_keywords(value)
    tz, start, until, exclude = map(merged(value, written, given).get, given)
    start, length = _start(start), read_length(text)
    try:
        meant = length or read_rrule(text) or read_phrase(text, start)
    except NotUnderstood as error:
        raise InvalidSchedule(
            f"{shown(value)} is not an interval: {_as_cron(text) or f'{error}; {_remedy(value)}'}"
        ) from None
    except InvalidSchedule as error:
        raise InvalidSchedule(f"every({shown(text)}): {error}") from None
    if isinstance(meant, Length):
        return _repeating(Interval(meant), tz, start, until, exclude)
    return _calendar_rule(meant, tz, start, until, exclude)


def _built(kind: str, /, **data: Any) -> Rule:
    make, _ = _KINDS[kind]
    return make(data.pop(kind), **data)


_built_once = lru_cache(maxsize=4096)(_built)


@lru_cache(maxsize=4096)
def _field(numbers: frozenset[int], size: int) -> str:
    return "*" if len(numbers) == size else ",".join(describe.ranges(numbers, to="-")) or "none"


def _crontab(expression: object, *, tz: Any = None, start: Any = None, until: Any = None) -> Rule:
    start = None if start is None else read_moment(start, "start")
    return _repeating(read_cron(expression, is_celerys=True), tz, start, until, None)


def _calendar_rule(written: Written, tz: Any, start: Any, until: Any, exclude: Any) -> Rule:
    if (start and written.start) or (until is not None and written.until):
        raise InvalidSchedule(
            f"{shown(written.text)} has a start or end both in it and as a keyword: keep one"
        )
    start, until = start or written.start, written.until or until
    # A time alone is on the default anchor's day, so the count would have run out long ago.
    if written.parts.count and (not start or start.toordinal() == DEFAULT_ANCHOR.toordinal()):
        raise InvalidSchedule(
            f"{shown(written.text)} counts from a start: add DTSTART, or start= with a date"
        )
    pattern = CalendarRule(written.text, written.parts, written.skips_first, written.times)
    return _repeating(pattern, tz, start, until, exclude, written.exclude)


def _repeating(
    pattern: Pattern,
    tz: Any,
    start: date | None,
    until: Any,
    exclude: Any,
    also_excluded: tuple[tuple[date, date], ...] = (),
) -> Rule:
    zone = own_zone(start) if tz is None else zone_of(tz)
    rule = Repeating(
        pattern,
        zone,
        None if start is None else portable(start, zone),
        None
        if until is None or is_endless(until)
        else portable_end(read_moment(until, "until"), zone),
        read_exclusions(exclude, also_excluded, zone),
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


def _is_phrase(text: str) -> bool:
    try:
        return not isinstance(read_phrase(text, None), Length)
    except InvalidSchedule:
        return False


def _as_cron(text: str) -> str | None:
    if systemd := from_systemd(text):
        return f"it is from systemd, so write {systemd}"
    return f"it looks like cron, so write cron({shown(text)})" if looks_like_cron(text) else None


def _remedy(value: object) -> str:
    if isinstance(value, rrulebase):
        # Without a dtstart it starts when it is made, and nothing shows whether it was given one.
        return "write the rule as text, as in every('FREQ=WEEKLY;BYDAY=MO', start='09:00')"
    return (
        "use seconds, a timedelta, a length such as '10 minutes' or 'PT1H', a phrase such as "
        "'monday at 9am' or 'last weekday of the month', an RFC 5545 rule, "
        "or an object with next_after"
    )


# What makes each kind of rule, and the keys that go with it.
_KINDS: dict[str, tuple[Callable[..., Rule], set[str]]] = {
    "every": (every_rule, {"tz", "start", "until", "exclude"}),
    "cron": (cron_rule, {"tz", "start", "until", "exclude", "second"}),
    "crontab": (_crontab, {"tz", "start", "until"}),
    "at": (at_rule, {"tz"}),
}
