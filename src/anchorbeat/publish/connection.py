"""A connection of our own to the broker, which can tell which messages have arrived."""

import struct
from collections import defaultdict
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import Any

from amqp.exceptions import FrameSyntaxError
from celery.local import Proxy
from kombu import Connection, Producer
from kombu.exceptions import OperationalError

from anchorbeat.model.message import OutgoingMessage, SendError, describe_error

# Seconds that the broker may stay silent.
TIMEOUT = 3.0

# These errors mean that one message's arguments, headers or properties cannot be encoded. The fault
# is in that message, so the connection is not taken to be lost.
UNSENDABLE = (TypeError, ValueError, FrameSyntaxError, struct.error)


# Both derive from kombu's OperationalError, which is what a task's own `apply_async` expects a
# failed send to raise.
class Refused(OperationalError):
    """The broker, or its transport, turned one message down."""


class ConnectionLost(OperationalError):
    """The connection is of no more use, and what it had not confirmed is in doubt."""


class BrokerConnection:
    """Any transport: a message has arrived once `publish` returns. Subclasses batch."""

    def __init__(self, connection: Connection) -> None:
        self.connection, self.channel = connection, connection.default_channel
        self.producer = _Producer(self)
        # The run whose messages are being published.
        self.current: OutgoingMessage | None = None
        # Why messages of this batch were not sent.
        self.errors: dict[OutgoingMessage, SendError] = {}
        # The messages that have been handed over and not yet confirmed, by the request that carries
        # them. Each is what the subclass needs to know of it, and its run.
        self.unconfirmed = defaultdict[Any, list[tuple[Any, OutgoingMessage | None]]](list)
        self.down: ConnectionLost | None = None
        # The queues and exchanges that have been declared, and whether that outlasts the batch.
        self._declared: dict[tuple[type, str], bool] = {}
        # Queues and exchanges that have failed in this batch are not tried again in it.
        self._barred: dict[Any, Refused] = {}

    def flush(self) -> None:
        """Wait for the broker, and give each message that it turned down an error."""

    def refuse(self, outgoing: OutgoingMessage | None, detail: str) -> None:
        if outgoing is not None:
            self.errors.setdefault(outgoing, SendError("refused", detail))

    def refuse_request(self, request: Any, error: Exception) -> None:
        """Put an error down to one request's messages, or raise it if the server is at fault."""
        if not self.survives(error):
            raise error
        for _, outgoing in self.unconfirmed[request]:
            self.refuse(outgoing, describe_error(error))

    def in_doubt(self) -> list[OutgoingMessage]:
        """Return the runs whose messages may or may not have reached the broker."""
        return [run for messages in self.unconfirmed.values() for _, run in messages if run]

    def ping(self) -> None:
        """Make a round trip that changes nothing, where the transport keeps a connection open."""

    def answers(self) -> bool:
        with suppress(Refused, ConnectionLost):
            self.guarded(self.ping)
        return self.down is None

    def end_batch(self) -> None:
        self.current = None
        self.guarded(self.flush)
        self._declared = {key: True for key, lasts in self._declared.items() if lasts}
        self._barred.clear()

    def close(self) -> None:
        with suppress(Exception):
            # Closing properly waits for the broker's reply, so a dead connection is only dropped.
            self.connection.collect() if self.down else self.connection.release()

    def declare(self, entity: Any) -> None:
        key = (type(entity), entity.name)
        if key not in self._declared:
            self.once_per_batch(key, lambda: entity.bind(self.channel).declare())
            self._declared[key] = entity.can_cache_declaration

    def once_per_batch(self, key: Any, attempt: Callable[[], object]) -> None:
        """Make an attempt with nothing else under way, so that a failure is known to be its own."""
        if key in self._barred:
            raise Refused(*self._barred[key].args)
        self.guarded(self.flush)
        try:
            self.guarded(attempt)
        except Refused as refusal:
            self._barred[key] = refusal
            raise

    def guarded(self, action: Callable[[], Any]) -> Any:
        """Turn a transport's errors into Refused or ConnectionLost."""
        if self.down:
            raise self.down
        try:
            return action()
        except (Refused, ConnectionLost, *UNSENDABLE):
            raise
        except Exception as error:
            if self.survives(error):
                raise Refused(describe_error(error)) from error
            self.down = ConnectionLost(describe_error(error))
            raise self.down from error

    def survives(self, error: Exception) -> bool:
        """Whether the connection can still be used after an error."""
        return not isinstance(error, (OSError, *self.connection.connection_errors))


class _Producer(Producer):
    def __init__(self, broker: BrokerConnection) -> None:
        super().__init__(broker.channel, auto_declare=False)
        self._broker = broker

    def publish(self, body: Any, **options: Any) -> Any:
        broker, run = self._broker, self._broker.current
        if is_event := options.get("routing_key") == "task.sent":
            # This is Celery's `task-sent` event. If the broker refuses it, the task has still been
            # sent, so the refusal must not be put down to the current run.
            broker.current = None
        try:
            return super().publish(body, **options)
        except Refused as refusal:
            # The refusal is noted here, because an `apply_async` override may swallow it.
            broker.refuse(broker.current, str(refusal))
            if not is_event:
                raise
        finally:
            broker.current = run

    def maybe_declare(self, entity: Any, *_: Any, **__: Any) -> None:
        self._broker.declare(entity)

    def _publish(self, *args: Any, **kwargs: Any) -> Any:
        return self._broker.guarded(partial(super()._publish, *args, **kwargs))


def overlaid(target: Any, **attributes: Any) -> Any:
    """Return a proxy that is the target in all but these attributes."""
    proxy = Proxy(lambda: target)
    for name, value in attributes.items():
        object.__setattr__(proxy, name, value)
    return proxy
