"""A Redis Cluster of three masters."""

from contextlib import ExitStack, contextmanager

from tests.servers.process import free_port, wait_until
from tests.servers.redis import Redis

_SLOTS = 16384


class _Node(Redis):
    def __init__(self, password):
        self.bus_port = free_port()
        cluster = {"cluster_enabled": "yes", "cluster_port": self.bus_port}
        quick = {"cluster_node_timeout": 1000, "repl_diskless_sync_delay": 0}
        super().__init__(password=password, **cluster, **quick)

    def call(self, *command):
        with self.client() as client:
            return client.execute_command(*command)

    def cluster(self, *command):
        return self.call("CLUSTER", *command)

    @property
    def id(self):
        return self.cluster("MYID").decode()


class RedisCluster:
    def __init__(self, *, password=None):
        self._password = password
        self.masters = []

    def __enter__(self):
        with ExitStack() as self._started:
            for number in range(3):
                node = self._start_node()
                first, end = number * _SLOTS // 3, (number + 1) * _SLOTS // 3
                node.cluster("ADDSLOTSRANGE", first, end - 1)
                node.cluster("SET-CONFIG-EPOCH", number + 1)
                self._introduce(node)
                self.masters.append(node)
            wait_until(lambda: all(b"state:ok" in node.cluster("INFO") for node in self.masters))
            self._started = self._started.pop_all()
        return self

    def __exit__(self, *_):
        self._started.close()

    def master_of(self, key):
        slot = self.masters[0].cluster("KEYSLOT", key)
        spans = self.masters[0].cluster("SLOTS")
        [port] = [master[1] for first, last, master, *_ in spans if first <= slot <= last]
        return next(node for node in self.masters if node.port == port)

    @contextmanager
    def moving(self, key):
        """Move a key's slot to another master. The block gets a function that moves one key."""
        source = self.master_of(key)
        target = next(node for node in self.masters if node is not source)
        slot = source.cluster("KEYSLOT", key)
        login = ["AUTH", self._password] if self._password else []

        def move(name):
            source.call("MIGRATE", target.host, target.port, name, 0, 5000, *login)

        target.cluster("SETSLOT", slot, "IMPORTING", source.id)
        source.cluster("SETSLOT", slot, "MIGRATING", target.id)
        try:
            yield move
        finally:
            for name in source.cluster("GETKEYSINSLOT", slot, 10_000):
                move(name)
            for node in [target, *self.masters]:
                node.cluster("SETSLOT", slot, "NODE", target.id)

    def fail_over(self, master):
        """Give a master a replica, kill the master, and wait for the replica to be elected."""
        replica = self._start_node()
        self._introduce(replica)
        wait_until(lambda: master.id.encode() in replica.cluster("NODES"))
        replica.cluster("REPLICATE", master.id)
        wait_until(lambda: replica.call("ROLE")[3] == b"connected")
        wait_until(lambda: all(b"slave" in node.cluster("NODES") for node in self.masters))
        master.kill()
        wait_until(lambda: replica.call("ROLE")[0] == b"master")
        self.masters[self.masters.index(master)] = replica
        wait_until(lambda: all(b"state:ok" in node.cluster("INFO") for node in self.masters))

    def _start_node(self):
        return self._started.enter_context(_Node(self._password))

    def _introduce(self, node):
        for other in self.masters:
            node.cluster("MEET", other.host, other.port, other.bus_port)
