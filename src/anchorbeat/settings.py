"""The Celery settings that start with `anchorbeat_`, read and checked in one place."""

import difflib
import ipaddress
import os
import re
import zoneinfo
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field
from datetime import timedelta, tzinfo
from functools import cache
from hashlib import blake2b
from pathlib import Path
from typing import Any, Literal, Self

import click
import tzdata
from tzlocal import get_localzone_name

from anchorbeat.errors import InvalidSchedule, InvalidSetting
from anchorbeat.triggers import zone_of

_PREFIX = "anchorbeat_"
# In UTF-8 bytes. The namespace is part of every key, and databases limit those.
_LONGEST_NAMESPACE = 100
_LONGEST_CLAIM = timedelta(days=3650).total_seconds()


@dataclass(frozen=True, slots=True)
class Settings:
    store_url: str | None = field(default=None, repr=False)
    namespace: str = "celery"
    # None: every schedule.
    schedules: frozenset[str] | None = None
    # For how many seconds a one-off that has run, or a run that was given up, is remembered.
    claim_ttl: float = timedelta(days=7).total_seconds()
    history_length: int = 30
    metrics_port: int | None = None
    metrics_address: str = "127.0.0.1"
    liveness_file: str | None = None
    always_apply_async: bool = False
    # Patterns for the tasks that a form may schedule. None: all of the app's.
    allowed_tasks: frozenset[str] | None = None
    # For the entries that name none. None: "all", or "latest" for Celery's own schedules.
    catch_up: Literal["all", "latest", "none"] | None = None

    @classmethod
    def of(cls, app: Any) -> Self:
        """Read an app's settings. Raise InvalidSetting for a bad value or a misspelt name."""
        given = _given(app)
        # A script is "__main__" only where it was started, so that name would split the state.
        if app.main and app.main not in ("__main__", "__mp_main__"):
            given.setdefault("namespace", ("anchorbeat_namespace (the app's name)", app.main))
        values = {}
        for name, (spelling, value) in given.items():
            read, remedy = _READERS[name]
            try:
                values[name] = read(value)
            except (TypeError, ValueError, click.BadParameter):
                shown = f"a {type(value).__name__} value" if name == "store_url" else repr(value)
                raise InvalidSetting(f"{spelling} cannot be {shown}. Give {remedy}.") from None
        return cls(**values)


def app_zone(app: Any) -> tzinfo:
    """Return the zone of `app.timezone`, which would cache it and so hide a later setting."""
    conf = app.conf
    try:
        return zone_of(conf.timezone or ("UTC" if conf.enable_utc else get_localzone_name()))
    except InvalidSchedule as error:
        raise InvalidSchedule(f"The setting timezone={error}") from None


def zones_in_use(zone: tzinfo) -> str:
    """Return a text that changes with the app's zone and with tzdata, and so with times of runs."""
    return f"{zone} {tzdata.IANA_VERSION} {_system_zones(zoneinfo.TZPATH)}"


@cache
def _system_zones(folders: tuple[str, ...]) -> str:
    """Return a digest of the system's zone files, which Python prefers to the tzdata package's."""
    digest = blake2b(digest_size=4)
    for folder in folders:
        for path in sorted(Path(folder).glob("[A-Z]*/**/*")) + sorted(Path(folder).glob("[A-Z]*")):
            with suppress(OSError):  # It is a folder.
                digest.update(path.read_bytes())
    return digest.hexdigest()


def _given(app: Any) -> dict[str, tuple[str, Any]]:
    """Return the spelling and the value of each of our settings that has a value."""
    app.conf.get("result_backend")  # Celery loads its configuration on the first read.
    namespace = (app.namespace or "celery").rstrip("_")
    given: dict[str, tuple[str, Any]] = {}
    for layer in reversed(app.conf.maps):
        found: dict[str, tuple[str, Any]] = {}
        for spelling in layer:
            if name := _recognize(spelling, namespace):
                other, value = found.setdefault(name, (spelling, layer[spelling]))
                if other != spelling and value != layer[spelling]:
                    raise InvalidSetting(f"{other} and {spelling} disagree. Remove one of them.")
        given |= found
    # An empty string is what an unset environment variable usually turns into.
    return {name: pair for name, pair in given.items() if pair[1] not in (None, "")}


@cache
def _recognize(spelling: str, namespace: str) -> str | None:
    """Return the field that a setting is for, or None if the setting is someone else's."""
    plain = re.sub(rf"^(celery|{re.escape(namespace)})_", "", str(spelling), flags=re.I).lower()
    known = [_PREFIX + name for name in _READERS]
    if plain in known:
        return plain.removeprefix(_PREFIX)
    cutoff = 0 if plain.startswith(_PREFIX) else 0.9
    for nearest in difflib.get_close_matches(plain, known, 1, cutoff):
        meant = spelling[: -len(plain)] + (nearest.upper() if spelling.isupper() else nearest)
        raise InvalidSetting(
            f"{spelling} is not a setting. Did you mean {meant}? There are {', '.join(known)}."
        )
    return None


def _text(value: Any) -> str:
    if not isinstance(value, str) or not value.strip():
        raise ValueError
    return value.strip()


def _namespace(value: Any) -> str:
    name = _text(value)
    if len(name.encode()) > _LONGEST_NAMESPACE:
        raise ValueError
    return name


def _names(value: Any) -> frozenset[str]:
    if isinstance(value, str):
        value = filter(str.strip, value.split(","))
    if not (names := frozenset(map(_text, value))):
        raise ValueError
    return names


def _seconds(value: Any) -> float:
    seconds = value.total_seconds() if isinstance(value, timedelta) else float(str(value))
    if not 0 < seconds <= _LONGEST_CLAIM:
        raise ValueError
    return seconds


def _as(kind: Callable[[str], Any]) -> Callable[[Any], Any]:
    """Read a value as click reads an option, since a setting often comes from the environment."""
    return lambda value: kind(str(value).strip())


def _address(value: Any) -> str:
    address = _text(value)
    return address if re.fullmatch(r"[\w.-]+", address) else str(ipaddress.ip_address(address))


_READERS: dict[str, tuple[Callable[[Any], Any], str]] = {
    "store_url": (_text, 'a URL as text, such as "redis://localhost:6379/0"'),
    "namespace": (_namespace, f'a name of at most {_LONGEST_NAMESPACE} bytes, such as "shop"'),
    "schedules": (_names, 'one or more names, such as ["default", "reports"], or None for all'),
    "claim_ttl": (_seconds, "seconds or a timedelta, above zero and up to ten years"),
    "history_length": (_as(click.IntRange(1, 1000)), "a whole number from 1 to 1000"),
    "catch_up": (
        _as(click.Choice(["all", "latest", "none"], case_sensitive=False)),
        '"all", "latest" or "none"',
    ),
    "metrics_port": (
        _as(click.IntRange(1, 65535)),
        "a port from 1 to 65535, or None for no metrics",
    ),
    "metrics_address": (_address, 'a host or an IP address with no port, such as "0.0.0.0"'),
    "liveness_file": (lambda value: _text(os.fspath(value)), 'a path, such as "/tmp/beat-alive"'),
    "always_apply_async": (_as(click.BOOL), "True or False"),
    "allowed_tasks": (_names, 'one or more names or patterns, such as ["shop.reports.*"]'),
}
