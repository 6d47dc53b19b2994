"""What the shop does on a schedule."""

from datetime import datetime

from celery.utils.log import get_task_logger

from anchorbeat import Run, cron, current_run, every, signals
from shop import books
from shop.celery import DATA, app

log = get_task_logger(__name__)


def period() -> tuple[datetime, datetime]:
    """Return the span that this run covers. It is the same however late the run is."""
    run = current_run()
    if run is None or run.previous_at is None:
        raise RuntimeError("This task needs a period: start it with `celery schedule backfill`.")
    return run.previous_at, run.scheduled_at


def each_tenant(run: Run) -> list[tuple[str, list[str]]]:
    return [(tenant, [tenant]) for tenant in books.TENANTS]


@signals.run_overdue.connect
def call_for_help(run: Run, **_: object) -> None:
    log.error("%s has not succeeded for %s", run.name, run.scheduled_at)


@every("2 seconds", name="import-payments")
@app.task
def import_payments() -> None:
    start, end = period()
    log.info("Imported the payments from %s to %s", start.time(), end.time())


# After downtime one round of reminders is enough, and two rounds must never run at once.
@every("15 minutes", name="remind-unpaid", catch_up="latest", overlap="skip")
@app.task
def remind_unpaid_orders() -> None:
    log.info("Reminded the customers whose orders are unpaid")


@cron("30 6 * * mon-fri", name="sales-report")
@app.task
def sales_report() -> int:
    orders = books.orders_between(*period())
    log.info("%d orders since the last report", orders)
    return orders


# It starts where the last success ended, so a run that fails or is skipped leaves no hole.
@every("1 hour", name="sync-orders", incremental=True, catch_up="latest", deadline="90 minutes")
@app.task
def sync_orders() -> int:
    run = current_run()
    if run is None:
        raise RuntimeError("This task needs a run: start it with `celery schedule run`.")
    orders = books.orders_between(run.last_success_at or books.OPENED, run.scheduled_at)
    log.info("Copied %d orders to the warehouse", orders)
    return orders


# Without a key for this service the entry fails, and is paused at the third time. Once there is
# one, `celery schedule repair` fetches the rates that are missing.
@every("5 seconds", name="fetch-rates", catch_up="none", pause_after=3)
@app.task
def fetch_exchange_rates() -> None:
    if not (DATA / "api-key").exists():
        raise PermissionError("The exchange rate service wants an API key")
    log.info("Fetched the exchange rates of %s", period()[1].time())


@cron("#midnight", name="clean-up", catch_up="none")
@app.task
def delete_abandoned_carts() -> None:
    log.info("Deleted the abandoned carts")


# One message for each tenant. A month is never billed before the one that precedes it.
@cron("0 18 LW * *", name="close-month", for_each=each_tenant, overlap="wait")
@app.task
def bill(tenant: str) -> int:
    start, end = period()
    amount = books.orders_between(start, end) * books.ORDER_VALUE
    log.info("Billed %s %d EUR for %s to %s", tenant, amount, start.date(), end.date())
    return amount


@app.task
def send_digest(tenant: str) -> None:
    log.info("Sent the morning digest of %s", tenant)


@app.task
def remind_of_trial_end(tenant: str) -> None:
    log.info("Told %s that the trial is ending", tenant)
