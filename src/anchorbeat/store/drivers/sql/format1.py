"""Format 1 in SQL: the tables `logs`, `heads`, `cells` and `locks`, which may not exist."""

from collections.abc import Sequence
from functools import partial
from typing import Any

from anchorbeat.store.drivers.base import Change, Store
from anchorbeat.store.drivers.format1 import Format1, LogPage
from anchorbeat.store.drivers.sql.borrowed import BorrowedDatabase
from anchorbeat.store.drivers.sql.database import Database
from anchorbeat.store.drivers.sql.session import Conflict, Session, text

_DELETED_AT_ONCE = 20_000


class SqlFormat1(Format1):
    def __init__(self, store: Store, database: Database | BorrowedDatabase, scope: bytes) -> None:
        super().__init__(store)
        self._run, self._dialect, self._tables = database.run, database.dialect, database.tables
        self._scope = scope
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

    def drop_cells(self) -> None:
        if self._has("cells"):
            self._fetch(f"DELETE FROM {self._tables.name('cells')} WHERE scope = %s", self._scope)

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
