"""The store's operations, as calls to the Lua scripts."""

import json
import math
import re
from collections.abc import Iterator, Mapping, Sequence
from itertools import chain
from typing import Any

from anchorbeat.errors import StoreUnavailable
from anchorbeat.stores.base import Change, LogPage, Store, Swap
from anchorbeat.stores.redis import scripts
from anchorbeat.stores.redis.server import Server

_to_json = json.JSONEncoder(ensure_ascii=False, separators=(",", ":"), check_circular=False).encode


def _from_json(reply: bytes) -> Any:
    return json.loads(reply.decode(errors="replace"))


class RedisStore(Store):
    def __init__(self, server: Server, prefix: str, namespace: str) -> None:
        self._server = server
        # The braces are a hash tag: they keep all our keys on one shard.
        self._root = f"{prefix}anchorbeat:{{{namespace}}}:".encode()
        self.location = server.location

    def now(self) -> int:
        seconds, microseconds = self._server.call(b"TIME")
        return int(seconds) * 1_000_000 + int(microseconds)

    def get(self, table: str, keys: Sequence[str]) -> list[str | None]:
        if not keys:
            return []
        names = _to_json(list(keys)).encode()
        return list(_from_json(self._server.run(scripts.GET, self._table(table)[:1], names)))

    def scan(
        self, table: str, *, prefix: str = "", after: str | None = None, limit: int
    ) -> list[tuple[str, str]]:
        start = f"[{prefix}" if after is None or after < prefix else f"({after}"
        # No text has the byte 0xFF, so this is above every key with the prefix.
        end = b"(%b\xff" % prefix.encode() if prefix else b"+"
        page = self._server.run(
            scripts.SCAN, self._table(table), start.encode(), end, b"%d" % limit
        )
        return list(zip(*_from_json(page), strict=True))

    def count(self, table: str) -> int:
        return int(self._server.call(b"HLEN", self._table(table)[0]))

    def tail(self, log: str, after: int, limit: int) -> LogPage:
        reply = self._server.run(scripts.TAIL, self._log(log), b"%d" % after, b"%d" % limit)
        if isinstance(reply, int):
            return LogPage(reply, [])
        head, first, records = reply
        return LogPage(head, list(enumerate(_from_json(records), first)))

    def commit(self, change: Change) -> bool:
        keys, steps = [self._root + b"probe"], []
        for action, pair, items in self._steps(change):
            if items != []:
                keys += pair
                steps.append((action, items))
        payload = _to_json(steps).encode(errors="surrogateescape")
        return bool(self._server.run(scripts.COMMIT, keys, payload))

    def peek(self, keys: Sequence[str]) -> list[str | None]:
        if not keys:
            return []
        return list(_from_json(self._server.run(scripts.PEEK, [self._cell(key) for key in keys])))

    def swap(self, swaps: Sequence[Swap]) -> list[str | None]:
        if not swaps:
            return []
        keys, args = [], list[bytes]()
        for key, old, new, seconds in swaps:
            keys.append(self._cell(key))
            expected = b"" if old is None else b"=" + old.encode()
            args += expected, new.encode(), b"%d" % max(1, math.ceil(seconds * 1000))
        reply = self._server.run(scripts.SWAP, keys, *args)
        return [swap.new for swap in swaps] if reply == 1 else list(_from_json(reply))

    def hazards(self) -> list[str]:
        try:
            # Hosted servers often disable CONFIG, and seldom INFO.
            report = self._server.call(b"INFO", b"memory").decode()
        except StoreUnavailable:
            self.now()  # Tells a server that hides its settings from one that is down.
            return []
        info = dict(re.findall(r"(\w+):(\S+)", report))
        policy = info.get("maxmemory_policy", "noeviction")
        if policy == "noeviction" or info.get("maxmemory") == "0":
            return []
        loss = (
            "the schedule's state, and missed runs would be lost"
            if policy.startswith("allkeys")
            else "the workers' claims, and a run could start twice"
        )
        return [
            f"Redis has maxmemory-policy {policy}: when full, it may evict {loss}. "
            "Set maxmemory-policy to noeviction, or anchorbeat_store_url to another server."
        ]

    def close(self) -> None:
        self._server.close()

    def _steps(self, change: Change) -> Iterator[tuple[str, tuple[bytes, bytes], object]]:
        for table, rows in change.expect.items():
            yield "expect", self._table(table), self._as_stored(table, rows)
        for table, rows in change.put.items():
            pair = self._table(table)
            yield "put", pair, [part for row in rows.items() if row[1] is not None for part in row]
            yield "delete", pair, [key for key, value in rows.items() if value is None]
        for table, retired in change.retire.items():
            yield "retire", self._table(table), self._as_stored(table, retired)
        for log, records in change.append.items():
            yield "append", self._log(log), records
        for log, newest in change.keep.items():
            yield "keep", self._log(log), newest

    def _as_stored(self, table: str, rows: Mapping[str, str | None]) -> list[str | None]:
        """Flatten rows to compare. One that was read garbled must match the bytes it came from."""
        exact = dict(rows)
        for key, value in rows.items():
            if value and "\N{REPLACEMENT CHARACTER}" in value:
                stored = self._server.call(b"HGET", self._table(table)[0], key.encode())
                if stored and stored.decode(errors="replace") == value:
                    exact[key] = stored.decode(errors="surrogateescape")
        return list(chain.from_iterable(exact.items()))

    def _table(self, table: str) -> tuple[bytes, bytes]:
        name = table.encode()
        return self._root + b"rows:" + name, self._root + b"index:" + name

    def _log(self, log: str) -> tuple[bytes, bytes]:
        name = log.encode()
        return self._root + b"log:" + name, self._root + b"head:" + name

    def _cell(self, key: str) -> bytes:
        return self._root + b"cell:" + key.encode()
