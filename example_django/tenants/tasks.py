"""Found by `autodiscover_tasks`."""

from collections.abc import Iterator
from datetime import timedelta

from celery import shared_task

from anchorbeat import Run, cron, current_run, every
from tenants.models import PaymentImport, Tenant

KEPT = timedelta(days=30)


def active_tenants(run: Run) -> Iterator[tuple[int, list[int]]]:
    for key in Tenant.objects.filter(active=True).values_list("pk", flat=True).iterator():
        yield key, [key]


@every("1 second", name="import-payments", for_each=active_tenants)
@shared_task
def import_payments(tenant_id: int) -> None:
    run = current_run()
    PaymentImport.objects.create(tenant_id=tenant_id, start=run.previous_at, end=run.scheduled_at)


@shared_task
def send_report(tenant_id: int) -> str:
    run = current_run()
    imports = PaymentImport.objects.filter(tenant_id=tenant_id, end__lte=run.scheduled_at)
    if run.last_success_at:
        imports = imports.filter(end__gt=run.last_success_at)
    return f"{imports.count()} imports since the last report"


@shared_task
def remind_of_trial(tenant_id: int) -> str:
    tenant = Tenant.objects.get(pk=tenant_id)
    return f"The trial of {tenant} ends on {tenant.trial_ends:%d %B}"


@cron("#midnight", name="clean-up", catch_up="latest")
@shared_task
def delete_old_imports() -> int:
    deleted, _ = PaymentImport.objects.filter(end__lt=current_run().scheduled_at - KEPT).delete()
    return deleted
