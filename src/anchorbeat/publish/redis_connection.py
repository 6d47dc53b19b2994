"""Redis: a batch is one round trip, with one LPUSH for each queue."""

from collections import defaultdict, deque
from collections.abc import Callable
from contextlib import nullcontext
from typing import Any

from kombu import Connection

from anchorbeat.model.message import OutgoingMessage
from anchorbeat.publish.connection import BrokerConnection, Refused, overlaid

_MOST_BYTES = 4 << 20
# Errors about one key, as opposed to the whole server's being full, read-only or loading.
_OF_ONE_KEY = ("WRONGTYPE", "permissions to access")


class RedisConnection(BrokerConnection):
    def __init__(self, connection: Connection) -> None:
        super().__init__(connection)
        self._client = self.channel._create_client()
        self._payloads: dict[str, list[str]] = defaultdict(list)
        self._senders: dict[str, list[OutgoingMessage | None]] = defaultdict(list)
        self._broadcasts: list[tuple[str, str, OutgoingMessage | None]] = []
        self._bindings: dict[str, Any] = {}
        self._bytes = 0
        self._last_pushes = deque[tuple[str, str]](maxlen=2)
        # kombu's channel gets a client that only collects what it would publish, for `flush`.
        deferring = overlaid(
            self._client, lpush=self._lpush, publish=self._broadcast, smembers=self._bindings_of
        )
        self.channel.conn_or_acquire = lambda client=None: nullcontext(client or deferring)

    def record(self, send: Callable[[], None]) -> tuple[str, str] | None:
        """Make a call. If kombu pushed just one message in it, return the list and the message."""
        self._last_pushes.clear()
        send()
        return self._last_pushes[0] if len(self._last_pushes) == 1 else None

    def push(self, key: str, payload: str) -> None:
        self._payloads[key].append(payload)
        self._senders[key].append(self.current)
        self._bytes += len(payload)
        if self._bytes > _MOST_BYTES:
            self.guarded(self.flush)

    def flush(self) -> None:
        with self._client.pipeline(transaction=False) as pipeline:
            # Events go first, so that a monitor hears "sent" before "received".
            for topic, payload, _ in self._broadcasts:
                pipeline.publish(topic, payload)
            for key, payloads in self._payloads.items():
                pipeline.lpush(key, *payloads)
            replies = pipeline.execute(raise_on_error=False)
        senders = [[outgoing] for *_, outgoing in self._broadcasts] + list(self._senders.values())
        for reply, messages in zip(replies, senders, strict=True):
            if isinstance(reply, Exception):
                self.refuse_all(messages, reply)
        for state in (self._payloads, self._senders, self._broadcasts, self._bindings):
            state.clear()
        self._bytes = 0

    def in_doubt(self) -> list[OutgoingMessage | None]:
        pushes = [outgoing for messages in self._senders.values() for outgoing in messages]
        return pushes + [outgoing for *_, outgoing in self._broadcasts]

    def ping(self) -> None:
        self._client.ping()

    def _lpush(self, key: str, payload: str) -> None:
        self._last_pushes.append((key, payload))
        self.push(key, payload)

    def _broadcast(self, topic: str, payload: str) -> None:
        self._broadcasts.append((topic, payload, self.current))

    def _bindings_of(self, key: str) -> Any:
        """Return an exchange's bindings. Without any, kombu would silently drop the message."""
        if key not in self._bindings:
            self._bindings[key] = self._client.smembers(key)
        if not self._bindings[key]:
            # Redis may have been restarted. Both we and kombu remember what has been declared.
            self._declared.clear()
            self.channel.state.clear()
            del self._bindings[key]
            raise Refused(f"No queue is bound to the exchange ({key!r} is empty)")
        return self._bindings[key]

    def survives(self, error: Exception) -> bool:
        # kombu raises AttributeError over a queue whose name is not text.
        return isinstance(error, AttributeError) or any(mark in str(error) for mark in _OF_ONE_KEY)
