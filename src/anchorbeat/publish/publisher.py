"""The publisher that the engine uses with a real broker."""

import time
from collections.abc import Sequence
from contextlib import ExitStack, suppress

from celery import Celery
from celery.exceptions import QueueNotFound
from celery.result import denied_join_result
from kombu.exceptions import EncodeError, SerializerNotInstalled

from anchorbeat.app.task_locks import is_lock_refusal
from anchorbeat.errors import BrokerUnavailable, StoreUnavailable
from anchorbeat.model.entry import Entry
from anchorbeat.model.message import OutgoingMessage, SendError, describe_error
from anchorbeat.publish.batch import Batch
from anchorbeat.publish.connect import open_connection
from anchorbeat.publish.connection import (
    UNSENDABLE,
    BrokerConnection,
    ConnectionLost,
    Refused,
)
from anchorbeat.publish.overrides import Overrides
from anchorbeat.publish.prepared import PreparedCalls
from anchorbeat.publish.sender import Envelopes, MessageSender

_INVALID = (EncodeError, SerializerNotInstalled, QueueNotFound, *UNSENDABLE)
# Errors after which a run is not tried again.
_FINAL = ("invalid", "declined")
# Load balancers and firewalls drop a connection that has been silent for a minute or so.
_IDLE_SECONDS = 10


class CeleryPublisher:
    def __init__(self, app: Celery, namespace: str, *, shares_process: bool = False) -> None:
        """In a process shared with other work, take the plain path and set nothing global."""
        self._app, self._namespace = app, namespace
        self._calls = None if shares_process else PreparedCalls(app)
        self._envelopes: Envelopes = {}
        self._overrides = Overrides(app, namespace)
        self._broker: BrokerConnection | None = None
        self._used_at = 0.0

    def connect(self) -> None:
        if self._broker is not None:
            if time.monotonic() - self._used_at < _IDLE_SECONDS:
                return
            if not self._broker.answers():
                self.close()
        self._broker = self._broker or open_connection(self._app)
        self._used_at = time.monotonic()

    def close(self) -> None:
        broker, self._broker = self._broker, None
        self._envelopes.clear()
        self._overrides.close()
        if broker is not None:
            broker.close()

    def prepare(self, entry: Entry) -> None:
        if self._calls is not None:
            # Whatever is wrong with the entry is met again, and reported, when it is sent.
            with suppress(Exception), denied_join_result():
                self._calls.prepare(entry, self._broker.envelope_kind if self._broker else None)

    def publish(
        self, messages: Sequence[OutgoingMessage], store: str, now: int
    ) -> list[str | SendError]:
        try:
            self.connect()
        except BrokerUnavailable as error:
            return [SendError("outage", str(error))] * len(messages)
        assert self._broker is not None
        with ExitStack() as stack:
            if self._calls is not None:
                if self._calls.age():
                    self._envelopes.clear()
                # Without this, Redis's result backend would subscribe to every result.
                stack.enter_context(denied_join_result())
            return self._publish(self._broker, messages, store, now)

    def _publish(
        self, broker: BrokerConnection, messages: Sequence[OutgoingMessage], store: str, now: int
    ) -> list[str | SendError]:
        sender = MessageSender(self._app, broker, self._envelopes, store, now)
        batch = Batch(self._app, self._namespace, broker, self._calls, self._overrides, sender)
        # Once a run is held back, the entry's later runs must not overtake it.
        held: dict[Entry, SendError] = {}
        errors = broker.errors = {}
        queues: list[str] = []
        try:
            for outgoing in messages:
                queue = ""
                if held and outgoing.entry in held:
                    errors[outgoing] = held[outgoing.entry]
                else:
                    broker.current = outgoing
                    queue = _attempt(batch, broker, outgoing)
                    if broker.down:  # Also when an `apply_async` override has swallowed it.
                        raise broker.down
                    failure = errors.get(outgoing)
                    if failure and failure.kind not in _FINAL and not outgoing.item:
                        held[outgoing.entry] = failure
                queues.append(queue)
            broker.end_batch()
            self._used_at = time.monotonic()
        except (ConnectionLost, Refused) as error:
            broker.down = ConnectionLost(str(error))
            outage = SendError("outage", f"{broker.connection.as_uri()}: {error}")
            unsent = [*filter(None, broker.in_doubt()), *messages[len(queues) :]]
            errors |= dict.fromkeys(unsent, outage)
            self.close()
        finally:
            batch.finish()
        return [errors.get(outgoing) or queues[n] for n, outgoing in enumerate(messages)]


def _attempt(batch: Batch, broker: BrokerConnection, outgoing: OutgoingMessage) -> str:
    try:
        return batch.send(outgoing)
    except ConnectionLost:
        raise
    except (Refused, StoreUnavailable) as refusal:
        broker.refuse(outgoing, str(refusal))
    except Exception as error:
        if is_lock_refusal(error):
            broker.errors[outgoing] = SendError("declined", "the task is already queued or running")
        else:
            detail, is_invalid = describe_error(error), isinstance(error, _INVALID)
            broker.errors[outgoing] = SendError("invalid" if is_invalid else "failed", detail)
    return ""
