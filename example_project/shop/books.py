"""The shop's data. A real one would have a database here."""

from datetime import UTC, datetime, timedelta

OPENED = datetime(2026, 1, 1, tzinfo=UTC)
TENANTS = {"bakery": "Europe/Paris", "teahouse": "Asia/Kolkata", "bookshop": "America/New_York"}
ORDER_EVERY = timedelta(minutes=20)
ORDER_VALUE = 35


def orders_between(start: datetime, end: datetime) -> int:
    return int((end.timestamp() - start.timestamp()) // ORDER_EVERY.total_seconds())
