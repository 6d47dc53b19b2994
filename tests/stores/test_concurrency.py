"""Many threads and processes on one store."""

import gc
import multiprocessing
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
from sqlalchemy import NullPool, create_engine, event, inspect

from anchorbeat.integration.stores import open_store
from anchorbeat.stores import Change, Swap
from tests.stores.places import DURABLE, ENGINES, EVERY, new_app, store_at

ROUNDS = 3


def in_threads(work, number):
    with ThreadPoolExecutor(number) as threads:
        return list(threads.map(work, range(number)))


def in_processes(work, number):
    """Fork, and let the children start together."""
    context = multiprocessing.get_context("fork")
    barrier, results = context.Barrier(number), context.SimpleQueue()

    def run(index):
        barrier.wait()
        results.put((index, work(index)))

    children = [context.Process(target=run, args=[index]) for index in range(number)]
    for child in children:
        child.start()
    for child in children:
        child.join()
    assert [child.exitcode for child in children] == [0] * number
    return [result for _, result in sorted(results.get() for _ in children)]


def compete(store, index):
    """Count up in a row and in a cell, and try for every claim. Return the claims' holders."""
    holders = []
    for turn in range(ROUNDS):
        while not count_in_row(store):
            pass
        while not count_in_cell(store, f"{index}.{turn}"):
            pass
        holders += store.swap([Swap(f"claim:{turn}", None, str(index), 3600)])
        pair = [Swap(f"{side}:{turn}", None, str(index), 3600) for side in ("left", "right")]
        store.swap(pair if index % 2 else pair[::-1])
    return holders


def count_in_row(store):
    [old] = store.get("t", ["count"])
    new = str(int(old or 0) + 1)
    return store.commit(Change({"t": {"count": old}}, {"t": {"count": new}}, append={"log": [new]}))


def count_in_cell(store, mark):
    [old] = store.peek(["marks"])
    # Another's swap may follow ours before the reply is read, so the mark is what tells.
    [held] = store.swap([Swap("marks", old, f"{old or ''} {mark}", 3600)])
    return mark in held.split()


def assert_nothing_was_lost(store, holders):
    total = ROUNDS * len(holders)
    assert store.get("t", ["count"]) == [str(total)]
    assert store.tail("log", 0, 1000).records == [(n, str(n)) for n in range(1, total + 1)]
    assert len(store.peek(["marks"])[0].split()) == total
    assert holders == [store.peek([f"claim:{turn}" for turn in range(ROUNDS)])] * len(holders)


@pytest.mark.parametrize("kind", EVERY)
def test_more_threads_than_connections(store):
    assert_nothing_was_lost(store, in_threads(lambda index: compete(store, index), 10))


@pytest.mark.parametrize("kind", DURABLE)
def test_children_use_the_store_that_their_parent_had_opened(store):
    store.count("t")

    def work(index):
        holders = compete(store, index)
        store.close()
        return holders

    assert_nothing_was_lost(store, in_processes(work, 3))


@pytest.mark.parametrize("kind", ENGINES)
def test_several_processes_start_at_once_on_an_empty_database(empty_url):
    store = store_at(empty_url)
    assert_nothing_was_lost(store, in_processes(lambda index: compete(store, index), 6))


@pytest.mark.parametrize("kind", ["postgres", "mariadb"])
def test_a_child_that_ends_leaves_its_parent_connected(empty_url):
    connections = []

    def watch(engine):
        event.listen(engine, "connect", lambda *_: connections.append("new"))

    app = new_app(result_backend=f"db+{empty_url}", database_engine_callback=watch)
    stores = [open_store(app)]
    stores[0].commit(Change(put={"t": {"a": "1"}}))
    before = len(connections)

    def let_go(_):
        stores.clear()
        while gc.collect():
            pass

    in_processes(let_go, 1)
    assert (stores[0].count("t"), len(connections)) == (1, before)


@pytest.mark.parametrize("kind", ["redis", "postgres"])
def test_hundreds_of_greenlets(empty_url):
    script = f"""
from gevent import monkey, pool
monkey.patch_all()
from anchorbeat.stores import Swap
from tests.stores.places import store_at

store = store_at({empty_url!r})
store.count("t")
claim = lambda n: store.swap([Swap(str(n // 2), None, str(n), 3600)]) == [str(n)]
print(sum(pool.Pool(200).map(claim, range(200))))
"""
    assert subprocess.check_output([sys.executable, "-c", script], text=True) == "100\n"


@pytest.mark.parametrize("kind", ["postgres"])
def test_claims_made_in_one_microsecond_have_only_their_key_to_collide_on(empty_url):
    store_at(empty_url).count("t")
    schema = inspect(create_engine(empty_url, poolclass=NullPool))
    indexes = schema.get_indexes("anchorbeat_cells")
    assert [(each["column_names"], each["unique"]) for each in indexes] == [(["expires"], False)]
