"""The connections that beat and workers have Django make for a `django://` store."""

import asyncio
from contextlib import closing

import pytest
from sqlalchemy.engine import make_url

from tests.store.apps import DjangoApp
from tests.store.places import point_django_at, store_at
from tests.store.rows import T, commit, listed, plain, write
from tests.store.test_opening import use_everything


def default_database():
    from django.db import connections

    return connections["default"]


@pytest.mark.parametrize("charset", ["utf8", "latin1"])
def test_an_emoji_survives_a_character_set_that_lacks_it(mariadb_url, charset):
    with closing(DjangoApp(mariadb_url, options={"charset": charset})) as app:
        for store in (store_at("django://"), app.open_store()):
            assert commit(store, {T: {"😀": None}}, {T: plain({"😀": "😀", "😁": "é"})})
            assert commit(store, {T: {"😀": "😀"}}, {T: {"😀": None}})
            assert listed(store) == listed(store_at(mariadb_url)) == [("😁", "é")]


def test_each_connection_asks_the_engine_for_its_password(mariadb_server, mariadb_url):
    url, passwords = mariadb_server.new_user(mariadb_url, "ALL"), []
    point_django_at(url)

    class Rotating(type(default_database())):
        def get_connection_params(self):
            return super().get_connection_params() | {"password": passwords[-1]}

    default_database().__class__ = Rotating
    store, user = store_at("django://"), f"{make_url(url).username}@'{mariadb_server.host}'"
    for password in ("first", "second"):
        mariadb_server.execute(f"ALTER USER {user} IDENTIFIED BY '{password}'")
        passwords.append(password)
        write(store, **{password: "1"})
        store.close()
    assert listed(store) == [("first", "1"), ("second", "1")]


def test_settings_that_only_django_understands(postgres_server, postgres_url):
    point_django_at(postgres_url, server_side_binding=True, pool=True)
    host, port = postgres_server.host, postgres_server.port
    default_database().settings_dict.update(HOST=f"{host},{host}", PORT=f"{port},{port}")
    use_everything(store_at("django://"))


def test_it_connects_from_a_coroutine(tmp_path):
    point_django_at(f"sqlite:///{tmp_path}/state.db")
    store = store_at("django://")

    async def use():
        use_everything(store)
        await asyncio.sleep(0)

    asyncio.run(use())
