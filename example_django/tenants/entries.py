"""Writes a tenant's entries, in the transaction that changes the tenant.

The app owns these entries, but staff can edit them too, in the admin. So a save writes an entry
only if the fields behind it have changed, and then only its time. Writing every entry at every save
would undo what staff did as soon as anyone corrected the tenant's name.
"""

from datetime import timedelta

from celery import Task
from django.db.models.signals import post_delete, post_save, pre_save
from django.dispatch import receiver
from django.utils import timezone

from anchorbeat import Recurrence, at
from anchorbeat.contrib.django import schedule
from tenants.models import Tenant
from tenants.tasks import remind_of_trial, send_report

NOTICE = timedelta(days=3)


def write_report(tenant: Tenant) -> None:
    _write(tenant, "report", send_report, tenant.report_time)


def write_trial_reminder(tenant: Tenant) -> None:
    is_on_trial = tenant.trial_ends and tenant.trial_ends > timezone.now()
    _write(
        tenant, "trial", remind_of_trial, at(tenant.trial_ends - NOTICE) if is_on_trial else None
    )


def _write(tenant: Tenant, kind: str, task: Task, when: Recurrence | None) -> None:
    name = f"tenant:{tenant.pk}:{kind}"
    if not (tenant.active and when):
        schedule.remove(name)
    elif schedule.get(name):
        schedule.update(name, trigger=when)  # Whatever else staff have changed stays.
    else:
        schedule.add(name, task.s(tenant.pk), when)
        owner = f"Belongs to {tenant}. A time set here lasts until the tenant's own is changed."
        schedule.update(name, description=owner)


@receiver(pre_save, sender=Tenant)
def remember_the_saved_row(instance: Tenant, **_: object) -> None:
    instance.as_saved = Tenant.objects.filter(pk=instance.pk).first()


@receiver(post_save, sender=Tenant)
def write_what_has_changed(instance: Tenant, **_: object) -> None:
    # Reading the row back leaves out any field that `save(update_fields=...)` did not write.
    old, new = instance.as_saved, Tenant.objects.get(pk=instance.pk)
    if old is None or (old.active, old.report_time) != (new.active, new.report_time):
        write_report(new)
    if old is None or (old.active, old.trial_ends) != (new.active, new.trial_ends):
        write_trial_reminder(new)


@receiver(post_delete, sender=Tenant)
def remove_entries(instance: Tenant, **_: object) -> None:
    schedule.remove_many(f"tenant:{instance.pk}:")
