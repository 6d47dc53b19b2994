"""From an app's settings to its store, without touching the network or creating a file."""

import os
import re
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from importlib import import_module
from typing import Any
from urllib.parse import quote

from celery import Celery
from celery.app.backends import by_url
from celery.exceptions import ImproperlyConfigured

from anchorbeat.errors import InvalidSetting, NoStore
from anchorbeat.repository import Repository
from anchorbeat.settings import Settings
from anchorbeat.stores.base import Store
from anchorbeat.stores.memory import MemoryStore

# Backends are known by name, because importing one needs its optional library.
_REDIS = "celery.backends.redis.RedisBackend"
_DATABASE = "celery.backends.database.DatabaseBackend"
_FILES = "celery.backends.filesystem.FilesystemBackend"
_DJANGO = "django_celery_results.backends.database.DatabaseBackend"

_LIBRARIES = {"redis": "'celery[redis]'", "sqlalchemy": "sqlalchemy"}
_BARE_SQL = re.compile(r"(sqlite|postgres(ql)?|mysql|mariadb)(\+\w+)?://")


def open_repository(app: Any, store: Store | None = None) -> Repository:
    """Return the state that is kept in the app's store, or in the one that is given."""
    return Repository(open_store(app) if store is None else store)


def open_store(app: Any) -> Store:
    """Return the store at `anchorbeat_store_url`, or else in the result backend's server.

    Nothing connects until the store is used. Raise NoStore if the app has neither.
    """
    settings = Settings.of(app)
    # Quoted, a namespace holds none of the characters that separate the parts of a key.
    namespace = quote(settings.namespace, safe="")
    prefix = _global_keyprefix(app)
    if settings.store_url is None:
        backend = app.backend_cls or app.conf.result_backend
        if store := _open_backend(app, app, backend, prefix, namespace):
            return store
        problem = f"The result backend ({_kind(backend)}) cannot" if backend else "No backend can"
        raise NoStore(
            f"{problem} keep the schedule's state. Add this line to the Celery settings, with the "
            f'URL of a Redis server or an SQL database: {_spelled(app)} = "redis://localhost:6379/0"'
        )

    url = re.sub(r"^[\w+]+://", lambda scheme: scheme[0].lower(), settings.store_url)
    if url == "memory://":
        return _shared_memory(prefix, namespace)
    backend = f"db+{url}" if _BARE_SQL.match(url) else url
    if store := _open_backend(app, _app_for(url, app), backend, prefix, namespace):
        return store
    raise InvalidSetting(
        f"{_spelled(app)} cannot be {_kind(url)}. Give a URL that starts with redis://, rediss://, "
        "redis+socket://, sentinel://, postgresql://, mysql://, sqlite:// or file://, or django-db."
    )


def _open_backend(app: Any, reader: Any, backend: Any, prefix: str, namespace: str) -> Store | None:
    """Return a store beside a backend's results, or None if that kind cannot keep state.

    `reader` is the app whose connection settings apply.
    """
    with _naming_extras():
        # Celery would report a missing library as a bad backend.
        if str(backend).startswith(("db+", "database+")):
            import_module("sqlalchemy")
        elif str(backend).startswith(("redis", "sentinel")):
            import_module("redis")
        elif str(backend).startswith("django"):
            _set_up_django()
        try:
            backend_class, url = by_url(backend, reader.loader)
        except (ImportError, ImproperlyConfigured, AttributeError):
            return None
        family = {f"{base.__module__}.{base.__name__}" for base in backend_class.__mro__}

        if _REDIS in family:
            from anchorbeat.stores.redis import RedisStore, Server

            return RedisStore(Server(reader, backend_class, url), prefix, namespace)
        if family.isdisjoint({_DATABASE, _FILES, _DJANGO}):
            return None

        from anchorbeat.stores.sql import SqlStore, sources

        if _DATABASE in family:
            source = sources.of_backend(reader.conf, url)
        elif _FILES in family:
            source = sources.of_folder(url)
        else:
            source = sources.of_django(backend_class.TaskModel)
        source = sources.with_absolute_path(source, app)
        return SqlStore(source, f"{namespace}:{prefix}" if prefix else namespace)


def _set_up_django() -> None:
    """The backend imports models, and Celery sets Django up only when it imports the tasks."""
    if os.environ.get("DJANGO_SETTINGS_MODULE"):
        import django
        from django.apps import apps

        if not apps.loading:
            django.setup()


@contextmanager
def _naming_extras() -> Iterator[None]:
    try:
        yield
    except ModuleNotFoundError as error:
        library = str(error.name).partition(".")[0]
        if library not in _LIBRARIES:
            raise
        raise InvalidSetting(
            f"The store needs {library}. Run: pip install {_LIBRARIES[library]}"
        ) from None


def _app_for(url: str, app: Any) -> Any:
    """Return a blank app to read a URL with: the backend's password is not for another server."""
    settings = {"result_backend_transport_options": app.conf.result_backend_transport_options}
    if url.startswith("rediss://"):
        settings["redis_backend_use_ssl"] = {"ssl_cert_reqs": "required"}
    # Given no source, it would read the module that CELERY_CONFIG_MODULE names.
    return Celery(set_as_current=False, fixups=[], config_source=settings)


def _global_keyprefix(app: Any) -> str:
    """Return the prefix as Celery puts it on the keys of results."""
    prefix: str = (app.conf.result_backend_transport_options or {}).get("global_keyprefix") or ""
    return f"{prefix}_" if prefix and prefix[-1] not in ":_-." else prefix


@cache
def _shared_memory(prefix: str, namespace: str) -> MemoryStore:
    return MemoryStore()


def _kind(backend: Any) -> str:
    """Name a backend by its start alone, since the rest may hold a password."""
    name = backend if isinstance(backend, str) else backend.__name__
    return repr(re.sub(r"(?s)(://|[:@?=]).+", r"\1...", name))


def _spelled(app: Any) -> str:
    name = f"{app.namespace.rstrip('_')}_" if app.namespace else ""
    return name + ("ANCHORBEAT_STORE_URL" if name.isupper() else "anchorbeat_store_url")
