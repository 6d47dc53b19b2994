"""The Celery app. With no environment variable set, it needs no server."""

import os
from pathlib import Path

from celery import Celery

DATA = Path(os.environ.get("SHOP_DATA", ".data")).resolve()
REDIS = os.environ.get("SHOP_REDIS_URL")
RABBITMQ = os.environ.get("SHOP_RABBITMQ_URL")

DATA.mkdir(parents=True, exist_ok=True)

app = Celery("shop", include=["shop.tasks"])
app.conf.update(
    broker_url=RABBITMQ or REDIS or f"sqla+sqlite:///{DATA / 'queue.db'}",
    result_backend=REDIS or f"db+sqlite:///{DATA / 'results.db'}",
    timezone="Europe/Paris",
)
