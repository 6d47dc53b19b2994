"""Keeps each tenant's entries equal to its row, in the transaction that changes the row."""

from datetime import timedelta

from django.db.models.signals import post_delete, post_save
from django.dispatch import receiver
from django.utils import timezone

from anchorbeat import at
from anchorbeat.contrib.django import schedule
from tenants.models import Tenant
from tenants.tasks import remind_of_trial, send_report

NOTICE = timedelta(days=3)


@receiver(post_save, sender=Tenant)
def sync_entries(instance: Tenant, **_: object) -> None:
    prefix, entries = f"tenant:{instance.pk}:", []
    if instance.active and instance.report_time:
        entries.append((f"{prefix}report", send_report.s(instance.pk), instance.report_time))
    if instance.active and instance.trial_ends and instance.trial_ends > timezone.now():
        reminder = at(instance.trial_ends - NOTICE)
        entries.append((f"{prefix}trial", remind_of_trial.s(instance.pk), reminder))
    schedule.sync(prefix, entries)


@receiver(post_delete, sender=Tenant)
def remove_entries(instance: Tenant, **_: object) -> None:
    schedule.remove_many(f"tenant:{instance.pk}:")
