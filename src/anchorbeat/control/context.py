"""What every operation needs from the app and the store. Each is opened when first used."""

from collections.abc import Callable, Container, Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, closing, nullcontext
from datetime import date, tzinfo
from difflib import get_close_matches
from functools import cached_property
from itertools import islice
from typing import Any, NamedTuple

from celery import Celery

from anchorbeat.app.django import open_client_repository
from anchorbeat.app.django.periodic_tasks import has_periodic_task
from anchorbeat.app.schedulers import runs_periodic_tasks
from anchorbeat.app.stores import open_in_session
from anchorbeat.declare import declared_entries
from anchorbeat.declare.decorating import decorated_tasks
from anchorbeat.declare.keywords import entry_name
from anchorbeat.declare.stored import load_entry
from anchorbeat.errors import CorruptRecord, InvalidSchedule, InvalidSetting, UnknownEntry, shown
from anchorbeat.model.clock import Clock, StoreClock
from anchorbeat.model.declared import DeclaredEntry, with_first_start
from anchorbeat.model.entry import Entry
from anchorbeat.model.message import Publisher, describe_error
from anchorbeat.model.stdlib import T, batches
from anchorbeat.publish.publisher import CeleryPublisher
from anchorbeat.settings import Settings, app_zone
from anchorbeat.store import Cache, Repository, Transaction, upgrade
from anchorbeat.store.drivers.base import Store
from anchorbeat.store.tables import DECLARED, ENTRIES, FORMATS, META, Meta, check_format

Moment = date | str

# How many entries are read at once.
PAGE = 1000


class Damaged(NamedTuple):
    """A stored row that cannot be read as an entry."""

    name: str
    problem: str
    # Set if it stands for a row of django-celery-beat that cannot run.
    periodic_task_id: int | None = None


class ControlContext:
    # Set under `Schedule.using`.
    session: Any = None

    def __init__(
        self,
        app: Celery,
        store: Store | None,
        clock: Clock,
        publisher: Publisher | None,
        declared: Mapping[str, Entry] | None,
    ) -> None:
        self.app = app
        # A session's context is given the clock of the one it came from, with its last reading.
        self.clock = (
            clock
            if isinstance(clock, StoreClock)
            else StoreClock(clock, lambda: self._repository.now())
        )
        self._store, self._publisher, self._declared = store, publisher, declared

    @cached_property
    def repository(self) -> Repository:
        """The store, for reading. That never upgrades it, which would stop an older beat."""
        self.checked_format()
        return self._repository

    def checked_format(self, *, may_upgrade: bool = False) -> Meta:
        """Return the store's identity as it is now, or raise if its format is not this one."""
        meta = upgrade.ensure_current(self._repository, may_upgrade=may_upgrade)
        self.clock.sync()
        return meta

    def now(self) -> int:
        """Return the time by the store's clock, for an edit that has not used the store yet."""
        self.clock.sync()
        return self.clock.now()

    @cached_property
    def writable(self) -> Repository:
        self.checked_format(may_upgrade=True)
        return self._repository

    def transact(self, job: Callable[[Transaction], T], *, dry_run: bool = False) -> T:
        """Commit an edit, unless a newer release has upgraded the store meanwhile.

        The row with the format is fetched together with the job's first rows, so checking it costs
        no further round trip.
        """
        cache = Cache()
        self.clock.sync()

        def checked(tx: Transaction) -> T:
            tx.will_read(FORMATS, "format")
            check_format(cache.last_seen(FORMATS, "format"))
            result = job(tx)
            tx.peek(FORMATS, "format")
            if dry_run or not tx:
                tx.abort()
            return result

        return (self.repository if dry_run else self.writable).transact(checked, cache)

    @property
    def declared(self) -> Mapping[str, Entry]:
        """The entries in the code. This imports the app's task modules."""
        if self._declared is None:
            self._declared = declared_entries(self.app)
        return self._declared

    @cached_property
    def declared_names(self) -> list[str]:
        return sorted(self.declared)

    @cached_property
    def settings(self) -> Settings:
        return Settings.of(self.app)

    @cached_property
    def zone(self) -> tzinfo:
        return app_zone(self.app)

    def publisher(self) -> AbstractContextManager[Publisher]:
        """Open a connection to the broker for one call, so that no threads share one."""
        if self._publisher is not None:
            return nullcontext(self._publisher)
        namespace, repository = self.settings.namespace, self.writable.apart()
        return closing(CeleryPublisher(self.app, namespace, repository, shares_process=True))

    def close(self) -> None:
        if self._store is not None or "_repository" in vars(self):
            self._repository.close()

    def definitions(
        self, names: Iterable[str], page: int = PAGE
    ) -> Iterator[tuple[Entry | Damaged, str | None]]:
        """Yield the entries with these names, and their rows. The code wins over the store."""
        declared = self.declared
        for some in batches(names, page):
            rows = self.repository.get_many(
                ENTRIES, [name for name in some if name not in declared]
            )
            # With `start=datetime.now()` each process has another start, and beat keeps the first.
            known = self.declarations([name for name in some if name in declared])
            for name in some:
                if entry := declared.get(name):
                    yield with_first_start(entry, known[name]) if name in known else entry, None
                elif name in rows:
                    yield self.load(name, rows[name]), rows[name]

    def existing(self, names: Iterable[str]) -> set[str]:
        """Return those of these names that an entry has."""
        return {entry.name for entry, _ in self.definitions(names)}

    def require(self, name: str) -> Entry:
        for entry, _ in self.definitions([entry_name(name)]):
            if isinstance(entry, Damaged):
                raise InvalidSchedule(f"Entry {shown(name)}: {entry.problem}")
            return entry
        raise self.unknown(name)

    def load(self, name: str, text: str) -> Entry | Damaged:
        try:
            entry = load_entry(name, text, self.zone)
        except CorruptRecord as error:
            cause = describe_error(error.__cause__ or error)
            return Damaged(name, f"its stored row is garbled ({cause}): add it again or remove it")
        if entry.policy.problem:
            problem = f"its PeriodicTask cannot run: {entry.policy.problem}"
            return Damaged(name, problem, entry.policy.periodic_task_id)
        return entry

    @cached_property
    def protects_mirrored(self) -> bool:
        """Once a project has left `DatabaseScheduler`, its entries can be edited like any other."""
        return runs_periodic_tasks(self.app)

    def is_mirrored(self, text: str | None) -> bool:
        """Whether a stored entry follows a row of django-celery-beat, and so must not be edited."""
        return has_periodic_task(text) and self.protects_mirrored

    def refuse_if_mirrored(self, name: str, text: str | None) -> None:
        if self.is_mirrored(text):
            raise InvalidSchedule(
                f"Entry {shown(name)} follows a PeriodicTask of django-celery-beat: "
                "change or delete that row instead"
            )

    def declarations(self, names: Sequence[str]) -> dict[str, DeclaredEntry]:
        """Return what is known of those entries that the latest leader has in its code."""
        found = self.repository.get_many(DECLARED, names)
        return {name: known for name, known in found.items() if known.left_at is None}

    def in_code(self, names: Sequence[str]) -> list[str]:
        """Return the names that the leader's code declares, or the code imported here so far."""
        known, here = self.declarations(names), self.names_imported()
        return [name for name in names if name in known or name in here]

    def names_imported(self) -> Container[str]:
        """Return the names of the entries in as much of the code as has been imported.

        A web process that adds an entry should not have to import every task module.
        """
        if self._declared is not None:
            return self._declared
        items, decorated = self.app.conf.beat_schedule or {}, self._decorated_names
        return items.keys() | decorated if decorated else items

    def unknown(self, name: str) -> UnknownEntry:
        if self.declarations([name]):
            return UnknownEntry(f"The scheduler's code declares {shown(name)}, but not this app's.")
        # Of very many names, those that start the same way are the likeliest to be meant.
        prefixes = {"", name[: len(name) // 2], name[:-1]}
        pages = (islice(self.repository.scan(ENTRIES, prefix=p, page=PAGE), PAGE) for p in prefixes)
        names = [*self.declared_names, *(stored for page in pages for stored, _ in page)]
        return UnknownEntry(f"No entry is named {shown(name)}.{suggestion(name, names)}")

    @cached_property
    def _repository(self) -> Repository:
        return open_client_repository(self.app, self._store)

    @cached_property
    def _decorated_names(self) -> set[str]:
        return {recurrence.name or task for task, recurrence in decorated_tasks(self.app)}


class SessionContext(ControlContext):
    """The context behind `Schedule.using`: the same app, with the store as a session sees it.

    A web app makes one for each request, so whatever is costly stays with the context it came from.
    """

    def __init__(self, own: ControlContext, session: Any) -> None:
        self._own: ControlContext = own._own if isinstance(own, SessionContext) else own
        self.session, self._apart = session, self._own._repository.apart()
        store = open_in_session(self._apart, session)
        super().__init__(own.app, store, own.clock, None, None)

    def checked_format(self, *, may_upgrade: bool = False) -> Meta:
        if self._apart.store.has_one_writer:  # Our own connection would wait for the session's.
            return super().checked_format(may_upgrade=may_upgrade)
        # Setting the store up in the session's transaction would hold beat up until that ends.
        meta = upgrade.ensure_current(self._apart, may_upgrade=may_upgrade)
        seen = self._repository.get(META, "store")
        if seen is None or seen.identity != meta.identity:
            raise InvalidSetting(
                f"The schedule is kept in {self._apart.store.location}, which is not the session's "
                "database. Set anchorbeat_store_url to the database that the session uses."
                + ("" if seen else " If the store is newer than the transaction, begin another.")
            )
        self.clock.sync()
        return meta

    @property
    def writable(self) -> Repository:
        """Checked each time: a session may outlive a rollback, or be bound to another database."""
        self.checked_format(may_upgrade=True)
        return self._repository

    @property
    def declared(self) -> Mapping[str, Entry]:
        return self._own.declared

    def names_imported(self) -> Container[str]:
        return self._own.names_imported()


def checked_text(text: object) -> str:
    """Refuse a part of a name that no name could have, such as bytes typed in another encoding."""
    if not isinstance(text, str):
        raise InvalidSchedule(f"{shown(text)} cannot be part of a name: use a text, such as 't1:'")
    return entry_name(text) if text.strip() else text


def suggestion(name: str, known: Sequence[str]) -> str:
    """Return " Did you mean ...?", or nothing if no name is close."""
    typed = name.strip().casefold()
    by_spelling = {other.casefold(): other for other in known}
    close = [spelling for spelling in by_spelling if typed in spelling]
    close = sorted(close, key=len)[:3] or get_close_matches(typed, by_spelling, cutoff=0.7)
    listed = " or ".join(shown(by_spelling[spelling]) for spelling in close)
    return f" Did you mean {listed}?" if close else ""
