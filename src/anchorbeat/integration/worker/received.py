"""A scheduled message that a worker's consumer has received, and what can be done with it."""

from collections.abc import Callable
from contextlib import suppress
from typing import Any

from anchorbeat import signals
from anchorbeat.admission import Delivery
from anchorbeat.model import header
from anchorbeat.model.alerts import logger
from anchorbeat.model.header import HEADER, Header

# The header's field in which a worker that cannot use the store leaves its name.
GIVEN_BACK_BY = "given_back_by"
_PROPERTIES = ("correlation_id", "reply_to", "priority", "delivery_mode", "expiration")


class Received:
    """Its methods are for the consumer's own thread."""

    def __init__(
        self,
        task: Any,
        consumer: Any,
        message: Any,
        handler_arguments: tuple[Any, ...],
        handle: Callable[..., Any],
    ) -> None:
        self.task, self.consumer, self._message = task, consumer, message
        self._arguments, self._handle = handler_arguments, handle
        self._connection = consumer.connection
        self.fields = message.headers[HEADER]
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
        """Whether its connection has gone, so that the broker will deliver it again."""
        return self.consumer.connection is not self._connection

    def hand_over(self) -> None:
        """Let Celery go on with it, as with any other message."""
        headers = self._message.headers
        if "kwargsrepr" in headers:
            headers["kwargsrepr"] = header.labelled(headers["kwargsrepr"], self.fields)
        try:
            self._handle(self._message, *self._arguments)
        except Exception as error:  # The consumer, which would have caught this, is not the caller.
            self.consumer.on_invalid_task(None, self._message, error)
            raise

    def drop(self) -> None:
        _, acknowledge, *_ = self._arguments
        acknowledge(logger, self.consumer.connection_errors)

    def give_back(self, *, is_cut_off: bool) -> None:
        """Put it at the end of its queue.

        A reject would put it in front of other tasks, and a quorum queue drops a message that is
        rejected twenty times.
        """
        message = self._message
        if is_cut_off:
            self.fields[GIVEN_BACK_BY] = self.consumer.hostname
        properties = {name: message.properties.get(name) for name in _PROPERTIES}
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

    def skip(self) -> None:
        """Drop the run, leaving it in a final state wherever someone may be waiting on it."""
        self.drop()
        task_id, why = self.delivery.task_id, "Skipped: the previous run had not finished"
        with suppress(Exception):  # The skip is on record; the backend's outage is Celery's news.
            if not self.task.ignore_result:
                self.task.backend.mark_as_revoked(task_id, why)
        events = self.consumer.event_dispatcher
        if events and events.enabled:
            kwargs = header.labelled(self._message.headers.get("kwargsrepr"), self.fields)
            events.send(
                "task-skipped", uuid=task_id, name=self.task.name, kwargs=kwargs, result=why
            )
        run = header.run_of(self.fields)
        signals.run_skipped.send(run.name, run=run, reason="overlap", detail="", count=1)
