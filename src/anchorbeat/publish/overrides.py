"""Sending through a task's own `apply_async`, which may take a lock or decline to publish.

Such a method takes a normal return to mean that the task will run. So its messages are confirmed
one at a time, while it can still see the failure, and it is not called for a copy that a worker
would drop.

The usual overrides are celery-singleton's and celery-once's. They free their lock when the task
ends, so the lock of a run that was lost or interrupted would stay. `_AbandonedLocks` frees it
before the entry's next run asks for it.
"""

import inspect
from collections import defaultdict, deque
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from functools import lru_cache, partial
from traceback import walk_tb
from typing import Any, cast

from celery import Celery, Task

from anchorbeat.app.task_locks import (
    TaskCall,
    anonymous_lock,
    lock_holder,
    release_leftover_lock,
    release_lock,
    takes_lock,
)
from anchorbeat.errors import StoreUnavailable
from anchorbeat.model import canvas
from anchorbeat.model.header import HEADER, Fields, Header, stamped
from anchorbeat.model.history import History
from anchorbeat.model.message import OutgoingMessage
from anchorbeat.model.outcome import Outcome
from anchorbeat.model.record import RunKey, RunRecord, part_of
from anchorbeat.model.run import run_id
from anchorbeat.publish.connection import BrokerConnection, Refused
from anchorbeat.publish.intercept import Sender, intercept
from anchorbeat.runs import rules
from anchorbeat.store import Repository
from anchorbeat.store.codec import Codec
from anchorbeat.store.runs import records_of
from anchorbeat.store.tables import GIVEN_UP, HISTORY, LEDGERS, LOCKING, RUNS

# The states of a run whose task did not get to free its lock.
_ABANDONED = frozenset({"lost", "interrupted"})
_MOST_REMEMBERED = 10_000


class _AlreadyReceived(Exception):
    """A worker has had this run, so nothing more is published for it."""


def fields_of(step: canvas.Signature) -> Fields:
    """Return our header from one step of a canvas."""
    return cast(Fields, step["options"]["headers"][HEADER])


def overrides_apply_async(task: Any) -> bool:
    """Tracing tools wrap the method on `Task` itself, which does not count."""
    inherited = inspect.getattr_static(Task, "apply_async")
    return task is not None and inspect.getattr_static(task, "apply_async") is not inherited


def first_calls(
    app: Celery, steps: canvas.Signature, args: tuple[Any, ...], kwargs: Mapping[str, Any]
) -> list[tuple[TaskCall, Fields]]:
    """Return the calls that start a canvas, each with our header. Workers send the rest."""
    waiting = {number for step in canvas.tasks(steps) for number in fields_of(step)["later"]}
    calls = []
    for step, before in canvas.inputs(steps, args):
        if (fields := fields_of(step))["step"] not in waiting:
            own = step["kwargs"] if step.get("immutable") else {**step["kwargs"], **kwargs}
            task, task_id = app.tasks.get(step["task"]), step["options"]["task_id"]
            calls.append((TaskCall(task, task_id, (*before, *step["args"]), own), fields))
    return calls


class Overrides:
    def __init__(self, app: Celery, namespace: str, repository: Repository) -> None:
        self._app, self._repository = app, repository
        self._abandoned = _AbandonedLocks(repository, namespace)
        # Locks that could not be freed yet. Their server is often the broker's, so it tends to be
        # down just when a send has failed.
        self._unreleased: list[TaskCall] = []

    def send(
        self,
        broker: BrokerConnection,
        outgoing: OutgoingMessage,
        calls: Sequence[tuple[TaskCall, Fields]],
        apply: Callable[[], object],
        publish: Sender,
    ) -> bool:
        """Run `apply`, which makes these calls. Return False if a worker has had the run."""
        headers = {call.task_id: fields for call, fields in calls}

        def publish_and_confirm(name: str, message: Any, options: dict[str, Any]) -> None:
            task_id = message.properties["correlation_id"]
            try:
                # Asked again, now that any lock is held. If no worker has had the run yet, then
                # whichever of its messages starts will end later, and free that lock.
                if task_id in headers and self._was_received(headers[task_id]):
                    raise _AlreadyReceived
                publish(name, message, options)
                broker.guarded(broker.flush)
                if outgoing in broker.errors:
                    raise Refused(broker.errors[outgoing].detail)
            except Exception as error:
                self._release(TaskCall.from_body(self._app.tasks.get(name), task_id, message.body))
                # The rest of a group may not have been sent yet.
                if not (isinstance(error, _AlreadyReceived) and outgoing.entry.canvas):
                    raise

        broker.guarded(broker.flush)
        # A run that is sent by hand needs no note of its locks. It has its record before it is
        # published, so if its sender dies, beat sends it again and frees the lock first.
        locks = [] if outgoing.request else [(anonymous_lock(call), call) for call, _ in calls]
        noted = {part_of(lock): call for lock, call in locks if lock}
        try:
            if new := [call for call, fields in calls if not self._was_received(fields)]:
                self._release()
                for call in new:
                    # A sender may have died between taking the lock and publishing.
                    release_leftover_lock(call)
                    self._abandoned.release(outgoing, call, headers[call.task_id])
                self._note_locking(outgoing, {k: c for k, c in noted.items() if c in new})
                intercept(self._app, publish_and_confirm, apply)
        except _AlreadyReceived:
            new = []
        except Exception as error:
            if len(calls) == 1 and _failed_to_build(error):
                self._release(calls[0][0])
            self._forget_locking(noted)
            broker.answers()  # If the broker has gone too, this is an outage and not a bad entry.
            raise
        # This is not under `finally`: after SystemExit a lock may be held with nothing published,
        # and the next sender needs the note to free it.
        self._forget_locking(noted)
        return bool(new)

    def _was_received(self, fields: Fields) -> bool:
        return self._repository.transact(partial(rules.was_received, header=Header.read(fields)))

    def _note_locking(self, outgoing: OutgoingMessage, calls: dict[str, TaskCall]) -> None:
        """Note in the store which celery-once locks are about to be taken.

        Those locks do not name their holder. If a note is already there, its sender died between
        taking the lock and publishing, and nothing else would ever free that lock.
        """
        for key, task_id in self._repository.get_many(LOCKING, list(calls)).items():
            if task_id == calls[key].task_id or not any(
                records_of(self._repository, outgoing.entry.name, page=2)
            ):
                release_lock(calls[key])
        self._repository.put_many(LOCKING, {key: call.task_id for key, call in calls.items()})

    def _forget_locking(self, calls: dict[str, TaskCall]) -> None:
        settled = {key: None for key, call in calls.items() if call not in self._unreleased}
        with suppress(StoreUnavailable):  # That must not hide how the sending went.
            self._repository.put_many(LOCKING, settled)

    def _release(self, *calls: TaskCall) -> None:
        """Free the locks of these calls, and any that could not be freed before."""
        self._unreleased += calls
        for call in self._unreleased.copy():
            with suppress(Exception):
                with suppress(FileNotFoundError):  # A lock file that has gone already.
                    release_lock(call)
                self._unreleased.remove(call)


def _failed_to_build(error: Exception) -> bool:
    """Whether the override had called Celery, which failed before there was a message to send."""
    _, *below = (frame.f_globals.get("__name__") for frame, _ in walk_tb(error.__traceback__))
    return Task.__module__ in below and __name__ not in below


class _AbandonedLocks:
    def __init__(self, repository: Repository, namespace: str) -> None:
        self._repository, self._namespace = repository, namespace
        # The items of a fan-out share one listing.
        self._earlier_keys = lru_cache(maxsize=8)(self._list_earlier_keys)
        # A lock is freed only once for each abandoned run. The run that takes it next has no record
        # until the checkpoint, so otherwise the following run of the same batch would free it
        # again.
        self._freed = deque[tuple[str, RunKey]](maxlen=_MOST_REMEMBERED)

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
                self._freed.append((lock, run))

    def _has_ended(self, holder: str, outgoing: OutgoingMessage, fields: Fields) -> bool:
        """Whether a task is of one of the entry's runs, or items with this key, that is over."""
        item, steps = outgoing.item_key, outgoing.entry.canvas

        def is_holders(key: RunKey, run: Outcome | RunRecord) -> bool:
            task_id = run.task_id or run_id(self._namespace, key.name, key.position, item)
            tasks = canvas.tasks(stamped(steps, task_id, {HEADER: fields})) if steps else ()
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
        records = self._repository.get_many(RUNS, ended + self._keys(outgoing, RUNS))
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
        return key if is_abandoned and not self._keys(outgoing, RUNS) else None

    def _history(self, name: str) -> History:
        return self._repository.get(HISTORY, name) or History(name)

    def _given_up(self, outgoing: OutgoingMessage) -> dict[RunKey, RunRecord]:
        """Only their keys are cached: a run that was given up may have started since."""
        return self._repository.get_many(GIVEN_UP, self._keys(outgoing, GIVEN_UP))

    def _keys(self, outgoing: OutgoingMessage, codec: Codec[RunKey, RunRecord]) -> list[RunKey]:
        by_item = self._earlier_keys(outgoing.key._replace(part=""), codec)
        return by_item.get(part_of(outgoing.item_key), [])

    def _list_earlier_keys(
        self, run: RunKey, codec: Codec[RunKey, RunRecord]
    ) -> dict[str, list[RunKey]]:
        """Return the records of the entry's other runs, by the parts that their items give."""
        by_item = defaultdict(list)
        for name in (run.name, *self._history(run.name).earlier_names):
            for key, record in records_of(self._repository, name, codec=codec):
                if key._replace(part="") != run:
                    by_item[key.item_part(record)].append(key)
        return by_item


def _is_over(run: Outcome | RunRecord) -> bool:
    """An untracked run does not count: a worker that does not report may still be running it."""
    return run.is_finished and "untracked" not in (run.state, *(run.counts or ()))
