"""Changes too big for one statement, and the work that the frequent calls cost a server."""

import pytest
from sqlalchemy import create_engine
from sqlalchemy.pool import NullPool

from anchorbeat.store.drivers.base import Change, Table
from tests.store.places import DATABASES, ENGINES, before_statements, database, store_at
from tests.store.rows import T, U, commit, get, listed, plain, write

FENCE, PUT, ADDED = Table("fence"), Table("put"), Table("run")
KEYS = sorted([*map(str, range(200)), "", "-", "a,b;%s'\\", "é\0"])


@pytest.fixture
def watched_store(monkeypatch):
    def watched_store(url):
        """Return a store with its tables and a connection, and a list of its next statements."""
        store, statements = store_at(url), []
        store.count(T)
        before_statements(monkeypatch, lambda *sent: statements.append(sent))
        return store, statements

    return watched_store


@pytest.mark.parametrize("kind", ["memory", *ENGINES])
def test_many_rows_and_large_values(store):
    bodies = {f"{n:05}": str(n) for n in range(10_001)} | {"large": "é" * 1_500_000}
    rows = {key: (body, "i", 0) for key, body in bodies.items()}
    assert not commit(store, {U: {"a": "missing"}}, {T: rows})
    assert commit(store, {T: dict.fromkeys(rows)}, {T: rows})
    assert (listed(store), get(store, *rows)) == (list(bodies.items()), list(bodies.values()))
    assert store.scan_due(T, "i", limit=20_000) == [(0, *row) for row in bodies.items()]
    assert store.count_due(T, "i", range(-500, 2)) == [0] * 500 + [len(rows)]
    assert commit(store, {T: bodies}, {T: dict.fromkeys(rows)})
    assert (store.count(T), store.indexes(T)) == (0, [])


@pytest.mark.parametrize("kind", DATABASES)
def test_the_count_of_a_big_table_follows_every_kind_of_write(
    empty_url, monkeypatch, watched_store
):
    monkeypatch.setattr("anchorbeat.store.drivers.sql.store._COUNTED_AT_ONCE", 500)
    store, statements = watched_store(empty_url)
    write(store, **dict.fromkeys(map(str, range(1200)), "x"))
    assert store.count(T) == 1200
    for expect, put, add, growth in [
        ({}, {"0": "y", "a": "y"}, {}, 1),
        ({}, {"1": None, "never": None}, {}, -1),
        ({}, {}, {"2": "y", "b": "y"}, 1),
        ({"3": "x", "4": "x", "absent": None}, {"3": None, "4": "y"}, {}, -1),
        ({"c": None, "d": None}, {"c": "y", "d": None}, {}, 1),
        ({"z": "wrong"}, {"e": "y"}, {}, 0),
    ]:
        before = store.count(T)
        commit(store, {T: expect}, {T: plain(put)}, {T: plain(add)})
        statements.clear()
        assert (store.count(T), len(statements)) == (before + growth, 2)


def test_a_read_is_one_statement_on_postgresql(postgres_url, watched_store):
    store, statements = watched_store(postgres_url)
    assert store.apply([], {T: ["a"], U: ["b"]}).bodies == {T: [None], U: [None]}
    assert len(statements) == 1


def batch_of(turn):
    return [Change({T: {key + turn: None}}, {T: {key + turn: ("1", "i", 0)}}) for key in "abc"]


def test_a_batch_and_a_read_are_one_statement_on_postgresql(postgres_url, watched_store):
    store, statements = watched_store(postgres_url)
    assert store.apply(batch_of("1"), {T: ["a1"]}) == ([True] * 3, {T: ["1"]})
    assert len(statements) == 1


def test_a_batch_and_a_read_are_one_round_trip_on_redis(redis_server, redis_url):
    store = store_at(redis_url)
    store.apply(batch_of("1"), {})
    with redis_server.client() as client:
        before = client.info("stats")["total_reads_processed"]
        assert store.apply(batch_of("2"), {T: ["a2"]}) == ([True] * 3, {T: ["1"]})
        assert client.info("stats")["total_reads_processed"] - before == 1 + 1


@pytest.mark.parametrize("kind", DATABASES)
def test_indexes_are_used_after_a_bulk_add_that_the_statistics_have_missed(
    kind, empty_url, watched_store
):
    store, statements = watched_store(empty_url)
    write(store, U, a="1")
    with database(empty_url) as execute:
        execute("ANALYZE TABLE anchorbeat_rows" if kind == "mariadb" else "ANALYZE")
    commit(store, put={T: {str(n): ("value" * 40, "i", 0) for n in range(5000)}})
    statements.clear()
    store.scan_due(T, "i", after=(0, "4"), limit=500)
    store.scan_due(T, "i", until=0, limit=500, reverse=True)
    store.count_due(T, "i", [1, 2])
    store.indexes(T)
    explain = "EXPLAIN QUERY PLAN" if kind == "sqlite" else "EXPLAIN"
    with create_engine(empty_url, poolclass=NullPool).connect() as connection:
        for statement, parameters in statements:
            plan = str(
                connection.exec_driver_sql(f"{explain} {statement}", parameters or None).all()
            )
            assert "anchorbeat_rows_by_due" in plan
            assert not any(sign in plan for sign in ["Sort", "filesort", "TEMP", "Filter"])


@pytest.mark.parametrize("kind", ["memory", *ENGINES, "pgbouncer"])
def test_rows_are_put_and_added_only_behind_the_fence(store):
    write(store, FENCE, lease="ours")
    assert commit(store, put={PUT: {"1": ("old", "old", 1)}, ADDED: plain({"1": "first"})})
    rows = {key: (key, "new", 2**59) for key in KEYS} | plain({"2": "2"})
    change = {FENCE: plain({"lease": "renewed"}), PUT: rows}, {ADDED: rows}

    assert not commit(store, {FENCE: {"lease": "theirs"}}, *change)
    assert (listed(store, PUT), listed(store, ADDED)) == ([("1", "old")], [("1", "first")])

    assert commit(store, {FENCE: {"lease": "ours"}}, *change)
    assert get(store, "lease", table=FENCE) == ["renewed"]
    assert listed(store, PUT) == [(key, key) for key in KEYS]
    assert listed(store, ADDED) == [(key, "first" if key == "1" else key) for key in KEYS]
    assert store.indexes(PUT) == ["new"]
    assert store.scan_due(PUT, "new", limit=500) == [(2**59, k, k) for k in KEYS if k != "2"]
