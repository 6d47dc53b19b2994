"""Our tables. Text is kept as UTF-8 bytes, which no collation or character set can alter."""

from typing import Any

from sqlalchemy import BigInteger, Column, LargeBinary, MetaData, Table, UniqueConstraint
from sqlalchemy.dialects.mysql import LONGBLOB, VARBINARY

from anchorbeat.stores.base import LONGEST_KEY, LONGEST_TABLE

# With the longest table and key, this stays inside PostgreSQL's limit for an index entry.
LONGEST_SCOPE = 400

_STORAGE: dict[str, Any] = {
    "mysql_engine": "InnoDB",
    "mariadb_engine": "InnoDB",
    # Keeps rows in the order of their keys, and so has one tree fewer to write.
    "sqlite_with_rowid": False,
}


class Tables:
    def __init__(self, schema: str | None) -> None:
        self._metadata = MetaData(schema=schema)
        self.rows = self._table(
            "rows", _key("name", LONGEST_TABLE), _key("key", LONGEST_KEY), _value()
        )
        self.logs = self._table(
            "logs",
            _key("name", LONGEST_TABLE),
            Column("number", BigInteger, primary_key=True, autoincrement=False),
            _value(),
        )
        self.heads = self._table("heads", _key("name", LONGEST_TABLE), _number("head"))
        self.cells = self._table(
            "cells",
            _key("key", LONGEST_KEY),
            _value(),
            _number("expires"),
            # The index for sweeping. As a constraint, it is created together with the table.
            UniqueConstraint("expires", "scope", "key"),
        )
        # One row for each scope, which a commit writes first in order to take its turn.
        self.locks = self._table("locks", _number("taken"))

    def all(self) -> list[Table]:
        return list(self._metadata.tables.values())

    def _table(self, name: str, *parts: Any) -> Table:
        scope = _key("scope", LONGEST_SCOPE)
        return Table(f"anchorbeat_{name}", self._metadata, scope, *parts, **_STORAGE)


def _key(name: str, length: int) -> Column[bytes]:
    kind = LargeBinary().with_variant(VARBINARY(length), "mysql", "mariadb")
    return Column(name, kind, primary_key=True)


def _value() -> Column[bytes]:
    kind = LargeBinary().with_variant(LONGBLOB(), "mysql", "mariadb")
    return Column("value", kind, nullable=False)


def _number(name: str) -> Column[int]:
    return Column(name, BigInteger, nullable=False)
