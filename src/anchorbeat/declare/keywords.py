"""The keywords that every kind of declaration shares, and the checks on their values."""

import inspect
from collections.abc import AsyncIterable, Awaitable, Callable, Collection, Iterable, Mapping
from dataclasses import replace
from datetime import timedelta
from difflib import get_close_matches
from functools import partial
from types import MappingProxyType
from typing import Any, TypedDict, get_args

from celery import Task

from anchorbeat.declare.callbacks import Callback
from anchorbeat.errors import InvalidSchedule, shown
from anchorbeat.model.entry import LONGEST_NAME, LONGEST_SCHEDULE_NAME, CatchUp, Overlap, Policy
from anchorbeat.model.run import Run
from anchorbeat.triggers import duration

NOTHING: Mapping[str, Any] = MappingProxyType({})
# The keywords that shape a repeating trigger.
TIME = ("tz", "start", "until", "exclude")
# The fields of a policy that are lengths of time.
DURATIONS = ("grace", "jitter", "deadline", "starting_deadline")

# Options of `apply_async` that the scheduler must choose itself.
RESERVED_OPTIONS = {
    "task_id": "every run has an id of its own",
    "producer": "beat publishes through its own connection",
    "connection": "beat publishes through its own connection",
}

_Items = Iterable[tuple[Any, Any]] | AsyncIterable[tuple[Any, Any]]


class Keywords(TypedDict, total=False):
    name: str | None
    args: list[Any] | tuple[Any, ...] | None
    kwargs: Mapping[str, Any] | None
    options: Mapping[str, Any] | None
    jitter: float | timedelta | str | None
    catch_up: CatchUp
    catch_up_limit: int
    grace: float | timedelta | str
    overlap: Overlap
    when: Callable[[Run], object] | None
    for_each: Callable[[Run], _Items | Awaitable[_Items]] | None
    schedule: str
    deadline: float | timedelta | str | None
    pause_after: int | None
    renamed_from: str | None
    immediately: bool


class IntervalKeywords(Keywords, total=False):
    years: int
    months: int
    weeks: float
    days: float
    hours: float
    minutes: float
    seconds: float
    milliseconds: float


UNITS = [word for word in IntervalKeywords.__annotations__ if word not in Keywords.__annotations__]


def refuse_unknown(given: Iterable[Any], known: Collection[str]) -> None:
    for word in given:
        if word in known:
            continue
        if word in _SENDING_OPTIONS:
            remedy = f"put it in options, as in {{{word!r}: ...}}"
        elif _OTHER_SPELLINGS.get(word) in known:
            remedy = f"did you mean {_OTHER_SPELLINGS[word]!r}?"
        elif close := get_close_matches(str(word).lower(), known, n=1):
            remedy = f"did you mean {close[0]!r}?"
        else:
            remedy = f"use one of {', '.join(sorted(known))}"
        raise InvalidSchedule(f"{shown(word)} is not a keyword here: {remedy}")


def amended(policy: Policy, keywords: Mapping[str, Any]) -> Policy:
    """Return a policy with the values of those keywords that belong to one."""
    changes = {key: POLICY[key](value) for key, value in keywords.items() if key in POLICY}
    return replace(policy, **changes) if changes else policy


def entry_name(value: object) -> str:
    if not isinstance(value, str) or not value.strip():
        raise InvalidSchedule(f"{shown(value)} cannot be a name: use a text that is not blank")
    if len(value) > LONGEST_NAME:
        raise InvalidSchedule(
            f"the name {shown(value)} has {len(value)} characters: use at most {LONGEST_NAME}"
        )
    try:
        value.encode()
    except UnicodeEncodeError:
        raise InvalidSchedule(
            f"the name {shown(value)} is not valid Unicode: remove its lone surrogates"
        ) from None
    return value


def arguments(value: Any) -> tuple[Any, ...]:
    if type(value) in (tuple, list):
        return tuple(value)
    if not value and not isinstance(value, int | float):
        return ()
    if isinstance(value, str | bytes | Mapping) or not isinstance(value, Iterable):
        raise InvalidSchedule(f"args={shown(value)} is not a list: write [{shown(value)}]")
    return tuple(value)


def mapping(keyword: str, value: Any) -> Mapping[str, Any]:
    """Return a read-only copy."""
    if not value:
        return NOTHING
    if not isinstance(value, dict | Mapping) or not all(isinstance(key, str) for key in value):
        raise _invalid(keyword, value, "a dict with text keys")
    return MappingProxyType(dict(value))


def sending_options(value: Any) -> Mapping[str, Any]:
    options = mapping("options", value)
    for key, reason in RESERVED_OPTIONS.items():
        if options.get(key) is not None:
            raise InvalidSchedule(f"the option {key!r} cannot be honoured, as {reason}: remove it")
    return options


def _invalid(keyword: str, value: object, wanted: str) -> InvalidSchedule:
    return InvalidSchedule(f"{keyword}={shown(value)} is not valid: use {wanted}")


def _choice(keyword: str, choices: tuple[str, ...], value: object) -> str:
    word = value.strip().lower() if isinstance(value, str) else None
    if word is None or word not in choices:
        raise _invalid(keyword, value, f"one of {', '.join(map(repr, choices))}")
    return word


def _count(keyword: str, wanted: str, value: object) -> int:
    if type(value) is not int or value < 1:
        raise _invalid(keyword, value, wanted)
    return value


def _immediately(value: object) -> bool:
    if not isinstance(value, bool):
        raise _invalid("immediately", value, "True or False")
    return value


def _renamed_from(value: object) -> str | None:
    try:
        return None if value is None else entry_name(value)
    except InvalidSchedule as error:
        raise InvalidSchedule(f"renamed_from: {error}") from None


def _jitter(value: Any) -> int:
    return 0 if value is None or value in (0, timedelta(0)) else duration(value, "jitter")


def _callback(keyword: str, value: Any) -> Any:
    if value is None:
        return None
    if not callable(value) or isinstance(value, Task):
        raise _invalid(keyword, value, "a function of the run")
    yields = inspect.isgeneratorfunction(value) or inspect.isasyncgenfunction(value)
    if yields and keyword == "when":
        raise InvalidSchedule(f"when={shown(value)} yields, so it is always true: use return")
    try:
        inspect.signature(value, follow_wrapped=False).bind("the run")
    except TypeError:
        raise InvalidSchedule(
            f"{keyword}={shown(value)} is called with the run: give it exactly one parameter"
        ) from None
    except ValueError:  # Some built-in functions do not tell their parameters.
        pass
    return Callback(keyword, value)


def _schedule_name(value: object) -> str:
    name = value.strip() if isinstance(value, str) else ""
    if not name or len(name) > LONGEST_SCHEDULE_NAME or not name.isprintable():
        raise InvalidSchedule(
            f"{shown(value)} cannot name a schedule: "
            f"use 1 to {LONGEST_SCHEDULE_NAME} printable characters"
        )
    return name


_LIMITS = "a whole number from 1 up, or catch_up='none' to send no missed run"
_FAILED_RUNS = "a number of failed runs from 1 up, or None for never"
# Keyword -> what turns its value into the policy's field of the same name.
POLICY: Mapping[str, Callable[[Any], Any]] = {
    "catch_up": partial(_choice, "catch_up", get_args(CatchUp)),
    "catch_up_limit": partial(_count, "catch_up_limit", _LIMITS),
    "grace": lambda value: duration(value, "grace"),
    "jitter": _jitter,
    "overlap": partial(_choice, "overlap", get_args(Overlap)),
    "when": partial(_callback, "when"),
    "for_each": partial(_callback, "for_each"),
    "schedule": _schedule_name,
    "deadline": lambda value: None if value is None else duration(value, "deadline"),
    "pause_after": lambda n: None if n is None else _count("pause_after", _FAILED_RUNS, n),
    "renamed_from": _renamed_from,
    "immediately": _immediately,
}

_OTHER_SPELLINGS = {"timezone": "tz", "zone": "tz", "end": "until", "stop": "until"}
_SENDING_OPTIONS = {"countdown", "expires", "headers", "link", "priority", "queue", "routing_key"}
