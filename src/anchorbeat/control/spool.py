"""Checked rows, kept on disk until the last one has passed. There may be millions."""

import sqlite3
from collections.abc import Iterator
from contextlib import closing, contextmanager
from typing import Any


class Spool:
    def __init__(self, database: sqlite3.Connection) -> None:
        self._db = database

    def add(self, section: str, name: str, number: int, body: str | None) -> int:
        """Keep a row unless its name is taken, and return the number of the row that has it."""
        row = section, name.encode(), number, body
        if self._db.execute("INSERT OR IGNORE INTO rows VALUES (?, ?, ?, ?)", row).rowcount:
            return number
        return int(self._find(section, name)[0])

    def has(self, section: str, name: str) -> bool:
        return self._find(section, name) is not None

    def rows(self, section: str) -> Iterator[tuple[str, str]]:
        query = "SELECT name, body FROM rows WHERE section = ? AND body IS NOT NULL"
        return ((name.decode(), body) for name, body in self._db.execute(query, [section]))

    def _find(self, section: str, name: str) -> Any:
        query = "SELECT number FROM rows WHERE section = ? AND name = ?"
        return self._db.execute(query, [section, name.encode()]).fetchone()


@contextmanager
def open_spool() -> Iterator[Spool]:
    # Without a path, SQLite uses a private temporary file once its cache is full.
    with closing(sqlite3.connect("")) as database:
        database.execute("CREATE TABLE rows (section, name, number, body, UNIQUE (section, name))")
        yield Spool(database)
