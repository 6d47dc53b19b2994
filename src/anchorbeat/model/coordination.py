"""The rows by which processes coordinate: the leader's lease and checkpoint, and all heartbeats.

After a small step back of the clock, no run is repeated, since each entry has its own position. A
checkpoint that is further ahead than CLOCK_CORRECTION must have followed a wrong clock, and waiting
for it could take years, so the schedule is rewound.

The lease also says which broker its holder sends to. Replicas that share a schedule and not a
broker are two environments on one store by mistake, and only the leader's workers get any run.
"""

import re
from collections.abc import Collection, Mapping, Sequence
from typing import Any, NamedTuple
from urllib.parse import parse_qs, unquote, urlsplit

from anchorbeat.triggers.instants import HOUR, SECOND

CLOCK_CORRECTION = 3 * HOUR
_ALTERNATION_LASTS = HOUR

_FAMILIES = {"amqps": "amqp", "pyamqp": "amqp", "librabbitmq": "amqp", "rediss": "redis"}
_USUAL_PORTS = {"amqp": (5672, 5671), "redis": (6379,), "sentinel": (26379,)}
_USUAL_PATHS = {"amqp": "/", "redis": "0", "sentinel": "0", "redis+socket": "0"}
_LOOPBACK = (None, "127.0.0.1", "::1")
# Transport options that lead to other queues at the same address.
_SEPARATING = ("global_keyprefix", "master_name", "queue_name_prefix", "region")

WORKER_HEARTBEAT = 3 * SECOND
# A worker is suspect once it has been silent for this long.
WORKER_SILENCE = 15 * SECOND
# It is dead if it then stays silent for this long while the store is well. The second wait lets it
# report after an outage, even one that nobody else has noticed.
TIME_TO_REPORT = 10 * SECOND


class Lease(NamedTuple):
    holder: str | None
    # Never repeats, so that a replica that leads again is not taken for its earlier self.
    term: str
    broker: tuple[str, ...] = ()  # Where its holder sends, or its last one did.
    # The broker before that one, and when a leader last went back to the one before.
    earlier_broker: tuple[str, ...] = ()
    returned_at: int = 0
    # The address at which its holder reaches the store. Format 2 did not record it.
    store: str = ""

    def following(self, last: "Lease | None", now: int) -> "Lease":
        """Return it with what the last lease says of brokers. A real move happens only once."""
        if last is None:
            return self
        if not brokers_differ(self.broker, last.broker):
            return self._replace(earlier_broker=last.earlier_broker, returned_at=last.returned_at)
        is_back = not set(self.broker).isdisjoint(last.earlier_broker)
        return self._replace(earlier_broker=last.broker, returned_at=now if is_back else 0)

    def alternation(self, schedule: str, now: int) -> str | None:
        """Return the problem, if leaders with two brokers have lately taken turns."""
        if not self.returned_at or now - self.returned_at > _ALTERNATION_LASTS:
            return None
        return (
            f"The leaders of schedule {schedule!r} take turns between the brokers "
            f"{' or '.join(self.broker)} and {' or '.join(self.earlier_broker)}, so each gets only "
            "some runs. Give each environment its own anchorbeat_namespace. If a move of the "
            "broker was rolled back, this ends within an hour."
        )


class Checkpoint(NamedTuple):
    # Every run due up to here has been sent or skipped, or is in the backlog.
    reached: int = 0
    # Makes each write differ from the last, and shows when the store has gone back in time.
    serial: int = 0
    # Stands for the leader's code entries, so that a standby can tell whether it has others.
    digest: str = ""
    # The zone and tzdata under which every entry has been indexed. Empty while that is redone.
    indexed_in: str = ""
    # Where the schedule stood before it was rewound to follow a corrected clock, and where after.
    high: int | None = None
    rewound_to: int | None = None
    # The app's zone, and the last few that it had before, each with the instant at which it ended.
    zone: str = ""
    earlier_zones: tuple[tuple[str, int], ...] = ()

    def in_zones(self, zones: str, since: int) -> "Checkpoint":
        """Return it for a leader with this zone and tzdata, which it has had since an instant."""
        old, new = self.zone or self.indexed_in.partition(" ")[0], zones.partition(" ")[0]
        earlier = self.earlier_zones
        if old not in ("", new):
            earlier = (*earlier[-4:], (old, since))
        # Until all rows are rewritten the index is a mix, even if the old zone comes back.
        indexed_in = zones if zones == self.indexed_in else ""
        return self._replace(indexed_in=indexed_in, zone=new, earlier_zones=earlier)

    def is_behind(self, seen: "Checkpoint | None") -> bool:
        """Whether the store has lost writes since one was seen, and no leader has caught up."""
        return seen is not None and self.serial < seen.serial and self.reached <= seen.reached

    def corrected(self, now: int) -> "Checkpoint | None":
        """Return the checkpoint to go on from, if the clock has made this one wrong."""
        reached, high = self.reached, self.high
        if reached - now > CLOCK_CORRECTION:
            high = max(reached, high or reached)
            return self._replace(reached=now, high=high, rewound_to=now, indexed_in="")
        # The clock has leapt back to where it was: it was the rewind that followed a wrong clock.
        if high is not None and now >= high > reached + CLOCK_CORRECTION:
            return self._replace(reached=high, high=None, rewound_to=None)
        return None


def broker_addresses(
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


def brokers_differ(ours: Collection[str], theirs: Collection[str]) -> bool:
    """One shared address makes one cluster. An unknown broker differs from none."""
    return bool(ours and theirs) and set(ours).isdisjoint(theirs)


def broker_conflict(schedule: str, leader: Collection[str], standby: Collection[str]) -> str:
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


class Heartbeat(NamedTuple):
    """A replica's sign of life."""

    replica: str
    # By the store's clock.
    until: int
    # The replica's own clock when it wrote this.
    clock: int
    alerts: list[str]
    # The addresses that it sends to.
    broker: tuple[str, ...] = ()
    # The default queue of its app.
    queue: str = ""
    # Why work is not being done, which makes `status` fail. A standby sets it if the leader is
    # another app, and a leader if it cannot read django-celery-beat's rows.
    problem: str = ""


class WorkerHeartbeat(NamedTuple):
    # Celery's name for the worker, "#" and a random id, since a restarted one has the same name.
    worker: str
    # By the store's clock. 0 once the worker has shut down.
    until: int
    queues: tuple[str, ...] = ()
    # Names of other workers that have lately given runs back because they cannot use the store.
    cut_off: tuple[str, ...] = ()
    # Set by a process that has found it silent. Its next heartbeat clears this.
    suspected_at: int | None = None
    # False on a pool that cannot stop a task that is running, such as the threads pool.
    can_terminate: bool = True
    # Whether its consumer is not reading from the broker, as on a solo pool that runs a task. The
    # broker may then have sent it messages that it knows nothing of.
    is_blocked: bool = False

    @property
    def hostname(self) -> str:
        return self.worker.rpartition("#")[0]

    def is_dead(self, now: int, store_failed_at: int) -> bool:
        """`store_failed_at` is when the asker last could not use the store."""
        has_left = self.until == 0
        return has_left or now - max(self.suspected_at or now, store_failed_at) >= TIME_TO_REPORT


class QueueReport(NamedTuple):
    """Says that a worker that reports has served a queue."""

    # When the newest run that it has received from there was sent, or 0.
    reached: int
    expires_at: int


class Survey(NamedTuple):
    """What the broker and the workers that answer through it say about some queues."""

    empty: frozenset[str]
    # The name of each worker that has answered, and the queues that it consumes. Two workers may
    # have the same name.
    answers: Sequence[tuple[str, Collection[str]]]
    # False without remote control, when no worker can answer.
    has_asked: bool = True
