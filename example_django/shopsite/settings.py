"""With no environment variable set, the project needs no server."""

import os
from pathlib import Path

import django

DATA = Path(os.environ.get("SHOP_DATA", ".data")).resolve()
DATA.mkdir(parents=True, exist_ok=True)

# These three are for trying the example on your own machine only.
DEBUG = True
SECRET_KEY = "example"
ALLOWED_HOSTS = ["localhost", "127.0.0.1"]

INSTALLED_APPS = [
    "django.contrib.admin",
    "django.contrib.auth",
    "django.contrib.contenttypes",
    "django.contrib.messages",
    "django.contrib.sessions",
    "django.contrib.staticfiles",
    "django_celery_results",
    "anchorbeat.contrib.django",
    "tenants",
]
MIDDLEWARE = [
    "django.contrib.sessions.middleware.SessionMiddleware",
    "django.middleware.csrf.CsrfViewMiddleware",
    "django.contrib.auth.middleware.AuthenticationMiddleware",
    "django.contrib.messages.middleware.MessageMiddleware",
]
TEMPLATES = [
    {
        "BACKEND": "django.template.backends.django.DjangoTemplates",
        "APP_DIRS": True,
        "OPTIONS": {
            "context_processors": [
                "django.template.context_processors.request",
                "django.contrib.auth.context_processors.auth",
                "django.contrib.messages.context_processors.messages",
            ]
        },
    }
]
ROOT_URLCONF = "shopsite.urls"
LOGIN_URL = "login"
LOGIN_REDIRECT_URL = LOGOUT_REDIRECT_URL = "home"
STATIC_URL = "static/"
DEFAULT_AUTO_FIELD = "django.db.models.BigAutoField"
TIME_ZONE = "Europe/Paris"
USE_TZ = True

if name := os.environ.get("PGDATABASE"):
    # PostgreSQL's other variables, such as PGHOST and PGUSER, say where it is.
    database = {"ENGINE": "django.db.backends.postgresql", "NAME": name, "CONN_MAX_AGE": 600}
else:
    database = {"ENGINE": "django.db.backends.sqlite3", "NAME": DATA / "shop.sqlite3"}
    if django.VERSION >= (5, 1):  # Wait for beat's writes, rather than fail.
        database["OPTIONS"] = {"transaction_mode": "IMMEDIATE"}
    else:  # Older versions lack that option, and begin their transactions in this method.
        from django.db.backends.sqlite3.base import DatabaseWrapper

        DatabaseWrapper._start_transaction_under_autocommit = lambda self: self.cursor().execute(
            "BEGIN IMMEDIATE"
        )
DATABASES = {"default": database}

CELERY_BEAT_SCHEDULER = "anchorbeat.Scheduler"
CELERY_ANCHORBEAT_NAMESPACE = "shop"
CELERY_TIMEZONE = TIME_ZONE

# The schedule's state goes in the same database as the results, and commits with the tenants.
CELERY_RESULT_BACKEND = "django-db"
CELERY_RESULT_EXTENDED = True

CELERY_BROKER_URL = os.environ.get("SHOP_REDIS_URL", f"sqla+sqlite:///{DATA / 'queue.db'}")
