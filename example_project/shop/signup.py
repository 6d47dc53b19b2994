"""Entries added at run time, as a web view would. `python -m shop.signup` signs up three."""

from datetime import UTC, datetime, timedelta

from anchorbeat import Schedule, at, cron
from shop import books
from shop.celery import app
from shop.tasks import remind_of_trial_end, send_digest

TRIAL = timedelta(days=30)


def sign_up(schedule: Schedule, tenant: str, zone: str, now: datetime) -> None:
    schedule.add(f"digest:{tenant}", send_digest.s(tenant), cron("0 9 * * *", tz=zone))
    schedule.add(f"trial:{tenant}", remind_of_trial_end.s(tenant), at(now + TRIAL))


def subscribe(schedule: Schedule, tenant: str) -> None:
    schedule.remove(f"trial:{tenant}")


if __name__ == "__main__":
    for tenant, zone in books.TENANTS.items():
        sign_up(Schedule(app), tenant, zone, datetime.now(UTC))
