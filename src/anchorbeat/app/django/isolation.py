"""Keeping a Django project's tests away from its real store, and from each other.

A test that has the database keeps the state in it, wherever the settings say that it is, so that
it is rolled back or flushed with the test's other data. Any other test has a store in memory.
"""

import inspect
import os
import sys
from collections.abc import Iterator
from contextlib import suppress
from functools import lru_cache
from traceback import walk_stack
from types import FrameType
from typing import Any

from celery import Celery
from django.conf import settings
from django.db import DEFAULT_DB_ALIAS, connections
from django.db.backends.signals import connection_created

from anchorbeat.app import stores
from anchorbeat.store.drivers.base import Store
from anchorbeat.store.drivers.memory import MemoryStore

_RUNNERS = ("django.test.runner", "pytest_django.plugin")
VENDORS = ("postgresql", "mysql", "sqlite")

is_app_installed = False
_is_set_up_for_tests = False
_real_names: dict[str, Any] = {}
_latest_test: object = None


def install() -> None:
    """Call this while Django imports the apps, which is before any of them can add an entry."""
    global is_app_installed, _is_set_up_for_tests
    is_app_installed, _is_set_up_for_tests = True, any(map(_is_runner, _frames()))
    for alias, database in settings.DATABASES.items():
        _real_names.setdefault(alias, database.get("NAME", ""))
    stores.substitute = _test_store
    connection_created.connect(_clear_on_flush)


def has_begun() -> bool:
    """Whether a runner has set up its test environment."""
    utils = sys.modules.get("django.test.utils")
    return hasattr(getattr(utils, "_TestState", None), "saved_data")


def state_alias(app: Celery) -> str | None:
    """Return the database that has the state, or will have it in tests."""
    return stores.django_alias(app) or (DEFAULT_DB_ALIAS if _is_testing() else None)


def _is_testing() -> bool:
    return _is_set_up_for_tests or has_begun()


def _test_store(app: Celery) -> Store | None:
    if not _is_testing():
        return None
    alias = state_alias(app) or DEFAULT_DB_ALIAS
    if _is_open_to_test(connections[alias]):
        return stores.open_on_django(app, alias)
    return _memory_of(_current_test()).setdefault(stores.scope_of(app), MemoryStore())


def _is_open_to_test(connection: Any) -> bool:
    """Whether the connection leads to a test database, and the running test may use it."""
    name = connection.settings_dict["NAME"]
    if connection.vendor not in VENDORS or name == _real_names.get(connection.alias, name):
        return False
    with suppress(AssertionError, RuntimeError):  # How SimpleTestCase and pytest-django forbid it.
        connection.cursor().close()
        return True
    return False


def _current_test() -> object:
    """Return a value that identifies the running test.

    Under unittest, the test is found on the call stack. A thread that it has started has no such
    frame, and is taken to belong to the test that was seen last.
    """
    global _latest_test
    if name := os.environ.get("PYTEST_CURRENT_TEST"):
        return os.getpid(), name.rpartition(" ")[0]
    for frame in _frames():
        if (frame.f_globals.get("__name__"), frame.f_code.co_name) == ("unittest.case", "run"):
            _latest_test = frame.f_locals["self"]
    return _latest_test


@lru_cache(maxsize=1)
def _memory_of(test: object) -> dict[str, MemoryStore]:
    return {}


def _clear_on_flush(connection: Any, **_: Any) -> None:
    """Have Django's `flush` command, which tests also use, empty our tables with the others.

    It knows only the tables of managed models, and does not always send a signal afterwards.
    """
    operations = connection.ops
    if connection.vendor in VENDORS and "execute_sql_flush" not in vars(operations):
        flush = operations.execute_sql_flush

        def flush_ours_too(statements: list[str]) -> None:
            flush(statements)
            # Other code calls this method too, to empty only some tables of its own.
            if is_called_by("django.core.management.commands.flush"):
                stores.django_database(connection.alias).clear()

        operations.execute_sql_flush = flush_ours_too


def is_called_by(module: str) -> bool:
    return any(frame.f_globals.get("__name__") == module for frame in _frames())


def _is_runner(frame: FrameType) -> bool:
    module = frame.f_globals.get("__name__")
    is_command = module == "django.core.management" and frame.f_locals.get("subcommand") == "test"
    return is_command or module in _RUNNERS


def _frames() -> Iterator[FrameType]:
    return (frame for frame, _ in walk_stack(inspect.currentframe()))
