"""Finding django-celery-beat's rows, in a project that may have neither that package nor Django."""

import sys
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

from anchorbeat.app.schedulers import DATABASE_SCHEDULER
from anchorbeat.errors import StoreUnavailable, shown
from anchorbeat.model.entry import BACKEND_CLEANUP, Entry
from anchorbeat.model.stdlib import batches
from anchorbeat.store import Repository
from anchorbeat.store.codec import UNREADABLE, loads
from anchorbeat.store.tables import ENTRIES, PROGRESS

_NAMES_SHOWN = 10


def periodic_tasks() -> Any:
    """Return a queryset of all `PeriodicTask` rows, or None if that app is not installed."""
    apps = getattr(sys.modules.get("django.apps"), "apps", None)
    if not (apps and apps.ready and apps.is_installed("django_celery_beat")):
        return None
    from django.db import router

    # A router may send reads to a replica, which could be behind.
    model = apps.get_model("django_celery_beat", "PeriodicTask")
    return model.objects.using(router.db_for_write(model))


def has_periodic_task(text: str | None) -> bool:
    """Whether a stored entry's JSON says that it mirrors a row. Arguments may have that key too."""
    with suppress(*UNREADABLE):
        return (
            '"periodic_task_id"' in (text or "")
            and "periodic_task_id" in loads(text or "")[5]["policy"]
        )
    return False


def rows_not_run(repository: Repository, declared: Mapping[str, Entry]) -> str | None:
    """Under the plain `Scheduler`, name the enabled rows that no entry stands for, if any.

    A row has been taken care of if the code declares its name, also as an earlier one, or if it has
    been imported. An entry that `DatabaseScheduler` left behind does not count, since it no longer
    follows its row.
    """
    if (tasks := periodic_tasks()) is None:
        return None
    from django.db import Error
    from django.utils import timezone

    live = tasks.filter(enabled=True).exclude(expires__lte=timezone.now())
    live = live.exclude(one_off=True, total_run_count__gt=0).exclude(name=BACKEND_CLEANUP)
    found, in_code = [], {*declared, *(each.policy.renamed_from for each in declared.values())}
    # Before the first `migrate` there are no tables, and `check` must work without servers.
    with suppress(Error, StoreUnavailable):
        for names in batches(live.order_by("name").values_list("name", flat=True), 2000):
            stored, progress = repository.get_from([ENTRIES, PROGRESS], names)
            run = {name for name, text in stored.items() if not has_periodic_task(text)}
            # An imported one-off is deleted once it has run, and only its progress remains.
            run |= {name for name, each in progress.items() if each.call}
            found += [name for name in names if name not in run and name not in in_code]
    if not found:
        return None
    more = f" and {len(found) - _NAMES_SHOWN:,} more" if len(found) > _NAMES_SHOWN else ""
    return (
        "These rows of django-celery-beat are enabled, but anchorbeat.Scheduler does not read "
        f"them: {', '.join(map(shown, found[:_NAMES_SHOWN]))}{more}. To run them as they are, set "
        f'CELERY_BEAT_SCHEDULER = "{DATABASE_SCHEDULER}". Otherwise import or disable them.'
    )
