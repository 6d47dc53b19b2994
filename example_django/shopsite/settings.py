"""With no environment variable set, the project needs no server."""

import os
from pathlib import Path

DATA = Path(os.environ.get("SHOP_DATA", ".data")).resolve()
(DATA / "queue").mkdir(parents=True, exist_ok=True)

INSTALLED_APPS = ["django_celery_results", "tenants"]
DEFAULT_AUTO_FIELD = "django.db.models.BigAutoField"
TIME_ZONE = "Europe/Paris"
USE_TZ = True

if name := os.environ.get("PGDATABASE"):
    # PostgreSQL's other variables, such as PGHOST and PGUSER, say where it is.
    database = {"ENGINE": "django.db.backends.postgresql", "NAME": name, "CONN_MAX_AGE": 600}
else:
    database = {"ENGINE": "django.db.backends.sqlite3", "NAME": DATA / "shop.sqlite3"}
    database["OPTIONS"] = {"transaction_mode": "IMMEDIATE"}
DATABASES = {"default": database}

CELERY_BEAT_SCHEDULER = "anchorbeat.Scheduler"
CELERY_ANCHORBEAT_NAMESPACE = "shop"
CELERY_TIMEZONE = TIME_ZONE

# The schedule's state goes in the same database as the results.
CELERY_RESULT_BACKEND = "django-db"
CELERY_RESULT_EXTENDED = True

CELERY_BROKER_URL = os.environ.get("SHOP_REDIS_URL", "filesystem://")
if CELERY_BROKER_URL == "filesystem://":
    CELERY_BROKER_TRANSPORT_OPTIONS = {
        "data_folder_in": str(DATA / "queue"),
        "data_folder_out": str(DATA / "queue"),
        "control_folder": str(DATA / "control"),
        "polling_interval": 0.1,
    }
