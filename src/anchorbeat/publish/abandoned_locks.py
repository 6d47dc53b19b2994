"""Freeing the task locks of messages that no worker will finish, before a run needs them."""

from collections import defaultdict
from functools import lru_cache

from anchorbeat.app.task_locks import (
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
from anchorbeat.model.outcome import Outcome
from anchorbeat.model.record import RunKey, RunRecord, part_of
from anchorbeat.model.run import run_id
from anchorbeat.store import Repository
from anchorbeat.store.runs import records_of
from anchorbeat.store.tables import GIVEN_UP, HISTORY, LEDGERS, RUNS

# The states of a run whose task did not get to free its lock.
_ABANDONED = frozenset({"lost", "interrupted"})
_MOST_REMEMBERED = 10_000


class AbandonedLocks:
    def __init__(self, repository: Repository, namespace: str) -> None:
        self._repository, self._namespace = repository, namespace
        # The items of a fan-out share one listing.
        self._earlier_keys = lru_cache(maxsize=8)(self._list_earlier_keys)
        # Only once for each abandoned run: the run that then takes the lock has no record until
        # the checkpoint, and would lose it to the next of its batch.
        self._freed: dict[tuple[str, RunKey], None] = {}

    def release(self, outgoing: OutgoingMessage, call: TaskCall, fields: Fields) -> None:
        """Free the lock that a call is about to ask for, if its holder is gone."""
        if not takes_lock(call.task):
            return
        record = self._repository.get(RUNS, outgoing.key)
        if record and record.needs_resend:
            release_lock(call)
        elif holder := lock_holder(call):
            if self._has_ended(holder, outgoing, fields):
                release_leftover_lock(call._replace(task_id=holder))
        elif lock := anonymous_lock(call):
            run = self._abandoned_last_run(outgoing)
            if run and (lock, run) not in self._freed:
                release_lock(call)
                self._freed[lock, run] = None
                if len(self._freed) > _MOST_REMEMBERED:
                    del self._freed[next(iter(self._freed))]

    def _has_ended(self, holder: str, outgoing: OutgoingMessage, fields: Fields) -> bool:
        """Whether a task is of one of the entry's runs, or items with this key, that is over."""
        item, steps = outgoing.item_key, outgoing.entry.canvas

        def is_holders(key: RunKey, run: Outcome | RunRecord) -> bool:
            task_id = run.task_id or run_id(self._namespace, key.name, key.position, item)
            tasks = canvas.tasks(canvas.stamped(steps, task_id, {HEADER: fields})) if steps else ()
            return holder == task_id or any(holder == t["options"]["task_id"] for t in tasks)

        # History keeps a run for longer if the entry is rare, and `given_up` if it is frequent.
        history = self._history(outgoing.entry.name)
        runs: list[tuple[RunKey, Outcome | RunRecord]] = [
            (RunKey(name, outcome.position, outcome.request, part_of(item)), outcome)
            for outcome in history.sent
            for name in (history.name, *history.earlier_names)
        ]
        runs += self._given_up(outgoing).items()
        ended = [key for key, run in runs if _is_over(run) and is_holders(key, run)]
        if not ended:
            return False
        # It may have turned up since, or a backfill may have sent it again under the same id.
        records = self._repository.get_many(RUNS, ended + self._keys(outgoing, has_ended=False))
        return all(_is_over(run) for key, run in records.items() if is_holders(key, run))

    def _abandoned_last_run(self, outgoing: OutgoingMessage) -> RunKey | None:
        """A lock that names no holder is freed only if it cannot be a later run's."""
        name = outgoing.entry.name
        run: Outcome | RunRecord
        if outgoing.item is None and (sent := self._history(name).sent):
            run = max(sent, key=lambda each: each.at)
            key = RunKey(name, run.position, run.request)
        elif outgoing.item and (given_up := self._given_up(outgoing)):
            key, run = max(given_up.items(), key=lambda pair: pair[1].sent_at)
            ledger = self._repository.get(LEDGERS, (name, part_of(outgoing.item_key)))
            if ledger and (ledger.last_success or 0) >= key.position:
                return None
        else:
            return None
        is_abandoned = _is_over(run) and _ABANDONED & {run.state, *(run.counts or ())}
        return key if is_abandoned and not self._keys(outgoing, has_ended=False) else None

    def _history(self, name: str) -> History:
        return self._repository.get(HISTORY, name) or History(name)

    def _given_up(self, outgoing: OutgoingMessage) -> dict[RunKey, RunRecord]:
        """They are read afresh, since one may have turned up."""
        keys = self._keys(outgoing, has_ended=True)
        return self._repository.get_many(GIVEN_UP, keys) if keys else {}

    def _keys(self, outgoing: OutgoingMessage, *, has_ended: bool) -> list[RunKey]:
        by_item = self._earlier_keys(outgoing.key._replace(part=""), has_ended)
        return by_item.get(part_of(outgoing.item_key), [])

    def _list_earlier_keys(self, run: RunKey, has_ended: bool) -> dict[str, list[RunKey]]:
        """Return the records of the entry's other runs, by the parts that their items give."""
        by_item = defaultdict(list)
        for name in (run.name, *self._history(run.name).earlier_names):
            codec = GIVEN_UP if has_ended else RUNS
            for key, record in records_of(self._repository, name, codec=codec):
                if key._replace(part="") != run:
                    # A backfill's part also tells its runs apart.
                    by_item[part_of(record.item) if key.request else key.part].append(key)
        return by_item


def _is_over(run: Outcome | RunRecord) -> bool:
    """What is untracked may still be running, on a worker that does not report."""
    return run.is_finished and "untracked" not in (run.state, *(run.counts or ()))
