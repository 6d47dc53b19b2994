"""What the first format left in a database, and a database that never had it."""

from contextlib import closing

import pytest
from sqlalchemy import create_engine, inspect
from sqlalchemy.engine import make_url
from sqlalchemy.pool import NullPool

from anchorbeat.store.drivers.base import END_OF_TIME, LONGEST_KEY
from tests.store.apps import DjangoApp
from tests.store.places import DATABASES, ENGINES, database, store_at
from tests.store.rows import T, commit, get, write
from tests.store.test_concurrency import in_processes

ROWS = 1500
TABLES = {
    "rows": "scope {short}, name {short}, `key` {key}, value {blob},"
    " PRIMARY KEY (scope, name, `key`)",
    "logs": "scope {short}, name {short}, number BIGINT, value {blob}",
    "heads": "scope {short}, name {short}, head BIGINT",
    "locks": "scope {short} PRIMARY KEY, taken BIGINT",
}


@pytest.fixture
def used_url(kind, empty_url, redis_server):
    """A database with rows and a trimmed log, as the first format kept them."""
    if kind == "redis":
        with redis_server.client(make_url(empty_url).database) as client:
            client.hset("anchorbeat:{shop}:rows:t", mapping=dict.fromkeys(range(ROWS), "old"))
            client.zadd("anchorbeat:{shop}:index:t", dict.fromkeys(range(ROWS), 0))
            client.rpush("anchorbeat:{shop}:log:log", "b", "c")
            client.set("anchorbeat:{shop}:head:log", 3)
        return empty_url
    types = dict.fromkeys(["short", "key", "blob"], "bytea" if kind == "postgres" else "BLOB")
    if kind == "mariadb":
        types |= {"short": "VARBINARY(200)", "key": "VARBINARY(2000)"}
    with database(empty_url) as execute:
        for name, columns in TABLES.items():
            spelled = columns.format(**types).replace("`", "`" if kind == "mariadb" else "")
            execute(f"CREATE TABLE anchorbeat_{name} ({spelled})")
        insert(execute, kind, "rows", [("t", str(n), "old") for n in range(ROWS)])
        insert(execute, kind, "logs", [("log", 2, "b"), ("log", 3, "c")])
        insert(execute, kind, "heads", [("log", 3)])
    return empty_url


def insert(execute, kind, table, rows):
    def literal(part):
        if isinstance(part, int):
            return str(part)
        return f"'{part}'" if kind == "postgres" else f"X'{part.encode().hex()}'"

    values = ", ".join(f"({', '.join(map(literal, ['shop', *row]))})" for row in rows)
    columns = "(scope, name, `key`, value)" if table == "rows" and kind != "postgres" else ""
    execute(f"INSERT INTO anchorbeat_{table} {columns} VALUES {values}")


@pytest.mark.parametrize("kind", ENGINES)
def test_several_processes_take_the_old_rows_over_at_once(used_url):
    store = store_at(used_url)

    def work(n):
        new = {str(n): ("new", "i", n), str(n) * LONGEST_KEY: ("long", None, 0)}
        return commit(store, {T: {str(n): "old"}}, {T: new}), store.count(T) > ROWS

    assert in_processes(work, 5) == [(True, True)] * 5
    assert store.scan_due(T, "i", limit=9) == [(n, str(n), "new") for n in range(5)]
    assert (get(store, "5"), store.count(T)) == (["old"], ROWS + 5)


@pytest.mark.parametrize("kind", ENGINES)
def test_a_log_is_read_and_dropped(used_url):
    store = store_at(used_url)
    assert store.read_format1_log("log", 0, 5) == [(2, "b"), (3, "c")]
    assert store.read_format1_log("log", 0, 1) == [(2, "b")]
    assert store.read_format1_log("log", 2, 5) == [(3, "c")]
    assert store.read_format1_log("log", END_OF_TIME, 5) == []
    store.drop_format1(["log"])
    assert store.read_format1_log("log", 0, 5) == []


@pytest.mark.parametrize("kind", ["memory", *ENGINES])
def test_where_there_was_no_format_1_it_is_empty(store):
    store.drop_format1(["log"])
    assert store.read_format1_log("log", 0, 5) == []


@pytest.mark.parametrize("kind", DATABASES)
def test_a_new_database_gets_no_unused_table(empty_url):
    store = store_at(empty_url)
    write(store, a="1")
    store.drop_format1(["log"])
    names = inspect(create_engine(empty_url, poolclass=NullPool)).get_table_names()
    assert sorted(names) == ["anchorbeat_counts", "anchorbeat_rows"]


@pytest.mark.parametrize("kind", DATABASES)
def test_the_tables_are_upgraded_beside_an_apps_open_transaction(used_url):
    with closing(DjangoApp(used_url)) as app, app.transaction():
        store = app.open_store()
        assert get(store, "0") == ["old"]
        write(store, a="new")
        assert (get(store, "0", "a"), store.count(T)) == (["old", "new"], ROWS + 1)
    assert store_at(used_url).count(T) == ROWS + 1
