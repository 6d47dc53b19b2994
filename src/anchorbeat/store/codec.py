"""How one kind of value is kept in one table."""

import json
from collections.abc import Callable
from dataclasses import MISSING, dataclass, fields
from functools import cache
from typing import Any, Generic, TypeVar

from msgspec import DecodeError, to_builtins
from msgspec.json import decode

from anchorbeat.errors import CorruptRecord, shown
from anchorbeat.model.alerts import logger
from anchorbeat.store.drivers.base import Row, Table, to_json

K = TypeVar("K")
V = TypeVar("V")

dumps = json.JSONEncoder(separators=(",", ":"), check_circular=False).encode
UNREADABLE = (
    *(ValueError, TypeError, LookupError, AttributeError, OverflowError, RecursionError),
    *(CorruptRecord, DecodeError),  # In older msgspec, DecodeError is not a ValueError.
)


def loads(body: str) -> Any:
    """Do as `json.loads`, but several times faster for all that msgspec can read."""
    try:
        return decode(body)
    except (DecodeError, UnicodeError):  # It refuses NaN and lone surrogates.
        return json.loads(body)


def dump_struct(value: Any) -> str:
    """Return a msgspec `Struct` as JSON.

    msgspec neither writes nor reads a lone surrogate, which a user's note or a task's error may
    have. In these rows such a text is only for people to read, so it gets a question mark instead.
    """
    try:
        return to_json(value).decode()
    except UnicodeEncodeError:
        plain = to_builtins(value, enc_hook=str.__str__)
        return json.dumps(plain, ensure_ascii=False).encode(errors="replace").decode()


@dataclass(frozen=True, slots=True, eq=False)
class Codec(Generic[K, V]):
    table: Table
    load: Callable[[K, str], V]
    # Gives the body, and the row's place in an index.
    dump: Callable[[V], Row]
    # By default a key is its own text.
    key_text: Callable[[K], str] = str
    key_of: Callable[[str], Any] = str

    def read(self, key: K, body: str | None) -> V | None:
        """A row that cannot be read is logged, and counts as absent."""
        if body is None:
            return None
        try:
            return self.load(key, body)
        except UNREADABLE:
            report_damage(f"The row {shown(key)} of {self.table.name!r}", "It is passed over.")
            return None


def text_table(name: str, **options: Any) -> Codec[str, str]:
    """Describe a table whose values are the bodies themselves."""
    return Codec(Table(name, **options), lambda _, body: body, lambda body: (body, None, 0))


def report_damage(what: str, remedy: str) -> None:
    logger.error("%s is missing or garbled. %s", what, remedy, extra={"event": "damage"})


def instant(value: Any) -> int:
    if type(value) is not int or not -(2**55) < value <= 2**60:
        raise ValueError(f"{value!r} is not an instant")
    return value


def optional_instant(value: Any) -> int | None:
    return None if value is None else instant(value)


def unusual(value: Any) -> dict[str, Any]:
    """Return the fields of a dataclass that differ from their defaults."""
    kind: type = type(value)
    return {
        name: given
        for name, default in _defaults(kind)
        if (given := getattr(value, name)) != default
    }


@cache
def _defaults(kind: Any) -> list[tuple[str, Any]]:
    return [
        (each.name, each.default if each.default_factory is MISSING else each.default_factory())
        for each in fields(kind)
        if each.default is not MISSING or each.default_factory is not MISSING
    ]
