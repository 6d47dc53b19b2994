"""What drivers/base.py promises, from every kind of store."""

import random
import time
from itertools import product

import pytest

from anchorbeat.store.drivers.base import (
    END_OF_TIME,
    LONGEST_INDEX,
    LONGEST_KEY,
    Change,
    Search,
    Table,
)
from anchorbeat.store.drivers.memory import MemoryStore
from tests.fast import sampled
from tests.store.places import BORROWED, EVERY
from tests.store.rows import T, U, commit, get, listed, plain, write

pytestmark = pytest.mark.parametrize("kind", [*EVERY, *BORROWED])

# Different characters, so that no database can compress the name to make it fit.
LONGEST_NAME = "".join(chr(0x20000 + n * 7919 % 40_000) for n in range(LONGEST_KEY // 4))
NAMES = [
    *["a", "A", "a ", "a  ", " a", "a\0", "a\0b", "\0", "a\n", "a\t", "ab", "b", "a\x7f"],
    *["a%", "a_", "a*", "a?", "[a", "(a", "+", "-", "{a}", "a:b", "a/b", "a\\", "'", '"', ":a"],
    *["%s", "%(key)s", "null", "NULL", "0", "1", "01", "1.0", "1e3", "ss", "ß", "e", "é"],
    *["e\u0301", "\xff", "\u2028", "\ufffd", "\uffff", "😀", "😁", "\U0010ffff", LONGEST_NAME],
]


def test_an_unused_store_is_empty(store):
    assert store.indexes(T) == store.scan_due(T, "i", limit=5) == store.scan(T, limit=5) == []
    assert get(store, "a", "b") == [None, None]
    assert (store.count(T), store.count_due(T, "i", [0, 1, 2])) == (0, [0, 0])
    assert store.count_due(T, "i", []) == store.count_due(T, "i", [1]) == get(store) == []
    assert store.apply([], {}) == ([], {})
    assert store.apply([Change(), Change({T: {}}, {T: {}}, {T: {}})], {}) == ([True, True], {})


def test_the_clock_is_in_microseconds_since_the_epoch(store):
    before, now, after = time.time_ns() // 1000, store.now(), time.time_ns() // 1000
    assert before <= now <= after


def test_rows_are_written_replaced_and_deleted(store, connect):
    write(store, a="1", b="2", empty="")
    write(store, U, a="other")
    write(store, a="3", b=None, never=None)
    store.close()
    for reader in (store, connect()):
        assert get(reader, "b", "a", "empty", "a") == [None, "3", "", "3"]
        assert listed(reader) == [("a", "3"), ("empty", "")]
        assert (reader.count(T), get(reader, "a", table=U)) == (2, ["other"])


def test_a_subclass_of_str_is_its_text(store):
    text = type("SafeString", (str,), {"__str__": lambda self: self})("a")
    assert commit(store, {T: {text: None}}, {T: {text: (text, text, 1)}})
    assert get(store, text) == ["a"]
    assert store.scan_due(T, "a", limit=5) == [(1, "a", "a")]


def test_one_failed_expectation_stops_the_whole_change(store):
    write(store, a="x", empty="")

    def attempt(expected):
        put = {U: {"b": ("y", "i", 1)}, T: {"a": None}}
        return commit(store, {U: {"absent": None}, T: expected}, put, {T: plain({"0": "z"})})

    for wrong in [{"a": "X"}, {"a": "x "}, {"a": None}, {"empty": None}, {"absent": ""}]:
        assert attempt(wrong) is False
    assert (listed(store), listed(store, U)) == ([("a", "x"), ("empty", "")], [])
    assert store.indexes(U) == []

    assert attempt({"a": "x", "empty": "", "absent": None}) is True
    assert (listed(store), listed(store, U)) == ([("0", "z"), ("empty", "")], [("b", "y")])


def test_adding_spares_a_row_and_its_place(store):
    commit(store, put={T: {"a": ("old", "i", 1)}})
    assert commit(store, add={T: {"a": ("new", "j", 2), "b": ("new", "i", 2)}})
    assert store.scan_due(T, "i", limit=5) == [(1, "a", "old"), (2, "b", "new")]
    assert store.indexes(T) == ["i"]


def test_one_question_tells_whether_any_of_several_indexes_has_a_row(store):
    commit(store, put={T: {"a": ("x", "i/a:b", 1), "b": ("x", None, 0)}})
    assert store.has_rows([(U, "j"), (T, "i/a:b")])
    assert not store.has_rows([(U, "i/a:b"), (T, "i")])
    commit(store, put={T: {"a": None}})
    assert not store.has_rows([(T, "i/a:b")])


def test_each_change_of_a_batch_stands_alone_and_sees_the_earlier_ones(store):
    def move(old, new):
        return Change({T: {"a": old}}, {T: plain({"a": new})})

    changes = [move(None, "1"), move(None, "2"), move("1", "3"), move("2", "4")]
    applied = store.apply(changes, {U: ["a"], T: ["a"]})
    assert applied == ([True, False, True, False], {U: [None], T: ["3"]})


def test_an_index_is_in_order_of_instant_and_then_key(store):
    instants = [1 - END_OF_TIME, -2_208_988_800_000_000, -1, 0, 10**9, 2**58, 2**58 + 1]
    rows = sorted((due, f"{name}{due}", name) for due in instants for name in ["b", "a", "é"])
    commit(store, put={T: {key: (body, "i", due) for due, key, body in reversed(rows)}})

    def scan(limit=100, **bounds):
        return store.scan_due(T, "i", limit=limit, **bounds)

    assert (scan(), scan(0), scan(2, reverse=True)) == (rows, [], rows[::-1][:2])
    for at, (due, key, _) in enumerate(rows):
        assert scan(2, after=(due, key)) == rows[at + 1 :][:2]
        assert scan(until=due) == [row for row in rows if row[0] <= due]
        later = [row for row in rows[at + 1 :] if row[0] <= 0]
        assert scan(4, after=(due, key), until=0, reverse=True) == later[::-1][:4]
    edges = [-END_OF_TIME, -1, -1, 1, 2**58 + 1, END_OF_TIME]
    assert store.count_due(T, "i", edges) == [6, 0, 6, 6, 3]


def test_a_row_that_is_due_at_the_end_of_time_is_found_and_counted(store):
    commit(store, put={T: {"never": ("body", "i", END_OF_TIME)}})
    assert store.scan_due(T, "i", limit=1) == [(END_OF_TIME, "never", "body")]
    assert store.count_due(T, "i", [0, END_OF_TIME, END_OF_TIME + 1]) == [0, 1]


def test_a_row_moves_between_indexes_and_empty_ones_go(store):
    for row, names in [(("1", "i", 5), ["i"]), (("1", "", 5), [""]), (("1", None, 5), [])]:
        commit(store, put={T: {"a": row}})
        assert (store.indexes(T), listed(store)) == (names, [("a", "1")])
        assert store.count_due(T, "i", [0, 9]) == [names.count("i")]


def test_random_batches_agree_with_the_memory_store(store):
    model, draw = MemoryStore(), random.Random(1)
    tables, keys = [T, Table("bare", is_ordered=False)], ["", "a", "b"]

    def some(value):
        chosen = draw.sample(tables, draw.choice([0, 1, 1, 2]))
        return {t: {k: value() for k in draw.sample(keys, draw.choice([1, 1, 2]))} for t in chosen}

    def row():
        return draw.choice(["", "x"]), draw.choice([None, "i", "j"]), draw.randrange(-1, 2)

    def change():
        expect = some(lambda: draw.choice([None, "", "x"]))
        return Change(expect, some(lambda: draw.choice([None, row()])), some(row))

    for _ in sampled(range(100)):
        changes, read = [change() for _ in range(draw.randrange(5))], dict.fromkeys(tables, keys)
        assert store.apply(changes, read) == model.apply(changes, read)
        table = draw.choice(tables)
        assert store.scan_due(table, "i", limit=5) == model.scan_due(table, "i", limit=5)
        assert (store.indexes(table), listed(store)) == (model.indexes(table), listed(model))


def test_any_text_stays_itself(store):
    bodies = {name: name[::-1] for name in NAMES}
    indexes = {name: name[: LONGEST_INDEX // 4] for name in NAMES}
    rows = {name: (bodies[name], indexes[name], 7) for name in NAMES}
    assert commit(store, {T: dict.fromkeys(rows)}, {T: rows})
    assert commit(store, {T: bodies})
    assert get(store, *NAMES) == list(bodies.values())
    assert store.indexes(T) == sorted(indexes.values(), key=str.encode)
    for name in NAMES:
        assert store.scan_due(T, indexes[name], limit=5) == [(7, name, bodies[name])]
    commit(store, put={T: dict.fromkeys(NAMES[::2])})
    assert dict(listed(store)).keys() == set(NAMES[1::2])


def test_scans_follow_the_bytes_of_the_keys(store):
    commit(store, put={T: dict.fromkeys(NAMES, ("v", "i", 0))})
    ordered = sorted(NAMES, key=str.encode)

    def scan(limit=100, **bounds):
        return [key for key, _ in store.scan(T, limit=limit, **bounds)]

    assert (scan(), scan(3), scan(0)) == (ordered, ordered[:3], [])
    for name in NAMES:
        assert scan(prefix=name) == [key for key in ordered if key.startswith(name)]
        assert scan(2, after=name) == ordered[ordered.index(name) + 1 :][:2]
        later = ordered[ordered.index(name) + 1 :]
        assert [key for _, key, _ in store.scan_due(T, "i", after=(0, name), limit=2)] == later[:2]
        assert scan(prefix="a", after=name) == [key for key in later if key.startswith("a")]


def test_a_search_follows_every_write(store):
    table, draw, bodies = Table("found", terms=lambda _, body: body), random.Random(1), {}
    # With this many rows, some share a bucket on Redis.
    keys = [*NAMES, *map(str, range(100, 1700))]
    for share in (1, 0.2):
        rows = {k: draw.choice([None, *NAMES[:9], "é%"]) for k in keys if draw.random() < share}
        commit(store, put={table: plain(rows)})
        bodies |= rows
    for needles in ([], ["a"], ["a", " "], ["\0"], ["%"], ["é"], ["_"], ["10"], ["absent"]):
        matches = [k for k, body in bodies.items() if body and all(n in body for n in needles)]
        for prefix, past, reverse in product(["", "15"], [None, "1", "155", "a"], [False, True]):
            found = sorted((key for key in matches if key.startswith(prefix)), reverse=reverse)
            rest = [key for key in found if past is None or (key < past if reverse else key > past)]
            search = Search(needles, prefix, past, reverse, limit=7)
            assert store.search(table, search) == (len(found), rest[:7])


def test_tables_and_indexes_of_like_names_are_apart(store):
    places = [("t", "a:b"), ("t:a", "b"), ("T", "b"), ("t ", "b"), ("t\\", "a:b"), ("t\0", "b")]
    commit(store, put={Table(name): {"k": (name, index, 0)} for name, index in places})
    for name, index in places:
        assert (listed(store, Table(name)), store.indexes(Table(name))) == ([("k", name)], [index])
        assert store.count_due(Table(name), index, [0, 1]) == [1]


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
        assert commit(store, {T: {"k": None}}, {T: {"k": (mark, "i", 0)}})
    write(stores[0], k=None)
    for store, mark in zip(stores[1:], map(repr, scopes[1:]), strict=True):
        assert (listed(store), store.count(T)) == ([("k", mark)], 1)
        assert store.scan_due(T, "i", limit=5) == [(0, "k", mark)]
