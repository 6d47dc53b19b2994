"""Format 1 in SQL: the tables `logs`, `heads`, `cells` and `locks`, which may not exist."""

from collections.abc import Sequence
from functools import partial
from typing import Any

from sqlalchemy import UniqueConstraint

from anchorbeat.store.drivers.base import Change, Store
from anchorbeat.store.drivers.format1 import Format1, LogPage, Swap
from anchorbeat.store.drivers.sql.borrowed import BorrowedDatabase
from anchorbeat.store.drivers.sql.database import Database
from anchorbeat.store.drivers.sql.dialects import DIALECTS
from anchorbeat.store.drivers.sql.session import Conflict, Session, text
from anchorbeat.store.drivers.sql.tables import MYSQL, key, number, value

_DELETED_AT_ONCE = 20_000


class SqlFormat1(Format1):
    def __init__(self, store: Store, database: Database | BorrowedDatabase, scope: bytes) -> None:
        super().__init__(store)
        self._run, self._dialect, self._tables = database.run, database.dialect, database.tables
        self._run_apart = database.run_apart
        self._scope = scope
        self._cells = self._tables.name("cells")
        self._is_mysql = any(self._dialect is DIALECTS[name] for name in MYSQL)
        # As a difference, so that no planner looks for a key through the index for sweeping.
        self._live_cell = f"scope = %s AND `key` = %s AND expires - {self._dialect.now} > 0"
        self._present: set[str] = set()

    def commit(self, change: Change) -> bool:
        if not self._has("locks"):
            return super().commit(change)
        return self._run(partial(self._commit, change))

    def tail(self, log: str, after: int, limit: int) -> LogPage:
        if not self._has("heads"):
            return LogPage(0, [])
        heads = self._fetch(f"SELECT head {self._of_log('heads')}", self._scope, log.encode())
        head = heads[0][0] if heads else 0
        if head <= after or not limit:
            return LogPage(head, [])
        statement = (
            f"SELECT number, value {self._of_log('logs')} AND number BETWEEN %s AND %s"
            " ORDER BY number LIMIT %s"
        )
        records = self._fetch(statement, self._scope, log.encode(), after + 1, head, limit)
        return LogPage(head, [(position, text(record)) for position, record in records])

    def drop_log(self, log: str) -> None:
        if not self._has("heads"):
            return
        ours, records = (self._scope, log.encode()), self._of_log("logs")
        while first := self._fetch(f"SELECT min(number) {records}", *ours)[0][0]:
            self._fetch(f"DELETE {records} AND number < %s", *ours, first + _DELETED_AT_ONCE)
        self._fetch(f"DELETE {self._of_log('heads')}", *ours)

    def peek(self, keys: Sequence[str]) -> list[str | None]:
        if not self._has("cells"):
            return [None] * len(keys)
        return [self._run(partial(self._peek, cell)) for cell in keys]

    def swap(self, swaps: Sequence[Swap]) -> list[str | None]:
        if swaps and not self._has("cells"):
            # A message from the older release has come to a new database, and must run once.
            self._run_apart(self._create_cells)
        return [self._run_apart(partial(self._swap, swap)) for swap in swaps]

    def sweep(self) -> None:
        if not self._has("cells"):
            return
        # Of every scope, so that an abandoned namespace leaves no claims behind.
        oldest = (
            f"SELECT expires FROM {self._cells} WHERE expires <= {self._dialect.now}"
            f" ORDER BY expires LIMIT {_DELETED_AT_ONCE}"
        )
        if last := self._fetch(f"SELECT max(expires) FROM ({oldest}) AS oldest")[0][0]:
            self._fetch(f"DELETE FROM {self._cells} WHERE expires <= %s", last)

    def _has(self, short: str) -> bool:
        if short not in self._present and self._run(
            lambda session: self._dialect.has_table(session, self._tables, short)
        ):
            self._present.add(short)
        return short in self._present

    def _fetch(self, statement: str, *parameters: Any) -> Sequence[Any]:
        return self._run(lambda session: session.fetch(statement, *parameters))

    def _of_log(self, short: str) -> str:
        return f"FROM {self._tables.name(short)} WHERE scope = %s AND name = %s"

    def _commit(self, change: Change, session: Session) -> bool:
        locks, ending = self._tables.name("locks"), self._dialect.unless_present("scope")
        try:
            with session.transaction():
                session.execute(f"INSERT INTO {locks} VALUES (%s, 1) {ending}", self._scope)
                self._dialect.writer(self._tables, self._scope).write(session, change)
                # The older release keeps no counts, so its rows must be counted afresh.
                uncounted = f"FROM {self._tables.counts} WHERE scope = %s AND slot = 0"
                for [name] in session.fetch(f"SELECT name {uncounted}", self._scope):
                    session.execute(f"DELETE {uncounted} AND name = %s", self._scope, bytes(name))
        except Conflict:
            return False
        return True

    def _peek(self, cell: str, session: Session) -> str | None:
        statement = f"SELECT value FROM {self._cells} WHERE {self._live_cell}"
        found = session.fetch(statement, self._scope, cell.encode())
        return text(found[0][0]) if found else None

    def _swap(self, swap: Swap, session: Session) -> str | None:
        now, cell = self._dialect.now, (self._scope, swap.key.encode())
        written = swap.new.encode(), round(swap.seconds * 1e6)
        if swap.old is None:
            statement = (
                f"INSERT INTO {self._cells} VALUES (%s, %s, %s, {now} + %s) {self._refill()}"
            )
            parameters: tuple[Any, ...] = (*cell, *written)
        else:
            statement = (
                f"UPDATE {self._cells} SET value = %s, expires = {now} + %s"
                f" WHERE {self._live_cell} AND value = %s"
            )
            parameters = (*written, *cell, swap.old.encode())
        while session.execute(statement, *parameters) == 0:
            held = self._peek(swap.key, session)
            # If it has come to hold `old` since the attempt, the attempt deserves another go.
            if held != swap.old or held == swap.new:
                return held
        return swap.new

    def _refill(self) -> str:
        """Return the end of an INSERT that overwrites a cell only if it has expired."""
        expired = f"anchorbeat_cells.expires <= {self._dialect.now}"
        if self._is_mysql:
            # Assigned in order, so the expiry comes last.
            return (
                f"ON DUPLICATE KEY UPDATE value = IF({expired}, VALUES(value), value),"
                f" expires = IF({expired}, VALUES(expires), expires)"
            )
        return (
            "ON CONFLICT (scope, `key`) DO UPDATE"
            f" SET value = excluded.value, expires = excluded.expires WHERE {expired}"
        )

    def _create_cells(self, session: Session) -> None:
        # The index for sweeping. MySQL can only create one "if not exists" with its table.
        by_expiry = UniqueConstraint("expires", "scope", "key").ddl_if(dialect=MYSQL)
        columns = key("key", 2000), value(), number("expires")
        creations = [self._tables.creation("cells", *columns, by_expiry)]
        if not self._is_mysql:
            creations.append(
                f"CREATE INDEX IF NOT EXISTS anchorbeat_cells_by_expiry ON {self._cells} (expires)"
            )
        with session.transaction():
            for statement in [*self._dialect.before_creating, *creations]:
                session.execute(statement)
