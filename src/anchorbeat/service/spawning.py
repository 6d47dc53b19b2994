"""Handing a worker's app to the processes that it spawns, as it does on macOS, rather than forks.

Celery pickles the app's settings, and the new process builds a copy of the app from them. That is
enough for a pool process. But the copy has none of the schedules that were declared with decorators
or signals, so the beat of `worker -B` would run nothing. And a schedule in the settings may hold a
lambda, which cannot be pickled at all. So the copy gets no schedules of ours, only a note of where
the real app can be imported from.
"""

import os
import sys
from collections.abc import Mapping
from importlib import import_module
from typing import Any

from celery import Celery

from anchorbeat.declare import Recurrence

_ORIGINS = "_copied_from"


def prepare_for_spawning(app: Celery) -> None:
    def reduce_keys() -> dict[str, Any]:
        keys: dict[str, Any] = type(app).__reduce_keys__(app)
        if origins := _origins(app):
            changes = {
                name: without_ours(value) if str(name).lower().endswith("_schedule") else value
                for name, value in keys["changes"].items()
            }
            keys["changes"] = {**changes, _ORIGINS: origins}
        return keys

    app.__reduce_keys__ = reduce_keys


def original_app(app: Celery) -> Celery:
    """Return the app that this one is a copy of, or else the same app."""
    if origins := app.conf.changes.get(_ORIGINS):
        # Each of the modules may add to the app as it is imported.
        found = [getattr(import_module(module), name, None) for module, name in origins]
        app = next((each for each in found if type(each) is type(app)), app)
        app.set_default()
        app.set_current()
        # Celery leaves these for its pool processes, and gives a spawned beat no log at all.
        level, file = os.getenv("CELERY_LOG_LEVEL") or 0, os.getenv("CELERY_LOG_FILE") or None
        app.log.setup(int(level), file)
    return app


def _origins(app: Celery) -> list[tuple[str, str]]:
    """Return each of the project's modules that has the app in a variable, and that name."""
    return [
        (module_name, name)
        for module_name, module in list(sys.modules.items())
        if module_name.partition(".")[0] != "celery"
        for name, value in list(getattr(module, "__dict__", {}).items())
        if value is app
    ]


def without_ours(entries: Any) -> Any:
    """Return a `beat_schedule` without the items that only our scheduler can run."""
    if not isinstance(entries, Mapping):
        return entries
    return {
        name: item
        for name, item in entries.items()
        if not (isinstance(item, Mapping) and isinstance(item.get("schedule"), Recurrence))
    }
