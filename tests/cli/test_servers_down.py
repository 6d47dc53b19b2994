import socket

import pytest

from anchorbeat import every
from tests.control.world import new_app
from tests.servers import PostgreSQL

NEED_THE_STORE = [
    "list",
    "show a",
    "next",
    "history",
    "status",
    "add b shop.ping --every 1h",
    "remove a",
    "pause a",
    "resume a",
    "run a",
    "backfill a --from 2020-01-01",
    "export",
    "tick",
]


@pytest.fixture
def refusing():
    """An address that is ours, and where nothing listens."""
    with socket.socket() as held:
        held.bind(("127.0.0.1", 0))
        yield f"app:hunter2@127.0.0.1:{held.getsockname()[1]}"


def app_with(**settings):
    return new_app(beat_schedule={"a": {"task": "shop.ping", "schedule": every(60)}}, **settings)


@pytest.mark.parametrize("scheme", ["redis", PostgreSQL.scheme])
def test_the_store_is_down(invoke, refusing, scheme):
    app = app_with(anchorbeat_store_url=f"{scheme}://{refusing}/0", broker_url="memory://")
    for arguments in NEED_THE_STORE:
        printed = invoke(app, *arguments.split(), code=69).stderr
        assert "Error: Cannot use the store" in printed
        assert "hunter2" not in printed
    invoke(app, "check")
    invoke(app, "next", "@daily")


@pytest.mark.parametrize("scheme", ["redis", "amqp"])
def test_the_broker_is_down(invoke, refusing, tmp_path, scheme):
    store = f"sqlite:///{tmp_path}/s.db"
    app = app_with(anchorbeat_store_url=store, broker_url=f"{scheme}://{refusing}/0")
    for arguments in ("run a", "backfill a --from 2020-01-01 --until 2020-01-01T00:00", "tick"):
        printed = invoke(app, *arguments.split(), code=69).stderr
        assert "Error: Cannot use the broker" in printed
        assert "hunter2" not in printed


def test_with_nowhere_to_keep_state(invoke):
    app = app_with(anchorbeat_store_url=None, result_backend="rpc://")
    for arguments in ("status", "tick", "check"):
        assert "anchorbeat_store_url =" in invoke(app, arguments, code=1).output


def test_with_a_zone_that_does_not_exist(invoke):
    app = app_with(timezone="Mars/Base")
    for arguments in ("list", "next 1h", "check", "tick"):
        assert "Mars/Base" in invoke(app, *arguments.split(), code=1).output


@pytest.mark.parametrize("url", ["redis://:hunter2/x@{}/0", "nothing://app:hunter2@{}"])
def test_with_a_broker_url_that_cannot_be_read(invoke, refusing, tmp_path, url):
    store, broker = f"sqlite:///{tmp_path}/s.db", url.format(refusing.partition("@")[2])
    app = app_with(anchorbeat_store_url=store, broker_url=broker)
    for arguments in ("run a", "tick"):
        printed = invoke(app, *arguments.split(), code=1).output
        assert "broker_url cannot be read" in printed
        assert "hunter2" not in printed


def test_a_queue_that_is_not_text_is_not_taken_for_an_outage(invoke, redis_url, tmp_path):
    app = app_with(anchorbeat_store_url=f"sqlite:///{tmp_path}/s.db", broker_url=redis_url)
    app.conf.beat_schedule["a"]["options"] = {"queue": 5}
    assert "Cannot use the broker" not in invoke(app, "run", "a", code=1).output
