"""A whole database as text, and back, without any of the store's code."""

import json
import re
import sqlite3
from contextlib import closing

import redis
from sqlalchemy.engine import make_url

from tests.store.places import database

FILES = {
    "redis": "redis.json",
    "sqlite": "sqlite.sql",
    "postgres": "postgres.sql",
    "mariadb": "mariadb.sql",
}
# Indexes in Redis hold bytes that are not text. In JSON each becomes an escape.
_ANY_BYTES = {"encoding_errors": "surrogateescape"}
# The body of a function is between dollar signs, and has statements of its own.
_STATEMENT = re.compile(r"((?:\$\$.*?\$\$|.)+?);\n", re.DOTALL)


def dump(kind, url, server):
    if kind == "redis":
        with redis.Redis.from_url(url, decode_responses=True, **_ANY_BYTES) as client:
            keys = {key: _read_key(client, key) for key in sorted(client.keys())}
        text = json.dumps(keys, indent=1, ensure_ascii=False) + "\n"
        return text.encode(errors="backslashreplace").decode()
    name = make_url(url).database
    if kind == "sqlite":
        with closing(sqlite3.connect(name)) as connection:
            return "\n".join(connection.iterdump()) + "\n"
    if kind == "postgres":
        text = server.client("pg_dump", "--no-owner", "--no-privileges", "--inserts", name)
    else:
        options = ["--compact", "--hex-blob", "--skip-extended-insert", "--skip-set-charset"]
        text = server.client("mariadb-dump", *options, name)
    # The rest is comments and settings, which tie a dump to one version of the tools.
    noise = ("--", "/*", "\\", "SET ", "SELECT ")
    return "".join(f"{line}\n" for line in text.split("\n") if line and not line.startswith(noise))


def load(kind, url, text):
    if kind == "redis":
        with redis.Redis.from_url(url, **_ANY_BYTES) as client:
            for key, fields in json.loads(text).items():
                _write_key(client, key, **fields)
    else:
        with database(url) as execute:
            for statement in _STATEMENT.findall(text):
                if statement not in ("BEGIN TRANSACTION", "COMMIT"):
                    execute(statement)


def _read_key(client, key):
    match kind := client.type(key):
        case "hash":
            return {"kind": kind, "value": dict(sorted(client.hgetall(key).items()))}
        case "zset":
            return {"kind": kind, "value": dict(client.zrange(key, 0, -1, withscores=True))}
        case "list":
            return {"kind": kind, "value": client.lrange(key, 0, -1)}
    return {"kind": kind, "value": client.get(key), "expires": client.ttl(key) >= 0}


def _write_key(client, key, kind, value, expires=False):
    match kind:
        case "hash":
            client.hset(key, mapping=value)
        case "zset":
            client.zadd(key, value)
        case "list":
            client.rpush(key, *value)
        case "string":
            client.set(key, value, ex=3600 if expires else None)
