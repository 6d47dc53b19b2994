from contextlib import ExitStack, closing
from functools import cache
from uuid import uuid4

import pytest

from anchorbeat.app.stores import open_store
from tests.servers import Redis, RedisCluster, SentinelSet
from tests.store.apps import APPS
from tests.store.places import PASSWORD, as_backend, new_app, point_django_at


@pytest.fixture(scope="session")
def guarded_redis():
    with Redis(password=PASSWORD, tls=True) as server:
        yield server


@pytest.fixture(scope="session")
def sentinels():
    with SentinelSet(password=PASSWORD) as servers:
        yield servers


@pytest.fixture(scope="session")
def cluster():
    with RedisCluster(password=PASSWORD) as servers:
        yield servers


@pytest.fixture(scope="session")
def shared_database():
    """Making a database is slow, so tests share one on each server, in namespaces of their own."""
    return cache(lambda server: server.new_database())


@pytest.fixture
def server(kind, request):
    return request.getfixturevalue(f"{kind}_server")


@pytest.fixture
def empty_url(kind, request, tmp_path):
    """The URL of a database that nothing has used."""
    if kind == "sqlite":
        return f"sqlite:///{tmp_path}/state.db"
    return request.getfixturevalue(f"{kind}_url")


@pytest.fixture
def settings(kind, request, tmp_path, shared_database):
    """Settings whose result backend is of the test's `kind`."""
    need, own = request.getfixturevalue, {"anchorbeat_namespace": uuid4().hex}
    match kind.removeprefix("django-").partition(":")[0]:
        case "memory":
            return own | {"anchorbeat_store_url": "memory://"}
        case "file":
            return own | {"result_backend": f"file://{tmp_path}"}
        case "redis-sentinel":
            options = {"result_backend_transport_options": need("sentinels").transport_options}
            return own | options | {"result_backend": need("sentinels").url}
        case "redis-cluster":
            return own | {"anchorbeat_store_url": need("cluster").masters[0].url}
        case "pgbouncer":
            url = need("pgbouncer_server").through(shared_database(need("postgres_server")))
        case "redis-tls":
            url = need("guarded_redis").url
        case "redis-socket":
            url = f"redis+socket://{need('redis_server').socket_path}"
        case "redis":
            url = need("redis_url")
        case "sqlite":
            url = f"sqlite:///{tmp_path}/state.db"
        case database:
            url = shared_database(need(f"{database}_server"))
    if kind.startswith("django-"):
        point_django_at(url)
        return own | {"result_backend": "django-db"}
    return own | {"result_backend": as_backend(url)}


@pytest.fixture
def connect(kind, settings):
    """Open one more store with the test's settings, as another process would.

    Those on an app's connection all share it, and any transaction that it has open.
    """
    with ExitStack() as opened:
        if ":" not in kind:
            yield lambda **more: opened.enter_context(
                closing(open_store(new_app(**settings | more)))
            )
            return
        _, library, use = kind.split(":")
        options = {"server_side_binding": True} if use == "server-side-binding" else {}
        url = settings["result_backend"].removeprefix("db+")
        app = opened.enter_context(closing(APPS[library](url, options=options)))
        if use != "autocommit":
            opened.enter_context(app.transaction())
        yield lambda **more: app.open_store(**settings | more)


@pytest.fixture
def store(connect):
    return connect()
