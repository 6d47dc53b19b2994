"""A store on the app's connection, beside others that have connections of their own."""

from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing, contextmanager, suppress
from threading import Barrier

import pytest
from sqlalchemy import create_engine, orm

from anchorbeat.errors import InvalidSetting, StoreUnavailable
from anchorbeat.store.codec import Codec
from anchorbeat.store.drivers.sql.on_sqlalchemy import on_sqlalchemy
from anchorbeat.store.repository import Repository
from tests.store.apps import APPS, DjangoApp
from tests.store.places import DATABASES, database, store_at
from tests.store.rows import T, U, commit, get, listed, plain, write

SERVERS = ["postgres", "mariadb"]
TEXT = Codec(T, lambda _, body: body, lambda body: (body, None, 0))
each_library = pytest.mark.parametrize("library", APPS)


@pytest.fixture
def url(settings):
    return settings["result_backend"].removeprefix("db+")


@pytest.fixture
def beat(store):
    store.count(T)
    return store


@pytest.fixture
def open_app(library, settings):
    """Return an app whose `store` is in the same namespace as beat."""

    def open_app(url, isolation=None):
        app = opened.enter_context(closing(APPS[library](url, isolation)))
        app.store = app.open_store(**settings)
        return app

    with ExitStack() as opened:
        yield open_app


@contextmanager
def rolled_back(app):
    with suppress(ZeroDivisionError), app.transaction():
        yield
        raise ZeroDivisionError


@each_library
@pytest.mark.parametrize("kind", [*DATABASES, "pgbouncer"])
def test_writes_commit_and_roll_back_with_the_app(open_app, url, beat):
    app = open_app(url)
    with rolled_back(app):
        write(app.store, a="1")
        assert (get(app.store, "a"), listed(beat)) == (["1"], [])
    assert listed(beat) == []
    with app.transaction():
        write(app.store, b="2")
        assert not commit(app.store, {T: {"b": None}}, {U: plain({"c": "3"})})
        assert listed(beat) == []
    assert (listed(beat), listed(beat, U)) == ([("b", "2")], [])


@each_library
@pytest.mark.parametrize("kind", [*DATABASES, "pgbouncer"])
def test_with_no_transaction_a_write_commits_at_once(library, open_app, url, beat):
    app = open_app(url, "AUTOCOMMIT" if library == "sqlalchemy" else None)
    write(app.store, a="1")
    assert not commit(app.store, {U: {"b": "wrong"}}, {T: plain({"a": "2"})})
    assert commit(beat, {T: {"a": "1"}}, {T: plain({"a": "3"})})


@each_library
@pytest.mark.parametrize("kind", DATABASES)
def test_making_the_tables_commits_nothing_of_the_apps(open_app, empty_url, settings):
    with database(empty_url) as execute:
        execute("CREATE TABLE orders (id INTEGER)")
    app = open_app(empty_url)
    with rolled_back(app):
        app.execute("INSERT INTO orders VALUES (1)")
        write(app.store, a="1")
        assert app.execute("SELECT id FROM orders") == [(1,)]
    assert (app.execute("SELECT id FROM orders"), listed(app.store)) == ([], [])


@each_library
@pytest.mark.parametrize("kind", DATABASES)
def test_a_statement_that_fails_leaves_the_transaction_usable(kind, open_app, empty_url, settings):
    beat = store_at(empty_url, **settings)
    beat.count(T)
    with database(empty_url) as execute:
        execute(
            "CREATE TRIGGER refuse BEFORE INSERT ON anchorbeat_counts WHEN new.total > 1"
            " BEGIN SELECT RAISE(ABORT, 'few'); END"
            if kind == "sqlite"
            else "ALTER TABLE anchorbeat_counts ADD CONSTRAINT few CHECK (total < 2)"
        )
    app = open_app(empty_url)
    with app.transaction():
        write(app.store, U, before="1")
        with pytest.raises(StoreUnavailable, match="few"):
            write(app.store, a="1", b="2")
        write(app.store, after="1")
    assert (listed(beat, U), listed(beat)) == ([("before", "1")], [("after", "1")])


@pytest.mark.parametrize("library", ["django"])
@pytest.mark.parametrize("isolation", ["READ COMMITTED", "REPEATABLE READ"])
@pytest.mark.parametrize("kind", [*SERVERS, "pgbouncer"])
def test_an_open_transaction_holds_up_no_other_row(open_app, url, beat, isolation, monkeypatch):
    monkeypatch.setattr("anchorbeat.store.drivers.sql.store._FEW_ROWS", 0)
    write(beat, b="1", c="1", g="1")
    write(beat, U, fence="1")
    fence = {U: {"fence": "1"}}
    app = open_app(url, isolation)
    with app.transaction():
        assert app.store.count(T) == 3
        write(beat, x="1")  # The count that the app has seen is now out of date.
        assert commit(app.store, fence | {T: {"e": None}}, {T: plain({"e": "1", "c": None})})
        assert not commit(app.store, {T: {"j": "1"}}, {T: plain({"j": "2"})})
        write(app.store, m="1")
        for key in "adfhiklnz":
            assert commit(beat, {T: {key: None}}, {T: plain({key: "1"})})
        assert commit(beat, fence, {T: plain({"b": "2"})})
        write(beat, g=None)
        assert beat.count(T) == 12
    assert beat.count(T) == len(listed(beat)) == 13


@each_library
@pytest.mark.parametrize(("old", "new"), [("a", "b"), (None, "b"), ("a", None)])
@pytest.mark.parametrize("kind", SERVERS)
def test_a_stale_snapshot_ends_in_the_right_value_or_the_librarys_own_error(
    kind, open_app, url, beat, old, new
):
    write(beat, edited=old, consulted=old)
    app, calls = open_app(url, "REPEATABLE READ"), []

    def append(tx):
        calls.append(tx)
        tx.put(TEXT, "edited", f"{tx.get(TEXT, 'edited')} {tx.get(TEXT, 'consulted')}")

    with app.transaction():
        assert get(app.store, "edited") == [old]
        write(beat, edited=new, consulted=new)
        if kind == "postgres":
            with pytest.raises(app.error, match="could not serialize"):
                Repository(app.store).transact(append)
        else:
            Repository(app.store).transact(append)
        write(app.store, U, after="1")
    assert get(beat, "edited") == [new if kind == "postgres" else f"{new} {new}"]
    assert len(calls) < 8 and listed(beat, U) == [("after", "1")]


@each_library
@pytest.mark.parametrize("kind", ["mariadb"])
def test_a_snapshot_follows_rows_that_were_only_expected_or_written_unchanged(open_app, url, beat):
    write(beat, changed="old", gone="old", same="old")
    app = open_app(url, "REPEATABLE READ")
    with app.transaction():
        listed(app.store)
        write(beat, changed="new", gone=None, same="new")
        for key in ["changed", "gone"]:
            assert not commit(app.store, {T: {key: "old"}})
        write(app.store, same="new")
        assert listed(app.store) == [("changed", "new"), ("same", "new")]


@each_library
@pytest.mark.parametrize("kind", SERVERS)
def test_serializable_transactions_work(open_app, url, beat):
    app = open_app(url, "SERIALIZABLE")
    with app.transaction():
        assert commit(app.store, {T: {"a": None}}, {T: plain({"a": "1"})})
        assert not commit(app.store, {T: {"a": None}})
    assert listed(beat) == [("a", "1")]


@each_library
@pytest.mark.parametrize("kind", ["mariadb"])
def test_the_rest_of_a_transaction_lost_in_a_deadlock_cannot_commit(library, url, beat, settings):
    write(beat, a="", b="")
    both = Barrier(2, timeout=30)

    def edit(keys):
        with closing(APPS[library](url)) as app, suppress(Exception), app.transaction():
            store = app.open_store(**settings)
            write(store, **{keys[0]: keys})
            both.wait()
            with suppress(app.error):
                write(store, **{keys[1]: keys})
            write(store, U, **{keys: "done"})

    with ThreadPoolExecutor(2) as threads:
        list(threads.map(edit, ["ab", "ba"]))
    [(winner, _)] = listed(beat, U)
    assert get(beat, "a", "b") == [winner, winner]


@each_library
@pytest.mark.parametrize("kind", SERVERS)
def test_nothing_is_set_on_the_apps_session(kind, library, open_app, url, beat, monkeypatch):
    monkeypatch.setattr(
        "anchorbeat.store.drivers.sql.procedure.BATCH_BYTES", 0
    )  # Forces a transaction.
    question = {
        "postgres": "SELECT name, setting FROM pg_settings WHERE source = 'session'",
        "mariadb": "SHOW VARIABLES WHERE variable_name RLIKE 'timeout|mode|isolation|commit'",
    }[kind]
    app = open_app(url, "AUTOCOMMIT" if library == "sqlalchemy" else None)
    before = app.execute(question)
    write(app.store, a="0")
    assert app.execute(question) == before
    with app.transaction():
        before = app.execute(question)
        write(app.store, a="1")
        assert app.execute(question) == before


@each_library
@pytest.mark.parametrize("kind", ["sqlite"])
def test_on_sqlite_nobody_writes_between_an_edits_read_and_its_write(open_app, url, beat):
    with database(url) as execute:
        execute("PRAGMA journal_mode = WAL")
    app = open_app(url)
    with app.transaction():
        get(app.store, "a")
        with pytest.raises(Exception, match="locked"), database(f"{url}?timeout=0") as execute:
            execute("DELETE FROM anchorbeat_counts")
        write(app.store, a="1")


@pytest.mark.parametrize("kind", DATABASES)
def test_the_first_read_makes_the_tables(empty_url):
    with closing(DjangoApp(empty_url)) as app:
        get(app.open_store(), "a")
        assert app.execute("SELECT count(due), count(terms) FROM anchorbeat_rows") == [(0, 0)]
        write(app.open_store(), a="1")
        assert listed(store_at("django://default")) == [("a", "1")]


def test_djangos_database_may_be_renamed_even_to_memory(tmp_path, postgres_server):
    real, scratch = postgres_server.new_database(), postgres_server.new_database()
    for url, name in [(real, scratch.rpartition("/")[2]), (f"sqlite:///{tmp_path}/db", ":memory:")]:
        with closing(DjangoApp(url)) as app:
            store = app.open_store()
            write(store, real="1")
            app.close()
            app.connection.settings_dict["NAME"] = name
            with rolled_back(app):
                write(store, test="1")
                assert listed(store) == [("test", "1")]
            assert (listed(store), listed(store_at(url))) == ([], [("real", "1")])
    postgres_server.execute(f"DROP DATABASE {scratch.rpartition('/')[2]}")


def test_a_session_of_another_database_is_refused(tmp_path, postgres_server):
    files = [f"sqlite:///{tmp_path}/{name}" for name in "ab"]
    servers = [postgres_server.new_database() for _ in "ab"]
    for ours, theirs in [files, servers, (files[0], servers[0]), ("memory://", files[0])]:
        with (
            orm.Session(create_engine(theirs)) as session,
            pytest.raises(InvalidSetting, match="not the session's database"),
        ):
            write(on_sqlalchemy(store_at(ours), session), a="1")


def test_an_sqlalchemy_connection_will_do_and_an_engine_will_not(tmp_path):
    beat, engine = (
        store_at(f"sqlite:///{tmp_path}/db"),
        create_engine(f"sqlite:///{tmp_path}/db", future=True),
    )
    with engine.connect() as connection:
        for key, end in [("undone", connection.rollback), ("kept", connection.commit)] * 2:
            write(on_sqlalchemy(beat, connection), **{key: "1"})
            end()
    assert listed(beat) == [("kept", "1")]
    with pytest.raises(TypeError, match="Session or Connection, not 'Engine'"):
        on_sqlalchemy(beat, engine)
