"""RabbitMQ, with an Erlang port mapper of its own."""

import json
import os
import socket

from tests.servers.process import Server, find_program, free_port

# Debian's commands on PATH are wrappers that switch to the system's own node.
_SCRIPTS = "/usr/lib/rabbitmq/bin"


class RabbitMQ(Server):
    def __init__(self, ready_hosts=24):
        """Virtual hosts cost almost nothing at boot, and two runs of rabbitmqctl afterwards."""
        super().__init__()
        self._ready_hosts = ready_hosts
        self._mapper = None
        self._mapper_port, self._cluster_port, self._tool_port = (free_port() for _ in range(3))
        self._hosts_used = 0

    @property
    def url(self):
        return self.url_of("/")

    def url_of(self, virtual_host):
        return f"amqp://guest:guest@{self.host}:{self.port}/{virtual_host}"

    def new_virtual_host(self):
        """Return the URL of a virtual host that nothing has used."""
        name = f"test_{self._hosts_used}"
        self._hosts_used += 1
        if self._hosts_used > self._ready_hosts:
            self.ctl("add_vhost", name)
            self.ctl("set_permissions", "-p", name, "guest", ".*", ".*", ".*")
        return self.url_of(name)

    def ctl(self, *arguments):
        """Run rabbitmqctl, and return what it printed."""
        return self.run(find_program("rabbitmqctl", _SCRIPTS), "--quiet", *arguments)

    def prepare(self):
        hosts = ["/", *(f"test_{number}" for number in range(self._ready_hosts))]
        rights = {"user": "guest", "configure": ".*", "write": ".*", "read": ".*"}
        definitions = {
            "users": [{"name": "guest", "password": "guest", "tags": "administrator"}],
            "vhosts": [{"name": name} for name in hosts],
            "permissions": [rights | {"vhost": name} for name in hosts],
        }
        (self.folder / "definitions.json").write_text(json.dumps(definitions))
        (self.folder / "plugins").write_text("[].")
        # Erlang's own format, which boots faster than the newer one.
        (self.folder / "rabbitmq.config").write_text(
            f'[{{rabbit, [{{tcp_listeners, [{{"{self.host}", {self.port}}}]}},'
            f' {{load_definitions, "{self.folder}/definitions.json"}}]}}].'
        )
        self._mapper = self.spawn(
            [find_program("epmd"), "-address", self.host, "-port", self._mapper_port]
        )

    def environment(self):
        erlang = (
            "-start_epmd false -kernel inet_dist_use_interface {127,0,0,1} "
            "+sbwt none +sbwtdcpu none +sbwtdio none"
        )
        return {
            "PATH": os.environ["PATH"],
            "LANG": "C.UTF-8",
            "HOME": str(self.folder),
            "ERL_EPMD_ADDRESS": self.host,
            "ERL_EPMD_PORT": str(self._mapper_port),
            # Also reaches the short-lived nodes that the server and its tools start.
            "ERL_FLAGS": erlang,
            # Makes the script become the server, so that its process id is the server's.
            "RUNNING_UNDER_SYSTEMD": "true",
            "RABBITMQ_NODENAME": f"test{self.port}@localhost",
            "RABBITMQ_DIST_PORT": str(self._cluster_port),
            "RABBITMQ_CTL_DIST_PORT_MIN": str(self._tool_port),
            "RABBITMQ_CTL_DIST_PORT_MAX": str(self._tool_port + 10),
            "RABBITMQ_CONF_ENV_FILE": str(self.folder / "absent.conf"),
            "RABBITMQ_CONFIG_FILE": str(self.folder / "rabbitmq.config"),
            "RABBITMQ_ADVANCED_CONFIG_FILE": str(self.folder / "absent.config"),
            "RABBITMQ_ENABLED_PLUGINS_FILE": str(self.folder / "plugins"),
            "RABBITMQ_MNESIA_BASE": str(self.folder / "data"),
            "RABBITMQ_LOG_BASE": str(self.folder),
            "RABBITMQ_LOGS": "-",
        }

    def command(self):
        return [find_program("rabbitmq-server", _SCRIPTS)]

    def answers(self):
        with socket.socket() as probe:
            return probe.connect_ex((self.host, self.port)) == 0

    def stop(self):
        super().stop()
        if self._mapper is not None:
            self._mapper.kill()
            self._mapper.wait()
            self._mapper = None
