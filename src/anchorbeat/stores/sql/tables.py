"""Our tables. Text is kept as UTF-8 bytes, which no collation or character set can alter."""

from typing import Any

from sqlalchemy import BigInteger, Column, Index, LargeBinary, MetaData, Table, UniqueConstraint
from sqlalchemy.dialects.mysql import LONGBLOB, VARBINARY
from sqlalchemy.schema import CreateIndex, CreateTable

from anchorbeat.stores.base import LONGEST_KEY, LONGEST_TABLE

# With the longest table and key, this stays inside PostgreSQL's limit for an index entry.
LONGEST_SCOPE = 400

_MYSQL: Any = ("mysql", "mariadb")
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
            # The index for sweeping. MySQL can only create one "if not exists" with its table.
            UniqueConstraint("expires", "scope", "key").ddl_if(dialect=_MYSQL),
        )
        # Elsewhere it must not be unique: in PostgreSQL, two upserts of one key in the same
        # microsecond would collide on it, outside their ON CONFLICT.
        self._by_expiry = Index("anchorbeat_cells_by_expiry", self.cells.c.expires)
        # One row for each scope, which a commit writes first in order to take its turn.
        self.locks = self._table("locks", _number("taken"))

    def creations(self, dialect: str) -> list[Any]:
        tables = [CreateTable(each, if_not_exists=True) for each in self._metadata.tables.values()]
        index = CreateIndex(self._by_expiry, if_not_exists=True)
        return tables if dialect in _MYSQL else [*tables, index]

    def _table(self, name: str, *parts: Any) -> Table:
        scope = _key("scope", LONGEST_SCOPE)
        return Table(f"anchorbeat_{name}", self._metadata, scope, *parts, **_STORAGE)


def _key(name: str, length: int) -> Column[bytes]:
    kind = LargeBinary().with_variant(VARBINARY(length), *_MYSQL)
    return Column(name, kind, primary_key=True)


def _value() -> Column[bytes]:
    kind = LargeBinary().with_variant(LONGBLOB(), *_MYSQL)
    return Column("value", kind, nullable=False)


def _number(name: str) -> Column[int]:
    return Column(name, BigInteger, nullable=False)
