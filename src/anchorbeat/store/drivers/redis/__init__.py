"""The store on Redis: direct, over TLS, on a Unix socket, behind Sentinel or in a cluster."""

from anchorbeat.store.drivers.redis.server import Server
from anchorbeat.store.drivers.redis.store import RedisStore

__all__ = ["RedisStore", "Server"]
