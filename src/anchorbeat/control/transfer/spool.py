"""Checked rows, kept on disk until the last one has passed. There may be millions."""

import sqlite3
from collections.abc import Iterator
from typing import Any


class Spool:
    def __init__(self) -> None:
        # Without a path, SQLite uses a private temporary file once its cache is full.
        self._db = sqlite3.connect("")
        self._db.execute("CREATE TABLE rows (section, name, number, body, UNIQUE (section, name))")

    def close(self) -> None:
        self._db.close()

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
