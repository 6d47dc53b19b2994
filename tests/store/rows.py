"""Short ways to write and read rows."""

from anchorbeat.store.drivers.base import Change, Table

T = Table("t", is_counted=True)
U = Table("u", is_counted=True)


def plain(bodies):
    """Make rows that are in no index."""
    return {key: None if body is None else (body, None, 0) for key, body in bodies.items()}


def commit(store, expect=None, put=None, add=None):
    return store.apply([Change(expect or {}, put or {}, add or {})], {}).committed[0]


def write(store, table=T, /, **bodies):
    assert commit(store, put={table: plain(bodies)})


def get(store, *keys, table=T):
    return store.apply([], {table: keys}).bodies[table]


def listed(store, table=T):
    return store.scan(table, limit=100_000)
