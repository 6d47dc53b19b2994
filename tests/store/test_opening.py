"""From settings to a store: what is accepted, what is refused, and what is never printed."""

import subprocess
import sys
import traceback
from urllib.parse import quote

import celery
import pytest
from sqlalchemy.engine import make_url

from anchorbeat.app.stores import django_alias, open_store
from anchorbeat.errors import InvalidSetting, NoStore, StoreUnavailable
from anchorbeat.store.drivers.base import Search, Table
from anchorbeat.store.drivers.redis import scripts
from tests.servers import MariaDB, PostgreSQL, Redis, free_port
from tests.store.places import PASSWORD, database, new_app, point_django_at, store_at
from tests.store.rows import T, commit, get, listed

SEARCHED = Table("searched", terms=lambda key, body: body)
SECRET = quote(PASSWORD, safe="")
REDIS_COMMANDS = (
    "select time eval evalsha set hmget hset hdel hlen hkeys "
    "zadd zrem zcard zrangebylex zrevrangebylex zlexcount"
)


def refusal(kind, call):
    with pytest.raises(kind) as raised:
        call()
    assert "hunter2" not in "".join(traceback.format_exception(raised.value.with_traceback(None)))
    return str(raised.value)


def use_everything(store):
    assert commit(store, {T: {"a": None}}, {T: {"a": ("1", "i", 2), "b": None}})
    assert (get(store, "a"), listed(store), store.indexes(T)) == (["1"], [("a", "1")], ["i"])
    for reverse in (False, True):
        assert store.scan_due(T, "i", limit=1, reverse=reverse) == [(2, "a", "1")]
    assert commit(store, put={SEARCHED: {"a": ("1", None, 0)}})
    assert store.search(SEARCHED, Search(["1"], limit=1)) == (1, ["a"])
    assert (store.count(T), store.count_due(T, "i", [0, 5])) == (1, [1])
    assert store.has_rows([(T, "j"), (T, "i")])
    assert commit(store, put={T: {"a": None}})
    assert not store.has_rows([(T, "j"), (T, "i")])
    assert store.now() and store.hazards() == []


@pytest.mark.parametrize(
    ("url", "location"),
    [
        ("redis://:{}@127.0.0.1:{}/3", "redis://127.0.0.1:{}/3"),
        ("REDIS://user:{}@127.0.0.1:{}", "redis://127.0.0.1:{}/0"),
        ("rediss://:{}@127.0.0.1:{}/3", "rediss://127.0.0.1:{}/3"),
        ("sentinel://:{}@127.0.0.1:{}/3", "sentinel://127.0.0.1:{}/main/3"),
        ("postgres+PG://user:{}@127.0.0.1:{}/shop", "postgresql://127.0.0.1:{}/shop"),
        ("db+postgresql+PG://u@127.0.0.1:{1}/a?password={0}", "postgresql://127.0.0.1:{}/a"),
        ("mysql+MY://user@host:{}@127.0.0.1:{}/shop", "mysql://127.0.0.1:{}/shop"),
        ("mariadb+MY://user:{}@127.0.0.1:{}/shop", "mariadb://127.0.0.1:{}/shop"),
    ],
)
def test_opening_needs_no_server_and_shows_no_password(url, location):
    port = free_port()
    for mark, server in (("PG", PostgreSQL), ("MY", MariaDB)):
        url = url.replace(mark, server.scheme.partition("+")[2])
    options = {"master_name": "main", "sentinel_kwargs": {"password": PASSWORD}}
    store = store_at(url.format(SECRET, port), result_backend_transport_options=options)
    assert store.location == location.format(port)
    assert refusal(StoreUnavailable, store.now).startswith(store.location)


@pytest.mark.parametrize("kind", ["redis", "postgres", "mariadb"])
def test_a_login_that_is_turned_down_shows_no_password(empty_url):
    url = make_url(empty_url).set(username="nobody", password=PASSWORD)
    store = store_at(url.render_as_string(hide_password=False))
    assert refusal(StoreUnavailable, store.now).startswith(store.location)


@pytest.mark.parametrize(
    "backend",
    [None, "disabled", "rpc://", "cache+memory://", f"mongodb://u:{SECRET}@127.0.0.1", "nonsense"],
)
def test_a_backend_that_cannot_keep_state_is_refused_with_the_line_to_add(backend):
    message = refusal(NoStore, lambda: open_store(new_app(result_backend=backend)))
    settings = {}
    exec(message.rpartition("database: ")[2], {}, settings)
    assert open_store(new_app(result_backend=backend, **settings)).location.startswith("redis://")


def test_the_line_to_add_follows_the_settings_namespace():
    app = new_app()
    app.config_from_object({"CELERY_RESULT_BACKEND": "rpc://"}, namespace="CELERY")
    assert " CELERY_ANCHORBEAT_STORE_URL = " in refusal(NoStore, lambda: open_store(app))


@pytest.mark.parametrize(
    ("url", "remedy"),
    [
        ("amqp://user:hunter2@127.0.0.1", "redis://"),
        ("user:hunter2@127.0.0.1:6379", "redis://"),
        ("rpc://", "redis://"),
        ("redis://:hunter2/x@127.0.0.1", "percent-encode"),
        ("redis://:12/hunter2@127.0.0.1", "percent-encode"),
        ("redis://127.0.0.1:12#hunter2@127.0.0.1", "percent-encode"),
        ("redis://127.0.0.1/0?pasword=hunter2", "spelling"),
        ("redis://127.0.0.1/0?ssl_cert_reqs=required", "rediss"),
        ("sentinel://:hunter2@127.0.0.1", "master_name"),
        ("postgresql://user:a@hunter2@127.0.0.1/shop", "percent-encode"),
        ("postgresql://user:a@b/hunter2@127.0.0.1/shop", "percent-encode"),
        ("postgresql://user:hunter2/shop", "percent-encode"),
        ("postgresql+asyncpg://user:hunter2@127.0.0.1/shop", "postgresql+psycopg://"),
        ("mysql+mysqlconnector://user:hunter2@127.0.0.1/shop", "mysql+pymysql://"),
        ("db+oracle://user:hunter2@127.0.0.1/shop", "PostgreSQL"),
        ("sqlite://", "Name a file"),
        ("file://", "needs a folder"),
    ],
)
def test_a_bad_url_is_refused_with_a_remedy(url, remedy):
    assert remedy in refusal(InvalidSetting, lambda: store_at(url))


def test_djangos_database_in_memory_is_refused():
    point_django_at("sqlite:///:memory:")
    assert "memory://" in refusal(InvalidSetting, lambda: store_at("django-db"))


@pytest.mark.parametrize("url", ["django://", "Django://default/", "django-db"])
def test_djangos_database_is_named_by_its_alias(url, tmp_path):
    point_django_at(f"sqlite:///{tmp_path}/state.db")
    assert store_at(url).location == f"sqlite:///{tmp_path}/state.db"
    assert django_alias(new_app(anchorbeat_store_url=url)) == "default"
    assert django_alias(new_app(result_backend=url, anchorbeat_store_url="memory://")) is None


@pytest.mark.parametrize("url", ["django://other", "django://user:hunter2@127.0.0.1/shop"])
def test_an_alias_that_django_lacks_is_refused(url, tmp_path):
    point_django_at(f"sqlite:///{tmp_path}/state.db")
    assert "Write django://default" in refusal(InvalidSetting, lambda: store_at(url))


def test_a_missing_library_is_named_with_its_extra():
    script = """
import sys
sys.modules.update(redis=None, sqlalchemy=None)
from celery import Celery
from anchorbeat.errors import InvalidSetting
from anchorbeat.app.stores import open_store

for backend in ["redis://", "db+sqlite:///state.db", "file:///results"]:
    try:
        open_store(Celery(backend=backend))
    except InvalidSetting as error:
        print(str(error).split()[-1])
"""
    printed = subprocess.check_output([sys.executable, "-c", script], text=True).split()
    assert printed == ["'celery[redis]'", *["'sqlalchemy>=1.4.24'"] * 2]


def test_the_store_url_gets_none_of_the_backends_settings(redis_url, tmp_path, monkeypatch):
    (tmp_path / "other_settings.py").write_text("redis_password = 'for the backend'")
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setenv("CELERY_CONFIG_MODULE", "other_settings")
    use_everything(store_at(redis_url, result_backend="rpc://", redis_password="for the backend"))


def test_the_backends_separate_settings_are_used(guarded_redis):
    tls = {"ssl_cert_reqs": "required", "ssl_ca_certs": str(guarded_redis.folder / "cert.pem")}
    place = {"redis_host": guarded_redis.host, "redis_port": guarded_redis.port, "redis_db": 5}
    app = new_app(result_backend="redis", redis_password=PASSWORD, redis_backend_use_ssl=tls)
    app.conf.update(place, result_backend_transport_options={"global_keyprefix": "site"})
    use_everything(open_store(app))
    with guarded_redis.client(5) as client:
        assert {key.rpartition(b"}")[0] for key in client.scan_iter()} == {b"site_anchorbeat:{shop"}


def test_a_certificate_is_checked_unless_the_url_says_otherwise(guarded_redis):
    url = guarded_redis.url.partition("?")[0]
    assert "CERTIFICATE_VERIFY_FAILED" in refusal(StoreUnavailable, store_at(url).now)
    assert store_at(f"{url}?ssl_cert_reqs=none").count(T) == 0


def test_the_tables_join_the_backends_schema(postgres_url):
    with database(postgres_url) as execute:
        execute("CREATE SCHEMA jobs")
    options = {"database_table_schemas": {"task": "jobs"}}
    options["database_engine_options"] = {"pool_size": 3, "connect_args": {"sslmode": "disable"}}
    use_everything(open_store(new_app(result_backend=f"db+{postgres_url}", **options)))
    with database(postgres_url) as execute:
        assert execute("SELECT count(*) FROM jobs.anchorbeat_counts").scalar() == 1


def test_the_watchdog_does_without_os_dup_which_takes_no_socket_on_windows(
    postgres_url, monkeypatch
):
    monkeypatch.delattr("os.dup")
    use_everything(store_at(postgres_url))


def test_every_script_tells_dragonfly_that_it_names_keys_itself():
    sources = [each.source for each in vars(scripts).values() if isinstance(each, scripts.Script)]
    assert {source.splitlines()[0] for source in sources} == {b"--!df flags=allow-undeclared-keys"}


def test_the_documented_redis_permissions_are_enough():
    rules = ["on", ">pass", "~anchorbeat:*", *(f"+{name}" for name in REDIS_COMMANDS.split())]
    with Redis() as server, server.client() as client:
        client.execute_command("ACL", "SETUSER", "beat", *rules)
        url = server.url_of(1).replace("//", "//beat:pass@")
        use_everything(open_store(new_app(result_backend=url, redis_client_name="shop")))


@pytest.mark.skipif(celery.VERSION < (5, 7), reason="Celery 5.5 has no redis_client_name")
def test_the_client_name_applies_where_it_is_allowed():
    with Redis() as server, server.client() as client:
        store = open_store(new_app(result_backend=server.url, redis_client_name="shop"))
        store.now()
        assert "shop" in [each["name"] for each in client.client_list()]


def test_the_documented_postgresql_permissions_are_enough(postgres_url):
    name = make_url(postgres_url).database
    with database(postgres_url) as execute:
        execute(f"CREATE USER {name}; REVOKE CREATE ON SCHEMA public FROM PUBLIC")
    store = store_at(postgres_url.replace("postgres@", f"{name}@"))
    assert "permission denied" in refusal(StoreUnavailable, lambda: store.count(T))
    store_at(postgres_url).count(T)
    with database(postgres_url) as execute:
        execute(f"GRANT SELECT, INSERT, UPDATE, DELETE ON ALL TABLES IN SCHEMA public TO {name}")
    use_everything(store)


def test_the_documented_mariadb_permissions_are_enough(mariadb_server, mariadb_url):
    store = store_at(mariadb_server.new_user(mariadb_url, "SELECT, INSERT, UPDATE, DELETE"))
    assert "CREATE command denied" in refusal(StoreUnavailable, lambda: store.count(T))
    store_at(mariadb_url).count(T)
    use_everything(store)
