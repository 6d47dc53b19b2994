"""Commands to the Redis server that a backend names, on connections of our own.

redis-py's client takes up to half as much CPU again for each call. So except in a cluster only
its connections are used: they know TLS, authentication and the replies.
"""

import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import partial
from typing import Any

import redis
from redis.backoff import NoBackoff
from redis.exceptions import AskError, ClusterDownError, NoScriptError, TryAgainError
from redis.retry import Retry

from anchorbeat.errors import InvalidSetting
from anchorbeat.store.drivers.base import TIMEOUT
from anchorbeat.store.drivers.connections import Pools, unavailable
from anchorbeat.store.drivers.redis.cluster import Cluster
from anchorbeat.store.drivers.redis.scripts import Script

# Seconds for which Sentinel's answer is trusted. A deposed master accepts writes for a while.
_MASTER_TRUSTED = 1.0
# Settings of the backend's pool and retries, which our connections do not have.
_CLIENT_PARAMS = {"max_connections", "retry_on_timeout", "retry_on_error", "timeout"}
# How a cluster's node declines a command, which has then not run. MOVED is a kind of ASK.
_REDIRECTIONS = (AskError, TryAgainError, ClusterDownError)


class Server:
    def __init__(self, given: dict[str, Any], sentinel_options: dict[str, Any] | None) -> None:
        """`given` is for redis-py's pool. Behind Sentinel, its "hosts" are the sentinels."""
        params = {name: value for name, value in given.items() if name not in _CLIENT_PARAMS}
        params |= _impatient(TIMEOUT)
        self._connection_class = params.pop("connection_class", redis.Connection)
        self._client_name = params.pop("client_name", None)
        self._secrets = [params.get("password"), params.get("ssl_password")]
        self._master = None
        if sentinel_options is not None:
            self._master = _Master(params.pop("hosts", []), sentinel_options)
            self._secrets.append(self._master.password)
            self._connection_class = (
                redis.SSLConnection if "ssl_cert_reqs" in params else redis.Connection
            )
            self.location = f"{self._master.location}/{params['db']}"
        elif "path" in params:
            params.pop("socket_keepalive", None)
            self.location = f"redis+socket://{params['path']}?virtual_host={params['db']}"
        else:
            scheme = "rediss" if "ssl_cert_reqs" in params else "redis"
            self.location = f"{scheme}://{params['host']}:{params['port']}/{params['db']}"
        self._params = params | {"decode_responses": False, "protocol": 2}
        try:
            self._connection_class(**self._params)  # It does not connect yet.
        except TypeError:
            raise InvalidSetting(
                f"redis-py does not know one of the options for {self.location}. "
                "Check the spelling of those after the ? in the URL."
            ) from None
        self._pools: Pools[Any] = Pools(lambda connection: connection.disconnect())
        self._key = b""
        self._cluster: Cluster | None = None
        self._may_be_cluster = "host" in params and not self._master

    def route_by(self, key: bytes) -> None:
        """Should the server be part of a cluster, send every command to the node with this key."""
        self._key = key

    def run(self, script: Script, keys: Sequence[bytes], *args: bytes) -> Any:
        return self.call(b"EVALSHA", script.sha, b"%d" % len(keys), *keys, *args, script=script)

    def call(self, *command: bytes, script: Script | None = None) -> Any:
        """Send a command, once, and return the reply."""
        pool = self._pools.current()
        try:
            connection = pool.take()
            try:
                if not self._cluster:
                    connection = self._ready(connection)
                if not self._cluster:
                    try:
                        return _send(partial(_exchange, connection), command, script)
                    except _REDIRECTIONS:
                        self._cluster = Cluster(self._params, self._key)
                if connection is not None:
                    pool.discard(connection)
                    connection = None
                return _send(self._cluster.send, command, script)
            except BaseException:
                # A reply may still be on its way, or the server may no longer be the master.
                pool.discard(connection)
                connection = None
                if self._master:
                    self._master.doubt()
                raise
            finally:
                pool.give(connection)
        except Exception as error:  # Credential providers and TLS raise errors of their own.
            cause = error
            if "SELECT is not allowed in cluster mode" in str(error):
                cause = ValueError("a Redis Cluster has only database 0. End the URL with /0")
            failure = unavailable(self.location, cause, self._secrets)
        raise failure

    def close(self) -> None:
        self._pools.current().close()
        if self._cluster:
            self._cluster.close()

    def _ready(self, idle: Any) -> Any:
        """Return the idle connection if it is still good, or else a new one."""
        address = self._master.address() if self._master else {}
        if idle is not None:
            if not address or address == {"host": idle.host, "port": idle.port}:
                # A server that has hung up leaves the socket readable.
                with suppress(redis.ConnectionError):
                    if not idle.can_read():
                        return idle
            idle.disconnect()
        connection = self._connection_class(**self._params | address)
        connection.connect()
        if self._client_name:
            # redis-py would drop the connection of a user who may not name it.
            with suppress(redis.ResponseError):
                _exchange(connection, (b"CLIENT", b"SETNAME", str(self._client_name).encode()))
        if self._may_be_cluster:
            self._look_for_cluster(connection)
        return connection

    def _look_for_cluster(self, connection: Any) -> None:
        """Learn of the other nodes now: once this one has failed, it cannot redirect us."""
        report = b""
        with suppress(redis.ResponseError):
            report = _exchange(connection, (b"INFO", b"cluster"))
        if b"cluster_enabled:1" in report:
            cluster = Cluster(self._params, self._key)
            # A node that has our slot is of use even if the others are out of reach.
            with suppress(redis.RedisError, redis.exceptions.RedisClusterException):
                cluster.connect()
                self._cluster = self._cluster or cluster
        else:
            self._may_be_cluster = False


class _Master:
    """The address of the master, as the sentinels last gave it."""

    def __init__(self, hosts: list[dict[str, Any]], options: dict[str, Any]) -> None:
        self._name: Any = (hosts and hosts[0].get("master_name")) or options.get("master_name")
        if not hosts or not self._name:
            raise InvalidSetting(
                "A sentinel:// store needs the master's name. Add: "
                'result_backend_transport_options = {"master_name": "mymaster"}'
            )
        addresses = [(host["host"], host["port"]) for host in hosts]
        # Even if all of them are silent, the search ends in time.
        kwargs = (options.get("sentinel_kwargs") or {}) | _impatient(TIMEOUT / max(2, len(hosts)))
        self._sentinel = redis.Sentinel(  # type: ignore[no-untyped-call, unused-ignore]
            addresses, options.get("min_other_sentinels", 0), kwargs
        )
        self._address: dict[str, Any] = {}
        self._trusted_until = 0.0
        self.password = kwargs.get("password")
        self.location = f"sentinel://{','.join(f'{h}:{p}' for h, p in addresses)}/{self._name}"

    def address(self) -> dict[str, Any]:
        if time.monotonic() >= self._trusted_until:
            trusted = _MASTER_TRUSTED
            try:
                host, port = self._sentinel.discover_master(self._name)  # type: ignore[no-untyped-call, unused-ignore]
                self._address = {"host": host, "port": port}
            except redis.RedisError:
                if not self._address:
                    raise
                # The master may well outlive its sentinels, and asking them again is slow.
                trusted += TIMEOUT
            self._trusted_until = time.monotonic() + trusted
        return self._address

    def doubt(self) -> None:
        self._trusted_until = 0.0


def _impatient(seconds: float) -> dict[str, Any]:
    return {
        "socket_timeout": seconds,
        "socket_connect_timeout": seconds,
        "retry": Retry(NoBackoff(), 0),
        "health_check_interval": 0,
    }


def _send(
    exchange: Callable[[Sequence[bytes]], Any], command: Sequence[bytes], script: Script | None
) -> Any:
    try:
        return exchange(command)
    except NoScriptError:
        assert script
        return exchange((b"EVAL", script.source, *command[2:]))


def _exchange(connection: Any, command: Sequence[bytes]) -> Any:
    parts = [b"$%d\r\n%b\r\n" % (len(part), part) for part in command]
    connection.send_packed_command([b"*%d\r\n%b" % (len(parts), b"".join(parts))], False)
    return connection.read_response()
