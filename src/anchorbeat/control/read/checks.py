"""`schedule check`: mistakes that would otherwise show only when a run is due.

Finding them needs no server, so that it can be done in CI. Stored entries are checked on request.
"""

from collections.abc import Collection, Iterator, Mapping
from datetime import datetime
from fnmatch import fnmatchcase
from typing import Any

from celery import Celery

from anchorbeat.app.django.periodic_tasks import rows_not_run
from anchorbeat.app.schedulers import (
    is_ours,
    override_problems,
    runs_periodic_tasks,
    scheduler_class,
)
from anchorbeat.app.stores import open_repository
from anchorbeat.control.context import ControlContext, Damaged, suggestion
from anchorbeat.declare import declaration_problems
from anchorbeat.declare.mistakes import (
    argument_problems,
    calls,
    options_by_task,
    sending_problems,
    task_problems,
)
from anchorbeat.declare.reading import ignored_keys
from anchorbeat.errors import InvalidSetting, shown
from anchorbeat.model.entry import Entry, Polled
from anchorbeat.model.message import describe_error
from anchorbeat.settings import Settings
from anchorbeat.store.tables import ENTRIES
from anchorbeat.triggers.instants import to_instant


def problems(
    context: ControlContext, remote: Collection[str], stored: bool, *, may_query: bool = True
) -> Iterator[str]:
    app = context.app
    try:
        Settings.of(app)
        open_repository(app)
    except InvalidSetting as error:
        yield str(error)
        stored = may_query = False
    # Importing the tasks sets Django up, without which django-celery-beat's scheduler won't import.
    undeclarable = declaration_problems(app)
    yield from _scheduler_problems(app)
    if undeclarable:
        yield from undeclarable
        return
    yield from ignored_keys(app)
    # This is the one check that reads a database unasked, and only if django-celery-beat is there.
    if may_query and "anchorbeat" in str(app.conf.beat_scheduler) and not runs_periodic_tasks(app):
        yield from filter(None, [rows_not_run(open_repository(app), context.declared)])
    entries: list[Entry | Damaged] = list(context.declared.values())
    if stored:
        context.checked_format()
        for name, text in context.repository.scan(ENTRIES):
            if name in context.declared:
                yield f"Entry {shown(name)}: a stored entry of that name is ignored: remove it"
            else:
                entries.append(context.load(name, text))
    for entry in entries:
        found = [entry.problem] if isinstance(entry, Damaged) else _of(context, entry, remote)
        yield from (f"Entry {shown(entry.name)}: {problem}" for problem in dict.fromkeys(found))


def no_such_task(app: Celery, name: str, remedy: str = "") -> str:
    own = [task for task in app.tasks if not task.startswith("celery.")]
    remedy = remedy or "Import its module, or if only another app has it, use --remote."
    return f"no task is named {shown(name)}.{suggestion(name, own) or f' {remedy}'}"


def _scheduler_problems(app: Celery) -> Iterator[str]:
    name = app.conf.beat_scheduler
    try:
        kind = scheduler_class(name)
    except Exception as error:
        yield f"beat_scheduler={shown(name)} cannot be imported: {describe_error(error)}"
    else:
        yield from override_problems(kind) if is_ours(kind) else ()


def _of(context: ControlContext, entry: Entry, remote: Collection[str]) -> Iterator[str]:
    app = context.app
    for call in calls(entry):
        task = app.tasks.get(call.task)
        if task is None and not any(fnmatchcase(call.task, pattern) for pattern in remote):
            yield no_such_task(app, call.task)
        yield from task_problems(app, call.task)
        yield from sending_problems(app, task, call)
    for _, options in options_by_task(entry):
        yield from _expiry_problems(context, options)
    yield from argument_problems(app, entry)
    if isinstance(entry.trigger, Polled) or (entry.stored and entry.trigger.once):
        return
    try:
        if entry.trigger.after(context.clock.now()) is None:
            yield f"it will never run again ({entry.trigger.describe()}): remove it"
    except Exception as error:
        yield f"its trigger raised {describe_error(error)}"


def _expiry_problems(context: ControlContext, options: Mapping[str, Any]) -> Iterator[str]:
    """A date as `expires` is the same for every run, so once it has passed no run starts."""
    if isinstance(expires := options.get("expires"), str | datetime):
        try:
            moment = datetime.fromisoformat(expires) if isinstance(expires, str) else expires
        except ValueError:
            if not str(expires).replace(".", "").isdigit():  # That is reported with the options.
                yield f"the option expires={shown(expires)} is no date: use a number of seconds"
            return
        if to_instant(moment.replace(tzinfo=moment.tzinfo or context.zone)) < context.clock.now():
            yield f"the option expires={moment} has passed, so no run starts: use seconds"
