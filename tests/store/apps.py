"""An app's own connection to a database, through Django or SQLAlchemy, and a store on it."""

from contextlib import contextmanager

from sqlalchemy import create_engine, orm
from sqlalchemy.exc import DBAPIError
from sqlalchemy.pool import NullPool

from anchorbeat.app.stores import open_on_django
from anchorbeat.store.drivers.sql.on_sqlalchemy import on_sqlalchemy
from tests.store.places import new_app, point_django_at, store_at


class DjangoApp:
    def __init__(self, url, isolation=None, options=None):
        options = dict(options or {})
        if isolation and url.startswith("postgres"):
            from django.db.backends.postgresql.psycopg_any import IsolationLevel

            options["isolation_level"] = IsolationLevel[isolation.replace(" ", "_")]
        elif isolation:
            options["isolation_level"] = isolation
        point_django_at(url, **options)
        from django.db import DatabaseError, connections

        self.connection, self.error = connections["default"], DatabaseError

    def open_store(self, **settings):
        return open_on_django(new_app(anchorbeat_store_url="django://", **settings), "default")

    def transaction(self):
        from django.db import transaction

        return transaction.atomic()

    def execute(self, statement):
        with self.connection.cursor() as cursor:
            cursor.execute(statement)
            return list(map(tuple, cursor.fetchall())) if cursor.description else None

    def close(self):
        self.connection.close()


class SqlAlchemyApp:
    def __init__(self, url, isolation=None, options=None):
        level = {"isolation_level": isolation} if isolation else {}
        engine = create_engine(url, poolclass=NullPool, connect_args=options or {}, **level)
        self._url, self._connection = url, engine.connect()
        self.session, self.error = orm.Session(self._connection), DBAPIError

    def open_store(self, **settings):
        return on_sqlalchemy(store_at(self._url, **settings), self.session)

    @contextmanager
    def transaction(self):
        self.session.commit()
        with self.session.begin():
            yield

    def execute(self, statement):
        result = self.session.connection().exec_driver_sql(statement)
        return list(map(tuple, result)) if result.returns_rows else None

    def close(self):
        self.session.close()
        self._connection.close()


APPS = {"django": DjangoApp, "sqlalchemy": SqlAlchemyApp}
