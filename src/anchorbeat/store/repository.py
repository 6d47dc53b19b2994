"""Typed reads and transactions over a store."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from typing import Any, TypeVar

from anchorbeat.store.codec import UNREADABLE, Codec
from anchorbeat.store.drivers.base import END_OF_TIME, Matches, Search, Store
from anchorbeat.store.transaction import Cache, Transaction, Writes, run_all, run_as_one

K = TypeVar("K")
V = TypeVar("V")
T = TypeVar("T")

_LARGEST_PAGE = 5000


class Repository:
    def __init__(self, store: Store) -> None:
        self.store = store

    @property
    def location(self) -> str:
        return self.store.location

    @property
    def has_one_writer(self) -> bool:
        """Whether a write locks the whole store, as in SQLite."""
        return getattr(self.store, "has_one_writer", False)

    def now(self) -> int:
        """Return the store's clock."""
        return self.store.now()

    def hazards(self) -> list[str]:
        return self.store.hazards()

    def close(self) -> None:
        self.store.close()

    def apart(self) -> "Repository":
        """Return the same state outside the caller's transaction, for writes that cannot wait."""
        return self

    def after_commit(self, action: Callable[[], object]) -> None:
        """Do something once the caller's own transaction has committed, or now if there is none."""
        action()

    def get(self, codec: Codec[K, V], key: K) -> V | None:
        return self.get_many(codec, [key]).get(key)

    def get_many(self, codec: Codec[K, V], keys: Sequence[K]) -> dict[K, V]:
        """Return the values of those keys that have one."""
        found: dict[K, V] = self.get_from([codec], keys)[0]
        return found

    def get_from(self, codecs: Sequence[Codec[K, Any]], keys: Sequence[K]) -> list[dict[K, Any]]:
        """As `get_many`, from several tables in one round trip."""
        if not keys:
            return [{} for _ in codecs]
        read = {codec.table: list(map(codec.key_text, keys)) for codec in codecs}
        bodies = self.store.apply([], read).bodies
        return [
            {
                key: value
                for key, body in zip(keys, bodies[codec.table], strict=True)
                if body is not None and (value := codec.read(key, body)) is not None
            }
            for codec in codecs
        ]

    def scan(
        self, codec: Codec[K, V], *, prefix: str = "", after: str | None = None, page: int = 500
    ) -> Iterator[tuple[K, V]]:
        """Yield rows in the order of their keys, in pages that grow. This is not a snapshot."""
        while rows := self.store.scan(codec.table, prefix=prefix, after=after, limit=page):
            for text, body in rows:
                with suppress(*UNREADABLE):  # Only a key that was edited by hand.
                    key = codec.key_of(text)
                    if (value := codec.read(key, body)) is not None:
                        yield key, value
            if len(rows) < page:
                return
            after, page = rows[-1][0], min(2 * page, _LARGEST_PAGE)

    def search(self, codec: Codec[str, Any], search: Search) -> Matches:
        return self.store.search(codec.table, search)

    def due(
        self,
        codec: Codec[K, V],
        index: str,
        *,
        after: tuple[int, K] | None = None,
        until: int = END_OF_TIME,
        limit: int,
        reverse: bool = False,
    ) -> list[tuple[int, K, V | None]]:
        """Return a page of an index. The value of a row that cannot be read is None."""
        start = None if after is None else (after[0], codec.key_text(after[1]))
        rows = self.store.scan_due(
            codec.table, index, after=start, until=until, limit=limit, reverse=reverse
        )
        key_of, read = codec.key_of, codec.read
        return [(due, (key := key_of(text)), read(key, body)) for due, text, body in rows]

    def due_keys(
        self, codec: Codec[K, Any], index: str, cache: Cache, *, until: int, limit: int
    ) -> list[K]:
        """Return the first keys of an index, and leave their rows in a cache for transactions."""
        rows = self.store.scan_due(codec.table, index, until=until, limit=limit)
        cache.bodies[codec.table].update({row.key: row.body for row in rows})
        return [codec.key_of(row.key) for row in rows]

    def count(self, codec: Codec[Any, Any]) -> int:
        return self.store.count(codec.table)

    def count_due(self, codec: Codec[Any, Any], index: str, *edges: int) -> list[int]:
        """Return the number of rows from each edge up to just before the next."""
        return self.store.count_due(codec.table, index, edges)

    def indexes(self, codec: Codec[Any, Any]) -> list[str]:
        return self.store.indexes(codec.table)

    def transact(self, job: Callable[[Transaction], T], cache: Cache | None = None) -> T:
        return self.transact_all([job], cache)[0]

    def transact_all(
        self, jobs: Sequence[Callable[[Transaction], T]], cache: Cache | None = None
    ) -> list[T]:
        return run_all(self.store, jobs, cache or Cache())

    def transact_as_one(self, jobs: Sequence[Callable[[Transaction], T]], cache: Cache) -> list[T]:
        return run_as_one(self.store, jobs, cache)

    def commit(self, writes: Writes) -> bool:
        """Apply writes atomically, and return whether their expectations held."""
        is_empty = not (writes or writes.change.expect)
        return is_empty or self.store.apply([writes.change], {}).committed[0]
