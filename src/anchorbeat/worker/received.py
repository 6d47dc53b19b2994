"""A scheduled message that a worker's consumer has received, and what can be done with it."""

from contextlib import suppress
from threading import Event
from typing import Any

from celery.worker import state as worker_state

from anchorbeat import signals
from anchorbeat.app.task_locks import TaskCall, release_lock
from anchorbeat.model import header
from anchorbeat.model.alerts import logger
from anchorbeat.model.header import HEADER, Header
from anchorbeat.model.message import describe_error
from anchorbeat.runs.rules import Delivery

# The header's field in which a worker that cannot use the store leaves its name.
_GIVEN_BACK_BY = "given_back_by"
# What a message that is given back keeps.
_PROPERTIES = (
    "correlation_id",
    "reply_to",
    "priority",
    "delivery_mode",
    "expiration",
    "MessageGroupId",  # Without it, a message for a FIFO queue of SQS would join the default group.
)
_WHY_SKIPPED = {
    "overlap": "Skipped: the previous run had not finished",
    "covered": "Skipped: another run has covered its time",
}


class Received:
    """The methods that acknowledge the message are for the consumer's own thread."""

    def __init__(self, consumer: Any, message: Any) -> None:
        self._consumer, self.message, self._connection = consumer, message, consumer.connection
        self.fields = message.headers[HEADER]
        given_back_by = self.fields.pop(_GIVEN_BACK_BY, None)
        self.given_back_by = None if given_back_by == consumer.hostname else given_back_by
        # Protocol 1 has in its body what protocol 2 has in its headers.
        request = message.headers if "task" in message.headers else message.decode()
        handler = consumer.strategies.get(request["task"])
        # None if this worker does not know the task.
        self.task: Any = handler and consumer.app.tasks[request["task"]]
        # A strategy of the task's own, such as celery-batches has, makes no request for the pool.
        self.will_ask = not handler or handler.__module__ == "celery.worker.strategy"
        self.delivery = Delivery(
            Header.read(self.fields),
            request["task"],
            request["id"],
            str(message.delivery_info.get("routing_key") or ""),
            int(request.get("retries") or 0),
            bool(self.task and self.task.acks_late),
            tag=str(message.delivery_tag),
        )
        # Celery's request, once that has gone to the pool, and the connection that it asks on.
        self.request: Any = None
        self.asker: Any = None
        # Set while a consumer that has no event loop waits for the verdict.
        self.decided: Event | None = None
        self._is_set_aside = False
        self._unlabelled: dict[str, str] = {}

    def __str__(self) -> str:
        return (
            f"{self.fields['entry']!r} at {self.fields['scheduled_at']} [{self.delivery.task_id}]"
        )

    @property
    def is_stale(self) -> bool:
        """Whether its connection has gone or is about to, so that the broker delivers it again."""
        # Celery keeps the exit code there, which may be 0.
        is_stopping = worker_state.should_stop is not None and worker_state.should_stop is not False
        return is_stopping or self._consumer.connection is not self._connection

    def label(self) -> None:
        """Let monitors such as Flower show which run this is."""
        headers = self.message.headers
        if "kwargsrepr" in headers:
            self._unlabelled = {"kwargsrepr": headers["kwargsrepr"]}
            headers["kwargsrepr"] = header.labelled(headers["kwargsrepr"], self.fields)

    def set_aside(self, is_set_aside: bool) -> None:
        """Have the consumer prefetch one more message for as long as this one waits."""
        if is_set_aside != self._is_set_aside and not self.is_stale:
            self._is_set_aside, qos = is_set_aside, self._consumer.qos
            qos.increment_eventually() if is_set_aside else qos.decrement_eventually()

    def terminate(self) -> None:
        """On a pool that cannot stop a task, it runs to its end."""
        try:
            if self.request in worker_state.active_requests:
                self.request.terminate(self._consumer.pool)
        except NotImplementedError:
            pass
        except Exception as error:
            # Celery also writes to the result backend here. An error from that would end the
            # consumer's loop, and with it the worker.
            logger.error("Error while terminating %s: %s", self, describe_error(error))

    def drop(self, verdict: str) -> None:
        """Acknowledge a copy or a skipped run without running it, and say why."""
        # If Celery has already made a request of the message, the message is acknowledged later,
        # when the pool is done with that request.
        if not self.request:
            self._acknowledge()
        if verdict == "copy":
            logger.info("Dropped a copy of %s", self, extra={"event": "copy"})
            return
        logger.info("Skipped (%s) %s", verdict, self, extra={"event": verdict})
        events = self._consumer.event_dispatcher
        if events and events.enabled:
            kwargs = header.labelled(self.message.headers.get("kwargsrepr"), self.fields)
            facts = {"uuid": self.delivery.task_id, "name": self.delivery.task, "kwargs": kwargs}
            events.send("task-skipped", **facts, result=_WHY_SKIPPED[verdict])
        run = header.run_of(self.fields)
        signals.run_skipped.send(run.name, run=run, reason=verdict, detail="", count=1)

    def give_back(self, is_cut_off: bool) -> None:
        """Put it at the end of its queue.

        A reject would put it in front of other tasks, and a quorum queue drops a message that is
        rejected twenty times.
        """
        message, is_acknowledged = self.message, self.request and self.request.acknowledged
        if self.is_stale and not is_acknowledged:
            return
        if is_cut_off:
            self.fields[_GIVEN_BACK_BY] = self._consumer.hostname
        headers = message.headers | self._unlabelled
        properties = {name: message.properties.get(name) for name in _PROPERTIES}
        properties["expiration"] = properties["expiration"] and int(properties["expiration"]) / 1000
        try:
            with self._consumer.app.producer_or_acquire() as producer:
                producer.publish(
                    message.body,
                    exchange=message.delivery_info.get("exchange") or "",
                    routing_key=message.delivery_info["routing_key"],
                    headers={k: v for k, v in headers.items() if k != "compression"},
                    content_type=message.content_type,
                    content_encoding=message.content_encoding,
                    **{name: value for name, value in properties.items() if value is not None},
                )
        except Exception:
            # If it is too late for a reject, beat will find the run missing and send it again.
            if not is_acknowledged:
                message.reject_log_error(logger, self._consumer.connection_errors, True)
        else:
            self._acknowledge()

    def free_lock(self) -> None:
        try:
            body = self.message.decode()
            release_lock(TaskCall.from_body(self.task, self.delivery.task_id, body))
        except Exception as error:
            logger.warning("Could not free the task's lock for %s: %s", self, describe_error(error))

    def store_skip(self, verdict: str) -> None:
        """Give the run a final state in the result backend, where someone may be waiting on it."""
        # The store already has the skip, so a failure of the result backend is ignored here.
        with suppress(Exception):
            if not self.task.ignore_result:
                self.task.backend.mark_as_revoked(self.delivery.task_id, _WHY_SKIPPED[verdict])

    def _acknowledge(self) -> None:
        if self.request:
            self.request.acknowledge()
        elif not self.is_stale:
            self.message.ack_log_error(logger, self._consumer.connection_errors)
