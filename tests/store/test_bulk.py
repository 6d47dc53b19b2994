"""Changes in the shape of a checkpoint: a fence, and then many rows that are written unseen."""

from concurrent.futures import ThreadPoolExecutor

import pytest

from anchorbeat.store.drivers.base import Table
from tests.store.places import ENGINES
from tests.store.rows import commit, get, listed, plain, write
from tests.store.test_volume import watched_store

FENCE, PUT, ADDED = Table("fence"), Table("put"), Table("run")
KEYS = sorted([*map(str, range(200)), "", "-", "a,b;%s'\\", "é\0"])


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


@pytest.mark.parametrize("kind", ["postgres"])
def test_one_empty_row_beside_many_is_written(store):
    assert commit(store, put={PUT: {"": ("", "i", 0)}, ADDED: plain(dict.fromkeys(KEYS, ""))})
    assert store.scan_due(PUT, "i", limit=5) == [(0, "", "")]


@pytest.mark.parametrize("kind", ["postgres"])
def test_it_is_one_statement_that_locks_in_the_order_of_other_writers(empty_url):
    store, statements = watched_store(empty_url)
    rows = plain(dict.fromkeys(KEYS, "x"))
    assert commit(store, put={ADDED: rows, PUT: rows})
    assert len(statements) == 1 and "unnest" in statements[0][0]

    def commit_often(expect):
        return [commit(store, expect, {ADDED: rows, PUT: rows}) for _ in range(20)]

    statements.clear()
    with ThreadPoolExecutor() as pool:
        assert all(map(all, pool.map(commit_often, [{}, {ADDED: {"1": "x"}}])))
    # After a deadlock, the statement would have been repeated.
    assert sum("apply_" in statement for statement, _ in statements) == 40
    store.close()
