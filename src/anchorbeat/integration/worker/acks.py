"""Acknowledging in batches on a Redis broker, where each acknowledgement is a round trip.

It is only for messages whose runs are on record. If the worker dies first, the broker delivers such
a message again, and the record shows it to be a copy.
"""

from contextlib import suppress
from functools import partial
from typing import Any

from kombu.transport import redis, virtual

_GATHER_SECONDS = 0.05


class Acks:
    """For the consumer's own thread."""

    def __init__(self, channel: Any, timer: Any) -> None:
        self.channel, self._timer = channel, timer
        self._tags: list[str] = []
        self._client: Any = None

    def put_off(self, message: Any) -> None:
        """Have the message join a batch when Celery acknowledges it."""
        if isinstance(self.channel, redis.Channel) and type(self.channel.qos).ack is redis.QoS.ack:
            message.ack = partial(self._add, message.delivery_tag)

    def send(self) -> None:
        tags, self._tags = self._tags, []
        if tags:
            with suppress(Exception):  # The consumer notices an outage by itself.
                pipe, qos = self._client.pipeline(), self.channel.qos
                pipe.zrem(qos.unacked_index_key, *tags).hdel(qos.unacked_key, *tags).execute()

    def _add(self, tag: str, **_: Any) -> None:
        virtual.QoS.ack(self.channel.qos, tag)  # Makes room for the next message.
        if not self._tags:
            # Kept, since the last batch is sent after the channel has closed.
            with self.channel.conn_or_acquire() as self._client:
                self._timer.call_after(_GATHER_SECONDS, self.send)
        self._tags.append(tag)
