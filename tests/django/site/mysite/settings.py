import json
import os
from contextlib import suppress

with suppress(ImportError):  # Then mysqlclient is installed.
    import pymysql

    pymysql.install_as_MySQLdb()

DEBUG, SECRET_KEY, ALLOWED_HOSTS = True, "test", ["127.0.0.1"]
ROOT_URLCONF, STATIC_URL, TIME_ZONE, USE_TZ = "mysite.urls", "static/", "UTC", True
DEFAULT_AUTO_FIELD = "django.db.models.AutoField"
PASSWORD_HASHERS = ["django.contrib.auth.hashers.MD5PasswordHasher"]
INSTALLED_APPS = ["mysite", "anchorbeat.contrib.django"]

CELERY_BEAT_SCHEDULER = "anchorbeat.Scheduler"
CELERY_ANCHORBEAT_STORE_URL = "django://"
CELERY_BEAT_SCHEDULE = {"in code": {"task": "work", "schedule": 10**7, "args": ["<i>y</i>"]}}
CELERY_RESULT_EXPIRES = None

globals().update(json.loads(os.environ["SITE_SETTINGS"]))

if globals().get("WITH_ADMIN"):
    parts = ["admin", "auth", "contenttypes", "messages", "sessions", "staticfiles"]
    INSTALLED_APPS += [f"django.contrib.{part}" for part in parts]
    MIDDLEWARE = [
        "django.contrib.sessions.middleware.SessionMiddleware",
        "django.middleware.csrf.CsrfViewMiddleware",
        "django.contrib.auth.middleware.AuthenticationMiddleware",
        "django.contrib.messages.middleware.MessageMiddleware",
    ]
    processors = [
        "django.template.context_processors.request",
        "django.contrib.auth.context_processors.auth",
        "django.contrib.messages.context_processors.messages",
    ]
    TEMPLATES = [
        {
            "BACKEND": "django.template.backends.django.DjangoTemplates",
            "APP_DIRS": True,
            "OPTIONS": {"context_processors": processors},
        }
    ]
