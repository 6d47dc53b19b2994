"""Redis, alone or with a replica behind sentinels."""

from contextlib import ExitStack
from urllib.parse import quote

import redis
from redis.backoff import NoBackoff
from redis.retry import Retry

from tests.servers.process import Server, find_program, wait_until


class Redis(Server):
    """Other keywords are Redis settings, such as `maxmemory_policy="allkeys-lru"`."""

    def __init__(self, *, password=None, tls=False, append_only=False, **settings):
        super().__init__()
        self.password, self.tls = password, tls
        self._settings = {"save": "", "bind": self.host, "port": self.port} | settings
        if password:
            self._settings |= {"requirepass": password, "masterauth": password}
        if append_only:
            self._settings |= {"appendonly": "yes", "appendfsync": "always"}
        if tls:
            self._settings |= {
                "port": 0,
                "tls_port": self.port,
                "tls_cert_file": "cert.pem",
                "tls_key_file": "key.pem",
                "tls_auth_clients": "no",
            }

    @property
    def url(self):
        return self.url_of(0)

    @property
    def socket_path(self):
        return self.folder / "redis.sock"

    def url_of(self, database):
        login = f":{quote(self.password, safe='')}@" if self.password else ""
        place = f"{login}{self.host}:{self.port}/{database}"
        if self.tls:
            return f"rediss://{place}?ssl_cert_reqs=required&ssl_ca_certs={self.folder}/cert.pem"
        return f"redis://{place}"

    def client(self, database=0):
        return redis.Redis.from_url(self.url_of(database), retry=Retry(NoBackoff(), 0))

    def prepare(self):
        if self.tls:
            request = (
                "req -x509 -newkey ec -pkeyopt ec_paramgen_curve:prime256v1 -nodes -days 2 -keyout "
                f"key.pem -out cert.pem -subj /CN=localhost -addext subjectAltName=IP:{self.host}"
            )
            self.run(find_program("openssl"), *request.split())

    def command(self):
        command = [find_program("redis-server"), "--unixsocket", self.socket_path]
        for name, value in self._settings.items():
            command += [f"--{name.replace('_', '-')}", *str(value).split(" ")]
        return command

    def answers(self):
        try:
            with self.client() as client:
                return client.ping()
        except redis.ConnectionError:
            return False


class _Sentinel(Redis):
    def __init__(self, master, name, quorum):
        super().__init__()
        self._lines = [
            f"bind {self.host}",
            f"port {self.port}",
            f"sentinel monitor {name} {master.host} {master.port} {quorum}",
            f"sentinel down-after-milliseconds {name} 500",
            f"sentinel failover-timeout {name} 2000",
        ]
        if master.password:
            self._lines.append(f"sentinel auth-pass {name} {master.password}")

    def prepare(self):
        (self.folder / "sentinel.conf").write_text("\n".join(self._lines))

    def command(self):
        return [find_program("redis-server"), self.folder / "sentinel.conf", "--sentinel"]


class SentinelSet:
    """A master, its replica and their sentinels. Celery needs `url` and `transport_options`."""

    name = "main"

    def __init__(self, *, sentinels=1, password=None):
        self.master = Redis(password=password, repl_diskless_sync_delay=0)
        self.replica = Redis(password=password, replicaof=f"{self.master.host} {self.master.port}")
        quorum = sentinels // 2 + 1
        self.sentinels = [_Sentinel(self.master, self.name, quorum) for _ in range(sentinels)]
        login = f":{quote(password, safe='')}@" if password else ""
        self.url = ";".join(f"sentinel://{login}{s.host}:{s.port}/0" for s in self.sentinels)
        self.transport_options = {"master_name": self.name}

    def __enter__(self):
        with ExitStack() as started:
            started.enter_context(self.master)
            started.enter_context(self.replica)
            # A sentinel learns of replicas when it starts, and then only every ten seconds.
            with self.replica.client() as replica:
                wait_until(lambda: replica.info("replication")["master_link_status"] == "up")
            for sentinel in self.sentinels:
                started.enter_context(sentinel)
            self._started = started.pop_all()
        return self

    def __exit__(self, *_):
        self._started.close()

    def fail_over(self):
        """Kill the master once the replica has its data, and wait for the replica to lead."""
        with self.master.client() as master, self.sentinels[0].client() as sentinel:
            master.publish("barrier", "")  # WAIT covers only what its own connection has sent.
            master.wait(1, 5000)
            wait_until(lambda: sentinel.sentinel_slaves(self.name))
            self.master.kill()
            wait_until(lambda: sentinel.sentinel_master(self.name)["port"] == self.replica.port)
        self.master, self.replica = self.replica, self.master
