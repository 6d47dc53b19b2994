"""A scheduled message that a worker's consumer has received, and what can be done with it."""

from collections.abc import Callable
from contextlib import suppress
from typing import Any

from celery.worker import state as worker_state

from anchorbeat import signals
from anchorbeat.app.task_locks import TaskCall, release_lock
from anchorbeat.model import header
from anchorbeat.model.alerts import logger
from anchorbeat.model.header import HEADER, Header
from anchorbeat.model.message import describe_error
from anchorbeat.runs import Delivery
from anchorbeat.worker.execution import SLOT

# The header's field in which a worker that cannot use the store leaves its name.
_GIVEN_BACK_BY = "given_back_by"
_PROPERTIES = ("correlation_id", "reply_to", "priority", "delivery_mode", "expiration")
# Without its group, a message for a FIFO queue of SQS would join the queue's default one.
_SQS_PROPERTIES = ("MessageGroupId",)
_WHY_SKIPPED = "Skipped: the previous run had not finished"


class Received:
    """The methods that touch the broker are for the consumer's own thread."""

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
        self._connection = consumer.connection
        self.fields = message.headers[HEADER]
        self.fields.pop(SLOT, None)  # Left by a worker that had the message before.
        self.given_back_by = self.fields.pop(_GIVEN_BACK_BY, None)
        # Protocol 1 has in its body what protocol 2 has in its headers.
        request = handler_arguments[0] or message.headers
        self.has_eta = bool(request.get("eta"))
        self.delivery = Delivery(
            Header.read(self.fields),
            task.name,
            request["id"],
            str(message.delivery_info.get("routing_key") or ""),
            int(request.get("retries") or 0),
            bool(task.acks_late),
        )

    def __str__(self) -> str:
        return (
            f"{self.fields['entry']!r} at {self.fields['scheduled_at']} [{self.delivery.task_id}]"
        )

    @property
    def is_stale(self) -> bool:
        """Whether its connection has gone or is about to, so that the broker delivers it again."""
        # Celery keeps the exit code there, which may be 0.
        is_stopping = worker_state.should_stop is not None and worker_state.should_stop is not False
        return is_stopping or self.consumer.connection is not self._connection

    def hand_over(self, slot: list[Any] | None = None) -> None:
        """Let Celery go on with it, as with any other message."""
        headers = self.message.headers
        if slot:
            self.fields[SLOT] = slot
        if "kwargsrepr" in headers:
            headers["kwargsrepr"] = header.labelled(headers["kwargsrepr"], self.fields)
        try:
            self._handle(self.message, *self._arguments)
        except Exception as error:  # The consumer, which would have caught this, is not the caller.
            self.consumer.on_invalid_task(None, self.message, error)
            raise

    def drop(self) -> None:
        _, acknowledge, *_ = self._arguments
        acknowledge(logger, self.consumer.connection_errors)

    def give_back(self, *, is_cut_off: bool) -> None:
        """Put it at the end of its queue.

        A reject would put it in front of other tasks, and a quorum queue drops a message that is
        rejected twenty times.
        """
        if self.is_stale:
            return
        message = self.message
        if is_cut_off:
            self.fields[_GIVEN_BACK_BY] = self.consumer.hostname
        properties = {name: message.properties.get(name) for name in _PROPERTIES + _SQS_PROPERTIES}
        properties["expiration"] = properties["expiration"] and int(properties["expiration"]) / 1000
        try:
            with self.task.app.producer_or_acquire() as producer:
                producer.publish(
                    message.body,
                    exchange=message.delivery_info.get("exchange") or "",
                    routing_key=message.delivery_info["routing_key"],
                    headers={k: v for k, v in message.headers.items() if k != "compression"},
                    content_type=message.content_type,
                    content_encoding=message.content_encoding,
                    **{name: value for name, value in properties.items() if value is not None},
                )
        except Exception:
            _, _, reject, *_ = self._arguments
            reject(logger, self.consumer.connection_errors, True)
        else:
            self.drop()

    def free_lock(self) -> None:
        try:
            body = self.message.decode()
            release_lock(TaskCall.from_body(self.task, self.delivery.task_id, body))
        except Exception as error:
            logger.warning("Could not free the task's lock for %s: %s", self, describe_error(error))

    def store_skip(self) -> None:
        """Give the run a final state in the result backend, where someone may be waiting on it."""
        with suppress(Exception):  # The skip is on record; the backend's outage is Celery's news.
            if not self.task.ignore_result:
                self.task.backend.mark_as_revoked(self.delivery.task_id, _WHY_SKIPPED)

    def skip(self) -> None:
        """Drop the run, and tell monitors why."""
        self.drop()
        events = self.consumer.event_dispatcher
        if events and events.enabled:
            kwargs = header.labelled(self.message.headers.get("kwargsrepr"), self.fields)
            facts = {"uuid": self.delivery.task_id, "name": self.task.name, "kwargs": kwargs}
            events.send("task-skipped", **facts, result=_WHY_SKIPPED)
        run = header.run_of(self.fields)
        signals.run_skipped.send(run.name, run=run, reason="overlap", detail="", count=1)
