"""Telling whether two replicas send to the same broker.

Replicas that share a schedule and not a broker are two environments on one store by mistake:
only the leader's workers get any run.
"""

import re
from collections.abc import Collection, Mapping, Sequence
from typing import Any
from urllib.parse import parse_qs, unquote, urlsplit

_FAMILIES = {"amqps": "amqp", "pyamqp": "amqp", "librabbitmq": "amqp", "rediss": "redis"}
_USUAL_PORTS = {"amqp": (5672, 5671), "redis": (6379,), "sentinel": (26379,)}
_USUAL_PATHS = {"amqp": "/", "redis": "0", "sentinel": "0", "redis+socket": "0"}
_LOOPBACK = (None, "127.0.0.1", "::1")
# Transport options that lead to other queues at the same address.
_SEPARATING = ("global_keyprefix", "master_name", "queue_name_prefix", "region")


def addresses(
    urls: str | Sequence[str] | None, options: Mapping[str, Any] | None
) -> tuple[str, ...]:
    """Return one spelling of each failover URL, without credentials. Empty if unreadable."""
    listed = urls or "amqp://"
    listed = listed.split(";") if isinstance(listed, str) else listed
    try:
        return tuple(
            sorted({_address(url.strip(), options or {}) for url in listed if url.strip()})
        )
    except ValueError:  # Connecting reports it.
        return ()


def differ(ours: Collection[str], theirs: Collection[str]) -> bool:
    """One shared address makes one cluster. An unknown broker differs from none."""
    return bool(ours and theirs) and set(ours).isdisjoint(theirs)


def conflict(schedule: str, leader: Collection[str], standby: Collection[str]) -> str:
    return (
        f"The leader of schedule {schedule!r} sends to {' or '.join(leader)}, but a standby has "
        f"the broker {' or '.join(standby)}, which gets no runs. Give each environment its own "
        "anchorbeat_namespace. If the broker is moving, this ends when the old replicas stop. "
        "If both are one broker, give every replica the same broker_url."
    )


def _address(url: str, options: Mapping[str, Any]) -> str:
    if "://" not in url:
        raise ValueError  # It may be the tail of a password that has a semicolon.
    # Everything up to the last @ goes first, so that no part of a password passes for a path.
    parts = urlsplit(re.sub(r"(?s)://.*@", "://", url))
    family = _FAMILIES.get(parts.scheme, parts.scheme)
    host = "localhost" if parts.hostname in _LOOPBACK else str(parts.hostname).rstrip(".")
    port = "" if parts.port in (None, *_USUAL_PORTS.get(family, ())) else f":{parts.port}"
    paths = [unquote(parts.path[1:]), *parse_qs(parts.query).get("virtual_host", ())]
    if family == "filesystem":
        paths = [str(options.get("data_folder_out", "data_out")).removeprefix("./").strip("/")]
    path = "".join(f"/{part}" for part in paths if part not in ("", _USUAL_PATHS.get(family)))
    query = "&".join(f"{name}={options[name]}" for name in _SEPARATING if options.get(name))
    return f"{family}://{host}{port}{path}{'?' * bool(query)}{query}"
