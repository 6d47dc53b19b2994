"""Typed reads and optimistic transactions over a store.

A transaction is a function that reads rows, decides in Python, and stages writes. Those are
committed only if the rows that it read are unchanged. The function is called again from its start
whenever it asks for a row that has not been fetched, or loses a race, so it must have no other
effects. In return, many transactions can share each round trip.
"""

from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

from anchorbeat.errors import StoreUnavailable
from anchorbeat.model.stdlib import T
from anchorbeat.store.codec import UNREADABLE, Codec, K, V
from anchorbeat.store.drivers.base import (
    END_OF_TIME,
    Bodies,
    Change,
    Matches,
    Search,
    Store,
    Table,
    body_of,
)

_MOST_ROUNDS = 200
_MOST_CACHED = 20_000
_LARGEST_PAGE = 5000


@dataclass
class Cache:
    """The bodies that rows were last seen to have, or are guessed to have.

    A transaction reads from here. If a body is wrong, its commit fails and the row is fetched, so
    a stale cache or a bad guess costs a round trip and nothing else.
    """

    bodies: Bodies = field(default_factory=lambda: defaultdict(dict))
    # The keys to read in the next round trip.
    wanted: dict[Table, set[str]] = field(default_factory=lambda: defaultdict(set))

    def guess(self, codec: Codec[K, V], key: K, value: V | None) -> None:
        body = None if value is None else codec.dump(value)[0]
        self.bodies[codec.table].setdefault(codec.key_text(key), body)

    def forget(self, codec: Codec[K, Any], key: K) -> None:
        self.bodies[codec.table].pop(codec.key_text(key), None)

    def last_seen(self, codec: Codec[K, V], key: K) -> V | None:
        return codec.read(key, self.bodies[codec.table].get(codec.key_text(key)))

    def trim(self) -> None:
        for table in [table for table, rows in self.bodies.items() if len(rows) > _MOST_CACHED]:
            del self.bodies[table]

    def assume(self, change: Change) -> None:
        """Take a change for committed, so that later transactions can build on it."""
        for table, rows in change.put.items():
            self.bodies[table].update({key: row and row[0] for key, row in rows.items()})

    def doubt(self, changes: Iterable[Change]) -> None:
        """Forget every row that some changes relied on or wrote, as they may have failed."""
        for change in changes:
            for table in {*change.expect, *change.put}:
                for key in (*change.expect.get(table, ()), *change.put.get(table, ())):
                    self.bodies[table].pop(key, None)


@dataclass(eq=False)
class Writes:
    """One atomic commit, from a writer that already knows what it expects."""

    change: Change = field(default_factory=Change, init=False)

    def __bool__(self) -> bool:
        return bool(self.change.put or self.change.add)

    def expect(self, codec: Codec[K, V], key: K, value: V | None) -> None:
        body = None if value is None else codec.dump(value)[0]
        self.change.expect.setdefault(codec.table, {})[codec.key_text(key)] = body

    def put(self, codec: Codec[K, V], key: K, value: V | None) -> None:
        """Write a row, or delete it."""
        row = None if value is None else codec.dump(value)
        self.change.put.setdefault(codec.table, {})[codec.key_text(key)] = row

    def put_many(self, codec: Codec[K, V], rows: Mapping[K, V | None]) -> None:
        """Write several rows of a table. Those whose value is None are deleted."""
        for key, value in rows.items():
            self.put(codec, key, value)

    def delete(self, key: K, *codecs: Codec[K, Any]) -> None:
        """Delete a key's row in each of several tables."""
        for codec in codecs:
            self.put(codec, key, None)

    def add(self, codec: Codec[K, V], key: K, value: V) -> None:
        """Write a row unless there is one."""
        self.change.add.setdefault(codec.table, {})[codec.key_text(key)] = codec.dump(value)


class _Unfetched(Exception):
    """The transaction will be called again, once the rows that it lacks are there."""


@dataclass(eq=False)
class Transaction(Writes):
    cache: Cache
    # Whether `will_read` has named a row that is not in the cache.
    is_lacking: bool = False

    def will_read(self, codec: Codec[K, Any], *keys: K) -> None:
        """Have rows fetched together, rather than one round trip at a time."""
        if missing := set(map(codec.key_text, keys)).difference(self.cache.bodies[codec.table]):
            self.cache.wanted[codec.table] |= missing
            self.is_lacking = True

    def will_read_from(self, codecs: Iterable[Codec[K, Any]], keys: Collection[K]) -> None:
        """As `will_read`, for the same keys in several tables."""
        for codec in codecs:
            self.will_read(codec, *keys)

    def read_afterwards(self, codec: Codec[K, Any], key: K) -> None:
        """Have a row read into the cache in the round trip that commits."""
        self.cache.wanted[codec.table].add(codec.key_text(key))

    def get(self, codec: Codec[K, V], key: K) -> V | None:
        """Return a row's value. The transaction commits only if it still has that value."""
        table, text = codec.table, codec.key_text(key)
        if text in (written := self.change.put.get(table, {})):
            return codec.read(key, body_of(written[text]))
        body = self._body(table, text)
        self.change.expect.setdefault(table, {})[text] = body
        return codec.read(key, body)

    def peek(self, codec: Codec[K, V], key: K) -> V | None:
        """Return a recent value of a row, without depending on it or locking it."""
        return codec.read(key, self._body(codec.table, codec.key_text(key)))

    def abort(self) -> None:
        """Commit nothing, and expect nothing."""
        self.change = Change()

    def _body(self, table: Table, key: str) -> str | None:
        if key not in self.cache.bodies[table]:
            self.cache.wanted[table].add(key)
            raise _Unfetched
        if self.is_lacking:
            raise _Unfetched
        return self.cache.bodies[table][key]


@dataclass(repr=False, eq=False)
class Repository:
    store: Store

    def now(self) -> int:
        """Return the store's clock."""
        return self.store.now()

    def hazards(self) -> list[str]:
        return self.store.hazards()

    def close(self) -> None:
        self.store.close()

    def apart(self) -> "Repository":
        """Return the same store outside the app's own database transaction, if it has one open.

        This is for writes that other processes must see at once, such as the record of a run that
        has just been sent.
        """
        return self

    def after_commit(self, action: Callable[[], object]) -> None:
        """Do something once the caller's own transaction has committed, or now if there is none."""
        action()

    def get(self, codec: Codec[K, V], key: K) -> V | None:
        return self.get_many(codec, [key]).get(key)

    def get_many(self, codec: Codec[K, V], keys: Sequence[K]) -> dict[K, V]:
        """Return the values of those keys that have one."""
        return self.get_from([codec], keys)[0]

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
        assert codec.table.is_ordered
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
        return [(due, key := codec.key_of(text), codec.read(key, body)) for due, text, body in rows]

    def due_keys(
        self, codec: Codec[K, Any], index: str, cache: Cache, *, until: int, limit: int
    ) -> list[K]:
        """Return the first keys of an index, and leave their rows in a cache for transactions."""
        rows = self.store.scan_due(codec.table, index, until=until, limit=limit)
        cache.bodies[codec.table].update({key: body for _, key, body in rows})
        return [codec.key_of(key) for _, key, _ in rows]

    def count(self, codec: Codec[Any, Any]) -> int:
        assert codec.table.is_counted
        return self.store.count(codec.table)

    def count_due(self, codec: Codec[Any, Any], index: str, *edges: int) -> list[int]:
        """Return the number of rows from each edge up to just before the next."""
        return self.store.count_due(codec.table, index, edges)

    def indexes(self, codec: Codec[Any, Any]) -> list[str]:
        return self.store.indexes(codec.table)

    def has_rows(self, indexes: Iterable[tuple[Codec[Any, Any], str]]) -> bool:
        return self.store.has_rows([(codec.table, index) for codec, index in indexes])

    def transact(self, job: Callable[[Transaction], T], cache: Cache | None = None) -> T:
        return self.transact_all([job], cache)[0]

    def transact_all(
        self, jobs: Sequence[Callable[[Transaction], T]], cache: Cache | None = None
    ) -> list[T]:
        """Commit each job by itself, in as few round trips as all together need."""
        cache, results = cache or Cache(), dict[int, T]()
        for _ in range(_MOST_ROUNDS):
            changes = {}
            for number, job in enumerate(jobs):
                if number not in results:
                    transaction = Transaction(cache)
                    with suppress(_Unfetched):
                        results[number] = job(transaction)
                        changes[number] = transaction.change
                        cache.assume(transaction.change)
            for number in _exchange(self.store, changes, cache):
                del results[number]
            if len(results) == len(jobs):
                return [results[number] for number in range(len(jobs))]
        raise StoreUnavailable("Other processes keep changing the same entries. Try again.")

    def transact_as_one(self, jobs: Sequence[Callable[[Transaction], T]], cache: Cache) -> list[T]:
        """Run the jobs in order in one transaction, which takes half the CPU of one for each.

        They must not abort, since that would also drop what the others have staged.
        """
        while True:
            transaction, results = Transaction(cache), []
            for job in jobs:
                try:
                    results.append(job(transaction))
                except _Unfetched:
                    transaction.is_lacking = False  # The next job may lack other rows.
            if len(results) == len(jobs):
                break
            _exchange(self.store, {}, cache)
        cache.assume(transaction.change)
        has_lost = _exchange(self.store, {0: transaction.change}, cache)
        # After a lost race each job goes alone, so that a busy row holds up only its own.
        return self.transact_all(jobs, cache) if has_lost else results

    def put_many(self, codec: Codec[K, V], rows: Mapping[K, V | None]) -> None:
        """Write or delete rows in one commit, whatever they hold now."""
        writes = Writes()
        writes.put_many(codec, rows)
        self.commit(writes)

    def commit(self, writes: Writes) -> bool:
        """Apply writes atomically, and return whether their expectations held."""
        return writes.change.is_empty or self.store.apply([writes.change], {}).committed[0]


def _exchange(store: Store, changes: dict[int, Change], cache: Cache) -> list[int]:
    """Commit numbered changes and read the wanted rows, in one round trip.

    Return the numbers of those that lost a race. Their rows are wanted in the next round.
    """
    changes = {number: change for number, change in changes.items() if not change.is_empty}
    read = {table: list(keys) for table, keys in cache.wanted.items() if keys}
    cache.wanted.clear()
    try:
        committed, bodies = store.apply([*changes.values()], read) if changes or read else ([], {})
    except StoreUnavailable:
        cache.doubt(changes.values())
        raise
    lost = [number for number, is_done in zip(changes, committed, strict=True) if not is_done]
    cache.doubt(changes[number] for number in lost)
    for table, keys in read.items():
        cache.bodies[table].update(zip(keys, bodies[table], strict=True))
    for number in lost:
        for table, rows in changes[number].expect.items():
            cache.wanted[table].update(set(rows).difference(cache.bodies[table]))
    return lost
