"""Everything that an app declares in code."""

from collections.abc import Callable, Iterator, Mapping
from typing import Any

from celery import Celery
from celery.app import backends
from celery.schedules import crontab

from anchorbeat.app.django import import_tasks
from anchorbeat.declare.beat_schedule import ItemReader, label_of
from anchorbeat.declare.decorating import decorated_tasks, never_tasks
from anchorbeat.declare.entries import make_entry, with_task_expiry
from anchorbeat.declare.handlers import swallowed_refusals
from anchorbeat.errors import InvalidSchedule, shown
from anchorbeat.model.entry import BACKEND_CLEANUP, Entry
from anchorbeat.settings import app_zone


def declared_entries(app: Celery) -> dict[str, Entry]:
    """Import the app's task modules and return its entries, or raise for the first problem."""

    def stop(problem: InvalidSchedule) -> None:
        raise problem

    return _read(app, stop)


def declaration_problems(app: Celery) -> list[str]:
    """Return every reason that `declared_entries` has to raise."""
    problems: list[InvalidSchedule] = []
    try:
        _read(app, problems.append)
    except InvalidSchedule as problem:  # Raised while importing, so the rest cannot be read.
        problems.append(problem)
    return [str(problem) for problem in problems]


def _read(app: Celery, report: Callable[[InvalidSchedule], None]) -> dict[str, Entry]:
    import_tasks(app)
    app.finalize()
    items = app.conf.beat_schedule or {}
    if not isinstance(items, Mapping):
        raise InvalidSchedule(f"beat_schedule is {shown(items)}: use a dict of entries by name")
    zone = app_zone(app)
    entries: dict[str, Entry] = {}

    def add(label: Any, read: Callable[..., Entry], *parts: Any) -> None:
        try:
            entry = with_task_expiry(app, read(label, *parts))
        except Exception as error:  # A user's own schedule class may raise anything.
            cause = str(error) if isinstance(error, InvalidSchedule) else repr(error)
            problem = InvalidSchedule(f"Entry {shown(label_of(label, parts[0]))}: {cause}")
            problem.__cause__ = error
            return report(problem)
        for lazy in () if entry.is_plain else entry.lazy_arguments:
            # The code behind it, by which entries share their threads.
            lazy.__wrapped__ = getattr(lazy, "_func", lazy.__call__)
        first = entries.setdefault(entry.name, entry)
        if first is not entry:
            tasks = " and ".join(dict.fromkeys([first.task, entry.task]))
            message = f"Two entries are named {shown(entry.name)} (for {tasks})"
            report(InvalidSchedule(f"{message}: give each its own with name="))
        return None

    read_item = ItemReader(app, zone).entry
    for key, item in items.items():
        add(key, read_item, item)
    for task, recurrence in decorated_tasks(app):
        add(recurrence.name or task, make_entry, task, recurrence, zone)
    if BACKEND_CLEANUP not in entries and _results_need_cleaning(app):
        nightly = {"schedule": crontab(minute=0, hour=4), "options": {"expires": 12 * 3600}}
        add(BACKEND_CLEANUP, read_item, {"task": BACKEND_CLEANUP, **nightly})
    for message in (*_rename_problems(entries), *swallowed_refusals(app)):
        report(InvalidSchedule(message))
    for label in never_tasks():
        report(
            InvalidSchedule(
                f"{label} has a schedule but is not a task: add @app.task or @shared_task (or "
                "register the class), and use functools.wraps in any decorator between the two"
            )
        )
    return entries


def _rename_problems(entries: Mapping[str, Entry]) -> Iterator[str]:
    """An earlier name's position and history can pass to only one entry."""
    heirs: dict[str, str] = {}
    for name, entry in entries.items():
        if (old := entry.policy.renamed_from) is None:
            continue
        subject = f"Entry {shown(name)}: renamed_from={shown(old)}"
        if old in entries:
            yield f"{subject} names an entry that is still declared: remove one of the two"
        elif (other := heirs.setdefault(old, name)) != name:
            yield f"{subject} is also given by {shown(other)}: keep it on one of them"


def _results_need_cleaning(app: Celery) -> bool:
    if not app.conf.result_expires:
        return False
    # Only the class is consulted: making a database backend may connect.
    backend, _ = backends.by_url(app.backend_cls or app.conf.result_backend, app.loader)
    return not getattr(backend, "supports_autoexpire", False)
