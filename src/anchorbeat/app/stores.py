"""From an app's settings to its store, without touching the network or creating a file."""

import os
import re
import site
import sqlite3
import sys
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager, suppress
from functools import partial
from importlib import import_module
from pathlib import Path
from types import ModuleType
from typing import TYPE_CHECKING, Any
from urllib.parse import quote

from celery import Celery
from celery.app.backends import by_url
from celery.exceptions import ImproperlyConfigured
from celery.utils.imports import symbol_by_name

from anchorbeat.app.schedulers import runs_periodic_tasks
from anchorbeat.errors import InvalidSetting, NoStore
from anchorbeat.settings import Settings
from anchorbeat.store import Repository
from anchorbeat.store.drivers.base import Store
from anchorbeat.store.drivers.memory import MemoryStore
from anchorbeat.store.drivers.sql.store import SqlStore

if TYPE_CHECKING:
    from anchorbeat.store.drivers.sql.on_django import DjangoDatabase

# Backends are known by name, because importing one needs its optional library.
_REDIS = "celery.backends.redis.RedisBackend"
_SENTINEL = "celery.backends.redis.SentinelBackend"
_DATABASE = "celery.backends.database.DatabaseBackend"
_FILES = "celery.backends.filesystem.FilesystemBackend"
_DJANGO = "django_celery_results.backends.database.DatabaseBackend"

_LIBRARIES = {"redis": "'celery[redis]'", "sqlalchemy": "'sqlalchemy>=1.4.24'", "django": "django"}
_BARE_SQL = re.compile(r"(sqlite|postgres(ql)?|mysql|mariadb)(\+\w+)?://")
# A process that has imported one of these finds the app just as beat does.
_CELERY_PROGRAMS = {"celery.bin.celery", "celery.apps.beat", "celery.apps.worker"}

# For `memory://`: every client of one namespace in this process shares a store.
_memory_stores = defaultdict[str, MemoryStore](MemoryStore)

# Gives the store to use in place of an app's own. The Django app sets it, for the project's tests.
substitute: Callable[[Any], Store | None] = lambda app: None  # noqa: E731


@contextmanager
def _naming_extras() -> Iterator[None]:
    """Say what to install when a library is missing, or so old that it lacks a name."""
    try:
        yield
    except ImportError as error:
        library = str(error.name).partition(".")[0]
        if library not in _LIBRARIES:
            raise
        raise InvalidSetting(
            f"The store needs {library}. Run: pip install {_LIBRARIES[library]}"
        ) from None


def open_repository(app: Any, store: Store | None = None) -> Repository:
    """Return the state that is kept in the app's store, or in the one that is given."""
    return Repository((substitute(app) or open_store(app)) if store is None else store)


@_naming_extras()
def open_store(app: Any) -> Store:
    """Return the store at `anchorbeat_store_url`, or else in the result backend's server.

    Nothing connects until the store is used. Raise NoStore if the app has neither.
    """
    if alias := django_alias(app):
        from anchorbeat.store.drivers.sql.on_django import own_database

        return SqlStore(own_database(alias, partial(_resolve, app=app)), scope_of(app))
    if (url := _store_url(app)) == "memory://":
        return _memory_stores[scope_of(app)]
    backend = url or app.backend_cls or app.conf.result_backend
    if store := _open_backend(app, _app_for(url, app) if url else app, backend):
        return store
    if url:
        raise InvalidSetting(
            f"{_spelled(app)} cannot be {_kind(url)}. Give a URL that starts with redis://, "
            "rediss://, redis+socket://, sentinel://, postgresql://, mysql://, sqlite:// or "
            "file://, or django:// for Django's database."
        )
    problem = f"The result backend ({_kind(backend)}) cannot" if backend else "No backend can"
    raise NoStore(
        f"{problem} keep the schedule's state. Add this line to the Celery settings, with the "
        f'URL of a Redis server or an SQL database: {_spelled(app)} = "redis://localhost:6379/0"'
    )


@_naming_extras()
def open_in_session(repository: Repository, session: Any) -> Store:
    """Return the store on an SQLAlchemy session of the app's, in its transaction."""
    from anchorbeat.store.drivers.sql.on_sqlalchemy import on_sqlalchemy

    return on_sqlalchemy(repository.store, session)


def open_on_django(app: Any, alias: str) -> Store:
    """Return the store on the connection of whichever thread calls it, in its transaction."""
    return SqlStore(django_database(alias), scope_of(app))


def django_database(alias: str) -> "DjangoDatabase":
    from anchorbeat.store.drivers.sql.on_django import DjangoDatabase

    return DjangoDatabase(alias)


@_naming_extras()
def django_alias(app: Any) -> str | None:
    """Return the key of Django's DATABASES that has the state, if one has."""
    backend = (url := _store_url(app)) or app.backend_cls or app.conf.result_backend
    if url and url.startswith("django://"):
        return _checked_alias(app, url.removeprefix("django://").strip("/") or "default")
    # No other backend is imported, since its library may be missing.
    if not backend or "://" in str(backend):
        return None
    if str(backend).startswith("django"):
        _set_up_django()
    backend_class, _, family = _find_backend(backend, app)
    if _DJANGO not in family:
        return None
    from django.db import router

    return str(router.db_for_write(backend_class.TaskModel))


def _checked_alias(app: Any, alias: str) -> str:
    from django.conf import settings

    if not (settings.configured or os.environ.get("DJANGO_SETTINGS_MODULE")):
        raise InvalidSetting(
            f"{_spelled(app)} is django://, but Django has no settings. Set DJANGO_SETTINGS_MODULE."
        )
    from django.db import connections

    if alias not in connections:
        raise InvalidSetting(
            f"{_spelled(app)} names {_kind(alias)}, which is not in Django's DATABASES. Write "
            f"{' or '.join(f'django://{known}' for known in connections)}"
        )
    return alias


def _open_backend(app: Any, reader: Any, backend: Any) -> Store | None:
    """Return a store beside a backend's results, or None if that kind cannot keep state.

    `reader` is the app whose connection settings apply.
    """
    # Celery would report a missing library as a bad backend.
    if str(backend).startswith(("db+", "database+")):
        import_module("sqlalchemy")
    elif str(backend).startswith(("redis", "sentinel")):
        import_module("redis")
    backend_class, url, family = _find_backend(backend, reader)
    if _REDIS in family:
        from anchorbeat.store.drivers.redis.store import RedisStore

        options = reader.conf.result_backend_transport_options or {}
        params = _redis_params(reader, backend_class, url)
        sentinel_options = options if _SENTINEL in family else None
        return RedisStore(params, sentinel_options, _global_keyprefix(app), _namespace(app))
    if family.isdisjoint({_DATABASE, _FILES}):
        return None

    from anchorbeat.store.drivers.sql.on_sqlalchemy import of_backend, of_folder

    resolve = partial(_resolve, app=app)
    if _FILES in family:
        return SqlStore(of_folder(url, resolve), scope_of(app))
    callback = symbol_by_name(reader.conf.get("database_engine_callback"))
    return SqlStore(of_backend(reader.conf, url, callback, resolve), scope_of(app))


def _redis_params(app: Any, backend_class: Any, url: str | None) -> dict[str, Any]:
    try:
        if re.search(r"[?#][^=]*@", url or ""):
            raise ValueError  # The start of the password would be taken for a port.
        return dict(backend_class(app=app, url=url).connparams)
    except ValueError as error:
        # Celery's complaints about TLS are fixed text. The others quote pieces of the URL.
        about_tls = "ssl" in str(error).lower() and "redis" in str(error)
        problem = " ".join(str(error).split()) if about_tls else ""
    raise InvalidSetting(
        problem
        or "The Redis URL cannot be read. Write redis://:password@host:6379/0, "
        "and percent-encode any of / ? # @ in the password."
    )


def _find_backend(backend: Any, app: Any) -> tuple[Any, str | None, set[str]]:
    """Return a backend's class, its URL, and the full names of its class and all base classes."""
    try:
        found, url = by_url(backend, app.loader)
    except (ImportError, ImproperlyConfigured, AttributeError):
        return None, None, set()
    return found, url, {f"{base.__module__}.{base.__name__}" for base in found.__mro__}


def _store_url(app: Any) -> str | None:
    """Return `anchorbeat_store_url` as Celery would have it for a result backend."""
    url = Settings.of(app).store_url or ("django://" if runs_periodic_tasks(app) else None)
    url = url and re.sub(r"^[\w+]+://", lambda scheme: scheme[0].lower(), url)
    return f"db+{url}" if url and _BARE_SQL.match(url) else url


def _namespace(app: Any) -> str:
    """Quoted, a namespace holds none of the characters that separate the parts of a key."""
    return quote(Settings.of(app).namespace, safe="")


def scope_of(app: Any) -> str:
    prefix = _global_keyprefix(app)
    return f"{_namespace(app)}:{prefix}" if prefix else _namespace(app)


def _set_up_django() -> None:
    """Set Django up, since the `django-db` backend imports models. Celery would do so too late."""
    if os.environ.get("DJANGO_SETTINGS_MODULE"):
        import django
        from django.apps import apps

        if not apps.loading:
            django.setup()


def _app_for(url: str, app: Any) -> Any:
    """Return a blank app with which to parse `anchorbeat_store_url`.

    With the user's app, Celery would add the result backend's settings, such as `redis_password`,
    and we would send those to another server.
    """
    settings = {"result_backend_transport_options": app.conf.result_backend_transport_options}
    if url.startswith("rediss://"):
        settings["redis_backend_use_ssl"] = {"ssl_cert_reqs": "required"}
    # Given no source, it would read the module that CELERY_CONFIG_MODULE names.
    return Celery(set_as_current=False, fixups=[], config_source=settings)


def _global_keyprefix(app: Any) -> str:
    """Return the prefix as Celery puts it on the keys of results."""
    prefix: str = (app.conf.result_backend_transport_options or {}).get("global_keyprefix") or ""
    return f"{prefix}_" if prefix and prefix[-1] not in ":_-." else prefix


def _kind(backend: Any) -> str:
    """Name a backend by its start alone, since the rest may hold a password."""
    name = backend if isinstance(backend, str) else backend.__name__
    return repr(re.sub(r"(?s)(://|[:@?=]).+", r"\1...", name))


def _spelled(app: Any) -> str:
    name = f"{app.namespace.rstrip('_')}_" if app.namespace else ""
    return name + ("ANCHORBEAT_STORE_URL" if name.isupper() else "anchorbeat_store_url")


def _resolve(path: str, app: Celery) -> Path:
    """Return where a relative SQLite path leads.

    Beat, workers and web apps start in different working directories, and would each get a file of
    their own. So the path is taken from the app's folder, and refused wherever that is in doubt.
    """
    here, folder = Path(path).resolve(), _folder_of(app)
    if folder is None:
        if _has_state(here):
            return here
        raise InvalidSetting(
            f"The store's path {path!r} is relative and the app has no project folder, so each "
            f"working directory would get its own schedule. Write an absolute path, such as {here}"
        )
    shared = (folder / path).resolve()
    if shared != here and _has_state(here):
        raise InvalidSetting(
            f"The store's path {path!r} means {shared}, in the app's folder, but the working "
            f"directory has a schedule in {here}. Write the absolute path of the one to use."
        )
    # A program of the user's may have found the app in another folder than beat will, unless the
    # app is named after its module. It may then use an existing store, but not create one.
    is_sure = app.main != "__main__" and app.main in sys.modules
    if not (is_sure or _has_state(shared) or _CELERY_PROGRAMS & sys.modules.keys()):
        raise InvalidSetting(
            f"The store's path {path!r} means {shared} here, which has no schedule, and beat may "
            "take it from another folder. Start beat first, or write an absolute path."
        )
    return shared


def _folder_of(app: Celery) -> Path | None:
    """Return the folder from which `celery -A` finds the app, unless it is an installed package."""
    modules = [each for each in list(sys.modules.values()) if type(each) is ModuleType]
    named = [each for each in modules if vars(each).get("__name__") == app.main != "__main__"]
    holders = [each for each in modules if any(one is app for one in list(vars(each).values()))]
    # Many modules import the app. `sys.modules` is in the order in which imports ended, so the one
    # that made it comes first, once those whose import has not ended are moved to the back.
    holders.sort(key=_is_running)
    installed = [*site.getsitepackages(), site.getusersitepackages(), sys.base_prefix + "/lib"]
    for module in (*named, *holders):
        file = vars(module).get("__file__")
        if file and not any(map(Path(file).is_relative_to, installed)):
            depth = len(module.__package__.split(".")) if module.__package__ else 0
            return Path(file).absolute().parents[depth]
    return None


def _is_running(module: ModuleType) -> bool:
    return module.__name__ == "__main__" or getattr(module.__spec__, "_initializing", False)


def _has_state(path: Path) -> bool:
    """Whether a file has our tables. Celery creates the file itself wherever it stores a result."""
    question = "SELECT 1 FROM sqlite_master WHERE name = 'anchorbeat_rows'"
    existing = f"{path.as_uri()}?mode=rw"
    with suppress(sqlite3.Error), closing(sqlite3.connect(existing, uri=True)) as database:
        return database.execute(question).fetchone() is not None
    return False
