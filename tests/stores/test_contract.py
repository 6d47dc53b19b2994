"""What stores/base.py promises, from every kind of store."""

import time

import pytest

from anchorbeat.stores import Change, Swap
from anchorbeat.stores.base import LONGEST_KEY, LONGEST_TABLE
from tests.servers import wait_until
from tests.stores.places import EVERY

pytestmark = pytest.mark.parametrize("kind", EVERY)

HOUR = 3600
# Different characters, so that no database can compress the name to make it fit.
LONGEST_NAME = "".join(chr(0x20000 + n * 7919 % 40_000) for n in range(LONGEST_KEY // 4))
NAMES = [
    *["a", "A", "a ", "a  ", " a", "a\0", "a\0b", "\0", "a\n", "a\t", "ab", "b", "a\x7f"],
    *["a%", "a_", "a*", "a?", "[a", "(a", "+", "-", "{a}", "a:b", "a/b", "a\\", "'", '"', ":a"],
    *["%s", "%(key)s", "null", "NULL", "0", "1", "01", "1.0", "1e3", "ss", "ß", "e", "é"],
    *["e\u0301", "\xff", "\u2028", "\ufffd", "\uffff", "😀", "😁", "\U0010ffff", LONGEST_NAME],
]


def test_an_unused_store_is_empty(store):
    assert store.get("t", ["a", "b"]) == [None, None]
    assert store.scan("t", limit=5) == []
    assert store.count("t") == 0
    assert store.tail("log", 0, 5) == (0, [])
    assert store.peek(["a"]) == [None]
    assert store.get("t", []) == store.peek([]) == store.swap([]) == []
    assert store.commit(Change({"t": {}}, {"t": {}}, {"t": {}}, {"log": []}, {"log": 3}))
    assert store.tail("log", 0, 5) == (0, [])


def test_the_clock_is_in_microseconds_since_the_epoch(store):
    before, now, after = time.time_ns() // 1000, store.now(), time.time_ns() // 1000
    assert before <= now <= after


def test_rows_are_written_replaced_and_deleted(store, connect):
    assert store.commit(Change(put={"t": {"a": "1", "b": "2", "empty": ""}, "u": {"a": "other"}}))
    assert store.commit(Change(put={"t": {"a": "3", "b": None, "never": None}}))
    store.close()
    for reader in (store, connect()):
        assert reader.get("t", ["b", "a", "empty", "a"]) == [None, "3", "", "3"]
        assert list(reader.rows("t")) == [("a", "3"), ("empty", "")]
        assert (reader.count("t"), reader.get("u", ["a"])) == (2, ["other"])


def test_one_failed_expectation_stops_the_whole_change(store):
    store.commit(Change(put={"t": {"a": "x", "empty": ""}}, append={"log": ["first"]}))

    def commit(expected):
        expect = {"u": {"absent": None}, "t": expected}
        return store.commit(
            Change(expect, {"u": {"b": "y"}}, {"t": {"a": "x"}}, {"log": ["second"]}, {"log": 1})
        )

    for wrong in [{"a": "X"}, {"a": "x "}, {"a": None}, {"empty": None}, {"absent": ""}]:
        assert commit(wrong) is False
    assert (store.count("u"), store.count("t")) == (0, 2)
    assert store.tail("log", 0, 5) == (1, [(1, "first")])

    assert commit({"a": "x", "empty": "", "absent": None}) is True
    assert (store.count("u"), store.count("t")) == (1, 1)
    assert store.tail("log", 0, 5) == (2, [(2, "second")])


def test_retiring_spares_a_row_that_has_changed(store):
    store.commit(Change(put={"t": {"same": "1", "changed": "2"}}))
    assert store.commit(Change(retire={"t": {"same": "1", "changed": "1", "absent": "1"}}))
    assert list(store.rows("t")) == [("changed", "2")]


def test_any_text_stays_itself(store):
    rows = {name: name[::-1] for name in NAMES}
    assert store.commit(Change({"t": dict.fromkeys(rows)}, {"t": rows}, append={"log": NAMES}))
    assert store.commit(Change(expect={"t": rows}))
    assert store.get("t", NAMES) == list(rows.values())
    assert [text for _, text in store.tail("log", 0, 100).records] == NAMES
    assert store.swap([Swap(name, None, name, HOUR) for name in NAMES]) == NAMES
    assert store.swap([Swap(name, name, rows[name], HOUR) for name in NAMES]) == [*rows.values()]
    assert store.peek(NAMES) == list(rows.values())
    store.commit(Change(put={"t": dict.fromkeys(NAMES[::2])}))
    assert dict(store.rows("t")).keys() == set(NAMES[1::2])


def test_scans_follow_the_bytes_of_the_keys(store):
    store.commit(Change(put={"t": dict.fromkeys(NAMES, "v")}))
    ordered = sorted(NAMES, key=str.encode)

    def scan(limit=100, **bounds):
        return [key for key, _ in store.scan("t", limit=limit, **bounds)]

    assert (scan(), scan(3), scan(0)) == (ordered, ordered[:3], [])
    for name in NAMES:
        assert scan(prefix=name) == [key for key in ordered if key.startswith(name)]
        assert scan(2, after=name) == ordered[ordered.index(name) + 1 :][:2]
        later = ordered[ordered.index(name) + 1 :]
        assert scan(prefix="a", after=name) == [key for key in later if key.startswith("a")]


def test_tables_logs_and_cells_of_like_names_are_apart(store):
    names = ["t", "T", "t ", "t:a", "t\0", LONGEST_NAME[: LONGEST_TABLE // 4]]
    put = {name: {LONGEST_NAME: name} for name in names}
    store.commit(Change(put=put, append={name: [name] for name in names}))
    for name in names:
        assert list(store.rows(name)) == [(LONGEST_NAME, name)]
        assert store.tail(name, 0, 5) == (1, [(1, name)])
    assert set(store.peek(names)) == {None}


def test_a_log_never_reuses_a_number(store):
    store.commit(Change(append={"log": ["a", "b", "b", "d"]}, keep={"log": 10}))
    assert store.tail("log", 1, 2) == (4, [(2, "b"), (3, "b")])
    assert store.tail("log", 0, 0) == store.tail("log", 4, 5) == store.tail("log", 9, 5) == (4, [])
    store.commit(Change(append={"log": ["e"]}, keep={"log": 2}))
    assert store.tail("log", 0, 1) == (5, [(4, "d")])
    store.commit(Change(keep={"log": 0}))
    assert store.tail("log", 0, 5) == (5, [])
    store.commit(Change(append={"log": ["f"]}))
    assert store.tail("log", 0, 5) == (6, [(6, "f")])


def test_a_swap_needs_the_old_value(store):
    def swap(old, new):
        return store.swap([Swap("cell", old, new, HOUR)])[0]

    assert [swap("", "a"), swap(None, "a"), swap(None, "a"), swap(None, "b")] == [None, *"aaa"]
    assert [swap("A", "b"), swap("a ", "b"), swap("a", ""), swap(None, "c")] == ["a", "a", "", ""]
    mixed = [Swap("z", None, "1", HOUR), Swap("cell", "", "2", HOUR), Swap("y", "x", "3", HOUR)]
    assert store.swap(mixed) == store.peek(["z", "cell", "y"]) == ["1", "2", None]


def test_cells_expire_and_a_sweep_spares_the_rest(store):
    store.swap([Swap(key, None, "old", HOUR) for key in ("kept", "shortened")])
    # A swap that loses must leave the expiry alone.
    store.swap([Swap("kept", None, "lost", 0.01)])
    store.swap([Swap("shortened", "old", "old", 0.01)])
    store.swap([Swap(key, None, "old", 0.01) for key in ("taken", "replaced", "swept")])
    wait_until(lambda: set(store.peek(["shortened", "taken", "replaced", "swept"])) == {None})
    assert store.swap([Swap("taken", None, "new", 3650 * 24 * HOUR)]) == ["new"]
    assert store.swap([Swap("replaced", "old", "new", HOUR)]) == [None]
    store.sweep()
    assert store.peek(["kept", "taken", "swept"]) == ["old", "new", None]


def test_namespaces_and_key_prefixes_share_nothing(connect, settings):
    name = settings["anchorbeat_namespace"]
    options = settings.get("result_backend_transport_options", {})
    scopes = [("", ""), ("a", ""), ("A", ""), ("a:b_", ""), ("a", "b"), ("a", "B"), ("a}:", "")]
    stores = [
        connect(
            anchorbeat_namespace=name + ending,
            result_backend_transport_options=options | {"global_keyprefix": prefix},
        )
        for ending, prefix in scopes
    ]
    for store, mark in zip(stores, map(repr, scopes), strict=True):
        assert store.commit(Change({"t": {"k": None}}, {"t": {"k": mark}}, append={"log": [mark]}))
        assert store.swap([Swap("cell", None, mark, HOUR)]) == [mark]
    stores[0].commit(Change(put={"t": {"k": None}}, keep={"log": 0}))
    for store, mark in zip(stores[1:], map(repr, scopes[1:]), strict=True):
        assert (list(store.rows("t")), store.count("t")) == ([("k", mark)], 1)
        assert (store.tail("log", 0, 5), store.peek(["cell"])) == ((1, [(1, mark)]), [mark])
