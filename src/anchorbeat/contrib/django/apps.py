"""What happens when Django starts, migrates and checks the project."""

from contextlib import suppress
from typing import Any

from django.apps import AppConfig
from django.core import checks
from django.db import connections
from django.db.models.signals import post_migrate

from anchorbeat import Schedule
from anchorbeat.app import stores
from anchorbeat.app.django import isolation
from anchorbeat.contrib.django.project import celery_app
from anchorbeat.errors import AnchorbeatError, InvalidSetting, StoreUnavailable
from anchorbeat.model.alerts import logger
from anchorbeat.model.masking import without_passwords
from anchorbeat.model.message import describe_error
from anchorbeat.store import upgrade

_REMOTE = "use --remote."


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
            stores.django_database(using).set_up()
        except StoreUnavailable as error:
            # The role that migrates may have no rights to tables that the app's role has made.
            logger.warning("The schedule's tables were not checked: %s", error)
        # An older format is left for beat to upgrade, as the older beat may still be running.
        with suppress(StoreUnavailable):
            repository = stores.open_repository(app, stores.open_on_django(app, using))
            upgrade.ensure_current(repository, may_upgrade=False)


def check_schedule(app_configs: Any = None, **_: Any) -> list[checks.Warning]:
    """These are warnings, since an error would also stop `migrate` and `runserver`."""
    if app_configs and not any(each.label == "anchorbeat" for each in app_configs):
        return []
    # Celery runs Django's checks before it imports the tasks, and drops what they find.
    if isolation.is_called_by_celery():
        return []
    try:
        problems = Schedule(celery_app()).check()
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
