"""The store on Redis: direct, over TLS, on a Unix socket or behind Sentinel."""

from anchorbeat.stores.redis.server import Server
from anchorbeat.stores.redis.store import RedisStore

__all__ = ["RedisStore", "Server"]
