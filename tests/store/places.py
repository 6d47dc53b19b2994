"""Every kind of place where the state can be kept, as the Celery settings that lead to it."""

from contextlib import contextmanager

from celery import Celery
from sqlalchemy import create_engine, text
from sqlalchemy.engine import make_url
from sqlalchemy.pool import NullPool

from anchorbeat.app.stores import open_store
from anchorbeat.store.drivers.sql.session import Session

REDIS = ["redis", "redis-sentinel", "redis-tls", "redis-socket"]
SQL = ["sqlite", "postgres", "mariadb", "file", "django-sqlite", "django-postgres"]
DURABLE = [*REDIS, *SQL]
EVERY = ["memory", *DURABLE, "pgbouncer", "redis-cluster"]
# On the app's connection: the database, the app's library, and how the connection is used.
BORROWED = [
    *["sqlite:django:atomic", "pgbouncer:django:atomic", "mariadb:django:autocommit"],
    "postgres:django:server-side-binding",
    *["sqlite:sqlalchemy:atomic", "postgres:sqlalchemy:atomic", "mariadb:sqlalchemy:atomic"],
]
# One for each implementation, for tests that do not depend on the way there.
SERVERS = ["redis", "postgres", "mariadb"]
DATABASES = ["sqlite", "postgres", "mariadb"]
ENGINES = ["sqlite", *SERVERS]

PASSWORD = "s3cret/hunter2"


def new_app(**settings):
    app = Celery("shop", set_as_current=False)
    app.conf.update(settings)
    return app


def store_at(url, **settings):
    return open_store(new_app(anchorbeat_store_url=url, **settings))


def as_backend(url):
    return url if url.startswith("redis") else f"db+{url}"


@contextmanager
def database(url):
    with create_engine(url, poolclass=NullPool).begin() as connection:
        yield lambda statement: connection.execute(text(statement))


def before_statements(monkeypatch, listener):
    """Call `listener(statement, parameters)` before each statement on a store's own connection."""
    send = Session._send

    def told(session, statement, parameters):
        listener(statement, parameters)
        return send(session, statement, parameters)

    monkeypatch.setattr(Session, "_send", told)


def django_database(url):
    """Return an item of Django's DATABASES."""
    url = make_url(url)
    if url.get_backend_name() == "sqlite":
        return {"ENGINE": "django.db.backends.sqlite3", "NAME": url.database}
    place = {"HOST": url.host, "PORT": url.port, "USER": url.username, "NAME": url.database}
    if url.get_driver_name() == "pymysql":
        import pymysql

        pymysql.install_as_MySQLdb()
    return {"ENGINE": f"django.db.backends.{url.get_backend_name()}", **place}


def point_django_at(url, **options):
    """Make this the default database of the test's own process."""
    import django
    from django.conf import settings
    from django.db import ConnectionHandler, connections

    if not settings.configured:
        settings.configure(INSTALLED_APPS=["django_celery_results"], USE_TZ=True)
        django.setup()
    connections["default"].close()
    database = django_database(url) | {"OPTIONS": options}
    connections["default"] = ConnectionHandler({"default": database})["default"]


def migrate():
    from django.core.management import call_command

    call_command("migrate", verbosity=0)
