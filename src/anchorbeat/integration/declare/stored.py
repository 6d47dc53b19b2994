"""Entries added at run time, as JSON. Reading one imports nothing and unpickles nothing."""

import json
import sys
from collections.abc import Mapping
from dataclasses import fields
from datetime import tzinfo
from functools import lru_cache
from types import MappingProxyType
from typing import Any

from kombu.utils import json as kombu_json

from anchorbeat.errors import CorruptRecord
from anchorbeat.model.entry import Entry, Policy
from anchorbeat.repository.codec import UNREADABLE, instant
from anchorbeat.triggers import rule_from_json
from anchorbeat.triggers.base import Rule

# As in Celery's messages, arguments may also be dates, decimals, UUIDs and bytes.
JSONEncoder, object_hook = kombu_json.JSONEncoder, kombu_json.object_hook
_encode = JSONEncoder(separators=(",", ":"), sort_keys=True, allow_nan=False).encode
decode = json.JSONDecoder(object_hook=object_hook).decode

_NOTHING: Mapping[str, Any] = MappingProxyType({})
# In a row, "deadline" has always meant `starting_deadline`.
_ROW_KEYS = {"starting_deadline": "deadline", "deadline": "run_deadline"}
_FIELDS = {_ROW_KEYS.get(field.name, field.name): field for field in fields(Policy)}
_OPTIONAL = {"deadline": int, "run_deadline": int, "pause_after": int, "renamed_from": str}


def dump_entry(entry: Entry, rule: Rule) -> str:
    """Return the same text for the same entry, without its `since`. Defaults are left out."""
    data = {
        "args": entry.args,
        "kwargs": dict(entry.kwargs),
        "options": dict(entry.options),
        "canvas": entry.canvas,
        "policy": _unusual(entry.policy),
    }
    data = {key: value for key, value in data.items() if value}
    text: str = _encode({**data, "task": entry.task, "trigger": rule.to_json()})
    return text


def stamped(dumped: str, since: int) -> str:
    """Return the row. An entry is checked before it is known from when it is owed."""
    return f'{{"since":{since},{dumped[1:]}'


def load_entry(name: str, text: str, zone: tzinfo) -> Entry:
    try:
        return _entry(name, decode(text), zone)
    except UNREADABLE as error:
        raise CorruptRecord(str(error)) from error


def _entry(name: str, data: dict[str, Any], zone: tzinfo) -> Entry:
    earlier = data.get("earlier", ())
    return Entry(
        name,
        rule_from_json(data["trigger"]).bind(name, zone),
        sys.intern(data["task"]),
        tuple(data.get("args", ())),
        dict(data["kwargs"]) if "kwargs" in data else _NOTHING,
        dict(data["options"]) if "options" in data else _NOTHING,
        _policy(**data.get("policy", _NOTHING)),
        data.get("canvas"),
        instant(data["since"]),
        stored=True,
        earlier=tuple((rule_from_json(rule).bind(name, zone), instant(at)) for rule, at in earlier),
    )


def unusual(policy: Policy) -> dict[str, Any]:
    """Return what differs from the defaults, under the keys that rows have."""
    values = {key: getattr(policy, field.name) for key, field in _FIELDS.items()}
    return {key: value for key, value in values.items() if value != _FIELDS[key].default}


# Only stored policies are cached: one in code may hold a function that cannot be hashed.
_unusual = lru_cache(maxsize=1024)(unusual)


@lru_cache(maxsize=1024)
def _policy(**values: Any) -> Policy:
    for name, value in values.items():
        if type(value) is not _OPTIONAL.get(name, type(_FIELDS[name].default)):
            raise ValueError(f"{name} cannot be {value!r}")
    return Policy(**{_FIELDS[name].name: value for name, value in values.items()})
