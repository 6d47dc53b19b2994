"""Sending through a task's own `apply_async`, which may take a lock or decline to publish.

Such a method takes a normal return to mean that the task will run. So its messages are confirmed
one at a time, while it can still see the failure, and it is not called for a copy that a worker
would drop.
"""

import inspect
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from functools import cached_property, partial
from traceback import walk_tb
from typing import Any

from celery import Celery, Task

from anchorbeat.app.stores import open_repository
from anchorbeat.app.task_locks import (
    TaskCall,
    anonymous_lock,
    release_leftover_lock,
    release_lock,
)
from anchorbeat.errors import NoStore, StoreUnavailable
from anchorbeat.model import canvas
from anchorbeat.model.header import Fields, Header
from anchorbeat.model.message import OutgoingMessage
from anchorbeat.model.record import part_of
from anchorbeat.publish.abandoned_locks import AbandonedLocks
from anchorbeat.publish.connection import BrokerConnection, Refused
from anchorbeat.publish.intercept import Sender
from anchorbeat.publish.prepared import fields_of
from anchorbeat.runs import rules
from anchorbeat.store import Repository, Writes
from anchorbeat.store.runs import records_of
from anchorbeat.store.tables import LOCKING


class AlreadyReceived(Exception):
    """A worker has had this run, so nothing more is published for it."""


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
    def __init__(self, app: Celery, namespace: str) -> None:
        self._app, self._namespace = app, namespace
        # A lock's server is often the broker, and so is away just when a send has failed.
        self._unreleased: list[TaskCall] = []

    def send(
        self,
        broker: BrokerConnection,
        outgoing: OutgoingMessage,
        calls: Sequence[tuple[TaskCall, Fields]],
        apply: Callable[[Sender], None],
        publish: Sender,
    ) -> None:
        """Run `apply`, which makes these calls. Raise AlreadyReceived if the run is a copy."""
        broker.guarded(broker.flush)
        noted: dict[str, TaskCall] = {}
        try:
            # What is sent by hand has a record already, and is sent again if it is lost.
            for call, _ in () if outgoing.request else calls:
                if lock := anonymous_lock(call):
                    noted[part_of(lock)] = call
            new = [call for call, fields in calls if not self._was_received(fields)]
            if not new:
                raise AlreadyReceived
            self._release_pending()
            for call, fields in (each for each in calls if each[0] in new):
                # A sender may have died between taking the lock and publishing.
                release_leftover_lock(call)
                if self._abandoned:
                    self._abandoned.release(outgoing, call, fields)
            self._note_locking(outgoing, {k: c for k, c in noted.items() if c in new})
            headers = {call.task_id: fields for call, fields in calls}
            apply(partial(self._confirmed, broker, outgoing, headers, publish))
        except AlreadyReceived:
            self._forget_locking(noted)
            raise
        except Exception as error:
            if len(calls) == 1 and _failed_to_build(error):
                self._release(calls[0][0])
            self._forget_locking(noted)
            broker.answers()  # If the broker has gone too, this is an outage and not a bad entry.
            raise
        self._forget_locking(noted)

    def close(self) -> None:
        if repository := self.__dict__.get("_repository"):
            repository.close()

    def _confirmed(
        self,
        broker: BrokerConnection,
        outgoing: OutgoingMessage,
        headers: dict[str, Fields],
        publish: Sender,
        name: str,
        message: Any,
        options: Any,
    ) -> None:
        task_id = message.properties["correlation_id"]
        call = TaskCall.from_body(self._app.tasks.get(name), task_id, message.body)
        try:
            # Asked again, now that any lock is held. If no worker has had the run yet, then
            # whichever of its messages starts will end later, and free that lock.
            if task_id in headers and self._was_received(headers[task_id]):
                raise AlreadyReceived
            publish(name, message, options)
            broker.guarded(broker.flush)
            if outgoing in broker.errors:
                raise Refused(broker.errors[outgoing].detail)
        except Exception as error:
            self._release(call)
            # The rest of a group may not have been sent yet.
            if not (isinstance(error, AlreadyReceived) and outgoing.entry.canvas):
                raise

    @cached_property
    def _repository(self) -> Repository | None:
        try:
            return open_repository(self._app)
        except NoStore:
            return None

    @cached_property
    def _abandoned(self) -> AbandonedLocks | None:
        return AbandonedLocks(self._repository, self._namespace) if self._repository else None

    def _was_received(self, fields: Fields) -> bool:
        ask = partial(rules.was_received, header=Header.read(fields))
        return self._repository is not None and self._repository.transact(ask)

    def _note_locking(self, outgoing: OutgoingMessage, calls: dict[str, TaskCall]) -> None:
        """A note that is still there was left by a sender that died, perhaps holding the lock."""
        if not calls or self._repository is None:
            return
        left, writes = self._repository.get_many(LOCKING, list(calls)), Writes()
        for key, call in calls.items():
            if key in left and (
                left[key] == call.task_id
                or not any(records_of(self._repository, outgoing.entry.name, page=2))
            ):
                release_lock(call)
            writes.put(LOCKING, key, call.task_id)
        self._repository.commit(writes)

    def _forget_locking(self, calls: dict[str, TaskCall]) -> None:
        writes = Writes()
        for key, call in calls.items():
            if call not in self._unreleased:
                writes.put(LOCKING, key, None)
        if writes and self._repository:
            with suppress(StoreUnavailable):  # The send has had its outcome.
                self._repository.commit(writes)

    def _release(self, call: TaskCall) -> None:
        self._unreleased.append(call)
        self._release_pending()

    def _release_pending(self) -> None:
        for call in self._unreleased.copy():
            with suppress(Exception):
                with suppress(FileNotFoundError):  # A lock file that has gone already.
                    release_lock(call)
                self._unreleased.remove(call)


def _failed_to_build(error: Exception) -> bool:
    """Whether the override had called Celery, which failed before there was a message to send."""
    _, *below = (frame.f_globals.get("__name__") for frame, _ in walk_tb(error.__traceback__))
    return Task.__module__ in below and __name__ not in below
