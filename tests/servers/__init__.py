"""Real servers on loopback, for tests and benchmarks. Use each in a `with` block."""

from tests.servers.databases import MariaDB, PostgreSQL
from tests.servers.pgbouncer import PgBouncer
from tests.servers.process import MissingServer, free_port, wait_until
from tests.servers.proxy import Proxy
from tests.servers.rabbitmq import RabbitMQ
from tests.servers.redis import Redis, SentinelSet
from tests.servers.redis_cluster import RedisCluster

__all__ = [
    "MariaDB",
    "MissingServer",
    "PgBouncer",
    "PostgreSQL",
    "Proxy",
    "RabbitMQ",
    "Redis",
    "RedisCluster",
    "SentinelSet",
    "free_port",
    "wait_until",
]
