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


@cron("#midnight", name="clean-up", catch_up="latest")
@shared_task
def delete_old_imports() -> int:
    deleted, _ = PaymentImport.objects.filter(end__lt=current_run().scheduled_at - KEPT).delete()
    return deleted
