"""One scheduled message in a worker's hands, and the few things that can be done with it."""

import time
from collections.abc import Callable
from contextlib import suppress
from datetime import datetime
from typing import Any

from anchorbeat import signals
from anchorbeat.engine.context import logger
from anchorbeat.engine.overlap import flight_key
from anchorbeat.integration.task_locks import TaskCall, release_lock
from anchorbeat.model.message import describe_error
from anchorbeat.model.run import HEADER, Run, labelled
from anchorbeat.triggers.instants import to_instant

_FIELDS = frozenset({"entry", "token", "scheduled_at", "next_at", "overlap"})


class Delivery:
    def __init__(
        self,
        task: Any,
        consumer: Any,
        message: Any,
        handler_arguments: tuple[Any, ...],
        handle: Callable[..., Any],
    ) -> None:
        self.task, self.consumer, self.message = task, consumer, message
        self._arguments, self._handle = handler_arguments, handle
        self.header: dict[str, Any] = message.headers[HEADER]
        if missing := _FIELDS.difference(self.header):
            raise KeyError(*missing)
        # Protocol 1 has in its body what protocol 2 has in its headers.
        self._fields = handler_arguments[0] or message.headers
        self.task_id: str = self._fields["id"]
        self._scheduled_at = datetime.fromisoformat(self.header["scheduled_at"])
        self._connection = consumer.connection
        self.received_at = time.monotonic()
        self.is_claimed = False

    def __str__(self) -> str:
        return f"{self.header['entry']!r} at {self.header['scheduled_at']} [{self.task_id}]"

    @property
    def planned(self) -> int:
        return to_instant(self._scheduled_at)

    @property
    def flight_key(self) -> str:
        return flight_key(self.header["entry"], self.header.get("key"))

    @property
    def run_id(self) -> str:
        """The task id of the run as a whole."""
        return str(self.header.get("run", self.task_id))

    @property
    def step(self) -> int:
        return int(self.header.get("step", 0))

    @property
    def later_steps(self) -> list[int]:
        return list(self.header.get("later", ()))

    @property
    def begins_run(self) -> bool:
        """Whether nothing of the run has been executed yet, so that it may still be skipped."""
        is_repeat = self._fields.get("retries") or self._fields.get("replaced_task_nesting")
        return not is_repeat and "step" not in self.header

    @property
    def is_stale(self) -> bool:
        """Whether its connection has gone, so that the broker will deliver it again."""
        return self.consumer.connection is not self._connection

    def start(self) -> None:
        headers = self.message.headers
        if "kwargsrepr" in headers:
            headers["kwargsrepr"] = labelled(headers["kwargsrepr"], self.header)
        self._handle(self.message, *self._arguments)

    def drop(self) -> None:
        _, acknowledge, *_ = self._arguments
        acknowledge(logger, self.consumer.connection_errors)

    def requeue(self) -> None:
        _, _, reject, *_ = self._arguments
        reject(logger, self.consumer.connection_errors, True)

    def skip(self) -> None:
        """Drop the run, leaving it in a final state wherever someone may be waiting on it."""
        self.drop()
        try:
            release_lock(TaskCall.from_body(self.task, self.task_id, self.message.decode()))
        except Exception as error:
            logger.warning("Could not free the task's lock for %s: %s", self, describe_error(error))
        run, why = Run.from_header(self.header), "Skipped: the previous run had not finished"
        with suppress(Exception):  # The skip is on record; the backend's outage is Celery's news.
            if not self.task.ignore_result:
                self.task.backend.mark_as_revoked(self.task_id, why)
        events = self.consumer.event_dispatcher
        if events and events.enabled:
            kwargs = labelled(self.message.headers.get("kwargsrepr"), self.header)
            events.send(
                "task-skipped", uuid=self.task_id, name=self.task.name, kwargs=kwargs, result=why
            )
        signals.run_skipped.send(run.name, run=run, reason="overlap", detail="", count=1)
