"""Many threads and processes on one store."""

import gc
import multiprocessing
import random
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from itertools import count

import pytest
from sqlalchemy import event

from anchorbeat.app.stores import open_store
from anchorbeat.store.drivers.base import Change, Table
from anchorbeat.store.drivers.sql import database
from tests.project import wait_for
from tests.store.places import DURABLE, ENGINES, EVERY, before_statements, new_app, store_at
from tests.store.rows import T, U, commit, get, plain, write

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
    """Count up in a row, and try for claims. Return the claims' holders."""
    holders = []
    for turn in range(ROUNDS):
        while not count_up(store):
            pass
        # Each side is taken only while the other is absent, so just one may ever exist.
        sides = [f"left:{turn}", f"right:{turn}"]
        claim = Change({T: dict.fromkeys(sides)}, {T: plain({sides[index % 2]: str(index)})})
        holders += filter(None, store.apply([claim], {T: sides}).bodies[T])
    return holders


def count_up(store):
    [old] = get(store, "count")
    return commit(store, {T: {"count": old}}, {T: plain({"count": str(int(old or 0) + 1)})})


def assert_nothing_was_lost(store, holders):
    assert get(store, "count") == [str(ROUNDS * len(holders))]
    assert holders == [holders[0]] * len(holders)
    assert (len(holders[0]), store.count(T)) == (ROUNDS, ROUNDS + 1)


@pytest.mark.parametrize("kind", EVERY)
def test_more_threads_than_connections(connect, monkeypatch):
    # On a busy machine, merely opening the connections can outlast the usual wait for one.
    for module in ("sql.database", "redis.server"):
        monkeypatch.setattr(f"anchorbeat.store.drivers.{module}.TIMEOUT", 60)
    store = connect()
    assert_nothing_was_lost(store, in_threads(lambda index: compete(store, index), 10))


@pytest.mark.parametrize("kind", DURABLE)
def test_children_use_the_store_that_their_parent_had_opened(store):
    store.count(T)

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
    write(stores[0], a="1")
    before = len(connections)

    def let_go(_):
        stores.clear()
        while gc.collect():
            pass

    in_processes(let_go, 1)
    assert (stores[0].count(T), len(connections)) == (1, before)


@pytest.mark.parametrize("kind", ["redis", "postgres"])
def test_hundreds_of_greenlets(empty_url):
    script = f"""
from gevent import monkey, pool
monkey.patch_all()
from anchorbeat.store.drivers.redis import server
from anchorbeat.store.drivers.sql import database
from tests.project import wait_for
from tests.store.places import store_at
from tests.store.rows import T, commit, plain

server.TIMEOUT = database.TIMEOUT = 60
store = store_at({empty_url!r})
store.count(T)
claim = lambda n: commit(store, {{T: {{str(n // 2): None}}}}, {{T: plain({{str(n // 2): ""}})}})
print(sum(pool.Pool(200).map(claim, range(200))))
"""
    assert subprocess.check_output([sys.executable, "-c", script], text=True) == "100\n"


@pytest.mark.parametrize("kind", ["postgres", "mariadb"])
def test_a_leader_workers_and_a_settler_do_not_deadlock(empty_url, monkeypatch):
    runs, state, latest = Table("runs", is_counted=True), Table("state"), Table("latest")
    fence, size, errors, over = {Table("schedules"): {"lease": "me"}}, 1200, [], []

    store = store_at(empty_url)
    commit(store, put={Table("schedules"): plain({"lease": "me"})})
    # The store asks this of every error, before it repeats the work unnoticed.
    monkeypatch.setattr(store.database.dialect, "is_deadlock", errors.append)
    keys = [str(n) for n in range(size)]

    def lead(_):
        for wave in range(6):
            pending = dict.fromkeys(keys, ("pending", "open", wave))
            assert commit(store, fence, {state: plain(dict.fromkeys(keys, "s"))}, {runs: pending})

    def finish(draw):
        changes, chosen = [], draw.sample(keys, draw.randint(1, 50))
        for key, body in zip(chosen, get(store, *chosen, table=runs), strict=True):
            expect = {runs: {key: body}} | ({} if body else {state: {key: "s"}})
            put = {runs: {key: ("done", "done", 0)}, latest: plain({key[-1]: key})}
            changes.append(Change(expect, put))
        store.apply(changes, {state: chosen})

    def settle(_):
        done = {key: body for _, key, body in store.scan_due(runs, "done", limit=300)}
        commit(store, fence | {runs: done}, {runs: dict.fromkeys(done), U: plain(done)})

    def play(index):
        draw = random.Random(index)
        try:
            while not over:
                [lead, settle, finish, finish, finish, finish][index](draw)
                if index == 0:
                    break
        finally:
            over.append(index)

    in_threads(play, 6)
    assert errors == []
    assert commit(store, add={runs: plain(dict.fromkeys(keys, "last"))})
    assert store.count(runs) == size
    assert store.count(U) > 0


@pytest.mark.parametrize("kind", ["postgres", "mariadb"])
def test_an_open_transaction_holds_up_only_its_own_rows(empty_url, monkeypatch):
    other, during = store_at(empty_url), []
    write(other, fence="1", a="1", z="1")

    def meanwhile(statement, _):
        if statement == "COMMIT":
            monkeypatch.undo()
            put = {U: plain({"0": "x", "x": "x"})}
            during.append(commit(other, {T: {"fence": "1"}}, put) and other.count(U))
            during.append(commit(other, put={U: {"0": None}}))

    store = store_at(empty_url)
    before_statements(monkeypatch, meanwhile)
    rows = plain(dict.fromkeys(map(str, range(1, 5002)), "x"))
    assert commit(store, {T: {"fence": "1"}}, {U: rows})
    assert (during, other.count(U)) == ([2, True], 5002)


def interrupt(store):
    raise KeyboardInterrupt


def use_the_store(store):
    store.count(T)


@pytest.mark.parametrize("handler", [interrupt, use_the_store])
def test_a_signal_at_any_moment_of_a_call_blocks_no_later_one(tmp_path, handler):
    """Python runs a signal's handler when a function starts, or when one in C has returned."""

    def signal_at(moment):
        store, moments = store_at(f"sqlite:///{tmp_path}/state.db"), count()
        store.count(T)

        def profile(frame, event, _):
            if event in ("call", "c_return") and next(moments) == moment:
                handler(store)

        with suppress(KeyboardInterrupt):
            sys.setprofile(profile)  # Python unsets it if it raises.
            store.count(T)
            sys.setprofile(None)
        assert store.count(T) == 0
        store.close()
        assert not database._sqlite_work  # The next fork would wait for it.
        return next(moments) > moment

    def signal_at_each():
        tried.append(next(moment for moment in count() if not signal_at(moment)))

    def call_afterwards():
        """A reentrant lock that the other thread has left held would block only this one."""
        thread = threading.Thread(target=signal_at_each, daemon=True)
        thread.start()
        thread.join()
        counted.append(store_at(f"sqlite:///{tmp_path}/state.db").count(T))

    tried, counted, thread = [], [], threading.Thread(target=call_afterwards, daemon=True)
    thread.start()
    thread.join(30)
    assert counted == [0] and tried[0] > 10


def test_callers_that_wait_for_a_connection_are_served_in_order(monkeypatch):
    """Otherwise, among many greenlets, an unlucky one times out although the store is well."""
    monkeypatch.setattr(database, "TIMEOUT", 30)
    pool, served = database._Pool(None), []
    taken = [pool.take() for _ in range(database.MOST_CONNECTIONS)]

    def call(number):
        session = pool.take()
        served.append(number)
        pool.give_back(session)

    with ThreadPoolExecutor(10) as threads:
        for number in range(10):
            threads.submit(call, number)
            wait_for(lambda number=number: len(pool._waiting) > number)
        pool.give_back(taken[0])
    assert served == list(range(10))


def test_a_caller_gives_up_if_no_connection_comes_back(monkeypatch):
    monkeypatch.setattr(database, "TIMEOUT", 0.01)
    pool = database._Pool(None)
    pool.idle.clear()
    with pytest.raises(TimeoutError, match="connections are waiting"):
        pool.take()
    assert not pool._waiting


PATCHED_LATE = """
import os
from anchorbeat.store.drivers.sql import database
import eventlet

eventlet.monkey_patch()
if not os.fork():
    os._exit(0)

def work():
    with database._no_fork():
        pass

with eventlet.Timeout(20):
    eventlet.spawn(work).wait()
"""


def test_sqlite_can_be_used_after_a_fork_if_eventlet_patches_after_our_import():
    subprocess.run([sys.executable, "-W", "ignore", "-c", PATCHED_LATE], check=True)
