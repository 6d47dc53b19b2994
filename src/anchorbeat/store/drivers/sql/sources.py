"""The database behind each kind of result backend, read from settings alone."""

import os
import re
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any
from urllib.parse import quote, unquote

from sqlalchemy import URL, make_url
from sqlalchemy.exc import ArgumentError

from anchorbeat.errors import InvalidSetting
from anchorbeat.store.drivers.sql.database import Source

# Django's own conversions of values, which SQLAlchemy does not expect.
_DJANGO_ADAPTERS = {"context", "cursor_factory", "conv", "detect_types"}


def of_backend(conf: Any, url: str | None, engine_callback: Any) -> Source:
    """Celery's `db+` backend. Building that backend would create its tables."""
    return Source(
        _parse(url or conf.get("database_url")),
        dict(conf.get("database_engine_options") or {}),
        engine_callback,
        (conf.get("database_table_schemas") or {}).get("task"),
    )


def of_folder(url: str | None) -> Source:
    """Celery's `file://` backend, whose cleanup deletes only files with names of its own."""
    folder = (url or "").removeprefix("file://")
    if folder.startswith("localhost/"):
        folder = folder.removeprefix("localhost")
    if not folder:
        raise InvalidSetting("A file:// store needs a folder, such as file:///var/lib/celery.")
    path = os.path.join(folder, "anchorbeat.sqlite3")
    return Source(URL.create("sqlite", database=path))


def of_django(alias: str) -> Source:
    """One of Django's DATABASES."""
    from django.db import connections

    django = connections[alias]
    settings, options = django.settings_dict, django.settings_dict["OPTIONS"]
    arguments = {
        name: value
        for name, value in django.get_connection_params().items()
        if name not in _DJANGO_ADAPTERS
    }
    on_connect = []
    if django.vendor == "sqlite":
        url = URL.create("sqlite", database=str(arguments.pop("database")), query={"uri": "true"})
        on_connect = options.get("init_command", "").split(";")
    else:
        # The arguments say all of this too. The URL chooses the driver, and is what people see.
        url = URL.create(
            f"{django.vendor}+{django.Database.__name__.lower()}",
            host=settings["HOST"] if "unix_socket" not in arguments else None,
            port=int(settings["PORT"]) if settings["PORT"] else None,
            database=settings["NAME"],
        )
        if role := options.get("assume_role"):
            on_connect = [f"SET ROLE {django.ops.quote_name(role)}"]
    return Source(_unless_private(url), {"connect_args": arguments}, on_connect=on_connect)


def with_absolute_path(source: Source, resolve: Callable[[str], Path]) -> Source:
    """Make an SQLite file the same one in every process, whatever its working directory."""
    url = source.url
    if url.get_backend_name() != "sqlite":
        return source
    path = url.database or ""
    if is_uri := "uri" in url.query and path.startswith("file:"):
        path = path.removeprefix("file:")
    if os.path.isabs(path) or "mode=memory" in path or url.query.get("mode") == "memory":
        return source
    if is_uri:
        name, mark, query = path.partition("?")
        path = f"file:{quote(str(resolve(unquote(name))))}{mark}{query}"
    else:
        path = str(resolve(path))
    return replace(source, url=url.set(database=path))


def _parse(text: Any) -> URL:
    url = None
    with suppress(ArgumentError, ValueError):
        url = make_url(text)
    # A bare @ in the password would put the rest of it in the host or the database's name.
    if url is None or "@" in (url.host or "") or re.search(r"://[^:/]*:[^@]*@[^=]*@", str(text)):
        raise InvalidSetting(
            "The database URL cannot be read. Write postgresql://user:password@host:5432/name, "
            "and percent-encode any of / ? # @ in the password."
        )
    if url.get_backend_name() == "postgres":
        return url.set(drivername=url.drivername.replace("postgres", "postgresql", 1))
    return _unless_private(url)


def _unless_private(url: URL) -> URL:
    """Each connection to SQLite's `:memory:` would have a database of its own."""
    if url.get_backend_name() == "sqlite" and url.database in (None, "", ":memory:"):
        raise InvalidSetting(
            "An SQLite database in memory cannot keep the state. Name a file, such as "
            'sqlite:///celery.db, or in tests set anchorbeat_store_url = "memory://".'
        )
    return url
