"""Which PostgreSQL schema has our tables, when the settings name none.

Statements always name the schema, because a connection's `search_path` cannot be relied on:
django-tenants changes it for each request, and a pooler passes it from one client to the next.
"""

import re
from typing import Any

from anchorbeat.store.drivers.sql.session import Session

_PATHS = """
    SELECT pg_backend_pid(), current_user::text, setting, reset_val
    FROM pg_settings WHERE name = 'search_path'"""
_SCHEMAS = """
    SELECT nspname::text, to_regclass(quote_ident(nspname) || '.anchorbeat_rows') IS NOT NULL
    FROM pg_namespace WHERE has_schema_privilege(oid, 'USAGE') AND nspname !~ '^pg_' ORDER BY 1"""


def find_schema(session: Session, driver_connection: Any) -> str:
    """Return the schema that has the tables, or else the one in which to create them."""
    [[process, user, current, configured]] = session.fetch(_PATHS)
    has_tables = dict(map(tuple, session.fetch(_SCHEMAS)))
    # A pooler makes up the process id that it gives to a new client.
    is_pooled = process != driver_connection.info.backend_pid
    # The configured path is that of the role, the database or the connection's options. If a
    # connection is ours alone, only the app's engine callback can have changed it, on purpose.
    path = _names(configured if is_pooled or session.is_borrowed else current, user)
    # Behind a pooler, format 1 made its tables on whatever path the connection happened to have.
    elsewhere = [*_names(current, user), *has_tables] if is_pooled else []
    found = [name for name in path + elsewhere if has_tables.get(name)]
    return [*found, *(name for name in path if name in has_tables), *path, "public"][0]


def _names(path: str, user: str) -> list[str]:
    parts = re.findall(r'"((?:[^"]|"")+)"|([^\s,"]+)', path)
    names = [quoted.replace('""', '"') or bare.lower() for quoted, bare in parts]
    return [user if name == "$user" else name for name in names]
