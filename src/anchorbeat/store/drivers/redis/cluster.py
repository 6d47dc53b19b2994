"""Commands to a Redis Cluster, through redis-py's client, which follows slots as they move."""

import os
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

from redis.cluster import ClusterNode, RedisCluster
from redis.exceptions import RedisClusterException

_NOT_FOR_NODES = {"host", "port", "db", "retry"}


class Cluster:
    def __init__(self, params: dict[str, Any], key: bytes) -> None:
        """`params` lead to any one node. Every command goes to the node that has `key`."""
        self._params = {name: value for name, value in params.items() if name not in _NOT_FOR_NODES}
        self._params["require_full_coverage"] = False
        if "ssl_cert_reqs" in params:
            self._params["ssl"] = True
        self._first = params["host"], int(params["port"])
        self._others: list[tuple[str, int]] = []
        self._key = key
        # A child keeps its parent's client, because closing it would hang up.
        self._clients: dict[int, Any] = {}

    def connect(self) -> Any:
        if (client := self._clients.get(os.getpid())) is None:
            addresses = dict.fromkeys([self._first, *self._others])
            nodes = [ClusterNode(*address) for address in addresses]  # type: ignore[no-untyped-call, unused-ignore]
            new: Any = RedisCluster(startup_nodes=nodes, **self._params)
            self._others = [(node.host, node.port) for node in new.get_nodes()]
            client = self._clients.setdefault(os.getpid(), new)
        return client

    def send(self, command: Sequence[bytes]) -> Any:
        client = self.connect()
        try:
            # Given a node, the client follows redirections but repeats nothing that timed out.
            node = client.get_node_from_key(self._key)
            return client.execute_command(command[0].decode(), *command[1:], target_nodes=node)
        except RedisClusterException:
            # It has lost track of the nodes or of our slot, and may never look again.
            self.close()
            raise

    def close(self) -> None:
        with suppress(KeyError):
            self._clients.pop(os.getpid()).disconnect_connection_pools()
