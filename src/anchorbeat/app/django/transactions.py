"""Which store a `Schedule` uses at each call, given the caller's transaction."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, cast
from weakref import WeakKeyDictionary

from celery import Celery
from django.db import DEFAULT_DB_ALIAS, connections

from anchorbeat.app import stores
from anchorbeat.app.django import isolation
from anchorbeat.model.stdlib import T
from anchorbeat.store import Cache, Repository, Transaction
from anchorbeat.store.drivers.base import Change, Store
from anchorbeat.store.drivers.pending import PendingStore


class DjangoRepository(Repository):
    """Makes a `Schedule`'s writes commit or roll back with the caller's `atomic()` block.

    If the block is on the database that has the state, they simply use its connection. If the state
    is elsewhere, as in Redis, they are checked at once and made when the block commits.
    """

    def __init__(self, app: Celery, alias: str | None) -> None:
        self._app, self._alias = app, alias

    @property
    def store(self) -> Store:  # type: ignore[override]
        if substitute := stores.substitute(self._app):
            return substitute
        if connection := self._awaited():
            return cast(Store, PendingStore(self._undelayed(), _pending(connection, self._app)))
        return self._undelayed()

    def apart(self) -> Repository:
        if substitute := stores.substitute(self._app):
            return Repository(substitute)
        # On SQLite another connection would wait for the caller's.
        if self._alias and (connections[self._alias].vendor == "sqlite" or isolation.has_begun()):
            return Repository(self._undelayed())
        return Repository(self._own)

    def transact_all(
        self, jobs: Sequence[Callable[[Transaction], T]], cache: Cache | None = None
    ) -> list[T]:
        store: Any = self.store
        results = Repository(store).transact_all(jobs, cache)
        if isinstance(store, PendingStore) and not (writes := store.collected).is_empty:
            self._awaited().on_commit(_Edit(self._app, writes, jobs, cache, self._undelayed))
            store.pending.include_writes(writes)
        return results

    def after_commit(self, action: Callable[[], object]) -> None:
        connection = self._awaited() or (self._alias and connections[self._alias])
        if connection and connection.in_atomic_block:
            connection.on_commit(action)
        else:
            action()

    def close(self) -> None:
        if "_own" in vars(self):
            self._own.close()

    def _undelayed(self) -> Store:
        """Return the store for immediate use: on Django's connection if that is open, else on ours.

        We do not open Django's. Outside a request, as in Flower's threads, nothing would close it.
        """
        if self._alias and (
            connections[self._alias].connection is not None or isolation.has_begun()
        ):
            return self._borrowed
        return self._own

    def _awaited(self) -> Any:
        """Return the connection whose commit a write has to wait for, if there is one."""
        if not isolation.is_app_installed:
            return None
        found = connections.all(initialized_only=True)
        atomic = {each.alias: each for each in found if each.in_atomic_block}
        if self._alias in atomic:
            return None
        return atomic.get(DEFAULT_DB_ALIAS) or next(iter(atomic.values()), None)

    @cached_property
    def _own(self) -> Store:
        return stores.open_store(self._app)

    @cached_property
    def _borrowed(self) -> Store:
        assert self._alias
        return stores.open_on_django(self._app, self._alias)


@dataclass
class _Edit:
    """An edit that waits in Django's `on_commit` list.

    The store may change before the commit, so its jobs are then run again. `writes` are what they
    would have written at first, and only serve to show the caller its own writes meanwhile.
    """

    app: Celery
    writes: Change
    jobs: Sequence[Callable[[Transaction], Any]]
    cache: Cache | None
    store: Callable[[], Store]

    def __call__(self) -> None:
        if self.cache:
            self.cache.bodies.clear()
        Repository(self.store()).transact_all(self.jobs, self.cache)


# For each connection: its list of callbacks, and by app the rows that the edits in it will write.
# Without this, each of a thousand edits in one transaction would go through all the earlier ones.
_summaries: WeakKeyDictionary[Any, tuple[list[Any], dict[Celery, Change]]] = WeakKeyDictionary()


def _pending(connection: Any, app: Celery) -> Change:
    """Return the rows that the edits waiting on a connection will write. A new edit adds its own.

    Django replaces its list of callbacks at each commit and rollback, even to a savepoint. So a
    summary is valid for as long as the list is the same object.
    """
    callbacks, pending = _summaries.get(connection, ([], {}))
    if callbacks is not connection.run_on_commit:
        callbacks, pending = connection.run_on_commit, defaultdict(Change)
        _summaries[connection] = callbacks, pending
        for _, callback, _ in callbacks:
            if isinstance(callback, _Edit):
                pending[callback.app].include_writes(callback.writes)
    return pending[app]
