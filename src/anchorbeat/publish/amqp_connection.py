"""RabbitMQ: publisher confirms, always on, awaited for a whole batch at a time."""

from functools import partial
from itertools import takewhile
from typing import Any

from amqp import spec
from amqp.exceptions import ChannelError, PreconditionFailed
from kombu import Connection, Queue

from anchorbeat.model.message import OutgoingMessage, describe_error
from anchorbeat.publish.connection import TIMEOUT, BrokerConnection, Refused

# The bytes that a frame of headers has besides the message's properties.
_FRAME_OVERHEAD = 20
# The types of exchange that return a message only if it has reached no queue. The delayed-message
# plug-in also returns those that it keeps for later, so other types are not asked to return any.
_ROUTING_AT_ONCE = ("direct", "topic", "fanout", "headers")


class AmqpConnection(BrokerConnection):
    """`unconfirmed` has each message's routing key, under its delivery tag."""

    def __init__(self, connection: Connection) -> None:
        self._amqp = connection.connection
        self._amqp.sock.settimeout(TIMEOUT)
        super().__init__(connection)
        self._unroutable: set[str] = set()
        self._good_exchanges: set[str] = set()
        # Exchanges that lead to a queue of ours, so that a message must reach one.
        self._bound_exchanges = {""}
        # Messages that were under way when the broker closed the channel over one of them.
        self._suspects: set[tuple[str, str | None] | None] = set()
        self._last_tag = 0
        self.channel.basic_publish = self._publish
        self.channel.events["basic_ack"].add(partial(self._on_confirm, None))
        self.channel.events["basic_nack"].add(partial(self._on_confirm, "refused the message"))
        self.channel.events["basic_return"].add(self._on_return)
        self.channel.confirm_select()

    def declare(self, entity: Any) -> None:
        if isinstance(entity, Queue) and getattr(entity.exchange, "type", "") in _ROUTING_AT_ONCE:
            self._bound_exchanges.add(entity.exchange.name)
        super().declare(entity)

    def flush(self) -> None:
        try:
            self._await_confirms()
        except ChannelError as error:
            self._reopen(error)

    def ping(self) -> None:
        self.channel.basic_qos(0, 0, False)

    def survives(self, error: Exception) -> bool:
        if isinstance(error, ChannelError):
            self.guarded(partial(self._reopen, error))
        return isinstance(error, ChannelError)

    def _publish(self, message: Any, exchange: str, routing_key: str, **options: Any) -> None:
        # RabbitMQ also confirms a message that reaches no queue, as when the queue has been
        # deleted. `mandatory` makes it return such a message first.
        mandatory = options.get("mandatory") or exchange in self._bound_exchanges
        if exchange in self._good_exchanges and not (
            self._suspects and _identity(self.current) in self._suspects
        ):
            self._write(message, exchange, routing_key, mandatory)
            return

        def send_alone() -> None:
            self._suspects.discard(_identity(self.current))
            self._write(message, exchange, routing_key, mandatory)
            self._await_confirms()

        # RabbitMQ closes the channel over a bad exchange or a bad message, and the others in flight
        # are lost with it. So an untried exchange or a suspect message is sent alone.
        try:
            self.once_per_batch(exchange, send_alone)
        except Refused as refusal:
            if isinstance(refusal.__cause__, PreconditionFailed):  # Not the exchange's fault.
                del self._barred[exchange]
            raise
        self._good_exchanges.add(exchange)

    def _write(self, message: Any, exchange: str, routing_key: str, mandatory: bool) -> None:
        # Headers must fit into one frame, or the broker closes the whole connection.
        if len(message._serialize_properties()) + _FRAME_OVERHEAD > self._amqp.frame_max:
            raise ValueError(f"The message's headers exceed {self._amqp.frame_max} bytes")
        # py-amqp's `basic_publish` would also read the broker's answers to earlier messages.
        address = 0, exchange, routing_key, mandatory, False
        self.channel.send_method(spec.Basic.Publish, "Bssbb", address, message)
        self._last_tag += 1
        self.unconfirmed[self._last_tag] = [(routing_key, self.current)]

    def _await_confirms(self) -> None:
        while self.unconfirmed:
            self._amqp.drain_events(timeout=TIMEOUT)
        self._unroutable.clear()

    def _on_confirm(self, fault: str | None, tag: int, multiple: bool) -> None:
        up_to_tag = takewhile(lambda each: each <= tag, self.unconfirmed)
        for each in [*up_to_tag] if multiple else self.unconfirmed.keys() & [tag]:
            [(routing_key, outgoing)] = self.unconfirmed.pop(each)
            if fault or routing_key in self._unroutable:
                self.refuse(outgoing, f"The queue {routing_key!r} {fault or 'does not exist'}")

    def _on_return(self, error: Exception, exchange: str, routing_key: str, message: Any) -> None:
        self._unroutable.add(routing_key)
        self._declared.clear()

    def _reopen(self, error: Exception) -> None:
        """Start afresh on a channel that the broker closed, and the client has opened again."""
        for outgoing in self.in_doubt():
            self.refuse(outgoing, describe_error(error))
            if isinstance(error, PreconditionFailed):
                self._suspects.add(_identity(outgoing))
        for state in (self.unconfirmed, self._good_exchanges, self._declared):
            state.clear()
        self._last_tag = 0
        self.channel.confirm_select()


def _identity(outgoing: OutgoingMessage | None) -> tuple[str, str | None] | None:
    return (outgoing.entry.name, outgoing.item_key) if outgoing else None
