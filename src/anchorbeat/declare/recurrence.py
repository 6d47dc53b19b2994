"""`every()`, `cron()` and `at()`, and the one kind of value that they return.

Used as a decorator it only marks the task (`decorating`). `reading` makes the entries later.
"""

from collections.abc import Callable, Container, Iterable, Mapping
from dataclasses import FrozenInstanceError, dataclass, field, replace
from datetime import date, datetime, time, timedelta, tzinfo
from typing import Any, Protocol, TypeVar, Unpack

from celery import current_app
from dateutil.relativedelta import relativedelta

from anchorbeat.app.django import refuse_ambiguous
from anchorbeat.app.schedulers import HOW_TO_CHOOSE
from anchorbeat.declare import keywords as check
from anchorbeat.declare.decorating import decorate
from anchorbeat.declare.handlers import noting_refusals
from anchorbeat.declare.keywords import Keywords
from anchorbeat.errors import InvalidSchedule, shown
from anchorbeat.model.entry import USUAL_POLICY, Policy
from anchorbeat.settings import app_zone
from anchorbeat.store.codec import unusual
from anchorbeat.triggers import at_rule, cron_rule, every_rule
from anchorbeat.triggers.base import Rule, Trigger
from anchorbeat.triggers.datetimes import read_moment
from anchorbeat.triggers.instants import SECOND, optional_datetime, to_instant

Decorated = TypeVar("Decorated", bound=Callable[..., Any])
Zone = str | tzinfo | None
Moment = datetime | date | str
Exclusions = Iterable[Any] | Container[date] | date | None

_UNNAMED = "unnamed"
# For each function, an example of its use, and what to write in place of `crontab`'s keywords.
_ADVICE = {
    "every": ('@every("10 minutes")', 'every(minutes=5), or for set times cron("30 9 * * *")'),
    "cron": ('@cron("0 9 * * *")', 'the five fields as text, as in cron("30 9 * * mon")'),
    "at": ('@at("2030-01-01 09:00")', 'at("2030-01-01 09:30"), or to repeat cron("30 9 * * *")'),
}


class OwnTrigger(Protocol):
    def next_after(self, instant: datetime, /) -> datetime | None: ...


@dataclass(frozen=True, slots=True, repr=False)
class Recurrence:
    """When a task runs, and how its runs are treated: a decorator, and a `schedule` value."""

    rule: Rule
    policy: Policy = USUAL_POLICY
    name: str | None = None
    args: tuple[Any, ...] = field(default=(), hash=False)
    kwargs: Mapping[str, Any] = field(default_factory=lambda: check.NOTHING, hash=False)
    options: Mapping[str, Any] = field(default_factory=lambda: check.NOTHING, hash=False)
    # The keywords that the user has written. When `Schedule.update` is given this as the new
    # trigger, it applies these even if their values are the defaults.
    given: frozenset[str] = field(default=frozenset(), compare=False)
    # Django's templates call whatever is callable, unless they are told this.
    do_not_call_in_templates = True

    def __call__(self, task: Decorated, /) -> Decorated:
        """Schedule a task, or the function that is about to become one."""
        decorate(task, self)
        return task

    def next_after(self, instant: datetime) -> datetime | None:
        """Return the first run strictly after an aware datetime, in that datetime's zone."""
        if not (isinstance(instant, datetime) and instant.tzinfo):
            raise InvalidSchedule(
                f"{shown(instant)} is not a datetime with a zone: "
                "pass one such as datetime.now(UTC)"
            )
        read_moment(instant, "instant")
        return optional_datetime(self._trigger().after(to_instant(instant)), instant.tzinfo)

    def describe(self) -> str:
        """Say when it runs, in plain words."""
        return self._trigger().describe()

    def __str__(self) -> str:
        return self.describe()

    def __repr__(self) -> str:
        given: dict[str, object] = {"name": self.name, "args": self.args}
        given |= {"kwargs": dict(self.kwargs), "options": dict(self.options)}
        parts = [f"{key}={value!r}" for key, value in given.items() if value]
        for key, value in unusual(self.policy).items():
            is_length = key in check.DURATIONS
            parts.append(f"{key}={value / SECOND:g}s" if is_length else f"{key}={value!r}")
        return f"<Recurrence: {'; '.join([self.describe(), *parts])}>"

    def __reduce__(self) -> tuple[Any, ...]:
        # Read-only mappings cannot be pickled.
        payload = self.args, dict(self.kwargs), dict(self.options)
        return checked_recurrence, (self.rule, self.policy, self.name, *payload)

    def _trigger(self) -> Trigger:
        return self.rule.bind(self.name or _UNNAMED, app_zone(current_app))


def _refuse_change(recurrence: Recurrence, name: str, value: object) -> None:
    # Giving it an app is the first thing that any other scheduler does with a schedule.
    if name == "app":
        raise InvalidSchedule(f"Only anchorbeat can run {recurrence!r}. {HOW_TO_CHOOSE}")
    raise FrozenInstanceError(f"cannot assign to field {name!r}")


# `dataclass(frozen=True)` raises if the class defines `__setattr__`, so ours is set afterwards.
Recurrence.__setattr__ = _refuse_change  # type: ignore[assignment,method-assign]


@noting_refusals
def every(
    interval: float | timedelta | relativedelta | str | OwnTrigger | None = None,
    *,
    tz: Zone = None,
    start: Moment | time | None = None,
    until: Moment | None = None,
    exclude: Exclusions = None,
    years: int | None = None,
    months: int | None = None,
    weeks: float | None = None,
    days: float | None = None,
    hours: float | None = None,
    minutes: float | None = None,
    seconds: float | None = None,
    milliseconds: float | None = None,
    **keywords: Unpack[Keywords],
) -> Recurrence:
    """Run at an interval ("10 minutes"), on a calendar phrase or rule, or by your own trigger."""
    amounts = {
        "years": years,
        "months": months,
        "weeks": weeks,
        "days": days,
        "hours": hours,
        "minutes": minutes,
        "seconds": seconds,
        "milliseconds": milliseconds,
    }
    interval = _interval_in_words(interval, amounts) or interval
    _refuse_misuse("every", interval, keywords, [*amounts, *check.TIME])
    refuse_ambiguous(*(() if tz else (start, until)))
    rule = every_rule(interval, tz=tz, start=start, until=until, exclude=exclude)
    return _declared(rule, keywords)


@noting_refusals
def cron(
    expression: str | None = None,
    *,
    second: str | int | None = None,
    tz: Zone = None,
    start: Moment | None = None,
    until: Moment | None = None,
    exclude: Exclusions = None,
    **keywords: Unpack[Keywords],
) -> Recurrence:
    """Run by a five-field cron expression, or an alias such as "@daily" or "#hourly"."""
    _refuse_misuse("cron", expression, keywords, ["second", *check.TIME])
    refuse_ambiguous(*(() if tz else (start, until)))
    rule = cron_rule(expression, second=second, tz=tz, start=start, until=until, exclude=exclude)
    return _declared(rule, keywords)


@noting_refusals
def at(
    moment: Moment | None = None, *, tz: Zone = None, **keywords: Unpack[Keywords]
) -> Recurrence:
    """Run once."""
    _refuse_misuse("at", moment, keywords, ["tz"])
    refuse_ambiguous(None if tz else moment)
    return _declared(at_rule(moment, tz=tz), keywords)


def _declared(rule: Rule, keywords: Keywords) -> Recurrence:
    payload = (keywords.get(key) for key in ("name", "args", "kwargs", "options"))
    recurrence = checked_recurrence(rule, check.amended(USUAL_POLICY, keywords), *payload)
    for word in recurrence.options:
        if word in check.KEYWORDS or word in check.TIME:
            raise InvalidSchedule(f"{word!r} would do nothing in options: give it as {word}=")
    return replace(recurrence, given=frozenset(keywords)) if keywords else recurrence


def checked_recurrence(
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


def _interval_in_words(interval: object, amounts: Mapping[str, Any]) -> str:
    """Read `minutes=5` as "5 minutes", so that the two cannot differ in meaning."""
    amounts = {unit: amount for unit, amount in amounts.items() if amount is not None}
    for unit, amount in amounts.items():
        if interval is not None:
            raise InvalidSchedule(f"{shown(interval)} and {unit}= both say how often: keep one")
        if not isinstance(amount, int | float) or isinstance(amount, bool) or amount < 0:
            raise InvalidSchedule(f"{unit}={shown(amount)} is not valid: use a positive number")
    return " ".join(f"{amount} {unit}" for unit, amount in amounts.items())


def _refuse_misuse(function: str, value: object, keywords: Keywords, others: list[str]) -> None:
    """`others` names the function's own parameters, which a misspelt keyword may also be like."""
    example, instead_of_fields = _ADVICE[function]
    for word in ("minute", "hour", "day", "day_of_week", "day_of_month", "month", "month_of_year"):
        if word in keywords:
            raise InvalidSchedule(f"{word!r} is not a keyword here: write {instead_of_fields}")
    check.refuse_unknown(keywords, {*Keywords.__annotations__, *others})
    if isinstance(value, Recurrence):  # As a trigger of one's own, it would lose its keywords.
        raise InvalidSchedule(f"{shown(value)} is already a schedule: give the keywords to it")
    if value is None or (callable(value) and not hasattr(value, "next_after")):
        raise InvalidSchedule(f"{shown(value)} is not a time: say when, as in {example}")
