"""Redis: a batch is one round trip, with one LPUSH for each queue."""

from collections import deque
from collections.abc import Callable
from contextlib import nullcontext
from typing import Any

from kombu import Connection
from kombu.utils.encoding import safe_str

from anchorbeat.publish.connection import BrokerConnection, Refused, overlaid

# Once its messages take this much, a batch is sent in more than one round trip.
_MOST_BYTES = 4 << 20
# Errors about one key, as opposed to the whole server's being full, read-only or loading.
_OF_ONE_KEY = ("WRONGTYPE", "permissions to access")


class RedisConnection(BrokerConnection):
    """`unconfirmed` has each message's JSON, under its list's key or a broadcast's number."""

    def __init__(self, connection: Connection) -> None:
        super().__init__(connection)
        self._client = self.channel._create_client()
        self._pipeline = self._client.pipeline(transaction=False)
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
        self.unconfirmed[key].append((payload, self.current))
        self._bytes += len(payload)
        if self._bytes > _MOST_BYTES:
            self.guarded(self.flush)

    def flush(self) -> None:
        # Broadcasts are in the pipeline already, so a monitor hears "sent" before "received".
        broadcasts = range(len(self._pipeline))
        lists = [key for key in self.unconfirmed if isinstance(key, str)]
        for key in lists:
            self._pipeline.lpush(key, *(payload for payload, _ in self.unconfirmed[key]))
        replies = self._pipeline.execute(raise_on_error=False)
        for request, reply in zip((*broadcasts, *lists), replies, strict=True):
            if isinstance(reply, Exception):
                self.refuse_request(request, reply)
        self.unconfirmed.clear()
        self._bindings.clear()
        self._bytes = 0

    def ping(self) -> None:
        self._client.ping()

    def _lpush(self, key: object, payload: str) -> None:
        # The key may be an entry's routing key, of whatever type the user has given it.
        self._last_pushes.append((safe_str(key), payload))
        self.push(*self._last_pushes[-1])

    def _broadcast(self, topic: str, payload: str) -> None:
        self.unconfirmed[len(self._pipeline)] = [(payload, self.current)]
        self._pipeline.publish(topic, payload)

    def _bindings_of(self, key: str) -> Any:
        """Return an exchange's bindings. Without any, kombu would silently drop the message."""
        if not self._bindings.get(key):
            self._bindings[key] = self._client.smembers(key)
        if not self._bindings[key]:
            # Redis may have been restarted. Both we and kombu remember what has been declared.
            self._declared.clear()
            self.channel.state.clear()
            raise Refused(f"No queue is bound to the exchange ({key!r} is empty)")
        return self._bindings[key]

    def survives(self, error: Exception) -> bool:
        # kombu raises AttributeError over a queue whose name is not text.
        return isinstance(error, AttributeError) or any(mark in str(error) for mark in _OF_ONE_KEY)
