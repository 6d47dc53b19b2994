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
from typing import Any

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


class _Row(msgspec.Struct, array_like=True, forbid_unknown_fields=True, gc=False):
    """A row on its way to an `Entry`. Its trigger is left as text, which many rows share."""

    since: int
    task: str
    trigger: msgspec.Raw
    args: tuple[Any, ...] = ()
    kwargs: dict[str, Any] | None = None
    more: dict[str, Any] = {}


_read_usual_row = msgspec.json.Decoder(_Row).decode


def dump_entry(entry: Entry, rule: Rule) -> str:
    """Return the same text for the same entry, without its `since`. Defaults are left out."""
    policy = None if entry.policy is USUAL_POLICY else _unusual(entry.policy)
    parts = [entry.task, _packed(rule.to_json()), entry.args, dict(entry.kwargs or ())]
    if entry.options or entry.canvas or policy:
        more = {"options": dict(entry.options), "canvas": entry.canvas, "policy": policy}
        parts.append({key: value for key, value in more.items() if value})
    while not parts[-1]:
        parts.pop()
    return str(_encode(parts))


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
    row |= {key: value for key, value in zip(("args", "kwargs"), rest, strict=False) if value}
    return row | rest[2] if len(rest) > 2 else row


def version_of(text: str) -> str:
    """Return a digest of an entry's definition: its row, without the time since when it is owed."""
    with suppress(ValueError):  # A row that was not written by `stamped`.
        text = text[_skip_value(text, 1)[1] :] if text.startswith("[") else text
    return blake2b(text.encode(errors="replace"), digest_size=8).hexdigest()


def rule_of(text: str, zone: tzinfo) -> Rule:
    """Return a row's rule as it was declared. That of an entry just loaded is not parsed again."""
    return _read_trigger(bytes(_parsed(text).trigger), zone)[0]


def load_entry(name: str, text: str, zone: tzinfo, trigger: Trigger | None = None) -> Entry:
    """A caller that already has the row's trigger may pass it, which saves most of the work."""
    try:
        row = _parsed(text)
        more = row.more
        if trigger is None:
            rule, trigger = _read_trigger(bytes(row.trigger), zone)
        return Entry(
            name,
            trigger or rule.bind(name, zone),
            sys.intern(row.task),
            row.args,
            row.kwargs or NOTHING,
            dict(more["options"]) if "options" in more else NOTHING,
            _policy(**more["policy"]) if "policy" in more else USUAL_POLICY,
            more.get("canvas"),
            instant(row.since),
            True,
            _earlier(more["earlier"], name, zone) if "earlier" in more else (),
            born=instant(more["born"]) if "born" in more else 0,
        )
    except UNREADABLE as error:
        raise CorruptRecord(str(error)) from error


def _parsed(text: str) -> _Row:
    """msgspec reads the usual row three times as fast as `read_row`, which takes all the others.

    Those are rows of format 1, with earlier triggers, or with values that plain JSON lacks.
    """
    if "__type__" not in text:
        try:
            return _read_usual_row(text)
        except (msgspec.DecodeError, UnicodeError):
            pass
    row = read_row(text)
    trigger = msgspec.Raw(_encode(row["trigger"]))
    args, kwargs = tuple(row.get("args", ())), dict(row.get("kwargs", ()))
    return _Row(row["since"], row["task"], trigger, args, kwargs, more=row)


def _packed(trigger: dict[str, Any]) -> Any:
    if len(trigger) != 1 + ("tz" in trigger) or (kind := next(iter(trigger))) == "tz":
        return trigger
    return [kind, *trigger.values()]


def _unpacked(trigger: Any) -> Any:
    if isinstance(trigger, list):
        return dict(zip((trigger[0], "tz"), trigger[1:], strict=False))
    return trigger


@lru_cache(maxsize=4096)
def _read_trigger(text: bytes, zone: tzinfo) -> tuple[Rule, Trigger | None]:
    """Return the rule, and its trigger if that is the same for every entry."""
    rule = rule_from_json(_unpacked(loads(text.decode())))
    return rule, None if rule.depends_on_name else rule.bind("", zone)


def _earlier(rules: Earlier, name: str, zone: tzinfo) -> tuple[tuple[Trigger | None, int], ...]:
    return tuple(
        (rule_from_json(rule).bind(name, zone) if rule else None, instant(since))
        for rule, since in rules
    )


# Only stored policies are cached: one in code may hold a function that cannot be hashed.
@lru_cache(maxsize=1024)
def _unusual(policy: Policy) -> dict[str, Any]:
    """Return what differs from the defaults, under the keys that rows have."""
    return {_ROW_KEYS.get(name, name): value for name, value in unusual(policy).items()}


@lru_cache(maxsize=1024)
def _policy(**values: Any) -> Policy:
    checked = {_FIELDS[key].name: msgspec.convert(values[key], _FIELDS[key].type) for key in values}
    return Policy(**checked)
