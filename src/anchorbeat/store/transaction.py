"""Optimistic transactions: read, decide in Python, and write only if what was read is unchanged.

A transaction is a function. It is called again from its start whenever it asks for a row that has
not been fetched, or loses a race, so it must have no other effects. Many share each round trip.
"""

from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from typing import Any, TypeVar

from anchorbeat.errors import StoreUnavailable
from anchorbeat.store.codec import Codec
from anchorbeat.store.drivers.base import Change, Store, Table

T = TypeVar("T")
V = TypeVar("V")
K = TypeVar("K")
# The keys to read in the next round trip.
Wanted = defaultdict[Table, set[str]]

_MOST_ROUNDS = 200
_MOST_CACHED = 20_000


class Cache:
    """What rows were last seen to hold, or are guessed to. A wrong guess costs a round trip."""

    def __init__(self) -> None:
        self.bodies: defaultdict[Table, dict[str, str | None]] = defaultdict(dict)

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


class Writes:
    """One atomic commit, from a writer that already knows what it expects."""

    def __init__(self) -> None:
        self.change = Change()

    def __bool__(self) -> bool:
        return bool(self.change.put or self.change.add)

    def expect(self, codec: Codec[K, V], key: K, value: V | None) -> None:
        body = None if value is None else codec.dump(value)[0]
        self.change.expect.setdefault(codec.table, {})[codec.key_text(key)] = body

    def put(self, codec: Codec[K, V], key: K, value: V | None) -> None:
        """Write a row, or delete it."""
        row = None if value is None else codec.dump(value)
        self.change.put.setdefault(codec.table, {})[codec.key_text(key)] = row

    def delete(self, key: K, *codecs: Codec[K, Any]) -> None:
        """Delete a key's row in each of several tables."""
        for codec in codecs:
            self.put(codec, key, None)

    def add(self, codec: Codec[K, V], key: K, value: V) -> None:
        """Write a row unless there is one."""
        self.change.add.setdefault(codec.table, {})[codec.key_text(key)] = codec.dump(value)


class _Unfetched(Exception):
    """The transaction will be called again, once the rows that it lacks are there."""


class Transaction(Writes):
    def __init__(self, cache: Cache, wanted: Wanted) -> None:
        super().__init__()
        self._bodies, self._wanted = cache.bodies, wanted
        self.is_lacking = False

    def will_read(self, codec: Codec[K, Any], *keys: K) -> None:
        """Have rows fetched together, rather than one round trip at a time."""
        if missing := set(map(codec.key_text, keys)).difference(self._bodies[codec.table]):
            self._wanted[codec.table] |= missing
            self.is_lacking = True

    def assume_absent(self, codec: Codec[K, Any], key: K) -> None:
        """Save the round trip that would read a row, at the price of two if it is there."""
        if codec.key_text(key) not in self._wanted[codec.table]:
            self._bodies[codec.table].setdefault(codec.key_text(key), None)

    def read_afterwards(self, codec: Codec[K, Any], key: K) -> None:
        """Have a row read into the cache in the round trip that commits."""
        self._wanted[codec.table].add(codec.key_text(key))

    def get(self, codec: Codec[K, V], key: K) -> V | None:
        """Return a row's value. The transaction commits only if it still has that value."""
        table, text = codec.table, codec.key_text(key)
        if text in (written := self.change.put.get(table, {})):
            row = written[text]
            return codec.read(key, row[0] if row else None)
        body = self._body(table, text)
        self.change.expect.setdefault(table, {})[text] = body
        return codec.read(key, body)

    def peek(self, codec: Codec[K, V], key: K) -> V | None:
        """Return a recent value of a row, without depending on it or locking it."""
        return codec.read(key, self._body(codec.table, codec.key_text(key)))

    def abort(self) -> None:
        """Commit nothing, and expect nothing."""
        self.change.expect, self.change.put, self.change.add = {}, {}, {}

    def _body(self, table: Table, key: str) -> str | None:
        if key not in self._bodies[table]:
            self._wanted[table].add(key)
            raise _Unfetched
        if self.is_lacking:
            raise _Unfetched
        return self._bodies[table][key]


def run_as_one(store: Store, jobs: Sequence[Callable[[Transaction], T]], cache: Cache) -> list[T]:
    """Try the jobs in one transaction, which takes half the CPU. They must not peek or abort."""
    wanted: Wanted = defaultdict(set)
    while True:
        transaction, results = Transaction(cache, wanted), []
        for job in jobs:
            try:
                results.append(job(transaction))
            except _Unfetched:
                transaction.is_lacking = False  # The next job may lack other rows.
        if len(results) == len(jobs):
            break
        _commit(store, [], wanted, cache)
    _assume(cache, transaction.change)
    if _commit(store, [transaction.change], wanted, cache):
        # Apart, so that a row that keeps changing holds up no other job.
        return run_all(store, jobs, cache, wanted)
    return results


def run_all(
    store: Store,
    jobs: Sequence[Callable[[Transaction], T]],
    cache: Cache,
    wanted: Wanted | None = None,
) -> list[T]:
    """Commit each job by itself, in as few round trips as all together need."""
    results: dict[int, T] = {}
    wanted = wanted or defaultdict(set)
    for _ in range(_MOST_ROUNDS):
        tried: list[tuple[int, T, Change]] = []
        for number, job in enumerate(jobs):
            if number not in results:
                transaction = Transaction(cache, wanted)
                try:
                    tried.append((number, job(transaction), transaction.change))
                except _Unfetched:
                    continue
                _assume(cache, transaction.change)  # Later jobs of this round build on it.
        lost = _commit(store, [change for *_, change in tried], wanted, cache)
        results.update({n: result for n, result, change in tried if id(change) not in lost})
        if len(results) == len(jobs):
            return [results[number] for number in range(len(jobs))]
    raise StoreUnavailable("Other processes keep changing the same entries. Try again.")


def _commit(store: Store, changes: list[Change], wanted: Wanted, cache: Cache) -> set[int]:
    """Return the ids of the changes that lost a race. Their rows are wanted in the next round."""
    changes = [change for change in changes if change.expect or change.put or change.add]
    read = {table: list(keys) for table, keys in wanted.items()}
    wanted.clear()
    if not (changes or read):
        return set()
    try:
        committed, bodies = store.apply(changes, read)
    except StoreUnavailable:
        _forget(cache, changes)
        raise
    lost = [change for change, is_done in zip(changes, committed, strict=True) if not is_done]
    _forget(cache, lost)
    for table, keys in read.items():
        cache.bodies[table].update(zip(keys, bodies[table], strict=True))
    for change in lost:
        for table, rows in change.expect.items():
            wanted[table].update(set(rows).difference(cache.bodies[table]))
    return set(map(id, lost))


def _assume(cache: Cache, change: Change) -> None:
    for table, rows in change.put.items():
        cache.bodies[table].update({key: row[0] if row else None for key, row in rows.items()})


def _forget(cache: Cache, changes: Iterable[Change]) -> None:
    for change in changes:
        for table in {*change.expect, *change.put}:
            for key in (*change.expect.get(table, ()), *change.put.get(table, ())):
                cache.bodies[table].pop(key, None)
