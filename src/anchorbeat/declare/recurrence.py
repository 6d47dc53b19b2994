"""`every()`, `cron()` and `at()`, and the one kind of value that they return."""

from collections.abc import Callable, Container, Iterable, Mapping
from dataclasses import dataclass, field, fields
from datetime import date, datetime, timedelta, tzinfo
from typing import Any, Protocol, TypeVar, Unpack

from celery import current_app
from dateutil.relativedelta import relativedelta

from anchorbeat.core.entry import Policy
from anchorbeat.declare import keywords as check
from anchorbeat.declare.decorating import decorate
from anchorbeat.declare.keywords import Keywords
from anchorbeat.errors import InvalidSchedule, shown
from anchorbeat.settings import app_zone
from anchorbeat.triggers import at_rule, cron_rule, every_rule
from anchorbeat.triggers.base import Rule, Trigger
from anchorbeat.triggers.instants import SECOND, to_datetime, to_instant
from anchorbeat.triggers.moments import read_moment

Decorated = TypeVar("Decorated", bound=Callable[..., Any])
Zone = str | tzinfo | None
Moment = datetime | date | str
Exclusions = Iterable[Any] | Container[date] | date | None

_USUAL = Policy()
_UNNAMED = "unnamed"


class OwnTrigger(Protocol):
    def next_after(self, instant: datetime, /) -> datetime | None: ...


@dataclass(frozen=True, slots=True, repr=False)
class Recurrence:
    """When a task runs, and how its runs are treated: a decorator, and a `schedule` value."""

    rule: Rule
    policy: Policy = _USUAL
    name: str | None = None
    args: tuple[Any, ...] = field(default=(), hash=False)
    kwargs: Mapping[str, Any] = field(default_factory=lambda: check.NOTHING, hash=False)
    options: Mapping[str, Any] = field(default_factory=lambda: check.NOTHING, hash=False)

    def __call__(self, task: Decorated, /) -> Decorated:
        """Schedule a task, or the function that is about to become one."""
        decorate(task, self)
        return task

    def next_after(self, instant: datetime) -> datetime | None:
        """Return the first run strictly after an aware datetime, in that datetime's zone."""
        if not isinstance(instant, datetime) or instant.utcoffset() is None:
            raise InvalidSchedule(
                f"{shown(instant)} is not a datetime with a zone: "
                "pass one such as datetime.now(UTC)"
            )
        assert instant.tzinfo is not None
        read_moment(instant, "instant")
        following = self._trigger().after(to_instant(instant))
        return None if following is None else to_datetime(following, instant.tzinfo)

    def describe(self) -> str:
        """Say when it runs, in plain words."""
        return self._trigger().describe()

    def __str__(self) -> str:
        return self.describe()

    def __repr__(self) -> str:
        given: dict[str, object] = {"name": self.name, "args": self.args}
        given |= {"kwargs": dict(self.kwargs), "options": dict(self.options)}
        parts = [f"{key}={value!r}" for key, value in given.items() if value]
        for key in (each.name for each in fields(Policy)):
            value = getattr(self.policy, key)
            if value != getattr(_USUAL, key):
                seconds = key in ("grace", "jitter", "deadline")
                parts.append(f"{key}={value / SECOND:g}s" if seconds else f"{key}={value!r}")
        return f"<Recurrence: {'; '.join([self.describe(), *parts])}>"

    def __reduce__(self) -> tuple[Any, ...]:
        # Read-only mappings cannot be pickled.
        payload = self.args, dict(self.kwargs), dict(self.options)
        return _build, (self.rule, self.policy, self.name, *payload)

    def _trigger(self) -> Trigger:
        return self.rule.bind(self.name or _UNNAMED, app_zone(current_app))


def every(
    interval: float | timedelta | relativedelta | str | OwnTrigger,
    *,
    tz: Zone = None,
    start: Moment | None = None,
    until: Moment | None = None,
    exclude: Exclusions = None,
    **keywords: Unpack[Keywords],
) -> Recurrence:
    """Run at an interval ("10 minutes"), on a calendar phrase or rule, or by your own trigger."""
    check.refuse_unknown(keywords, {*Keywords.__annotations__, *check.TIME})
    _refuse_decorators(interval, '@every("10 minutes")')
    rule = every_rule(interval, tz=tz, start=start, until=until, exclude=exclude)
    return _declared(rule, keywords)


def cron(
    expression: str,
    *,
    second: str | int | None = None,
    tz: Zone = None,
    start: Moment | None = None,
    until: Moment | None = None,
    exclude: Exclusions = None,
    **keywords: Unpack[Keywords],
) -> Recurrence:
    """Run by a five-field cron expression, or an alias such as "@daily" or "#hourly"."""
    check.refuse_unknown(keywords, {*Keywords.__annotations__, *check.TIME, "second"})
    _refuse_decorators(expression, '@cron("0 9 * * *")')
    rule = cron_rule(expression, second=second, tz=tz, start=start, until=until, exclude=exclude)
    return _declared(rule, keywords)


def at(moment: Moment, *, tz: Zone = None, **keywords: Unpack[Keywords]) -> Recurrence:
    """Run once."""
    check.refuse_unknown(keywords, {*Keywords.__annotations__, "tz"})
    _refuse_decorators(moment, '@at("2030-01-01 09:00")')
    return _declared(at_rule(moment, tz=tz), keywords)


def _declared(rule: Rule, keywords: Keywords) -> Recurrence:
    payload = (keywords.get(key) for key in ("name", "args", "kwargs", "options"))
    recurrence = _build(rule, check.amended(_USUAL, keywords), *payload)
    for word in recurrence.options:
        if word in check.POLICY or word in check.TIME:
            raise InvalidSchedule(f"{word!r} would do nothing in options: give it as {word}=")
    return recurrence


def _build(
    rule: Rule,
    policy: Policy,
    name: object = None,
    args: object = None,
    kwargs: object = None,
    options: object = None,
) -> Recurrence:
    return Recurrence(
        rule,
        policy,
        None if name is None else check.entry_name(name),
        check.arguments(args),
        check.mapping("kwargs", kwargs),
        check.sending_options(options),
    )


def _refuse_decorators(value: object, example: str) -> None:
    if isinstance(value, Recurrence):  # As a trigger of one's own, it would lose its keywords.
        raise InvalidSchedule(f"{shown(value)} is already a schedule: give the keywords to it")
    if callable(value) and not hasattr(value, "next_after"):
        raise InvalidSchedule(f"{shown(value)} is not a time: say when, as in {example}")
