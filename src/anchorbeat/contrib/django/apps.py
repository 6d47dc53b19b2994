"""What happens when Django starts, migrates and checks the project."""

from contextlib import suppress
from typing import Any

from django.apps import AppConfig
from django.core import checks
from django.db import connections
from django.db.models.signals import post_migrate, post_save
from django.utils import timezone

from anchorbeat import Schedule
from anchorbeat.app import stores
from anchorbeat.app.django import isolation
from anchorbeat.app.django.periodic_tasks import periodic_tasks
from anchorbeat.app.schedulers import runs_periodic_tasks
from anchorbeat.contrib.django.project import celery_app
from anchorbeat.control.read.checks import problems as find_problems
from anchorbeat.errors import AnchorbeatError, InvalidSetting, StoreUnavailable
from anchorbeat.model.alerts import logger
from anchorbeat.model.masking import without_passwords
from anchorbeat.model.message import describe_error
from anchorbeat.store import upgrade
from anchorbeat.store.tables import FORMATS

_REMOTE = "use --remote."
# A model of django-celery-beat -> the column by which a `PeriodicTask` depends on one of its rows.
_ROWS_OF = {
    "PeriodicTask": "pk",
    **{f"{kind.title()}Schedule": kind for kind in ("interval", "crontab", "solar", "clocked")},
}


class AnchorbeatConfig(AppConfig):
    name = "anchorbeat.contrib.django"
    label = "anchorbeat"
    verbose_name = "Schedule"

    def __init__(self, *args: Any) -> None:
        super().__init__(*args)
        isolation.install()

    def ready(self) -> None:
        post_migrate.connect(set_up_store, sender=self)
        checks.register(check_schedule, "anchorbeat")
        if self.apps.is_installed("django_celery_beat"):
            for model in _ROWS_OF:
                post_save.connect(touch_periodic_tasks, sender=f"django_celery_beat.{model}")


def touch_periodic_tasks(
    sender: Any, instance: Any, created: bool, update_fields: Any, using: str, **_: Any
) -> None:
    """Move `date_changed` on the saves that would leave it alone, so that beat finds them at once.

    Those are `save(update_fields=...)`, and an edit of a schedule that rows share.
    """
    column = _ROWS_OF[sender.__name__]
    is_stamped = column == "pk" and (update_fields is None or "date_changed" in update_fields)
    with suppress(InvalidSetting):  # The project has no Celery app, which the check reports.
        if not (created or is_stamped) and runs_periodic_tasks(celery_app()):
            rows = periodic_tasks().using(using).filter(**{column: instance.pk})
            rows.update(date_changed=timezone.now())


def set_up_store(using: str, **_: Any) -> None:
    """This is no migration, since the settings may move the state to a database at any time."""
    connection = connections[using]
    try:
        app = celery_app()
        has_state = using == isolation.state_alias(app)
    except InvalidSetting:  # The check has reported it.
        return
    # django-tenants also migrates whenever a tenant is saved, perhaps in a transaction.
    if has_state and connection.vendor in isolation.VENDORS and connection.get_autocommit():
        try:
            # The first read creates any table that is missing. A store that has a format is left as
            # it is. A deploy migrates while the older beat still runs, and the new one upgrades it.
            repository = stores.open_repository(app, stores.open_on_django(app, using))
            if repository.get(FORMATS, "format") is None:
                upgrade.ensure_current(repository)
        except StoreUnavailable as error:
            # The role that migrates may have no rights to tables that the app's role has made.
            logger.warning("The schedule's store was not checked: %s", error)


def check_schedule(app_configs: Any = None, **_: Any) -> list[checks.Warning]:
    """These are warnings, since an error would also stop `migrate` and `runserver`."""
    if app_configs and not any(each.label == "anchorbeat" for each in app_configs):
        return []
    # Celery runs Django's checks before it imports the tasks, and drops what they find.
    if isolation.is_called_by("celery.fixups.django"):
        return []
    try:
        # Every management command runs this, and many must work without the database.
        found = find_problems(Schedule(celery_app())._context, (), False, may_query=False)
        problems = list(map(without_passwords, found))
    except AnchorbeatError as error:
        problems = [str(error)]
    except Exception as error:
        problems = [f"The tasks cannot be imported: {without_passwords(describe_error(error))}"]
    return list(map(_warning, problems))


def _warning(problem: str) -> checks.Warning:
    if "no task is named" in problem:
        text = problem.replace(_REMOTE, "silence this check.")
        return checks.Warning(text, id="anchorbeat.W002")
    return checks.Warning(problem, id="anchorbeat.W001")
