"""The keywords of an entry, and the checks on their values.

`KEYWORDS`, at the end, is the one table from which the decorators, `beat_schedule`, stored rows,
export and import, `celery schedule add` and `update`, and the forms all follow. To add a keyword,
give `Policy` in `model/entry.py` a field of that name with a default, add a row to the table, and
add its type to `Keywords` for users' type checkers. A test checks that the three agree.
"""

import asyncio
import inspect
import re
from collections.abc import (
    AsyncIterable,
    Awaitable,
    Callable,
    Collection,
    Iterable,
    Iterator,
    Mapping,
)
from contextlib import closing
from dataclasses import dataclass, replace
from datetime import timedelta
from difflib import get_close_matches
from functools import partial
from types import MappingProxyType
from typing import Any, Literal, TypedDict, get_args

from celery import Task

from anchorbeat.errors import InvalidSchedule, shown
from anchorbeat.model.entry import (
    LONGEST_NAME,
    LONGEST_SCHEDULE_NAME,
    USUAL_POLICY,
    CatchUp,
    Overlap,
    Policy,
)
from anchorbeat.model.run import Run
from anchorbeat.triggers import duration
from anchorbeat.triggers.intervals import Length

NOTHING: Mapping[str, Any] = MappingProxyType({})
# The keywords that shape a repeating trigger.
TIME = ("tz", "start", "until", "exclude")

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
    incremental: bool
    description: str | None


def refuse_unknown(given: Iterable[Any], known: Collection[str]) -> None:
    for word in given:
        if word not in known:
            raise InvalidSchedule(f"{shown(word)} is not a keyword here: {_remedy(word, known)}")


def _remedy(word: Any, known: Collection[str]) -> str:
    if word in _SENDING_OPTIONS:
        return f"put it in options, as in {{{word!r}: ...}}"
    close = get_close_matches(_OTHER_SPELLINGS.get(word, str(word).lower()), known, n=1)
    return f"did you mean {close[0]!r}?" if close else f"use one of {', '.join(sorted(known))}"


def is_near_miss(word: object, known: Collection[str]) -> bool:
    """Whether an unknown word is misspelled or misplaced, rather than meant for another reader."""
    is_close = get_close_matches(str(word).lower(), known, n=1, cutoff=0.75)
    return bool(is_close) or word in _SENDING_OPTIONS or word in _OTHER_SPELLINGS


def amended(policy: Policy, keywords: Mapping[str, Any]) -> Policy:
    """Return a policy with the values of those keywords that belong to one."""
    changes = {key: KEYWORDS[key].read(value) for key, value in keywords.items() if key in KEYWORDS}
    return replace(policy, **changes) if changes else policy


def entry_name(value: object, label: str = "") -> str:
    """An error starts with `label`, which can say where the name was given."""
    if not isinstance(value, str) or not value.strip() or len(value) > LONGEST_NAME:
        raise InvalidSchedule(
            f"{label}{shown(value)} cannot be a name: "
            f"use a text that is not blank, of at most {LONGEST_NAME} characters"
        )
    if not value.isascii() and re.search("[\ud800-\udfff]", value):
        raise InvalidSchedule(
            f"{label}{shown(value)} cannot be a name, as it is not valid Unicode: "
            "remove its lone surrogates"
        )
    return value


def arguments(value: Any) -> tuple[Any, ...]:
    if not value and not isinstance(value, int | float):
        return ()
    if isinstance(value, str | bytes | Mapping) or not isinstance(value, Iterable):
        raise InvalidSchedule(
            f"args={shown(value)} is not a list: put no quotes around a list, "
            f"and if this is the only argument, write [{shown(value)}]"
        )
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


def _callback(keyword: str, value: Any) -> Any:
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


@dataclass(frozen=True)
class Keyword:
    """One keyword: how its value is checked, and how people are asked for it."""

    # Also the name of its field in `Policy`.
    name: str
    # A "function" cannot be stored, so the command line and the forms do not offer one.
    kind: Literal["choice", "count", "duration", "flag", "function", "text"]
    label: str
    help: str
    choices: tuple[str, ...] = ()
    # For a count, what an error tells the user to give instead.
    wanted: str = "a whole number from 1 up"
    # For a text that has rules of its own. Returns the value to keep, or raises InvalidSchedule.
    check: Callable[[object], str] | None = None
    # Whether Flower's and the admin's forms have a field for it.
    in_forms: bool = True

    @property
    def default(self) -> Any:
        return getattr(USUAL_POLICY, self.name)

    @property
    def is_optional(self) -> bool:
        """Whether an entry can do without it, which a user says with None."""
        return not self.default and self.kind != "flag"

    def read(self, value: Any) -> Any:
        """Return what `Policy` keeps for a user's value, or raise InvalidSchedule."""
        is_zero = self.default == 0 and self.kind == "duration" and value in (0, timedelta(0))
        if is_zero or value is None:
            return self.default
        if self.check:
            return self.check(value)
        if self.kind == "duration":
            return duration(value, self.name)
        if self.kind == "function":
            return _callback(self.name, value)
        kept = value.strip().lower() if self.choices and isinstance(value, str) else value
        is_valid, wanted = {
            "choice": (kept in self.choices, f"one of {', '.join(map(repr, self.choices))}"),
            "count": (type(value) is int and value >= 1, self.wanted),
            "flag": (isinstance(value, bool), "True or False"),
            "text": (isinstance(value, str), "a text"),
        }[self.kind]
        if not is_valid:
            raise _invalid(self.name, value, wanted)
        # A subclass, such as Django's SafeString, must not make a page trust the text as HTML.
        return str.__str__(kept) if isinstance(kept, str) else kept

    def from_text(self, text: str) -> Any:
        """Return what `Policy` keeps for a form's field. An empty field means the default."""
        if not (text := text.strip()):
            return self.default
        if self.kind == "flag":
            return self.read({"yes": True, "no": False}.get(text, text))
        is_number = self.kind != "text" and text.isdecimal() and len(text) < 20
        return self.read(int(text) if is_number else text)

    def to_text(self, policy: Policy) -> str:
        """Return what a form's field shows, which `from_text` reads back."""
        value = getattr(policy, self.name)
        if self.kind == "flag":
            return "yes" if value else "no"
        if not value:
            return ""
        return str(Length(0, value, False) if self.kind == "duration" else value)


_ROWS = [
    Keyword("description", "text", "Description", "What the entry is for, in your own words."),
    Keyword(
        "catch_up",
        "choice",
        "Missed runs",
        "Which missed runs are sent after downtime.",
        get_args(CatchUp),
    ),
    Keyword(
        "catch_up_limit",
        "count",
        "Most missed runs",
        "The most missed runs that are sent.",
        wanted="a whole number from 1 up, or catch_up='none' to send no missed run",
        in_forms=False,
    ),
    Keyword("grace", "duration", "Grace", "A run at most this late is on time.", in_forms=False),
    Keyword(
        "overlap",
        "choice",
        "Overlap",
        "What to do if the run before has not finished.",
        get_args(Overlap),
    ),
    Keyword(
        "incremental",
        "flag",
        "Incremental",
        "Each run covers everything since the last success, and runs go one at a time.",
    ),
    Keyword(
        "jitter", "duration", "Jitter", "Send each run up to this much later, such as 5 minutes."
    ),
    Keyword(
        "deadline",
        "duration",
        "Deadline",
        "A run is overdue if it has not succeeded within this time.",
    ),
    Keyword(
        "pause_after",
        "count",
        "Pause after",
        "Pause the entry after this many failed runs in a row.",
        wanted="a number of failed runs from 1 up, or None for never",
    ),
    Keyword(
        "schedule", "text", "Schedule", "The named schedule.", check=_schedule_name, in_forms=False
    ),
    Keyword(
        "renamed_from",
        "text",
        "Renamed from",
        "The entry's earlier name.",
        check=partial(entry_name, label="renamed_from="),
        in_forms=False,
    ),
    Keyword(
        "immediately",
        "flag",
        "Run at once",
        "One extra run now, if the entry is new.",
        in_forms=False,
    ),
    Keyword("when", "function", "Condition", "Says whether a run is sent.", in_forms=False),
    Keyword("for_each", "function", "Fan-out", "Yields a run's messages.", in_forms=False),
]
KEYWORDS: Mapping[str, Keyword] = {row.name: row for row in _ROWS}
# The fields of `Policy` that are lengths of time. Only Celery's settings give the last one.
DURATIONS = (*(row.name for row in _ROWS if row.kind == "duration"), "starting_deadline")

_OTHER_SPELLINGS = {"timezone": "tz", "zone": "tz", "end": "until", "stop": "until"}
_SENDING_OPTIONS = {"countdown", "expires", "headers", "link", "priority", "queue", "routing_key"}


_END = object()


@dataclass(frozen=True, repr=False)
class Callback:
    """A `when` or `for_each` function, made to give its answer even if it is async."""

    keyword: str
    function: Callable[[Run], Any]

    def __call__(self, run: Run) -> Any:
        # A plain lambda may return a coroutine, and that would count as true if it were not
        # awaited. So it is the answer that is inspected, and not the function.
        answer = self.function(run)
        if self.keyword == "for_each":
            return _items(answer)
        while inspect.isawaitable(answer):
            answer = asyncio.run(_awaited(answer))
        if inspect.isroutine(answer) or inspect.isgenerator(answer) or inspect.isasyncgen(answer):
            raise InvalidSchedule(
                f"when= returned {shown(answer)}, which is always true: return True or False"
            )
        return answer

    def __repr__(self) -> str:
        return repr(self.function)

    @property
    def __wrapped__(self) -> Any:
        """The user's function. Entries that have the same one share a pool of threads."""
        return self.function


def _items(answer: Any) -> Iterator[Any]:
    with closing(asyncio.Runner()) as runner:  # It makes no event loop until one is needed.
        while inspect.isawaitable(answer):
            answer = runner.run(_awaited(answer))
        # A Django queryset is both iterable and async iterable, and is read as the former.
        if hasattr(answer, "__iter__") or not isinstance(answer, AsyncIterable):
            yield from answer
            return
        items = aiter(answer)
        while (item := runner.run(_awaited(anext(items, _END)))) is not _END:
            yield item


async def _awaited(awaitable: Awaitable[Any]) -> Any:
    return await awaitable
