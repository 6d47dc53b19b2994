"""Format 1 on Redis. A log is a list and the number of its last record. A cell has a TTL."""

import math
from collections.abc import Sequence

from anchorbeat.store.drivers.base import Store
from anchorbeat.store.drivers.format1 import Format1, LogPage, Swap
from anchorbeat.store.drivers.redis.scripts import Script, from_json
from anchorbeat.store.drivers.redis.server import Server

# KEYS: records, head. ARGV: after, limit. Returns the head alone if there is nothing to read.
_TAIL = Script("""
local size = redis.call('LLEN', KEYS[1])
local head = math.max(tonumber(redis.call('GET', KEYS[2]) or 0), size)
local first = math.max(tonumber(ARGV[1]), head - size) + 1
local last = math.min(first + tonumber(ARGV[2]) - 1, head)
if first > last then return head end
return {head, first, cjson.encode(redis.call('LRANGE', KEYS[1], first - head - 1, last - head - 1))}
""")

# KEYS: the cells.
_PEEK = Script("""
local held = {}
for i, key in ipairs(KEYS) do held[i] = redis.call('GET', key) or cjson.null end
return cjson.encode(held)
""")

# KEYS: the cells. ARGV, for each: '=' and the old value (or nothing), the new one, milliseconds.
# Returns 1 if every swap was made, which is the usual case and the cheapest reply to read.
_SWAP = Script("""
local held, all = {}, true
for i, key in ipairs(KEYS) do
  local value = redis.call('GET', key)
  if (value and '=' .. value or '') == ARGV[3 * i - 2] then
    value = ARGV[3 * i - 1]
    redis.call('SET', key, value, 'PX', ARGV[3 * i])
  else
    all = false
  end
  held[i] = value or cjson.null
end
return all and 1 or cjson.encode(held)
""")


class RedisFormat1(Format1):
    def __init__(self, store: Store, server: Server, root: bytes) -> None:
        super().__init__(store)
        self._server = server
        self._root = root

    def tail(self, log: str, after: int, limit: int) -> LogPage:
        reply = self._server.run(_TAIL, self._log(log), b"%d" % after, b"%d" % limit)
        if isinstance(reply, int):
            return LogPage(reply, [])
        head, first, records = reply
        return LogPage(head, list(enumerate(from_json(records), first)))

    def drop_log(self, log: str) -> None:
        self._server.call(b"DEL", *self._log(log))

    def peek(self, keys: Sequence[str]) -> list[str | None]:
        if not keys:
            return []
        return list(from_json(self._server.run(_PEEK, [self._cell(key) for key in keys])))

    def swap(self, swaps: Sequence[Swap]) -> list[str | None]:
        if not swaps:
            return []
        keys, args = [], list[bytes]()
        for key, old, new, seconds in swaps:
            keys.append(self._cell(key))
            expected = b"" if old is None else b"=" + old.encode()
            args += expected, new.encode(), b"%d" % max(1, math.ceil(seconds * 1000))
        reply = self._server.run(_SWAP, keys, *args)
        return [swap.new for swap in swaps] if reply == 1 else list(from_json(reply))

    def _log(self, log: str) -> tuple[bytes, bytes]:
        name = log.encode()
        return self._root + b"log:" + name, self._root + b"head:" + name

    def _cell(self, key: str) -> bytes:
        return self._root + b"cell:" + key.encode()
