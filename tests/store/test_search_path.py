"""PostgreSQL's `search_path`, as django-tenants changes it and PgBouncer passes it around."""

from contextlib import closing

import pytest
from sqlalchemy import event
from sqlalchemy.engine import make_url

from anchorbeat.app.stores import open_store
from tests.store.apps import APPS
from tests.store.places import database, new_app, store_at
from tests.store.rows import listed, write


def run(url, *statements):
    with database(url) as execute:
        for statement in statements:
            execute(statement)


def schemas_with_tables(url):
    with database(url) as execute:
        query = "SELECT schemaname FROM pg_tables WHERE tablename = 'anchorbeat_rows' ORDER BY 1"
        return execute(query).scalars().all()


def on_path(url, schema):
    return store_at(f"{url}?options=-csearch_path%3D{schema}")


def test_a_path_that_another_client_left_behind_is_ignored(postgres_url, pgbouncer_url):
    run(pgbouncer_url, "CREATE SCHEMA a", "CREATE SCHEMA b", "SET search_path = a")
    store = store_at(pgbouncer_url)
    write(store, a="1")
    write(on_path(postgres_url, "b"), stray="1")
    run(pgbouncer_url, "SET search_path = b, public")
    assert listed(store) == listed(store_at(pgbouncer_url)) == [("a", "1")]
    assert schemas_with_tables(postgres_url) == ["b", "public"]


def test_tables_that_were_made_on_such_a_path_are_found(postgres_url, pgbouncer_url):
    run(postgres_url, "CREATE SCHEMA a")
    write(on_path(postgres_url, "a"), a="1")
    assert listed(store_at(pgbouncer_url)) == [("a", "1")]


@pytest.mark.parametrize("library", APPS)
@pytest.mark.parametrize("kind", ["postgres", "pgbouncer"])
def test_a_tenants_request_writes_where_beat_reads(library, empty_url):
    with closing(APPS[library](empty_url)) as app, app.transaction():
        app.execute("CREATE SCHEMA tenant")
        app.execute("SET search_path = tenant")
        write(app.open_store(), a="1")
        assert app.execute("SHOW search_path") == [("tenant",)]
    assert listed(store_at(empty_url)) == [("a", "1")]
    assert schemas_with_tables(empty_url) == ["public"]


@pytest.mark.parametrize("kind", ["postgres", "pgbouncer"])
@pytest.mark.parametrize(("schema", "path"), [("postgres", '"$user"'), ('Odd, "%s"', None)])
def test_the_configured_path_chooses_among_installations(postgres_url, empty_url, schema, path):
    write(store_at(postgres_url), another="1")
    quoted, name = '"{}"'.format(schema.replace('"', '""')), make_url(postgres_url).database
    run(postgres_url, f"CREATE SCHEMA {quoted}", "ALTER SCHEMA public RENAME TO other")
    run(postgres_url, f"ALTER DATABASE {name} SET search_path = absent, {path or quoted}")
    write(store_at(postgres_url), a="1")
    assert schemas_with_tables(postgres_url) == sorted([schema, "other"])
    assert listed(store_at(empty_url)) == [("a", "1")]
    with closing(APPS["django"](empty_url)) as app:
        assert listed(app.open_store()) == [("a", "1")]


def test_a_path_that_the_engine_callback_sets_is_followed(postgres_url):
    run(postgres_url, "CREATE SCHEMA jobs")
    write(store_at(postgres_url), another="1")
    write(on_path(postgres_url, "jobs"), a="1")

    def set_path(engine):
        event.listen(
            engine, "connect", lambda driver, _: driver.cursor().execute("SET search_path = jobs")
        )

    app = new_app(result_backend=f"db+{postgres_url}", database_engine_callback=set_path)
    assert listed(open_store(app)) == [("a", "1")]
