"""The store's operations, as calls to the Lua scripts."""

import json
import re
import struct
from collections.abc import Mapping, Sequence
from typing import Any

import msgspec

from anchorbeat.errors import StoreUnavailable
from anchorbeat.store.drivers.base import (
    END_OF_TIME,
    Applied,
    Change,
    Due,
    Matches,
    Search,
    Store,
    Table,
    first_key,
    to_json,
)
from anchorbeat.store.drivers.redis import scripts
from anchorbeat.store.drivers.redis.scripts import Script, from_json
from anchorbeat.store.drivers.redis.server import Server

# Added to an instant, this gives a positive number of 19 digits.
_OFFSET = 3 * 10**18
# Redis serves nobody else during a script. Of a million rows, these take it a few milliseconds.
_BUCKETS_AT_ONCE = 1000


class RedisStore(Store):
    def __init__(
        self,
        params: dict[str, Any],
        sentinel_options: dict[str, Any] | None,
        prefix: str,
        namespace: str,
    ) -> None:
        """`params` and `sentinel_options` are as Celery's result backend has them."""
        # The braces are a hash tag: they keep all our keys on one shard.
        self._root = f"{prefix}anchorbeat:{{{namespace}}}:".encode()
        # While a cluster moves our slot, each node has only some of the keys. It then refuses a
        # script that is given several keys of which one is missing, as the second always is.
        self._probe = [self._root + b"probe", self._root + b"absent"]
        self._server = Server(params, sentinel_options, self._root)
        self.location = self._server.location

    def now(self) -> int:
        seconds, microseconds = self._server.call("TIME")
        return int(seconds) * 1_000_000 + int(microseconds)

    def apply(self, changes: Sequence[Change], read: Mapping[Table, Sequence[str]]) -> Applied:
        reads = [(table.name, list(keys)) for table, keys in read.items()]
        request = to_json([list(map(self._encode, changes)), reads])
        committed, bodies = self._run(scripts.APPLY, request)
        # Lua sends an empty list as {}.
        return Applied(list(committed), dict(zip(read, map(list, bodies), strict=True)))

    def scan(
        self, table: Table, *, prefix: str = "", after: str | None = None, limit: int
    ) -> list[tuple[str, str]]:
        start, end = _span(prefix, after)
        return list(zip(*self._run(scripts.SCAN, table.name, start, end, limit), strict=True))

    def search(self, table: Table, search: Search) -> Matches:
        """Redis picks the buckets that have a match, and a pattern picks their lines here."""
        if not search.needles:
            return self._search_keys(table, search)
        name, prefix = table.name.encode(), search.prefix.encode()
        needles = [needle.encode() for needle in search.needles]
        to_key = rb"[^\xfe\xff]*+\xfe(%b[^\xff]*+)" % re.escape(prefix)
        first, *others = (re.compile(re.escape(each) + to_key) for each in needles)
        buckets, size = self._server.run(scripts.BUCKETS, self._probe, name), 4 * _BUCKETS_AT_ONCE
        total, page = 0, list[str]()
        for start in range(0, len(buckets), size):
            some = buckets[start : start + size]
            lines = self._server.run(
                scripts.SEARCH, self._probe, name, some, *needles, b"\xfe" + prefix
            )
            keys = first.findall(lines)
            for pattern in others:
                keys = [*set(keys).intersection(pattern.findall(lines))]
            total += len(keys)
            if search.limit:
                page = search.page_of([*page, *map(bytes.decode, keys)]).keys
        return Matches(total, page)

    def scan_due(
        self,
        table: Table,
        index: str,
        *,
        after: tuple[int, str] | None = None,
        until: int = END_OF_TIME,
        limit: int,
        reverse: bool = False,
    ) -> list[Due]:
        start = b"-" if after is None else b"(" + _pack(after[0]) + after[1].encode()
        end = b"(" + _pack(until + 1)
        span = (b"ZREVRANGEBYLEX", end, start) if reverse else (b"ZRANGEBYLEX", start, end)
        page = self._run(scripts.SCAN_DUE, table.name, index, *span, limit)
        return [(int(due) - _OFFSET, key, body) for due, key, body in zip(*page, strict=True)]

    def count(self, table: Table) -> int:
        return int(self._server.call("HLEN", self._key(b"rows", table)))

    def count_due(self, table: Table, index: str, edges: Sequence[int]) -> list[int]:
        return list(self._run(scripts.COUNT_DUE, table.name, index, *map(_pack, edges)))

    def indexes(self, table: Table) -> list[str]:
        names = self._server.call("ZRANGEBYLEX", self._key(b"indexes", table), b"-", b"+")
        return [name.decode(errors="replace") for name in names]

    def has_rows(self, indexes: Sequence[tuple[Table, str]]) -> bool:
        names = (name for table, index in indexes for name in (table.name, index))
        return bool(self._run(scripts.HAS_ROWS, *names))

    def hazards(self) -> list[str]:
        try:
            # Hosted servers often disable CONFIG, and seldom INFO.
            info = self._server.call("INFO", "memory")
        except StoreUnavailable:
            self.now()  # Tells a server that hides its settings from one that is down.
            return []
        policy = info.get("maxmemory_policy", "noeviction")
        # The volatile policies evict only keys with a TTL, which rows never have.
        if not policy.startswith("allkeys") or info.get("maxmemory") == 0:
            return []
        return [
            f"Redis has maxmemory-policy {policy}: when full, it may evict the schedule's state, "
            "and missed runs would be lost. "
            "Set maxmemory-policy to noeviction, or anchorbeat_store_url to another server."
        ]

    def read_format1_log(self, log: str, after: int, limit: int) -> list[tuple[int, str]]:
        first, records = from_json(self._server.run(scripts.TAIL, self._log(log), after, limit))
        return list(enumerate(records, int(first)))

    def drop_format1(self, logs: Sequence[str]) -> None:
        for log in logs:
            self._server.call("DEL", *self._log(log))

    def close(self) -> None:
        self._server.close()

    def _search_keys(self, table: Table, search: Search) -> Matches:
        """With no text to look for, the sorted set of keys answers without a pass over them."""
        order, (low, high) = self._key(b"index", table), _span(search.prefix)
        total = self._server.call("ZLEXCOUNT", order, low, high)
        if search.reverse:
            before = high if search.past is None else min(high, b"(" + search.past.encode())
            command, *span = b"ZREVRANGEBYLEX", before, low
        else:
            command, *span = b"ZRANGEBYLEX", *_span(search.prefix, search.past)
        keys = self._server.call(command, order, *span, "LIMIT", 0, search.limit)
        return Matches(total, [key.decode(errors="replace") for key in keys])

    def _run(self, script: Script, *args: bytes | str | int) -> Any:
        return from_json(self._server.run(script, self._probe, *args))

    def _encode(self, change: Change) -> tuple[list[Any], list[Any]]:
        expected = [
            (table.name, list(rows), [self._as_stored(table, *row) for row in rows.items()])
            for table, rows in change.expect.items()
        ]
        return expected, [_writes(change, table) for table in change.put | change.add]

    def _as_stored(self, table: Table, key: str, body: str | None) -> object:
        """Return a body as the script is to compare it with the stored one.

        A body that is not UTF-8 was read with replacement characters, and would never match. So
        that such a row can be mended, its original bytes are fetched and sent instead.
        """
        if body and "\N{REPLACEMENT CHARACTER}" in body:
            stored = self._server.run(scripts.BODY, self._probe, table.name, key)
            if stored and stored.decode(errors="replace") == body:
                quoted = json.dumps(stored.decode("latin-1"), ensure_ascii=False)
                return msgspec.Raw(quoted.encode("latin-1"))
        return body

    def _key(self, kind: bytes, table: Table) -> bytes:
        return b"%b%b:%b" % (self._root, kind, table.name.encode())

    def _log(self, name: str) -> list[bytes]:
        """Return the keys of a log of format 1: its records, and the number of the last."""
        return [self._root + kind + name.encode() for kind in (b"log:", b"head:")]


def _writes(change: Change, table: Table) -> list[Any]:
    """Return the arguments of `prepare` in the script. A place is an instant and then an index."""
    put, add = change.writes(table)
    rows = {**put, **add}
    bodies = [row and row[0] for row in rows.values()]
    places = [f"{r[2] + _OFFSET}{r[1]}" if r and r[1] is not None else None for r in rows.values()]
    terms = table.terms and [row and table.terms(key, row[0]) for key, row in rows.items()]
    return [table.name, table.is_ordered, len(put), list(rows), bodies, places, terms or False]


def _span(prefix: str, after: str | None = None) -> tuple[bytes, bytes]:
    """Return the bounds of a scan in a sorted set. No text has the byte 0xFF, so that ends it."""
    return b"[" + first_key(prefix, after).encode(), b"(%b\xff" % prefix.encode()


def _pack(instant: int) -> bytes:
    """Return an instant as the scripts store it: 8 bytes that sort as it does."""
    within = max(-END_OF_TIME, min(instant, END_OF_TIME + 1))
    return struct.pack(">II", *divmod(within + _OFFSET, 10**9))
