"""What the store knows of an entry in the code, so that the next deploy can tell what changed."""

from collections.abc import Iterable
from contextlib import suppress
from datetime import UTC
from functools import lru_cache
from hashlib import blake2b
from typing import Any, NamedTuple

from anchorbeat.errors import InvalidSchedule
from anchorbeat.model.entry import Entry
from anchorbeat.triggers import rule_from_json
from anchorbeat.triggers.base import Trigger
from anchorbeat.triggers.instants import HOUR

# An entry that the leader's code has lacked for less than this is taken to be part of a
# rolling deploy, and is caught up when it returns.
ROLLOUT = HOUR


class DeclaredEntry(NamedTuple):
    fingerprint: str
    schedule: str
    # Its trigger as data, where it has such a form.
    rule: dict[str, Any] | None = None
    jitter: int = 0
    deadline: int | None = None
    # Set while the leader's code lacks the entry.
    left_at: int | None = None
    # Its `start` as the code last had it, and when that was loaded, unless it is known to be fixed.
    written_start: str | None = None
    read_at: int | None = None

    @classmethod
    def of(cls, entry: Entry) -> "DeclaredEntry":
        policy = entry.policy
        return _shared(entry.trigger, policy.schedule, policy.jitter, policy.deadline)

    def has_lapsed(self, now: int) -> bool:
        return self.left_at is not None and now - self.left_at > ROLLOUT

    def has_trigger_of(self, other: "DeclaredEntry") -> bool:
        is_comparable = self.rule and other.rule
        return self.fingerprint == other.fingerprint and not (
            is_comparable and self.rule != other.rule
        )

    def trigger(self) -> Trigger | None:
        with suppress(InvalidSchedule):
            return rule_from_json(self.rule).bind("", UTC)
        return None


@lru_cache(maxsize=4096)
def _shared(trigger: Trigger, schedule: str, jitter: int, deadline: int | None) -> DeclaredEntry:
    return DeclaredEntry(trigger.fingerprint, schedule, trigger.outline() or None, jitter, deadline)


def digest(entries: Iterable[Entry]) -> str:
    names = "\n".join(sorted(entry.name for entry in entries))
    return blake2b(names.encode(), digest_size=8).hexdigest()
