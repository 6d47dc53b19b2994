"""The store on SQLite, PostgreSQL, MySQL and MariaDB."""

from anchorbeat.store.drivers.sql.database import Database
from anchorbeat.store.drivers.sql.store import SqlStore

__all__ = ["Database", "SqlStore"]
