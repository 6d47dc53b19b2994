"""What is checked as a beat or a worker starts, whichever scheduler it was given."""

from typing import Any, NoReturn

from celery import Celery, bootsteps
from celery.app.defaults import DEFAULTS

from anchorbeat.app.schedulers import HOW_TO_CHOOSE, is_ours, runs_periodic_tasks, scheduler_class
from anchorbeat.declare.decorating import decorated_tasks
from anchorbeat.errors import shown
from anchorbeat.model.alerts import logger
from anchorbeat.service.spawning import without_ours

_OUR_NAMES = {
    "anchorbeat",
    "anchorbeat.Scheduler",
    "anchorbeat:Scheduler",
    "anchorbeat.service.scheduler.Scheduler",
    "anchorbeat.service.scheduler:Scheduler",
}


class CheckWorker(bootsteps.Step):
    """A step rather than a signal's receiver, because by now the worker has its log."""

    def __init__(self, worker: Any, beat: bool = False, **options: Any) -> None:
        super().__init__(worker, **options)
        if beat:
            if worker.statedb in _OUR_NAMES and not is_ours(scheduler_class(worker.scheduler)):
                _stop(f"For a worker, -S means --statedb: write --scheduler {worker.statedb}")
            check_scheduler(worker.app, worker.scheduler)


def check_scheduler(app: Celery, scheduler: Any) -> None:
    """Speak up if a scheduler other than ours would leave our entries out."""
    kind, named = scheduler_class(scheduler), app.conf.beat_scheduler
    # An option that is left over from before the switch wins over the setting. Replicas of
    # django-celery-beat's scheduler would each send every run, and our plain one reads no rows.
    if runs_periodic_tasks(app) and not issubclass(kind, scheduler_class(named)):
        _stop(
            f"The settings name {named}, but the command line names {scheduler}. "
            "Take -S or --scheduler out of the command, or change the setting to match."
        )
    if is_ours(kind):
        return
    items = app.conf.beat_schedule or {}
    names = {recurrence.name or task for task, recurrence in decorated_tasks(app)}
    names |= items.keys() - without_ours(items).keys()
    if not names:
        return
    problem = (
        f"The scheduler {scheduler} does not run what is declared with every, cron or at: "
        f"{', '.join(sorted(map(shown, names)))}. {HOW_TO_CHOOSE}"
    )
    # Celery hands on its default itself. The same name from a user is equal, but not identical.
    if scheduler is DEFAULTS["beat_scheduler"]:
        _stop(f"{problem} To run Celery's scheduler all the same, name it in that way.")
    logger.error("%s", problem, extra={"event": "other-scheduler"})


def _stop(problem: str) -> NoReturn:
    logger.critical("Beat cannot start. %s", problem, extra={"event": "cannot-start"})
    raise SystemExit(1)  # Celery would swallow an Exception from a signal's receiver.
