"""An entry as the text fields of a form, and back. Django's admin and Flower's page share this."""

import json
import re
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace
from datetime import datetime
from fnmatch import fnmatchcase
from typing import Any, NamedTuple, get_args

from anchorbeat.control.context import ControlContext, suggestion
from anchorbeat.control.edit.validation import validate
from anchorbeat.control.schedule import Schedule
from anchorbeat.control.views import Effect
from anchorbeat.declare import Recurrence
from anchorbeat.declare import keywords as check
from anchorbeat.declare.stored import JSONEncoder, decode, read_row
from anchorbeat.errors import InvalidSchedule, shown
from anchorbeat.model.canvas import names_with_links
from anchorbeat.model.entry import LONGEST_NAME, CatchUp, Entry, Overlap, Policy
from anchorbeat.model.masking import without_passwords
from anchorbeat.settings import Settings
from anchorbeat.store.tables import ENTRIES
from anchorbeat.triggers import rule_from_json, rule_from_text, rule_to_text, zone_of
from anchorbeat.triggers.base import Rule
from anchorbeat.triggers.intervals import Length


class Field(NamedTuple):
    label: str
    help: str
    choices: tuple[str, ...] = ()


_EXAMPLES = "'weekday at 9am', '10 minutes', '0 9 * * *' or '2030-01-31 09:00'"

# A form also sends back "version", hidden. The choices of "task" are `EntryForm.tasks`. Of the
# sending options only the queue is offered, since others, such as `link`, can name any task.
FIELDS = {
    "name": Field("Name", "Unique, such as tenant:42:report."),
    "task": Field("Task", ""),
    "trigger": Field("When", f"Such as {_EXAMPLES}."),
    "zone": Field("Time zone", "Such as Europe/Paris. Empty for the app's zone."),
    "args": Field("Arguments", 'A JSON list, such as [42, "pdf"].'),
    "kwargs": Field("Keyword arguments", 'A JSON object, such as {"tenant": 42}.'),
    "queue": Field("Queue", "Empty for the task's usual queue."),
    "catch_up": Field("Missed runs", "Which to send after downtime.", get_args(CatchUp)),
    "overlap": Field("Overlap", "If the run before has not finished.", get_args(Overlap)),
    "jitter": Field("Jitter", "Send each run up to this much later, such as 5 minutes."),
    "deadline": Field("Deadline", "A run is overdue if it has not succeeded within this time."),
    "pause_after": Field("Pause after", "This many failed runs in a row."),
}
_KEYWORDS = ("catch_up", "overlap", "jitter", "deadline", "pause_after")
_RUNS_SHOWN = 5

_Stored = tuple[Entry | None, Rule | None]


def allowed_tasks(schedule: Schedule) -> list[str]:
    """Return the app's own tasks, as far as `anchorbeat_allowed_tasks` lets forms choose them."""
    context = schedule._context
    context.declared  # noqa: B018 - this imports the task modules
    patterns = Settings.of(context.app).allowed_tasks
    own = (task for task in context.app.tasks if not task.startswith("celery."))
    return sorted(task for task in own if _matches(task, patterns))


def read_trigger(text: str, zone: str = "") -> Rule:
    try:
        return rule_from_text(text, tz=zone.strip() or None)
    except InvalidSchedule as error:  # A form cannot take the Python values that this advises.
        problem = re.sub("use seconds, a timedelta.*", f"write one such as {_EXAMPLES}", str(error))
        raise InvalidSchedule(problem) from None


def trigger_fields(rule: Rule) -> tuple[str, str]:
    """Return what `read_trigger` takes. A Celery crontab stays one, as cron's days differ."""
    text, zone = rule_to_text(rule), rule.to_json().get("tz") or ""
    return text.removesuffix(f", {zone}").removesuffix(f", TZ={zone}"), zone


class EntryForm:
    """Adds an entry or, given a name, edits that one. `data` is checked, and not yet saved.

    A field that is missing from the data, or that comes back as it was shown, keeps its stored
    value. So does everything that has no field.
    """

    def __init__(
        self, schedule: Schedule, name: str | None, stored: _Stored, allowed: list[str]
    ) -> None:
        self._schedule, self._context, self._name = schedule, schedule._context, name
        (self._old, self._old_rule), self._allowed = stored, allowed
        self._call: tuple[str, Any, Recurrence] | None = None
        self.initial = self._texts()
        self.tasks = sorted({*self._allowed, self.initial["task"]} - {""})
        # What to show in the fields.
        self.values = dict(self.initial)
        # By field. What concerns the whole form is under "".
        self.errors: dict[str, str] = {}
        # These two are filled in whenever the trigger can be read, whatever else is wrong.
        self.description = ""
        self.next_runs: list[datetime] = []

    @classmethod
    def open(
        cls, schedule: Schedule, name: str | None = None, data: Mapping[str, str] | None = None
    ) -> "EntryForm":
        stored = (None, None) if name is None else _stored(schedule._context, name)
        form = cls(schedule, name, stored, allowed_tasks(schedule))
        if data is not None:
            form.values |= {key: data[key] for key in FIELDS if key in data}
            form.values["version"] = ""
            if name is not None:
                form.values |= {"name": name, "version": data.get("version", "")}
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
            raise InvalidSchedule(" ".join(self.errors.values()) or "The form has no data.")
        return self._schedule.add(*self._call, version=self.values["version"])

    def _texts(self) -> dict[str, str]:
        old, texts = self._old, dict.fromkeys([*FIELDS, "version"], "")
        policy = old.policy if old else Policy()
        texts |= {"name": self._name or "", "catch_up": policy.catch_up, "overlap": policy.overlap}
        if old and self._old_rule:
            texts["trigger"], texts["zone"] = trigger_fields(self._old_rule)
            texts |= {"task": old.task, "version": old.version}
            texts |= {"args": _json(list(old.args)), "kwargs": _json(dict(old.kwargs))}
            texts |= {"jitter": _length(policy.jitter), "deadline": _length(policy.deadline)}
            texts["queue"] = str(old.options.get("queue") or "")
            texts["pause_after"] = str(policy.pause_after or "")
        return texts

    def _check(self) -> None:
        old = self._old
        if self.values["version"] != self.initial["version"]:
            self.errors[""] = (
                "This entry has been changed since the page was opened, so nothing was saved. "
                "Open it again, and redo the edit."
            )
        with self._blaming("name"):
            if self._name is None and self._context.find(check.entry_name(self.name)):
                raise InvalidSchedule(f"there is already an entry named {shown(self.name)}")
        self._check_task()
        rule = self._rule()
        args = self._read("args", old.args if old else (), _args)
        kwargs = self._read("kwargs", old.kwargs if old else {}, _kwargs)
        options, policy = dict(old.options if old else {}), old.policy if old else Policy()
        if "queue" in self.changed:
            # An exchange or a routing key would go on leading to the queue that it had.
            for key in ("queue", "exchange", "routing_key"):
                options.pop(key, None)
            options |= {"queue": queue} if (queue := self.values["queue"].strip()) else {}
        for key in set(_KEYWORDS).intersection(self.changed):
            with self._blaming(key):
                policy = _with_keyword(policy, key, self.values[key].strip())
        if self.errors or rule is None:
            return
        task = self.values["task"].strip()
        target = old.canvas if old and old.canvas and task == old.task else task
        call = self.name, target, Recurrence(rule, policy, None, args, kwargs, options)
        try:
            validate(self._context, *call)
        except InvalidSchedule as error:
            self.errors[""] = as_sentence(str(error).removeprefix(f"Entry {shown(self.name)}: "))
        else:
            self._call = call

    def _check_task(self) -> None:
        """An entry for a task that is not on offer, such as another app's, may only be retimed."""
        task, old = self.values["task"].strip(), self._old
        kept: dict[str, Any] = {"options": old.options if old else {}}
        if old and task == old.task:
            kept = {**(old.canvas or {}), **kept}
            # Celery keeps a canvas's steps among its keyword arguments, so these could name others.
            if old.canvas and "kwargs" in self.changed:
                self.errors["kwargs"] = "These cannot be changed for a chain, group or chord."
        elif task not in self._allowed:
            hint = suggestion(task, self._allowed) if task else ""
            self.errors["task"] = f"Choose one of the tasks on offer.{hint}"
            return
        patterns = Settings.of(self._context.app).allowed_tasks
        for each in sorted(names_with_links({"task": task, **kept}).difference(self._allowed)):
            if not _matches(each, patterns):
                self.errors["task"] = f"{shown(each)} may not be scheduled from here."
            else:
                for key in {"task", "args", "kwargs", "queue"}.intersection(self.changed):
                    self.errors[key] = f"This cannot be changed, as {shown(each)} is not on offer."

    def _rule(self) -> Rule | None:
        if self._old_rule and {"trigger", "zone"}.isdisjoint(self.changed):
            self._preview(self._old_rule)
            return self._old_rule
        with self._blaming("zone"):
            if zone := self.values["zone"].strip():
                zone_of(zone)
            with self._blaming("trigger"):
                self._preview(rule := read_trigger(self.values["trigger"], zone))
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

    def _read(self, key: str, stored: Any, read: Callable[[str], Any]) -> Any:
        if key in self.changed:
            with self._blaming(key):
                text = self.values[key].strip()
                if ":***@" in text:
                    raise InvalidSchedule("a password in it is hidden as ***: type it again")
                return read(text)
        return stored

    @contextmanager
    def _blaming(self, key: str) -> Iterator[None]:
        try:
            yield
        except InvalidSchedule as error:
            self.errors[key] = as_sentence(str(error))


def _stored(context: ControlContext, name: str) -> _Stored:
    """A row that cannot be read gives an empty form, with which to write it afresh."""
    if name in context.declared or context.in_code([name]):
        raise InvalidSchedule(f"Entry {shown(name)} is declared in code: change it there.")
    if (text := context.repository.get(ENTRIES, check.entry_name(name))) is None:
        raise context.unknown(name)
    if not isinstance(entry := context.load(name, text), Entry):
        return None, None
    return entry, rule_from_json(read_row(text)["trigger"])


def _matches(task: str, patterns: frozenset[str] | None) -> bool:
    return patterns is None or any(fnmatchcase(task, pattern) for pattern in patterns)


def _with_keyword(policy: Policy, key: str, text: str) -> Policy:
    if not text:
        return replace(policy, **{key: getattr(Policy(), key)})
    is_number = text.isdecimal() and len(text) < 20
    return check.amended(policy, {key: int(text) if is_number else text})


def _args(text: str) -> tuple[Any, ...]:
    return tuple(_parsed(text, list, 'a list, such as [42, "pdf"]'))


def _kwargs(text: str) -> Mapping[str, Any]:
    return check.mapping("kwargs", _parsed(text, dict, 'an object, such as {"tenant": 42}'))


def _parsed(text: str, kind: type, example: str) -> Any:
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


def _length(microseconds: int | None) -> str:
    return str(Length(0, microseconds, False)) if microseconds else ""


def as_sentence(text: str) -> str:
    """A keyword or a call at the start, such as tz= or cron(...), keeps its case."""
    text = without_passwords(text)
    text = text[0].upper() + text[1:] if text.split()[0].isalpha() else text
    return text if text.endswith((".", "?")) else f"{text}."
