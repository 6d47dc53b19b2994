"""A redis-py client for the server that a backend names: one server, Sentinel or a cluster.

It is not the backend's own client, which waits two minutes for a reply and repeats commands. A
leader must notice a silent server within its lease, and a commit must never be sent twice.
"""

import socket
import time
from collections.abc import Sequence
from contextlib import suppress
from functools import partial
from typing import Any

import redis
from redis.backoff import NoBackoff
from redis.cluster import ClusterNode, RedisCluster
from redis.exceptions import AskError, NoScriptError, RedisClusterException
from redis.retry import Retry
from redis.sentinel import MasterNotFoundError, Sentinel, SentinelConnectionPool

from anchorbeat.errors import InvalidSetting
from anchorbeat.store.drivers.base import MOST_CONNECTIONS, TIMEOUT, unavailable
from anchorbeat.store.drivers.redis.scripts import Script

# Options of the backend's pool and retries, which ours replace.
_REPLACED = {"max_connections", "retry_on_timeout", "retry_on_error", "timeout"}
# Firewalls and load balancers forget a quiet connection without telling either end. A probe after
# each idle minute prevents that. On macOS the option has another name.
_KEEPALIVE = {getattr(socket, "TCP_KEEPIDLE", None) or getattr(socket, "TCP_KEEPALIVE", 0): 60}
# The pools for Sentinel and for a cluster raise when they are full, rather than wait.
_UNLIMITED = 2**31


class Server:
    def __init__(
        self, given: dict[str, Any], sentinel_options: dict[str, Any] | None, key: bytes
    ) -> None:
        """`given` is for redis-py's pool. Behind Sentinel, its "hosts" are the sentinels.

        In a cluster, every command goes to the node that has `key`.
        """
        params = {name: value for name, value in given.items() if name not in _REPLACED}
        params |= _impatient(TIMEOUT) | {"decode_responses": False}
        params |= {"socket_keepalive": True, "socket_keepalive_options": _KEEPALIVE}
        if name := params.pop("client_name", None):
            params["redis_connect_func"] = partial(_connect_as, name)
        self._key, self._secrets = key, [params.get("password"), params.get("ssl_password")]
        new_pool: Any = partial(
            redis.BlockingConnectionPool, max_connections=MOST_CONNECTIONS, timeout=TIMEOUT
        )
        self._pool: Any
        self._cluster: Any = None
        # The nodes to ask about a cluster. It is empty once the server is known not to be in one.
        self._nodes: list[tuple[str, int]] = []
        if sentinel_options is not None:
            self._pool = _MasterPool(sentinel_options, params | {"max_connections": _UNLIMITED})
            self._secrets.append(self._pool.sentinel_manager.sentinel_kwargs.get("password"))
            self.location = f"{self._pool.location}/{params['db']}"
        elif "path" in params:
            tcp_only = ("socket_keepalive", "socket_keepalive_options", "socket_connect_timeout")
            self._pool = new_pool(**{k: v for k, v in params.items() if k not in tcp_only})
            self.location = f"redis+socket://{params['path']}?virtual_host={params['db']}"
        else:
            self._pool = new_pool(**params)
            self._nodes = [(params["host"], int(params["port"]))]
            scheme = "rediss" if "ssl_cert_reqs" in params else "redis"
            self.location = f"{scheme}://{params['host']}:{params['port']}/{params['db']}"
        self._params = params
        self._direct: Any = redis.Redis(connection_pool=self._pool)
        try:
            self._pool.connection_class(**self._pool.connection_kwargs)  # It does not connect yet.
        except TypeError:
            raise InvalidSetting(
                f"redis-py does not know one of the options for {self.location}. "
                "Check the spelling of those after the ? in the URL."
            ) from None

    def run(self, script: Script, keys: Sequence[bytes], *args: bytes | str | int) -> Any:
        return self.call("EVALSHA", script.sha, len(keys), *keys, *args, source=script.source)

    def call(self, *command: bytes | str | int, source: bytes = b"") -> Any:
        """Send a command, once, and return the reply."""
        try:
            try:
                return self._send(*command)
            except NoScriptError:
                return self._send("EVAL", source, *command[2:])
        except Exception as error:  # Credential providers and TLS raise errors of their own.
            cause = error
            if isinstance(error, RedisClusterException | AskError):
                self.close()  # The client has lost track of our slot, and may never look again.
            if "SELECT is not allowed in cluster mode" in str(error):
                cause = ValueError("a Redis Cluster has only database 0. End the URL with /0")
            failure = unavailable(self.location, cause, self._secrets)
        raise failure

    def close(self) -> None:
        self._pool.disconnect()
        if cluster := self._cluster:
            self._cluster = None
            cluster.disconnect_connection_pools()

    def _send(self, *command: Any) -> Any:
        if self._nodes and not self._cluster:
            self._look_for_cluster()
        if cluster := self._cluster:
            # Given a node, the client follows redirections but repeats nothing that timed out.
            node = cluster.get_node_from_key(self._key)
            try:
                return cluster.execute_command(*command, target_nodes=node)
            except (KeyboardInterrupt, SystemExit):
                self.close()  # A reply may still come, and this client ignores our `retry`.
                raise
        if isinstance(self._pool, _MasterPool):
            self._pool.follow_master()
        return self._direct.execute_command(*command)

    def _look_for_cluster(self) -> None:
        """Learn of the other nodes at once: if this one fails later, it cannot redirect us."""
        is_cluster = len(self._nodes) > 1
        with suppress(redis.ResponseError):  # A user who may not ask.
            is_cluster = is_cluster or bool(self._direct.info("cluster").get("cluster_enabled"))
        if not is_cluster:
            self._nodes = []
            return
        left_out = ("host", "port", "db", "retry", "connection_class")
        params = {name: value for name, value in self._params.items() if name not in left_out}
        params |= {"ssl": "ssl_cert_reqs" in params, "require_full_coverage": False}
        nodes = [ClusterNode(*node) for node in self._nodes]  # type: ignore[no-untyped-call, unused-ignore]
        self._cluster = RedisCluster(startup_nodes=nodes, max_connections=_UNLIMITED, **params)
        known = [(node.host, node.port) for node in self._cluster.get_nodes()]
        self._nodes = [*dict.fromkeys([self._nodes[0], *known])]


class _MasterPool(SentinelConnectionPool):
    """Connections to whichever server the sentinels name as the master."""

    def __init__(self, options: dict[str, Any], params: dict[str, Any]) -> None:
        hosts = params.pop("hosts", [])
        name = (hosts and hosts[0].get("master_name")) or options.get("master_name")
        if not hosts or not name:
            raise InvalidSetting(
                "A sentinel:// store needs the master's name. Add: "
                'result_backend_transport_options = {"master_name": "mymaster"}'
            )
        addresses = [(host["host"], host["port"]) for host in hosts]
        # The sentinels share one timeout, so the search ends in time even if all are silent.
        kwargs = (options.get("sentinel_kwargs") or {}) | _impatient(TIMEOUT / max(2, len(hosts)))
        sentinels = _Sentinels(addresses, options.get("min_other_sentinels", 0), kwargs)  # type: ignore[no-untyped-call, unused-ignore]
        params.pop("connection_class", None)
        super().__init__(name, sentinels, ssl="ssl_cert_reqs" in params, **params)  # type: ignore[no-untyped-call, unused-ignore]
        self.location = f"sentinel://{','.join(f'{h}:{p}' for h, p in addresses)}/{name}"
        self._ask_at = 0.0

    def follow_master(self) -> None:
        """After a failover, the old master accepts writes for some seconds, and then loses them.

        redis-py asks the sentinels only for a new connection, so we also ask about once a second.
        Silent sentinels are slow to ask, and are then left alone for longer.
        """
        if (began := time.monotonic()) >= self._ask_at:
            self.get_master_address()  # type: ignore[no-untyped-call, unused-ignore]
            self._ask_at = began + 1 + 2 * (time.monotonic() - began)


class _Sentinels(Sentinel):
    _master: Any = None

    def discover_master(self, service_name: str) -> Any:
        """If no sentinel answers, go on with the last master, which may well be up."""
        with suppress(*[MasterNotFoundError] if self._master else []):
            self._master = super().discover_master(service_name)  # type: ignore[no-untyped-call, unused-ignore]
        return self._master


def _connect_as(name: str, connection: Any) -> None:
    """Given a `client_name`, redis-py would refuse to work for a user who may not set one."""
    connection.on_connect()
    connection.send_command("CLIENT", "SETNAME", name)
    with suppress(redis.ResponseError):
        connection.read_response()


def _impatient(seconds: float) -> dict[str, Any]:
    return {
        "socket_timeout": seconds,
        "socket_connect_timeout": seconds,
        # Nothing is tried again. Naming every exception here makes redis-py close the connection
        # whenever a call raises. After a signal's exception in the middle of a call, the next
        # caller would otherwise take that call's reply for its own.
        "retry": Retry(NoBackoff(), 0, (BaseException,)),  # type: ignore[arg-type, unused-ignore]
        "health_check_interval": 0,
        # Not every server or proxy speaks the newer protocol. redis-py 4 has no such option.
        **({"protocol": 2} if int(redis.__version__.partition(".")[0]) >= 5 else {}),
    }
