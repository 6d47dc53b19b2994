"""What else happens in the same server: Celery's own clean-up, and edits by hand."""

import pytest

from anchorbeat.errors import StoreUnavailable
from anchorbeat.integration.stores import open_store
from anchorbeat.stores import Change, Swap
from tests.servers import wait_until
from tests.stores.places import DURABLE, ENGINES, REDIS, database, migrate, new_app, store_at


@pytest.mark.parametrize("kind", DURABLE)
def test_state_outlives_results_and_their_clean_up(kind, settings):
    app = new_app(**settings, result_expires=1 if kind in REDIS else 0.001)
    if kind.startswith("django"):
        migrate()
    store = open_store(app)
    store.commit(Change(put={"t": {"a": "1"}}, append={"log": ["x"]}))
    store.swap([Swap("claim", None, "token", 3600)])
    task_id = settings["anchorbeat_namespace"]
    app.backend.mark_as_done(task_id, 42)
    assert app.backend.get_state(task_id) == "SUCCESS"

    def result_has_gone():
        app.tasks["celery.backend_cleanup"]()
        return app.backend.get_state(task_id) == "PENDING"

    wait_until(result_has_gone)
    assert list(store.rows("t")) == [("a", "1")]
    assert (store.tail("log", 0, 5), store.peek(["claim"])) == ((1, [(1, "x")]), ["token"])


@pytest.fixture
def redis_client(redis_server, redis_url):
    with redis_server.client(redis_url.rpartition("/")[2]) as client:
        yield client


@pytest.mark.parametrize("kind", ENGINES)
def test_a_row_that_is_not_text_can_be_read_and_replaced(kind, empty_url, request):
    store = store_at(empty_url)
    store.commit(Change(put={"t": {"a": "1", "b": "22"}}))
    if kind == "redis":
        request.getfixturevalue("redis_client").hset("anchorbeat:{shop}:rows:t", "a", b'\xff"')
    else:
        garbage = r"'\xff22'" if kind == "postgres" else "X'ff22'"
        with database(empty_url) as execute:
            execute(f"UPDATE anchorbeat_rows SET value = {garbage} WHERE length(value) = 1")
    assert list(store.rows("t")) == [("a", '\ufffd"'), ("b", "22")]
    assert store.commit(Change({"t": {"a": '\ufffd"'}}, {"t": {"a": "mended"}}))


def test_rows_that_are_edited_by_hand_in_redis_are_listed_as_they_are(redis_url, redis_client):
    store = store_at(redis_url)
    store.commit(Change(put={"t": {"a": "1", "b": "2", "c": "3"}}))
    redis_client.hdel("anchorbeat:{shop}:rows:t", "a")
    assert store.scan("t", limit=2) == [("b", "2"), ("c", "3")]
    redis_client.delete("anchorbeat:{shop}:index:t")
    assert store.scan("t", limit=2) == [("b", "2"), ("c", "3")]


def test_a_redis_key_of_the_wrong_type_stops_a_commit_before_any_write(redis_url, redis_client):
    store = store_at(redis_url)
    redis_client.set("anchorbeat:{shop}:log:log", "oops")
    with pytest.raises(StoreUnavailable, match="WRONGTYPE"):
        store.commit(Change(put={"t": {"a": "1"}}, append={"log": ["x"]}))
    assert store.count("t") == 0
