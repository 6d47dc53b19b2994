"""Real servers, started when a test first asks for one."""

import atexit
import compileall
import gc
import itertools
import os
import sqlite3
import sys
from contextlib import suppress

import pytest
from celery import _state
from celery.app import base
from sqlalchemy import event
from sqlalchemy.pool import Pool

from tests import fast
from tests.project import Project
from tests.servers import MariaDB, MissingServer, PgBouncer, PostgreSQL, RabbitMQ, Redis

# Slowest to start first: a test that uses several joins the group of the first.
_HEAVY_SERVERS = ("rabbitmq", "mariadb")
_REDIS_DATABASES = 1024
_redis_databases = itertools.cycle(range(1, _REDIS_DATABASES))


@event.listens_for(Pool, "connect")
def _skip_flushes(connection, _):
    """Like the tests' database servers, SQLite does without what only a power cut needs."""
    if isinstance(connection, sqlite3.Connection):
        with suppress(sqlite3.Error):  # Some tests open a file that is locked, or is no database.
            connection.execute("PRAGMA synchronous = OFF")


def _compile_common_tasks_once():
    """Each app compiles an argument check for each task, and hundreds of apps have these."""
    compile_check, checks = base.head_from_fun, {}
    modules = {"celery.app.builtins", "tests.control.world"}

    def head_from_fun(function, **options):
        if getattr(function, "__module__", None) not in modules:
            return compile_check(function, **options)
        if function.__code__ not in checks:
            checks[function.__code__] = compile_check(function, **options)
        return checks[function.__code__]

    base.head_from_fun = head_from_fun


def pytest_addoption(parser):
    parser.addoption("--fast", action="store_true", help="start no process, and sample the sweeps")


def pytest_configure(config):
    # Where PYTHONDONTWRITEBYTECODE is set, as in many containers, each process would compile it.
    compileall.compile_dir(config.rootpath / "src", quiet=2)
    sys.dont_write_bytecode = False  # And pytest would rewrite every test's assertions each time.
    os.environ["ANCHORBEAT_TEST_QUICK_START"] = "1"  # For start_up/sitecustomize.py.
    gc.set_threshold(200_000, 100)  # Tests make very many objects, and few cycles.
    _compile_common_tasks_once()
    if config.getoption("fast"):
        fast.is_on = True
        config.pluginmanager.register(fast.WithoutProcesses())
        if hasattr(config, "workerinput"):
            config.pluginmanager.register(fast.OnlyOutcomes())


def _heavy_server_of(item):
    """A test uses a server if one of its fixtures or text parameters starts with its name."""
    parameters = item.callspec.params.values() if hasattr(item, "callspec") else ()
    names = [*getattr(item, "fixturenames", ()), *(p for p in parameters if isinstance(p, str))]
    used = (server for server in _HEAVY_SERVERS if any(name.startswith(server) for name in names))
    return next(used, None)


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    """Keep the users of a heavy server on one xdist worker, so that it starts once.

    xdist hands out groups first, and then single tests in order. Those with Celery processes or
    the simulation take seconds each, so they go next. The quick ones then fill the time until the
    last has ended.
    """
    for item in items:
        server = _heavy_server_of(item)
        if server and not item.get_closest_marker("xdist_group"):
            item.add_marker(pytest.mark.xdist_group(server))
    items.sort(key=_is_quick)


def _is_quick(item):
    slow_folders = "end_to_end", "simulation"
    return "project" not in item.fixturenames and item.path.parent.name not in slow_folders


def pytest_collection_finish():
    """Spare the garbage collector a walk over every imported module, again and again."""
    gc.freeze()
    atexit.register(gc.freeze)  # And over all that the tests have left, as the process ends.


def pytest_runtest_teardown():
    """Celery copies each `@app.task` into all later apps, so each test would slow down the next."""
    offers = _state._on_app_finalizers
    offers -= {each for each in offers if each.__qualname__.startswith("Celery.task.")}


@pytest.hookimpl(wrapper=True)
def pytest_runtest_setup():
    """Skip a test whose server is not installed, unless the servers are required."""
    try:
        return (yield)
    except MissingServer as missing:
        if os.environ.get("ANCHORBEAT_REQUIRE_SERVERS") == "1":
            raise
        pytest.skip(str(missing))


# Some tests start a server of their own.
pytest_runtest_call = pytest_runtest_setup


@pytest.fixture(scope="session")
def redis_server():
    with Redis(databases=_REDIS_DATABASES) as server:
        yield server


@pytest.fixture(scope="session")
def postgres_server():
    with PostgreSQL() as server:
        yield server


@pytest.fixture(scope="session")
def pgbouncer_server(postgres_server):
    with PgBouncer(postgres_server) as server:
        yield server


@pytest.fixture(scope="session")
def mariadb_server():
    with MariaDB() as server:
        yield server


@pytest.fixture(scope="session")
def rabbitmq_server(request):
    users = [item for item in request.session.items if _heavy_server_of(item) == "rabbitmq"]
    with RabbitMQ(ready_hosts=len(users)) as server:
        yield server


@pytest.fixture
def redis_url(redis_server):
    database = next(_redis_databases)
    yield redis_server.url_of(database)
    with redis_server.client(database) as client:
        client.flushdb()


@pytest.fixture
def postgres_url(postgres_server):
    return postgres_server.new_database()


@pytest.fixture
def pgbouncer_url(pgbouncer_server, postgres_url):
    return pgbouncer_server.through(postgres_url)


@pytest.fixture
def mariadb_url(mariadb_server):
    return mariadb_server.new_database()


@pytest.fixture
def rabbitmq_url(rabbitmq_server):
    return rabbitmq_server.new_virtual_host()


@pytest.fixture
def project(tmp_path):
    project = Project(tmp_path)
    yield project
    project.close()
