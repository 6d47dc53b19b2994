"""Acknowledging in batches on a Redis broker, and fetching the next batch in the same round trip.

kombu makes three round trips for each message. Only messages whose runs are on record wait for a
batch. If the worker dies first, they are delivered again, and the record shows them to be copies.
"""

import time
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import Any

from kombu.transport import virtual
from kombu.utils.json import loads

from anchorbeat.model.header import HEADER
from anchorbeat.worker.received import Received

_GATHER_SECONDS = 0.05
# Moves scheduled messages from the head of a list to kombu's record of unacknowledged ones, and
# returns the list's number and the messages. Among several lists, the order is kombu's to choose.
_FETCH = """
local room, now, header, list = ARGV[1], ARGV[2], ARGV[3]
for number = 3, #KEYS do
  if redis.call('EXISTS', KEYS[number]) == 1 then
    if list then return {0, '[]'} end
    list = number
  end
end
if not list then return {0, '[]'} end
local function read(text)
  local message = cjson.decode(text)
  local to = message.properties.delivery_info
  local route = cjson.encode(to.exchange) .. ',' .. cjson.encode(to.routing_key)
  return message.headers[header] and message.properties.delivery_tag, route
end
local fetched = {}
for number = 1, room do
  local text = redis.call('LINDEX', KEYS[list], -1)
  local is_readable, tag, route = pcall(read, text)
  if not is_readable or type(tag) ~= 'string' then break end
  redis.call('ZADD', KEYS[1], now, tag)
  redis.call('HSET', KEYS[2], tag, '[' .. text .. ',' .. route .. ']')
  fetched[number] = redis.call('RPOP', KEYS[list])
end
return {list - 3, '[' .. table.concat(fetched, ',') .. ']'}
"""


class Acks:
    """For the thread of the consumer's event loop."""

    def __init__(self, channel: Any, hub: Any, on_fetched: Callable[[], None]) -> None:
        self.channel, self._hub, self._on_fetched = channel, hub, on_fetched
        self.is_fetching = False
        # Delivery tags: of the messages that the pool has still to take, and of those it has taken.
        self._awaited: set[str] = set()
        self._gathered: list[str] = []
        self._timeout: Any = None
        self._is_possible = _is_stock_redis(getattr(channel, "qos", None))
        if self._is_possible:
            # Kept, since making one is slow.
            with channel.conn_or_acquire() as client:
                self._client = client

    def put_off(self, received: Received) -> None:
        """Have the message join a batch when Celery acknowledges it."""
        if self._is_possible and not (received.has_eta or received.task.rate_limit):
            self._awaited.add(received.message.delivery_tag)
            received.message.ack = partial(self._add, received)

    def send(self, *, fetches: bool = False) -> None:
        if not self._gathered:
            return
        channel, qos, tags = self.channel, self.channel.qos, self._gathered
        if self._timeout:
            self._timeout.cancel()
        self._gathered, self._awaited, self._timeout = [], set(), None
        for tag in tags:
            virtual.QoS.ack(qos, tag)  # Makes room for the next message.
        # kombu's own request would be overtaken, and it reads a broadcast only if there is room.
        is_kombus_turn = channel._in_poll or channel.active_fanout_queues
        room = qos.can_consume_max_estimate() if fetches and not is_kombus_turn else 0
        queues, fetched = list(channel.active_queues), None
        with suppress(Exception):  # The consumer notices an outage by itself.
            pipe = self._client.pipeline(transaction=False)
            pipe.zrem(qos.unacked_index_key, *tags).hdel(qos.unacked_key, *tags)
            if room:
                lists = [channel._q_for_pri(q, p) for p in channel.priority_steps for q in queues]
                keys = [qos.unacked_index_key, qos.unacked_key, *lists]
                keys = [channel.global_keyprefix + key for key in keys]
                pipe.eval(_FETCH, len(keys), *keys, room, time.time(), HEADER)
            fetched = pipe.execute()[2:]
        if fetched and queues:
            [(number, messages)] = fetched
            self._deliver(loads(messages), queues[number % len(queues)])

    def _add(self, received: Received, **_: Any) -> None:
        tag = received.message.delivery_tag
        self._awaited.discard(tag)
        self._gathered.append(tag)
        if not self._awaited or received.is_stale:
            self.send(fetches=not received.is_stale)
        elif self._timeout is None:
            self._timeout = self._hub.call_later(_GATHER_SECONDS, self.send)

    def _deliver(self, messages: list[Any], queue: str) -> None:
        qos = self.channel.qos
        qos.append, self.is_fetching = partial(virtual.QoS.append, qos), True
        try:
            for message in messages:
                self.channel.connection._deliver(message, queue)
        finally:
            del qos.append
            self.is_fetching = False
        if messages:
            self._on_fetched()


def _is_stock_redis(qos: Any) -> bool:
    """`worker_disable_prefetch`, for one, replaces `can_consume`."""
    # By name, since kombu's module cannot be imported without the redis package.
    is_redis = type(qos).__module__ == "kombu.transport.redis"
    return is_redis and not vars(qos).keys() & {"ack", "append", "can_consume"}
