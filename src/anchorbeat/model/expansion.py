"""The messages of a run that only user code can tell: `when`, `for_each`, lazy arguments."""

import inspect
from collections.abc import Hashable, Iterator, Mapping
from dataclasses import replace
from functools import partial
from typing import Any

from anchorbeat.model.entry import Entry
from anchorbeat.model.message import Item, OutgoingMessage
from anchorbeat.model.run import derived_id

LONGEST_KEY = 1000


class Vetoed(Exception):
    """`when` said no."""


def is_wanted(message: OutgoingMessage) -> bool:
    when = message.entry.policy.when
    return not when or bool(when(message.run))


def messages(message: OutgoingMessage) -> Iterator[OutgoingMessage]:
    """Yield the messages for a run. This calls user code, which may be slow or raise."""
    entry, fixed_id = message.entry, message.fixed_id
    if not is_wanted(message):
        raise Vetoed
    if entry.policy.for_each is None:
        yield replace(message, entry=entry.evaluated())
        return
    same = message.planned, message.position, message.previous
    for pair in entry.policy.for_each(message.run):
        item = _item(entry, pair)
        task_id = fixed_id and derived_id(f"{fixed_id}:{item.key}")
        yield OutgoingMessage(
            entry.evaluated(), *same, item, task_id, message.request, message.kind
        )


def functions(entry: Entry) -> Hashable:
    """Return what is the same for entries that call the same code, even through closures."""
    return tuple(map(_code, (entry.policy.when, entry.policy.for_each, *entry.lazy_arguments)))


def _code(function: Any) -> object:
    while isinstance(function := inspect.unwrap(function), partial):
        function = function.func
    return getattr(function, "__code__", type(function))


def _item(entry: Entry, pair: Any) -> Item:
    if not isinstance(pair, tuple | list) or len(pair) != 2:
        what = f"a {type(pair).__name__}"  # Its value may be a secret argument.
        raise TypeError(f"for_each of {entry.name!r} yielded {what}: yield (key, args) pairs")
    # A file's name that is not UTF-8 has lone surrogates, which no message or store can carry.
    key, value = str(pair[0]).encode(errors="backslashreplace").decode(), pair[1]
    # A key that differs between processes would give the same item two ids, and two executions.
    if " at 0x" in key or len(key.encode()) > LONGEST_KEY:
        raise ValueError(
            f"for_each of {entry.name!r} yielded the key {key[:80]!r}: use a number or a text "
            f"of at most {LONGEST_KEY} bytes that is the same in every process"
        )
    if isinstance(value, Mapping):
        return Item(key, (), dict(value))
    return Item(key, tuple(value) if isinstance(value, tuple | list) else (value,), {})
