"""Format 1 on Redis. A log is a list and the number of its last record. Cells expire."""

from anchorbeat.store.drivers.base import Store
from anchorbeat.store.drivers.format1 import Format1, LogPage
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

    def _log(self, log: str) -> tuple[bytes, bytes]:
        name = log.encode()
        return self._root + b"log:" + name, self._root + b"head:" + name
