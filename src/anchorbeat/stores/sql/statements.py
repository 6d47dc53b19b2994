"""Every statement that the store runs, built once so that SQLAlchemy compiles it once."""

from typing import Any

from sqlalchemy import BigInteger, LargeBinary, Table, bindparam, func, literal_column, select

from anchorbeat.stores.sql.dialects import Dialect
from anchorbeat.stores.sql.tables import Tables


class Statements:
    def __init__(self, tables: Tables, dialect: Dialect, scope: bytes) -> None:
        rows, logs, heads, cells = tables.rows, tables.logs, tables.heads, tables.cells
        now, limit = dialect.now, bindparam("limit", type_=BigInteger)

        def ours(table: Table) -> Any:
            return table.c.scope == scope

        def named(table: Table) -> Any:
            return ours(table) & (table.c.name == bindparam("name"))

        self.now = select(now)
        self.lock = dialect.upsert(tables.locks, scope=scope, taken=1)

        pairs = select(rows.c.key, rows.c.value)
        self.get = pairs.where(dialect.among_keys(rows, named))
        in_range = (rows.c.key >= bindparam("start")) & (rows.c.key < bindparam("end"))
        self.scan = pairs.where(named(rows), in_range).order_by(rows.c.key).limit(limit)
        self.count = select(func.count()).where(named(rows))
        self.put = dialect.bulk_upsert(rows)
        self.delete = rows.delete().where(dialect.among_keys(rows, named))

        self.head = select(heads.c.head).where(named(heads))
        self.set_head = dialect.upsert(heads)
        self.tail = (
            select(logs.c.number, logs.c.value)
            .where(named(logs), logs.c.number.between(bindparam("first"), bindparam("last")))
            .order_by(logs.c.number)
            .limit(limit)
        )
        self.append = dialect.bulk_upsert(logs)
        self.trim = logs.delete().where(named(logs), logs.c.number <= bindparam("last"))

        expired = cells.c.expires <= now
        # As a difference, so that no planner looks for a key through the index for sweeping.
        live = cells.c.expires - now > literal_column("0")
        key = bindparam("cell", type_=LargeBinary)
        written = {
            "value": bindparam("new", type_=LargeBinary),
            "expires": now + bindparam("lifetime", type_=BigInteger),
        }
        self.peek = select(cells.c.key, cells.c.value).where(dialect.among_keys(cells, ours), live)
        fill = dialect.upsert(cells, expired, scope=scope, key=key, **written)
        self.fill = fill.execution_options(preserve_rowcount=True)
        self.replace = (
            cells.update()
            .where(ours(cells), cells.c.key == key, cells.c.value == bindparam("old"), live)
            .values(written)
        )
        # Of every scope, so that an abandoned namespace leaves no claims behind.
        oldest = select(cells.c.expires).where(expired).order_by(cells.c.expires).limit(limit)
        self.last_to_free = select(func.max(oldest.subquery().c.expires))
        self.free = cells.delete().where(cells.c.expires <= bindparam("last"))
