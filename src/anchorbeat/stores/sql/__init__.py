"""The store on SQLite, PostgreSQL, MySQL and MariaDB."""

from anchorbeat.stores.sql.database import Database
from anchorbeat.stores.sql.store import SqlStore

__all__ = ["Database", "SqlStore"]
