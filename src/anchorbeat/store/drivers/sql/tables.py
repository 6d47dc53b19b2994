"""Our tables. Text is kept as UTF-8 bytes, which no collation or character set can alter.

`rows` has every row. One that is in an index has a `due_index` and a `due`. `counts` has numbers
whose sum is the size of a counted table: a writer adds to any one that nobody else has locked.
"""

from typing import Any

from sqlalchemy import BigInteger, Column, LargeBinary, MetaData, Table
from sqlalchemy.dialects.mysql import LONGBLOB, VARBINARY
from sqlalchemy.schema import CreateTable

from anchorbeat.store.drivers.base import LONGEST_INDEX, LONGEST_KEY

# With a table's name and the longest key, this stays inside PostgreSQL's limit for an index entry.
LONGEST_SCOPE = 400
LONGEST_DUE_INDEX = 12 + LONGEST_INDEX
BY_DUE = "anchorbeat_rows_by_due"
# Stands for the schema in statements, which are put together before anything is connected.
UNKNOWN_SCHEMA = "<schema>"

MYSQL: Any = ("mysql", "mariadb")
_STORAGE: dict[str, Any] = {
    "mysql_engine": "InnoDB",
    "mariadb_engine": "InnoDB",
    # Keeps rows in the order of their keys, and so has one tree fewer to write.
    "sqlite_with_rowid": False,
}


class Tables:
    def __init__(self, schema: str | None, dialect: Any) -> None:
        self.is_schema_unknown = not schema and dialect.name == "postgresql"
        self.schema = UNKNOWN_SCHEMA if self.is_schema_unknown else schema
        self._dialect = dialect
        self.rows, self.counts = self.name("rows"), self.name("counts")

    def name(self, short: str) -> str:
        """Return the full name of one of our objects, as a statement spells it."""
        quote = self._dialect.identifier_preparer.quote_schema
        return f"{quote(self.schema)}.anchorbeat_{short}" if self.schema else f"anchorbeat_{short}"

    def creations(self) -> list[str]:
        """Each dialect adds the columns for indexes, as it must to a table from format 1."""
        slot = Column("slot", BigInteger, primary_key=True, autoincrement=False)
        return [
            self.creation("counts", key("name", 200), slot, number("total")),
            self.creation("rows", key("name", 200), key("key", LONGEST_KEY), value()),
        ]

    def creation(self, short: str, *parts: Any) -> str:
        metadata, scope = MetaData(schema=self.schema), key("scope", LONGEST_SCOPE)
        table = Table(f"anchorbeat_{short}", metadata, scope, *parts, **_STORAGE)
        return str(CreateTable(table, if_not_exists=True).compile(dialect=self._dialect))


def key(name: str, length: int) -> Column[bytes]:
    return Column(name, LargeBinary().with_variant(VARBINARY(length), *MYSQL), primary_key=True)


def value() -> Column[bytes]:
    return Column("value", LargeBinary().with_variant(LONGBLOB(), *MYSQL), nullable=False)


def number(name: str) -> Column[int]:
    return Column(name, BigInteger, nullable=False)
