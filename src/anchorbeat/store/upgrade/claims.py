"""How format 1 keeps a run from starting twice.

Of all the messages sent under one task id, the first that a worker claims wins. Each sending has a
token of its own, and a retry or a redelivery carries the winner's. For a week after an upgrade the
runs that have a record are claimed as well: an older worker may get a copy, and the older leader
may have sent one just before it was stopped.
"""

from collections.abc import Sequence

from anchorbeat.model.entry import Entry
from anchorbeat.model.header import Header
from anchorbeat.model.progress import Progress
from anchorbeat.store.drivers.format1 import Swap
from anchorbeat.store.repository import Repository
from anchorbeat.store.tables import Meta
from anchorbeat.triggers.instants import DAY, SECOND

LONGEST_CLAIM = 7 * DAY
# A run can be sent again until it is this many runs old: the default catch_up_limit.
_RUNS = 1000


def has_old_workers(claims_until: int, now: int) -> bool:
    """Whether workers and messages from before the upgrade may still be about."""
    return now < claims_until


def claim_key(task_id: str) -> str:
    return f"claim:{task_id}"


def claim(task_id: str, header: Header) -> Swap:
    # Between a day and a week: frequent entries would otherwise fill the store.
    lifetime = min(max(_RUNS * header.period, DAY), LONGEST_CLAIM) if header.period else None
    return Swap(claim_key(task_id), None, header.token, (lifetime or LONGEST_CLAIM) / SECOND)


def release(task_id: str, header: Header) -> Swap:
    return Swap(claim_key(task_id), header.token, header.token, 0)


def claimed(repository: Repository, meta: Meta, task_ids: Sequence[str]) -> set[str]:
    """Return the tasks that some worker has taken, whether or not it reports."""
    if not meta.claims_until:
        return set()
    tokens = repository.store.format1.peek(list(map(claim_key, task_ids)))
    return {task_id for task_id, token in zip(task_ids, tokens, strict=True) if token}


def one_off_since(meta: Meta, entry: Entry, progress: Progress | None, now: int) -> int:
    """Return from when a new entry is owed, which is usually now.

    A one-off from before the upgrade may have had its run, and only its claim remembers that. It
    is dated as format 1 did, which gives it the same task id, so that workers drop a repeat.
    """
    is_unknown = progress is None or not progress.position
    if entry.trigger.once and is_unknown and has_old_workers(meta.claims_until, now):
        upgraded_at = meta.claims_until - LONGEST_CLAIM
        if (planned := entry.trigger.before(min(now, upgraded_at) + 1)) is not None:
            return planned - 1
    return now
