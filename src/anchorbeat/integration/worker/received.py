"""A scheduled message as Celery hands it over, and the few things that can be done with it."""

import time
from collections.abc import Callable
from contextlib import suppress
from typing import Any

from anchorbeat import signals
from anchorbeat.admission import Delivery
from anchorbeat.integration.task_locks import TaskCall, release_lock
from anchorbeat.model.alerts import logger
from anchorbeat.model.header import HEADER, Header, labelled, run_of
from anchorbeat.model.message import describe_error


class Received(Delivery):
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
        self._fields: dict[str, Any] = message.headers[HEADER]
        # Protocol 1 has in its body what protocol 2 has in its headers.
        given = handler_arguments[0] or message.headers
        is_repeat = bool(given.get("retries") or given.get("replaced_task_nesting"))
        super().__init__(given["id"], Header.read(self._fields), is_repeat)
        self._connection = consumer.connection
        self.received_at = time.monotonic()

    def __str__(self) -> str:
        return f"{self.header.entry!r} at {self._fields['scheduled_at']} [{self.task_id}]"

    @property
    def is_stale(self) -> bool:
        """Whether its connection has gone, so that the broker will deliver it again."""
        return self.consumer.connection is not self._connection

    def start(self) -> None:
        headers = self.message.headers
        if "kwargsrepr" in headers:
            headers["kwargsrepr"] = labelled(headers["kwargsrepr"], self._fields)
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
        run, why = run_of(self._fields), "Skipped: the previous run had not finished"
        with suppress(Exception):  # The skip is on record; the backend's outage is Celery's news.
            if not self.task.ignore_result:
                self.task.backend.mark_as_revoked(self.task_id, why)
        events = self.consumer.event_dispatcher
        if events and events.enabled:
            kwargs = labelled(self.message.headers.get("kwargsrepr"), self._fields)
            events.send(
                "task-skipped", uuid=self.task_id, name=self.task.name, kwargs=kwargs, result=why
            )
        signals.run_skipped.send(run.name, run=run, reason="overlap", detail="", count=1)
