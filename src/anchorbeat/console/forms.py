"""An entry as the text fields of a form, and back, with errors for the person at the form."""

import json
import re
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace
from datetime import datetime, tzinfo
from fnmatch import fnmatchcase
from functools import cache, partial
from typing import Any, NamedTuple
from zoneinfo import available_timezones

from anchorbeat.control.context import suggestion
from anchorbeat.control.edit.validation import validate
from anchorbeat.control.schedule import Schedule
from anchorbeat.control.views import Effect
from anchorbeat.declare import Recurrence
from anchorbeat.declare import keywords as check
from anchorbeat.declare.keywords import KEYWORDS
from anchorbeat.declare.stored import JSONEncoder, decode, read_row, version_of
from anchorbeat.errors import InvalidSchedule, shown
from anchorbeat.model.canvas import names_with_links
from anchorbeat.model.entry import LONGEST_NAME, Entry, Policy
from anchorbeat.model.masking import without_passwords
from anchorbeat.settings import Settings
from anchorbeat.store.tables import ENTRIES
from anchorbeat.triggers import duration, rule_from_json, rule_from_text, rule_to_text, zone_of
from anchorbeat.triggers.base import Rule
from anchorbeat.triggers.datetimes import read_moment
from anchorbeat.triggers.instants import SECOND
from anchorbeat.triggers.intervals import Length
from anchorbeat.triggers.rules import split_zone


class Field(NamedTuple):
    label: str
    # A page puts the app's zone in place of "{zone}".
    help: str
    choices: tuple[str, ...] = ()


_EXAMPLES = "'weekday at 9am', '10 minutes', '0 9 * * *' or '2030-01-31 09:00'"

_KEYWORDS = {name: keyword for name, keyword in KEYWORDS.items() if keyword.in_forms}
_KEYWORD_FIELDS = {
    name: Field(each.label, each.help, ("no", "yes"))
    if each.kind == "flag"
    # The empty choice leaves it to the app's setting.
    else Field(
        each.label, each.help, ("",) * bool(each.choices and each.is_optional) + each.choices
    )
    for name, each in _KEYWORDS.items()
}
# A form also sends back "version", hidden. The choices of "task" are `EntryForm.tasks`. Of the
# sending options only these three are offered, since others, such as `link`, can name any task.
FIELDS = {
    "name": Field("Name", "Unique, such as tenant:42:report."),
    "task": Field("Task", ""),
    "description": _KEYWORD_FIELDS["description"],
    "trigger": Field("When", f"Such as {_EXAMPLES}."),
    "zone": Field("Time zone", "Such as Europe/Paris. Empty for {zone}."),
    "start": Field("Start", "Optional. No run is planned before it. Such as 2030-01-31 09:00."),
    "until": Field("End", "Optional. No run is planned after it. A date includes its whole day."),
    "args": Field("Arguments", 'A JSON list, such as [42, "pdf"].'),
    "kwargs": Field("Keyword arguments", 'A JSON object, such as {"tenant": 42}.'),
    "queue": Field("Queue", "Empty for the task's usual queue."),
    "priority": Field("Priority", "Optional. 0 to 255. Redis takes 0 first, and RabbitMQ last."),
    "expires": Field("Expiry", "Drop a run that no worker has started within this time."),
    **_KEYWORD_FIELDS,
    "paused": Field("Start paused", "Nothing is sent until it is resumed.", ("no", "yes")),
}
# The fields that together make the trigger.
_WHEN = ("trigger", "zone", "start", "until")
_OPTIONS = ("queue", "priority", "expires")
_RUNS_SHOWN = 5
# A start or an end, as `rule_to_text` writes it.
_BOUND = r", %s (\d{4}-[^,]*)"

# An entry with its trigger and its version.
_Stored = tuple[Entry | None, Rule | None, str]
_NOT_STORED = None, None, ""


def allowed_tasks(schedule: Schedule) -> list[str]:
    """Return the app's own tasks, as far as `anchorbeat_allowed_tasks` lets forms choose them."""
    context = schedule._context
    context.declared  # noqa: B018 - this imports the task modules
    own = (task for task in context.app.tasks if not task.startswith("celery."))
    return sorted(task for task in own if _may_schedule(schedule, task))


@cache
def zone_names() -> list[str]:
    regions = (name for name in available_timezones() if "/" in name)
    return ["UTC", *sorted(name for name in regions if not name.startswith(("Etc/", "SystemV/")))]


def read_trigger(text: str, zone: str = "", start: str = "", until: str = "") -> Rule:
    """A zone in the text outranks the zone's own field, which a form may have filled in itself."""
    tz = _zone(zone)
    try:
        split_zone(text)
    except InvalidSchedule:
        # The text has an abbreviation such as EST, which several zones use. It is no longer in
        # doubt once the user has chosen one of those zones.
        year = datetime.now().year
        for month in (1, 7) if tz else ():
            abbreviation = datetime(year, month, 1, tzinfo=tz).tzname() or ""
            text = re.sub(rf"(?i),? {re.escape(abbreviation)}\b", "", text)
    tz = None if "tz" in split_zone(text)[1] else tz
    return rule_from_text(text, tz=tz, start=start or None, until=until or None)


def trigger_fields(rule: Rule) -> tuple[str, str]:
    """Return what `read_trigger` takes. A Celery crontab stays one, as cron's days differ."""
    text, zone = rule_to_text(rule), rule.to_json().get("tz") or ""
    return text.removesuffix(f", {zone}").removesuffix(f", TZ={zone}"), zone


class EntryForm:
    """Adds an entry or, given a name, edits that one.

    A field that is missing from the data, or that comes back as it was shown, keeps its stored
    value. So does everything that has no field.
    """

    def __init__(
        self,
        schedule: Schedule,
        name: str | None,
        data: Mapping[str, str],
        stored: _Stored = _NOT_STORED,
    ) -> None:
        """Show `data` without checking it. To read the entry and check the data, use `open`."""
        self._schedule, self._name = schedule, name
        self._old, self._old_rule, _ = stored
        self.initial = _texts(name or "", stored)
        # An entry that exists keeps its name, and is paused with the button on its page.
        self.fields = {k: f for k, f in FIELDS.items() if not (name and k in ("name", "paused"))}
        # What to show in the fields.
        self.values = self.initial | {key: data[key] for key in self.fields if key in data}
        if name and data:
            self.values["version"] = data.get("version", "")
        self.tasks = sorted(
            {*allowed_tasks(schedule), self.initial["task"], self.values["task"]} - {""}
        )
        # By field. What concerns the whole form is under "".
        self.errors: dict[str, str] = {}
        # These two are filled in whenever the trigger can be read, whatever else is wrong.
        self.description = ""
        self.next_runs: list[datetime] = []
        # The arguments for `Schedule.add`, once the data has passed every check.
        self._call: tuple[str, Any, Recurrence] | None = None

    @classmethod
    def open(
        cls, schedule: Schedule, name: str | None = None, data: Mapping[str, str] | None = None
    ) -> "EntryForm":
        form = cls(
            schedule, name, data or {}, _NOT_STORED if name is None else _stored(schedule, name)
        )
        if data is not None:
            form._check()
        elif form._old_rule:
            form._preview(form._old_rule)
        return form

    @property
    def changed(self) -> list[str]:
        return [key for key in FIELDS if self.values[key].strip() != self.initial[key].strip()]

    @property
    def name(self) -> str:
        return self.values["name"].strip() if self._name is None else self._name

    def save(self) -> Effect:
        """Store the entry. Raise StaleEdit if it has changed since the form was first shown."""
        if self._call is None:
            why = self.errors.get("", "Correct what is marked below.")
            raise InvalidSchedule(f"Nothing was saved. {why}")
        paused = self.values["paused"] == "yes" or None
        return self._schedule.add(*self._call, paused=paused, version=self.values["version"])

    def _check(self) -> None:
        context, old, task = self._schedule._context, self._old, self.values["task"].strip()
        with self._blaming("name"):
            if self._name is None and context.existing([check.entry_name(self.name)]):
                raise InvalidSchedule(f"there is already an entry named {shown(self.name)}")
        self._check_task(task)
        changes = {}
        for key in _READERS.keys() & self.changed:
            with self._blaming(key):
                changes[key] = _READERS[key](self.values[key].strip())
        if (rule := self._rule()) and not self.errors:
            target = old.canvas if old and old.canvas and task == old.task else task
            call = self.name, target, _amended(old, rule, changes)
            with self._blaming(""):
                validate(context, *call)
                self._call = call

    def _check_task(self, task: str) -> None:
        """An entry for a task that is not on offer, such as another app's, may only be retimed."""
        old, allowed = self._old, allowed_tasks(self._schedule)
        kept: dict[str, Any] = {"options": old.options if old else {}}
        if old and task == old.task:
            kept = {**(old.canvas or {}), **kept}
            # Celery keeps a canvas's steps among its keyword arguments, so these could name others.
            if old.canvas and "kwargs" in self.changed:
                self.errors["kwargs"] = "These cannot be changed for a chain, group or chord."
        elif task not in allowed:
            hint = suggestion(task, allowed) if task else ""
            self.errors["task"] = f"Choose one of the tasks on offer.{hint}"
            return
        for each in sorted(names_with_links({"task": task, **kept}).difference(allowed)):
            if not _may_schedule(self._schedule, each):
                self.errors["task"] = f"{shown(each)} may not be scheduled from here."
            else:
                for key in {"task", "args", "kwargs", "queue"}.intersection(self.changed):
                    self.errors[key] = f"This cannot be changed, as {shown(each)} is not on offer."

    def _rule(self) -> Rule | None:
        if self._old_rule and set(_WHEN).isdisjoint(self.changed):
            self._preview(self._old_rule)
            return self._old_rule
        if self.errors.keys().isdisjoint(_WHEN):
            with self._blaming("trigger"):
                self._preview(rule := read_trigger(*(self.values[key].strip() for key in _WHEN)))
                if not self.next_runs:
                    raise InvalidSchedule(
                        f"{shown(self.description)} has passed: give a later time"
                    )
                return rule
        return None

    def _preview(self, rule: Rule) -> None:
        name = self.name.encode(errors="replace").decode()[:LONGEST_NAME]
        self.description, self.next_runs = self._schedule.preview(
            Recurrence(rule), _RUNS_SHOWN, name=name
        )

    @contextmanager
    def _blaming(self, key: str) -> Iterator[None]:
        try:
            yield
        except InvalidSchedule as error:
            self.errors[key] = as_sentence(str(error).removeprefix(f"Entry {shown(self.name)}: "))


def _texts(name: str, stored: _Stored) -> dict[str, str]:
    """Return what each field shows before the user has typed anything."""
    old, rule, version = stored
    texts = dict.fromkeys(FIELDS, "") | {"name": name, "paused": "no", "version": version}
    policy = old.policy if old else Policy()
    # A field of one line would drop a line break, and so alter a text that nobody edited.
    texts |= {key: " ".join(each.to_text(policy).splitlines()) for key, each in _KEYWORDS.items()}
    if old and rule:
        when, texts["zone"] = trigger_fields(rule)
        for key, word in (("start", "from"), ("until", "until")):
            if key in rule.to_json() and (found := re.search(_BOUND % word, when)):
                when, texts[key] = when.replace(found[0], ""), found[1]
        texts |= {"trigger": when, "task": old.task}
        texts |= {"args": _json(list(old.args)), "kwargs": _json(dict(old.kwargs))}
        texts |= {key: _option_text(key, old.options.get(key)) for key in _OPTIONS}
    return texts


def _amended(old: Entry | None, rule: Rule, changes: Mapping[str, Any]) -> Recurrence:
    """Return an entry's recurrence with the values of the fields that were changed."""
    base = old or Recurrence(rule)
    policy = replace(base.policy, **{key: changes[key] for key in changes.keys() & _KEYWORDS})
    # An exchange or a routing key would go on leading to the queue that it had.
    replaced = (changes.keys() & _OPTIONS) | (
        {"exchange", "routing_key"} if "queue" in changes else set()
    )
    options = {key: value for key, value in base.options.items() if key not in replaced}
    options |= {key: changes[key] for key in _OPTIONS if changes.get(key) not in (None, "")}
    args, kwargs = changes.get("args", base.args), changes.get("kwargs", base.kwargs)
    return Recurrence(rule, policy, None, tuple(args), kwargs, options)


def _stored(schedule: Schedule, name: str) -> _Stored:
    """A row that cannot be read gives an empty form, with which to write it afresh."""
    context = schedule._context
    if name in context.declared or context.in_code([name]):
        raise InvalidSchedule(f"Entry {shown(name)} is declared in code: change it there.")
    if (text := context.repository.get(ENTRIES, check.entry_name(name))) is None:
        raise context.unknown(name)
    context.refuse_if_mirrored(name, text)
    if not isinstance(entry := context.load(name, text), Entry):
        return _NOT_STORED
    return entry, rule_from_json(read_row(text)["trigger"]), version_of(text)


def _may_schedule(schedule: Schedule, task: str) -> bool:
    patterns = Settings.of(schedule._context.app).allowed_tasks
    return patterns is None or any(fnmatchcase(task, pattern) for pattern in patterns)


def _zone(text: str) -> tzinfo | None:
    """Take an offset as errors advise it and as people write it, such as UTC-05:00."""
    name = re.sub(r"(?i)^(?:UTC|GMT)(?=[+-]\d\d:\d\d$)", "", text.strip())
    return zone_of(name) if name else None


def _moment(key: str, text: str) -> object:
    return text and read_moment(text, key, time_alone=key == "start")


def _priority(text: str) -> int | None:
    if text and not (text.isdecimal() and len(text) <= 3 and int(text) <= 255):
        raise InvalidSchedule(f"{shown(text)} is not a priority: use a whole number from 0 to 255")
    return int(text) if text else None


def _expiry(text: str) -> float | None:
    seconds = duration(text, "expires") / SECOND if text else None
    return int(seconds) if seconds and seconds.is_integer() else seconds


def _option_text(key: str, value: object) -> str:
    if key == "expires" and isinstance(value, int | float) and value > 0:
        return str(Length(0, round(value * SECOND), False))
    return "" if value is None else str(value)


def _parsed(text: str, kind: type, example: str) -> Any:
    if ":***@" in text:
        raise InvalidSchedule("a password in it is hidden as ***: type it again")
    try:
        value = decode(text) if text else kind()
    except json.JSONDecodeError as error:
        raise InvalidSchedule(
            f"this is not JSON ({error}): write {example}, with double quotes"
        ) from None
    except (ArithmeticError, AttributeError, RecursionError, TypeError, ValueError):
        value = None  # One of Celery's typed values, with something else in it.
    if not isinstance(value, kind):
        raise InvalidSchedule(f"write {example}")
    return value


def _json(value: Any) -> str:
    """What a page would hide or could not carry is written as JSON's escape for it."""
    text = without_passwords(JSONEncoder(ensure_ascii=False).encode(value)) if value else ""
    return "".join(char if char.isprintable() else json.dumps(char)[1:-1] for char in text)


# What turns a field's text into its value, or raises InvalidSchedule. The fields in `_WHEN` are
# read here only so that a mistake is shown at the right one.
_READERS: dict[str, Callable[[str], Any]] = {
    "zone": _zone,
    **{key: partial(_moment, key) for key in ("start", "until")},
    "args": partial(_parsed, kind=list, example='a list, such as [42, "pdf"]'),
    "kwargs": partial(_parsed, kind=dict, example='an object, such as {"tenant": 42}'),
    "queue": str,
    "priority": _priority,
    "expires": _expiry,
    **{key: keyword.from_text for key, keyword in _KEYWORDS.items()},
}

# The checks word their errors for a programmer. These put such an error in the terms of a form.
_PLAIN_WORDS = {
    r"use seconds, a timedelta, or words such as": "write one such as",
    r"use seconds, a timedelta.*": f"write one such as {_EXAMPLES}",
    r"^(?:every|cron|at)\((['\"].*?['\"])\): ": r"\1: ",
    r"(?:every|cron)\((['\"].*?['\"])\)": r"\1",
    r" in cron\(\)": " in cron",
    r", or None for never": ", or leave it empty for never",
    r"(could be several zones.*): write a name": r"\1: replace it with a name",
    r"add DTSTART, or start= with a date": "add one, as in ', from 2030-01-31 09:00'",
    r"give its first run as start=": "add its first run, as in ', from 2030-01-31 09:00'",
    r"Give seconds as second=.*": "Leave out the seconds and the years",
    r"both in it and as (?:start=|a keyword)": "both in it and as its start or end",
    r"'(?:start|until|exclude)' does not go with 'at'.*": "a single run takes no start or end",
    r"has its own (\w+), and \1=(.*) too": r"has its own \1, and \2 was given too",
    r"^until=(.*) is before start=": r"the end \1 is before the start ",
    r"widen start and until": "widen its start and end",
    r"^\w+=(?=['\"\d-])": "",
    r"\b(\w+)\(\) (?=missing|takes|got)": r"\1 ",
}


def in_plain_words(text: str) -> str:
    for pattern, words in _PLAIN_WORDS.items():
        text = re.sub(pattern, words, text)
    return text


def as_sentence(text: str) -> str:
    text = without_passwords(in_plain_words(text))
    text = text[0].upper() + text[1:] if text.split()[0].isalpha() else text
    return text if text.endswith((".", "?")) else f"{text}."
