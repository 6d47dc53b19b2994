"""Changes too big for one statement, and the work that the frequent calls cost a server."""

import pytest
from sqlalchemy import NullPool, create_engine, event

from anchorbeat.integration.stores import open_store
from anchorbeat.stores import Change, Swap
from tests.servers import wait_until
from tests.stores.places import ENGINES, as_backend, database, new_app, store_at

CLAIM = Swap("claim", None, "token", 3600)


def watched_store(url):
    """Return a store that has its tables and a connection, and a list of its next statements."""
    statements = []

    def watch(engine):
        event.listen(engine, "before_cursor_execute", lambda *call: statements.append(call[2:4]))

    store = open_store(new_app(result_backend=as_backend(url), database_engine_callback=watch))
    store.count("t")
    statements.clear()
    return store, statements


@pytest.mark.parametrize("kind", ["memory", *ENGINES])
def test_many_rows_and_large_values(store):
    rows = {f"{n:05}": str(n) for n in range(10_001)} | {"large": "é" * 1_500_000}
    change = Change({"t": dict.fromkeys(rows)}, {"t": rows}, append={"log": [*rows.values()]})
    assert store.commit(change)
    assert list(store.rows("t")) == list(rows.items())
    assert store.tail("log", 0, 20_000) == (len(rows), list(enumerate(rows.values(), 1)))
    assert store.commit(Change(retire={"t": rows}))
    assert store.count("t") == 0
    swaps = [Swap(str(n), None, str(-n), 3600) for n in range(600)]
    assert store.swap(swaps) == [swap.new for swap in swaps]


@pytest.mark.parametrize("kind", ["sqlite", "postgres", "mariadb"])
def test_a_claim_and_an_idle_poll_are_one_statement_each(empty_url):
    store, statements = watched_store(empty_url)
    assert (store.swap([CLAIM]), len(statements)) == (["token"], 1)
    assert (store.tail("changes", 0, 100), len(statements)) == ((0, []), 2)


def test_a_claim_a_poll_and_a_batch_are_one_round_trip_each(redis_server, redis_url):
    store = store_at(redis_url)

    def work():
        store.swap([CLAIM])
        store.tail("changes", 0, 100)
        store.commit(Change({"t": {"a": None}}, {"t": {"b": "1"}}, append={"journal": ["x"]}))

    work()
    with redis_server.client() as client:
        before = client.info("stats")["total_reads_processed"]
        work()
        assert client.info("stats")["total_reads_processed"] - before == 3 + 1


def test_postgresql_finds_keys_without_reading_the_table_after_a_bulk_add(postgres_url):
    store, statements = watched_store(postgres_url)
    store.commit(Change(put={"other": {"a": "1"}}))
    with database(postgres_url) as execute:
        execute("ANALYZE")
    store.commit(Change(put={"t": {str(n): "value" * 40 for n in range(5000)}}))
    assert store.get("t", ["7", "none"]) == ["value" * 40, None]
    statement, parameters = statements[-1]
    with create_engine(postgres_url, poolclass=NullPool).connect() as connection:
        plan = connection.exec_driver_sql(f"EXPLAIN ANALYZE {statement}", parameters).scalars()
        assert "Rows Removed" not in "\n".join(plan)


@pytest.mark.parametrize("kind", ["sqlite", "postgres", "mariadb"])
def test_a_sweep_frees_expired_cells_even_of_an_abandoned_namespace(empty_url):
    store, abandoned = store_at(empty_url), store_at(empty_url, anchorbeat_namespace="old")
    for each in (abandoned, store):
        each.swap([CLAIM, Swap("brief", None, "token", 0.001)])
    wait_until(lambda: store.peek(["brief"]) == [None])
    store.sweep()
    with database(empty_url) as execute:
        assert execute("SELECT count(*) FROM anchorbeat_cells").scalar() == 2
