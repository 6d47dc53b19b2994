"""RabbitMQ: publisher confirms, always on, awaited for a whole batch at a time."""

from functools import lru_cache, partial
from itertools import takewhile
from typing import Any

from amqp import spec
from amqp.exceptions import ChannelError, PreconditionFailed
from amqp.method_framing import frame_writer
from amqp.serialization import dumps
from kombu import Connection, Queue

from anchorbeat.model.message import OutgoingMessage, describe_error
from anchorbeat.publish.connection import TIMEOUT, BrokerConnection, Refused

_METHOD_FRAME = 1
# Small enough that the broker works on one part while the next is built.
_WRITE_BYTES = 32_768
# Other types may hand back a message that they have taken, as the delayed-message plug-in does.
_ROUTING_AT_ONCE = ("direct", "topic", "fanout", "headers")


class AmqpConnection(BrokerConnection):
    """`unconfirmed` has each message's routing key, under its delivery tag."""

    def __init__(self, connection: Connection) -> None:
        self._amqp = connection.connection
        self._amqp.sock.settimeout(TIMEOUT)
        super().__init__(connection)
        self._unwritten = bytearray()
        self._frame = frame_writer(self._amqp, self)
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

    def write(self, frames: bytes) -> None:
        """Take the frames that py-amqp's frame writer would write to the socket."""
        if len(frames) > self._amqp.frame_max:  # The broker would close the connection.
            raise ValueError(f"The message's headers exceed {self._amqp.frame_max} bytes")
        self._unwritten += frames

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
            self._enqueue(message, exchange, routing_key, mandatory)
            return

        def send_alone() -> None:
            self._suspects.discard(_identity(self.current))
            self._enqueue(message, exchange, routing_key, mandatory)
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

    def _enqueue(self, message: Any, exchange: str, routing_key: str, mandatory: bool) -> None:
        address = _address(exchange, routing_key, mandatory)
        channel, whole = self.channel.channel_id, len(self._unwritten)
        try:
            self._frame(_METHOD_FRAME, channel, spec.Basic.Publish, address, message)
        except ValueError:
            del self._unwritten[whole:]
            raise
        self._last_tag += 1
        self.unconfirmed[self._last_tag] = [(routing_key, self.current)]
        if len(self._unwritten) >= _WRITE_BYTES:
            self._write_out()

    def _write_out(self) -> None:
        frames, self._unwritten = self._unwritten, bytearray()
        self._amqp.transport.write(frames)

    def _await_confirms(self) -> None:
        self._write_out()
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
        for state in (self.unconfirmed, self._good_exchanges, self._declared, self._unwritten):
            state.clear()
        self._last_tag = 0
        self.channel.confirm_select()


def _identity(outgoing: OutgoingMessage | None) -> tuple[str, str | None] | None:
    return (outgoing.entry.name, outgoing.item_key) if outgoing else None


@lru_cache(maxsize=1024)
def _address(exchange: str, routing_key: str, mandatory: bool) -> bytes:
    return bytes(dumps("Bssbb", (0, exchange, routing_key, mandatory, False)))
