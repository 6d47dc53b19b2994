"""What else happens in the same server: Celery's own clean-up, and edits by hand."""

import pytest

from anchorbeat.app.stores import open_store
from anchorbeat.errors import StoreUnavailable
from anchorbeat.store.drivers.base import Table
from tests.servers import wait_until
from tests.store.places import DURABLE, ENGINES, REDIS, database, migrate, new_app, store_at
from tests.store.rows import T, U, commit, listed, plain, write


@pytest.mark.parametrize("kind", DURABLE)
def test_state_outlives_results_and_their_clean_up(kind, settings):
    app = new_app(**settings, result_expires=1 if kind in REDIS else 0.001)
    if kind.startswith("django"):
        migrate()
    store = open_store(app)
    write(store, a="1")
    task_id = settings["anchorbeat_namespace"]
    app.backend.mark_as_done(task_id, 42)
    assert app.backend.get_state(task_id) == "SUCCESS"

    def result_has_gone():
        app.tasks["celery.backend_cleanup"]()
        return app.backend.get_state(task_id) == "PENDING"

    wait_until(result_has_gone)
    assert listed(store) == [("a", "1")]


@pytest.fixture
def redis_client(redis_server, redis_url):
    with redis_server.client(redis_url.rpartition("/")[2]) as client:
        yield client


@pytest.mark.parametrize("kind", ENGINES)
def test_a_row_that_is_not_text_can_be_read_and_replaced(kind, empty_url, request):
    store = store_at(empty_url)
    write(store, a="1", b="22")
    if kind == "redis":
        request.getfixturevalue("redis_client").hset("anchorbeat:{shop}:rows:t", "a", b'\xff"')
    else:
        garbage = r"'\xff22'" if kind == "postgres" else "X'ff22'"
        with database(empty_url) as execute:
            execute(f"UPDATE anchorbeat_rows SET value = {garbage} WHERE length(value) = 1")
    assert listed(store) == [("a", '\ufffd"'), ("b", "22")]
    assert commit(store, {T: {"a": '\ufffd"'}}, {T: plain({"a": "mended"})})


def test_rows_that_are_edited_by_hand_in_redis_are_listed_as_they_are(redis_url, redis_client):
    store = store_at(redis_url)
    commit(store, put={T: {"a": ("1", "i", 0), "b": ("2", "i", 0), "c": ("3", None, 0)}})
    redis_client.hdel("anchorbeat:{shop}:rows:t", "a")
    assert store.scan_due(T, "i", limit=1) == [(0, "b", "2")]
    assert store.scan(T, limit=2) == [("b", "2"), ("c", "3")]
    redis_client.delete("anchorbeat:{shop}:index:t")
    assert store.scan(T, limit=2) == [("b", "2"), ("c", "3")]


@pytest.mark.parametrize("key", ["rows:u", "index:u", "due:u:i", "indexes:u"])
def test_a_key_of_the_wrong_type_stops_a_change_before_any_write(redis_url, redis_client, key):
    store = store_at(redis_url)
    redis_client.set(f"anchorbeat:{{shop}}:{key}", "oops")
    with pytest.raises(StoreUnavailable, match="WRONGTYPE"):
        commit(store, put={T: plain({"a": "1"}), U: {"a": ("1", "i", 0)}})
    assert store.count(T) == redis_client.exists("anchorbeat:{shop}:rows:t") == 0


def test_redis_keeps_a_plain_row_as_it_is_and_nothing_of_a_deleted_one(redis_url, redis_client):
    store, bare = store_at(redis_url), Table("bare", is_ordered=False)
    commit(store, put={T: plain({"a": "1"}), bare: {"a": ("1", "i", 0)}})
    assert redis_client.hgetall("anchorbeat:{shop}:rows:t") == {b"a": b"1"}
    assert not redis_client.exists("anchorbeat:{shop}:index:bare")
    commit(store, put={T: {"a": None}, bare: {"a": None}})
    assert redis_client.keys() == [b"anchorbeat:{shop}:probe"]
