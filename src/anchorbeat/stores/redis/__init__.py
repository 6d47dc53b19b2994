"""The store on Redis: direct, over TLS, on a Unix socket, behind Sentinel or in a cluster."""

from anchorbeat.stores.redis.server import Server
from anchorbeat.stores.redis.store import RedisStore

__all__ = ["RedisStore", "Server"]
