"""Freeing the task locks of messages that no worker will finish, before a run needs them."""

from collections import defaultdict
from collections.abc import Iterator
from functools import lru_cache

from anchorbeat.integration.task_locks import (
    TaskCall,
    anonymous_lock,
    lock_holder,
    release_leftover_lock,
    release_lock,
    takes_lock,
)
from anchorbeat.model import canvas
from anchorbeat.model.header import HEADER, Fields
from anchorbeat.model.history import History
from anchorbeat.model.message import OutgoingMessage
from anchorbeat.model.record import Latest, RunKey, RunRecord, part_of
from anchorbeat.model.run import run_id
from anchorbeat.repository import Repository
from anchorbeat.repository.runs import records_of
from anchorbeat.repository.tables import GIVEN_UP, HISTORY, LATEST, RUNS

# The states of a run whose task did not get to free its lock.
_ABANDONED = frozenset({"lost", "interrupted"})


class AbandonedLocks:
    def __init__(self, repository: Repository, namespace: str) -> None:
        self._repository, self._namespace = repository, namespace
        # The items of a fan-out share one listing.
        self._earlier_keys = lru_cache(maxsize=8)(self._list_earlier_keys)

    def release(self, outgoing: OutgoingMessage, call: TaskCall, fields: Fields) -> None:
        """Free the lock that a call is about to ask for, if its holder is gone."""
        if not takes_lock(call.task):
            return
        record = self._repository.get(RUNS, outgoing.key)
        if record and record.needs_resend:
            release_lock(call)
        elif holder := lock_holder(call):
            if holder in self._ended_tasks(outgoing, fields):
                release_leftover_lock(call._replace(task_id=holder))
        elif anonymous_lock(call) and self._follows_abandoned_run(outgoing):
            release_lock(call)

    def _ended_tasks(self, outgoing: OutgoingMessage, fields: Fields) -> Iterator[str]:
        """Yield the ids of the tasks of runs that have ended, or of their items with this key."""
        history, item = self._history(outgoing), outgoing.item_key
        # History keeps a run for longer if the entry is rare, and `given_up` if it is frequent.
        ended = [
            (name, outcome.position, outcome.task_id)
            for outcome in history.sent
            if outcome.is_finished
            for name in (history.name, *history.earlier_names)
        ]
        ended += [(key.name, key.position, each.task_id) for key, each in self._given_up(outgoing)]
        for name, position, known_id in ended:
            task_id = known_id or run_id(self._namespace, name, position, item)
            yield task_id
            if outgoing.entry.canvas:
                steps = canvas.stamped(outgoing.entry.canvas, task_id, {HEADER: fields})
                yield from (step["options"]["task_id"] for step in canvas.tasks(steps))

    def _follows_abandoned_run(self, outgoing: OutgoingMessage) -> bool:
        """A lock that names no holder is freed only if it cannot be a later run's."""
        name, part = outgoing.entry.name, part_of(outgoing.item_key)
        if outgoing.item is None:
            last = max(self._history(outgoing).sent, key=lambda each: each.at, default=None)
            if not (last and last.is_finished and _ABANDONED & {last.state, *(last.counts or ())}):
                return False
            return not any(records_of(self._repository, name, page=2))
        given_up = self._given_up(outgoing)
        if not given_up:
            return False
        key, record = max(given_up, key=lambda pair: pair[1].sent_at)
        latest = self._repository.get(LATEST, (name, part)) or Latest()
        is_last = max(latest.successes, default=0) < key.position
        is_last = is_last and not self._keys(outgoing, has_ended=False)
        return is_last and not _ABANDONED.isdisjoint(record.counts)

    def _history(self, outgoing: OutgoingMessage) -> History:
        name = outgoing.entry.name
        return self._repository.get(HISTORY, name) or History(name)

    def _given_up(self, outgoing: OutgoingMessage) -> list[tuple[RunKey, RunRecord]]:
        """They are read afresh, since one may have turned up."""
        keys = self._keys(outgoing, has_ended=True)
        return list(self._repository.get_many(GIVEN_UP, keys).items()) if keys else []

    def _keys(self, outgoing: OutgoingMessage, *, has_ended: bool) -> list[RunKey]:
        by_part = self._earlier_keys(outgoing.key._replace(part=""), has_ended)
        return by_part.get(part_of(outgoing.item_key), [])

    def _list_earlier_keys(self, run: RunKey, has_ended: bool) -> dict[str, list[RunKey]]:
        """Return the records of the entry's other runs, by their parts."""
        history, by_part = self._repository.get(HISTORY, run.name), defaultdict(list)
        for name in (run.name, *(history.earlier_names if history else ())):
            for key, _ in records_of(self._repository, name, codec=GIVEN_UP if has_ended else RUNS):
                if key._replace(part="") != run:
                    by_part[key.part].append(key)
        return by_part
