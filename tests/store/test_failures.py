"""Servers that refuse, hang, fill up, turn read-only or fail over, and clients that freeze."""

import sqlite3
import traceback
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, suppress
from functools import partial
from threading import Event
from unittest.mock import patch

import pytest
import redis
from sqlalchemy import event
from sqlalchemy.engine import make_url

from anchorbeat.app.stores import open_store
from anchorbeat.beat.lease import DURATION
from anchorbeat.errors import StoreUnavailable
from anchorbeat.store.drivers.base import TIMEOUT, Change
from anchorbeat.store.drivers.sql.dialects import DIALECTS
from anchorbeat.store.drivers.sql.session import DEADLINE
from tests.servers import Proxy, Redis, SentinelSet, wait_until
from tests.store.places import (
    ENGINES,
    PASSWORD,
    SERVERS,
    as_backend,
    before_statements,
    database,
    new_app,
    store_at,
)
from tests.store.rows import T, U, commit, get, listed, plain, write

WRITE = Change(put={T: plain({"a": "new", "b": "new"})}, add={U: {"c": ("new", "i", 1)}})
# Too many rows for one statement, so that every database needs a transaction.
BULK = Change(put={T: plain(dict.fromkeys(["a", *map(str, range(5001))], "late"))})


def used(store):
    write(store, a="old")
    return store


def operations(store):
    return [
        store.now,
        partial(get, store, "a"),
        partial(store.scan, T, limit=1),
        partial(store.scan_due, T, "i", limit=1),
        partial(store.count, T),
        partial(store.count_due, T, "i", [0, 1]),
        partial(store.indexes, T),
        partial(commit, store, {T: {"a": "old"}}),
    ]


def failure(call):
    with pytest.raises(StoreUnavailable) as raised:
        call()
    return "".join(traceback.format_exception(raised.value))


def succeeds(call):
    with suppress(StoreUnavailable):
        return call()


def assert_only_reads_work(store, cause):
    assert cause in failure(partial(store.apply, [WRITE], {}))
    assert (listed(store), get(store, "a"), store.indexes(U)) == ([("a", "old")], ["old"], [])


def assert_recovered(store):
    assert get(store, "a") == ["old"]
    assert store.apply([WRITE], {T: ["a"]}) == ([True], {T: ["new"]})
    assert store.scan_due(U, "i", limit=5) == [(1, "c", "new")]


def with_listener(url, name, listener):
    callback = partial(event.listen, identifier=name, fn=listener)
    return open_store(new_app(result_backend=as_backend(url), database_engine_callback=callback))


def test_the_timeouts_fit_the_lease():
    assert TIMEOUT < DEADLINE < DURATION / 1e6 - 1


@pytest.mark.parametrize("kind", SERVERS)
def test_a_server_that_refuses(server, empty_url):
    with Proxy(server) as proxy:
        store = used(store_at(proxy.through(empty_url)))
        proxy.refuse()
        assert all(store.location in failure(call) for call in operations(store))
        proxy.restore()
        assert_recovered(store)


@pytest.mark.parametrize("kind", SERVERS)
def test_a_connection_that_was_cut_while_idle_costs_no_error(server, empty_url):
    with Proxy(server) as proxy:
        store = used(store_at(proxy.through(empty_url)))
        for call in operations(store):
            proxy.cut()
            call()
        assert_recovered(store)


@pytest.mark.parametrize("kind", SERVERS)
def test_a_server_that_goes_silent(server, empty_url):
    with ThreadPoolExecutor(20) as threads, Proxy(server) as proxy:
        store = used(store_at(proxy.through(empty_url)))
        proxy.black_hole()
        # One call has a connection, and the others must make theirs.
        errors = threads.map(failure, operations(store), timeout=30)
        assert all(store.location in error for error in errors)
        proxy.restore()
        assert_recovered(store)


@pytest.mark.parametrize("kind", SERVERS)
def test_a_commit_whose_connection_is_cut_is_never_applied_twice(server, empty_url):
    direct = used(store_at(empty_url))
    with ThreadPoolExecutor() as threads, Proxy(server) as proxy:
        store = used(store_at(proxy.through(empty_url)))
        proxy.delay(0.1)
        change = Change({T: {"a": "old"}}, WRITE.put)
        attempt = threads.submit(succeeds, partial(store.apply, [change], {}))
        wait_until(lambda: get(direct, "a") == ["new"])
        proxy.cut()
        # A second go would find the row changed, and report a failed expectation.
        assert attempt.result() in (None, ([True], {}))


def test_a_full_redis():
    with Redis() as server, server.client() as client:
        store = used(store_at(server.url))
        client.config_set("maxmemory", 1)
        assert_only_reads_work(store, "maxmemory")
        # Deleting is allowed on a full server, and would let the rest of a script through.
        failure(partial(commit, store, put={T: {"a": None}, U: plain({"a": "new"})}))
        client.config_set("maxmemory", 0)
        assert_recovered(store)


def test_a_full_sqlite_file(tmp_path):
    def limit(driver, _):
        driver.execute("PRAGMA max_page_count = 500")

    store = used(with_listener(f"sqlite:///{tmp_path}/state.db", "connect", limit))
    too_much = Change(put=WRITE.put, add={U: plain({"a": "x" * 5_000_000})})
    assert "full" in failure(partial(store.apply, [too_much], {}))
    assert_recovered(store)


def test_a_read_only_redis(redis_server):
    with Redis() as server, server.client() as client:
        store = used(store_at(server.url))
        with Proxy(redis_server) as master:
            master.black_hole()  # So that the new replica keeps its data.
            client.replicaof(master.host, master.port)
            assert_only_reads_work(store, "read only")
            client.replicaof("no", "one")
        assert_recovered(store)


def test_a_read_only_postgresql(postgres_server, postgres_url):
    store = used(store_at(postgres_url))
    setting = f"ALTER DATABASE {make_url(postgres_url).database} SET default_transaction_read_only"
    postgres_server.execute(f"{setting} = on")
    store.close()
    assert_only_reads_work(store, "read-only")
    failure(partial(write, store, a="new"))  # This drops the connection that the reads made.
    postgres_server.execute(f"{setting} = off")
    assert_recovered(store)


def test_a_read_only_mariadb(mariadb_server, mariadb_url):
    store = used(store_at(mariadb_server.new_user(mariadb_url, "ALL")))  # root could still write.
    mariadb_server.execute("SET GLOBAL read_only = ON")
    try:
        assert_only_reads_work(store, "read-only")
    finally:
        mariadb_server.execute("SET GLOBAL read_only = OFF")
    assert_recovered(store)


def test_an_sqlite_file_that_is_locked_or_has_no_folder_yet(tmp_path, monkeypatch):
    monkeypatch.setitem(DIALECTS["sqlite"].connect_args, "timeout", 0.05)
    store = store_at(f"sqlite:///{tmp_path}/later/state.db")
    assert "unable to open" in failure(store.now)
    (tmp_path / "later").mkdir()
    used(store)
    with closing(sqlite3.connect(tmp_path / "later/state.db")) as other:
        other.execute("BEGIN IMMEDIATE")
        assert_only_reads_work(store, "locked")
    assert_recovered(store)


@pytest.mark.parametrize("kind", ["postgres", "mariadb"])
def test_the_server_ends_the_transaction_of_a_frozen_client(empty_url, monkeypatch):
    other, frozen, thawed = used(store_at(empty_url)), Event(), Event()

    def freeze(statement, _):
        if statement == "COMMIT" and not frozen.is_set():
            frozen.set()
            thawed.wait(30)

    store = store_at(empty_url)
    before_statements(monkeypatch, freeze)
    with ThreadPoolExecutor() as threads:
        error = threads.submit(failure, partial(store.apply, [BULK], {}))
        assert frozen.wait(30)
        assert commit(other, {T: {"a": "old"}}, {T: plain({"a": "taken over"})})
        thawed.set()
        error.result()
    assert get(store, "a") == ["taken over"]


@pytest.mark.parametrize("kind", ["sqlite", "postgres", "mariadb"])
def test_a_signal_that_unwinds_a_commit_leaves_no_lock_and_no_half(empty_url, monkeypatch):
    other, exits = used(store_at(empty_url)), [SystemExit()]

    def interrupt(statement, _):
        if statement == "COMMIT" and exits:
            raise exits.pop()

    store = store_at(empty_url)
    before_statements(monkeypatch, interrupt)
    with pytest.raises(SystemExit):
        store.apply([BULK], {})
    assert commit(other, {T: {"a": "old"}})
    assert_recovered(store)


@pytest.mark.parametrize("kind", ENGINES)
def test_a_store_outlives_the_loss_of_its_data(kind, empty_url, redis_server):
    store = used(store_at(empty_url))
    if kind == "redis":
        with redis_server.client(make_url(empty_url).database) as client:
            client.flushdb()
            client.script_flush()
    else:
        with database(empty_url) as execute:
            execute("DROP TABLE anchorbeat_rows")
    assert store.count(T) == 0
    assert_recovered(used(store))


def behind(sentinels):
    return store_at(sentinels.url, result_backend_transport_options=sentinels.transport_options)


def test_sentinel_failover_and_then_the_loss_of_the_sentinels():
    with SentinelSet(password=PASSWORD) as servers:
        store = used(behind(servers))
        servers.fail_over()
        wait_until(lambda: succeeds(partial(commit, store, put={U: {"a": None}})))
        servers.sentinels[0].kill()
        with servers.master.client() as client:
            client.config_set("maxmemory", 1)
            failure(partial(store.apply, [WRITE], {}))
            client.config_set("maxmemory", 0)
        store.close()  # For a new connection it asks the sentinels again.
        assert_recovered(store)
        assert "hunter2" not in failure(behind(servers).now)


def test_a_silent_sentinel_is_passed_over(sentinels):
    with Proxy(sentinels.sentinels[0]) as proxy:
        proxy.black_hole()
        url = f"{proxy.through(sentinels.url)};{sentinels.url}"
        options = {"result_backend_transport_options": sentinels.transport_options}
        assert_recovered(used(store_at(url, anchorbeat_namespace="silent", **options)))


@pytest.mark.parametrize(
    ("policy", "memory", "loss"),
    [
        ("allkeys-lru", "1gb", "the schedule's state"),
        ("volatile-ttl", "1gb", None),
        ("allkeys-lru", 0, None),
        ("noeviction", "1gb", None),
    ],
)
def test_a_redis_that_may_evict_is_a_hazard(policy, memory, loss):
    with Redis(maxmemory_policy=policy, maxmemory=memory) as server:
        hazards = store_at(server.url).hazards()
    assert len(hazards) == bool(loss)
    assert all(loss in hazard and policy in hazard and "noeviction" in hazard for hazard in hazards)


def assert_interrupted_reply_is_dropped(store):
    """A signal comes between a command and its reply, which is still on its way at the next."""
    write(store, a="first", b="second")
    with patch.object(redis.Connection, "can_read", return_value=False):
        interrupting = patch.object(redis.Redis, "parse_response", side_effect=SystemExit)
        with interrupting, pytest.raises(SystemExit):
            get(store, "a")
        assert get(store, "b") == ["second"]


def test_the_reply_to_an_interrupted_call_is_not_taken_for_the_next_ones(redis_url):
    assert_interrupted_reply_is_dropped(store_at(redis_url))
