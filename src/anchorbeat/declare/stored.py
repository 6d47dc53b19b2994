"""Entries added at run time, as JSON. Reading one imports nothing and unpickles nothing.

There may be millions, so a row is a list, from whose end empty parts are left out:

    [since, task, trigger, args, kwargs, {"options": ..., "canvas": ..., "policy": ...}]

After a change of trigger, `since` is `[since, [[earlier trigger, its since], ...]]`. If the name
was in use before, the entry's incarnation follows there as a third item. A trigger with no more
than a zone is `[kind, value, zone]`. Rows of format 1 are objects with all parts named.
"""

import json
import sys
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import fields
from datetime import tzinfo
from functools import lru_cache
from hashlib import blake2b
from typing import Any, get_args

import msgspec
from kombu.utils import json as kombu_json

from anchorbeat.declare.keywords import NOTHING
from anchorbeat.errors import CorruptRecord
from anchorbeat.model.entry import USUAL_POLICY, Entry, Policy
from anchorbeat.store.codec import UNREADABLE, instant, loads, unusual
from anchorbeat.triggers.base import Rule, Trigger
from anchorbeat.triggers.rules import rule_from_json

# As in Celery's messages, arguments may also be dates, decimals, UUIDs and bytes.
JSONEncoder, object_hook = kombu_json.JSONEncoder, kombu_json.object_hook
_encode = JSONEncoder(separators=(",", ":"), allow_nan=False).encode
_skip_value = json.JSONDecoder().raw_decode
decode = json.JSONDecoder(object_hook=object_hook).decode

# Each trigger that an entry had before, as data (None if it planned no run), and from when.
Earlier = Sequence[tuple[dict[str, Any] | None, int]]

# Format 1 stored `starting_deadline` under the key "deadline", so the keyword has another key.
_ROW_KEYS = {"starting_deadline": "deadline", "deadline": "run_deadline"}
_FIELDS = {_ROW_KEYS.get(field.name, field.name): field for field in fields(Policy)}


class _UsualRow(msgspec.Struct, array_like=True, forbid_unknown_fields=True, gc=False):
    """A row whose trigger has never changed. That is left as text, which many rows share."""

    since: int
    task: str
    trigger: msgspec.Raw
    args: tuple[Any, ...] = ()
    kwargs: dict[str, Any] | None = None
    more: dict[str, Any] | None = None


_read_usual_row = msgspec.json.Decoder(_UsualRow).decode


def dump_entry(entry: Entry, rule: Rule) -> str:
    """Return the same text for the same entry, without its `since`. Defaults are left out."""
    policy = None if entry.policy is USUAL_POLICY else _unusual(entry.policy)
    parts = [entry.task, _packed(rule.to_json()), entry.args]
    if entry.options or entry.canvas or policy:
        more = {"options": dict(entry.options), "canvas": entry.canvas, "policy": policy}
        parts += [dict(entry.kwargs), {key: value for key, value in more.items() if value}]
    elif entry.kwargs:
        parts.append(dict(entry.kwargs))
    elif not entry.args:
        parts.pop()
    text: str = _encode(parts)
    return text


def stamped(dumped: str, since: int, earlier: Earlier = (), born: int = 0) -> str:
    """Return the whole row. `since` is added last, as only the storing transaction knows it."""
    stamp = _encode([since, earlier, born][: 3 if born else 2]) if earlier or born else since
    return f"[{stamp},{dumped[1:]}"


def has_definition(text: str, dumped: str) -> bool:
    """Whether a row's text is what `dump_entry` gave. If not, it may still mean the same."""
    stamp, _, rest = text.partition(",")
    return rest == dumped[1:] and stamp[1:].isdecimal()


def read_row(text: str) -> dict[str, Any]:
    """Return a row's parts by name. Its "trigger" is what `rule_from_json` takes."""
    data = decode(text) if "__type__" in text else loads(text)
    if isinstance(data, dict):
        return data
    since, task, trigger, *rest = data
    stamp = since if isinstance(since, list) else (since, ())
    row = dict(zip(("since", "earlier", "born"), stamp, strict=False))
    row |= {"task": task, "trigger": _unpacked(trigger)}
    if rest and rest[0]:
        row["args"] = rest[0]
    if len(rest) > 1 and rest[1]:
        row["kwargs"] = rest[1]
    return row | rest[2] if len(rest) > 2 else row


def version_of(text: str) -> str:
    """Return a digest of an entry's definition: its row, without the time since when it is owed."""
    with suppress(ValueError):  # A row that was not written by `stamped`.
        text = text[_skip_value(text, 1)[1] :] if text.startswith("[") else text
    return blake2b(text.encode(errors="replace"), digest_size=8).hexdigest()


def rule_of(text: str, zone: tzinfo) -> Rule:
    """Return a row's rule as it was declared. That of an entry just loaded is not parsed again."""
    try:
        return _read_trigger(bytes(_read_usual_row(text).trigger), zone)[0]
    except (msgspec.DecodeError, UnicodeError):
        return rule_from_json(read_row(text)["trigger"])


def load_entry(name: str, text: str, zone: tzinfo) -> Entry:
    try:
        return _usual_entry(name, text, zone) or _entry(name, read_row(text), zone)
    except UNREADABLE as error:
        raise CorruptRecord(str(error)) from error


def _packed(trigger: dict[str, Any]) -> Any:
    if len(trigger) != 1 + ("tz" in trigger) or (kind := next(iter(trigger))) == "tz":
        return trigger
    return [kind, *trigger.values()]


def _unpacked(trigger: Any) -> Any:
    if isinstance(trigger, list):
        return dict(zip((trigger[0], "tz"), trigger[1:], strict=False))
    return trigger


def _usual_entry(name: str, text: str, zone: tzinfo) -> Entry | None:
    """Read a row as `_entry` does, but three times as fast. Return None if it is an unusual one."""
    if "__type__" in text:
        return None
    try:
        row = _read_usual_row(text)
    except (msgspec.DecodeError, UnicodeError):
        return None
    (rule, trigger), more = _read_trigger(bytes(row.trigger), zone), row.more
    return Entry(
        name,
        trigger or rule.bind(name, zone),
        sys.intern(row.task),
        row.args,
        row.kwargs or NOTHING,
        dict(more["options"]) if more and "options" in more else NOTHING,
        _policy(**more["policy"]) if more and "policy" in more else USUAL_POLICY,
        more.get("canvas") if more else None,
        instant(row.since),
        True,
    )


@lru_cache(maxsize=8192)
def _read_trigger(text: bytes, zone: tzinfo) -> tuple[Rule, Trigger | None]:
    """Return the rule, and its trigger if that is the same for every entry."""
    rule = rule_from_json(_unpacked(loads(text.decode())))
    return rule, None if rule.depends_on_name else rule.bind("", zone)


def _entry(name: str, data: dict[str, Any], zone: tzinfo) -> Entry:
    earlier = [
        (rule_from_json(rule).bind(name, zone) if rule else None, instant(since))
        for rule, since in data.get("earlier", ())
    ]
    return Entry(
        name,
        rule_from_json(data["trigger"]).bind(name, zone),
        sys.intern(data["task"]),
        tuple(data.get("args", ())),
        dict(data["kwargs"]) if "kwargs" in data else NOTHING,
        dict(data["options"]) if "options" in data else NOTHING,
        _policy(**data["policy"]) if "policy" in data else USUAL_POLICY,
        data.get("canvas"),
        instant(data["since"]),
        stored=True,
        earlier=tuple(earlier),
        born=instant(data.get("born", 0)),
    )


# Only stored policies are cached: one in code may hold a function that cannot be hashed.
@lru_cache(maxsize=1024)
def _unusual(policy: Policy) -> dict[str, Any]:
    """Return what differs from the defaults, under the keys that rows have."""
    return {_ROW_KEYS.get(name, name): value for name, value in unusual(policy).items()}


@lru_cache(maxsize=1024)
def _policy(**values: Any) -> Policy:
    for name, value in values.items():
        # A row leaves defaults out, so an optional field has a value of its first type.
        field = _FIELDS[name]
        kind = get_args(field.type)[0] if field.default is None else type(field.default)
        kind = str if name == "catch_up" else kind
        if type(value) is not kind:
            raise ValueError(f"{name} cannot be {value!r}")
    return Policy(**{_FIELDS[name].name: value for name, value in values.items()})
