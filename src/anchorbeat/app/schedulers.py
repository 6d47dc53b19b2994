"""Which scheduler class a name stands for, and whether it would run the entries as meant."""

from typing import Any

from celery import beat
from celery.utils.imports import load_extension_class_names, symbol_by_name

HOW_TO_CHOOSE = (
    'Set beat_scheduler = "anchorbeat.Scheduler", '
    "or add --scheduler anchorbeat.Scheduler to the command."
)

DATABASE_SCHEDULER = "anchorbeat.contrib.django.DatabaseScheduler"

_OUR_MODULE = "anchorbeat.service.scheduler"
_TO_SEND = "to change what is sent, override the task's apply_async; to send nothing, use when="
_TO_TIME = "to decide when a task runs, use when= or a schedule class with its own is_due"
# What Celery's own loop calls and ours does not -> what to do in its place.
_UNUSED_HOOKS = {
    **dict.fromkeys(["apply_entry", "apply_async", "send_task", "producer"], _TO_SEND),
    **dict.fromkeys(["is_due", "reserve", "adjust", "populate_heap", "Entry"], _TO_TIME),
    "sync": "to act on what was sent, connect to anchorbeat.signals.run_sent",
}


def scheduler_class(name: Any) -> Any:
    """Import a scheduler as beat does."""
    aliases = dict(load_extension_class_names("celery.beat_schedulers"))
    return symbol_by_name(name, aliases=aliases)


def runs_periodic_tasks(app: Any) -> bool:
    """Whether the settings name `DatabaseScheduler`. Workers and web processes need to know too."""
    name = str(app.conf.beat_scheduler)
    return name.startswith("anchorbeat.contrib.django") and name.endswith("DatabaseScheduler")


def is_ours(kind: Any) -> bool:
    return any(base.__module__ == _OUR_MODULE for base in getattr(kind, "__mro__", ()))


def override_problems(kind: type) -> list[str]:
    """Name each override, in a subclass of our scheduler, that would never be called."""
    return [
        f"{base.__qualname__} overrides {hook}, which anchorbeat never calls. Remove it: {remedy}."
        for base in kind.__mro__
        if base is not beat.Scheduler and base.__module__ != _OUR_MODULE
        for hook, remedy in _UNUSED_HOOKS.items()
        if hook in vars(base)
    ]
