"""Where a relative SQLite path leads. Beat, workers and web apps start in different folders."""

import site
import sqlite3
import sys
from contextlib import closing, suppress
from pathlib import Path
from types import ModuleType

from celery import Celery

from anchorbeat.errors import InvalidSetting

# These find the app as beat does, so they may create a store.
_CELERY_PROGRAMS = {"celery.bin.celery", "celery.apps.beat", "celery.apps.worker"}


def resolve(path: str, app: Celery) -> Path:
    """Take a path from the app's folder, which unlike the working directory all processes share."""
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
    # Only a module with the app's own name is sure to be the one that beat finds.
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
    # Python lists a module when its import ends, so the one that made the app precedes its users.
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
    """The file alone proves nothing, since Celery makes one wherever it stores a result."""
    question = "SELECT 1 FROM sqlite_master WHERE name = 'anchorbeat_rows'"
    existing = f"{path.as_uri()}?mode=rw"
    with suppress(sqlite3.Error), closing(sqlite3.connect(existing, uri=True)) as database:
        return database.execute(question).fetchone() is not None
    return False
