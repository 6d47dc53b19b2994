"""What every server has: a folder, a port, and a process that is stopped by its id."""

import glob
import itertools
import os
import pwd
import random
import shutil
import signal
import socket
import subprocess
import tempfile
import time
from contextlib import suppress
from pathlib import Path

HOST = "127.0.0.1"


class MissingServer(Exception):
    """The server's program is not installed."""


def find_program(name, *folders):
    """Look in the given folders (patterns, newest first), then on PATH, then in sbin."""
    preferred = [path for folder in folders for path in sorted(glob.glob(folder), reverse=True)]
    search = os.pathsep.join([*preferred, *os.get_exec_path(), "/usr/sbin"])
    if program := shutil.which(name, path=search):
        return program
    raise MissingServer(f"{name} is not installed")


def _own_ports():
    """Return this process's share of the ports, in an order that another run does not have.

    A port looks free until its server has started, and while that is down. So no two xdist workers
    share any, none is soon handed out again, and all are below those of outgoing connections.
    """
    worker = int(os.environ.get("PYTEST_XDIST_WORKER", "gw0").removeprefix("gw"))
    ports = range(10_000 + worker, 32_000, int(os.environ.get("PYTEST_XDIST_WORKER_COUNT", 1)))
    return itertools.cycle(random.SystemRandom().sample(ports, 500))


_PORTS = _own_ports()


def free_port():
    while True:
        port = next(_PORTS)
        with socket.socket() as probe, suppress(OSError):
            probe.bind((HOST, port))
            return port


def wait_until(condition, seconds=30):
    """Return the condition's first true value."""
    deadline = time.monotonic() + seconds
    while not (value := condition()):
        if time.monotonic() > deadline:
            raise TimeoutError(f"{condition.__qualname__} was still false after {seconds} s")
        time.sleep(0.01)
    return value


class Server:
    """Subclasses give `command()` and `answers()`, and may `prepare()` the folder."""

    host = HOST
    # For a server that refuses to run as root.
    unprivileged = False
    stop_signal = signal.SIGKILL

    def __init__(self):
        self.port = free_port()
        self.folder = None
        self.process = None
        self._account = {}
        if self.unprivileged and os.geteuid() == 0:
            nobody = pwd.getpwnam("nobody")
            self._account = {"user": nobody.pw_uid, "group": nobody.pw_gid, "extra_groups": []}

    def __enter__(self):
        try:
            return self.start()
        except BaseException:
            self.stop()
            raise

    def __exit__(self, *_):
        self.stop()

    def prepare(self):
        pass

    def environment(self):
        return None

    def start(self):
        """Start, with the data of the last run if there was one, and wait for an answer."""
        if self.folder is None:
            self.folder = Path(tempfile.mkdtemp(prefix=f"anchorbeat-{type(self).__name__}-"))
            if self._account:
                os.chown(self.folder, self._account["user"], self._account["group"])
            self.prepare()
        self.process = self.spawn(self.command())
        with suppress(TimeoutError):
            wait_until(lambda: self.process.poll() is not None or self.answers(), 300)
            if self.process.poll() is None:
                return self
        raise RuntimeError(f"{type(self).__name__} did not start:\n{self.log()[-3000:]}")

    def kill(self):
        """End the process without warning, and keep its data."""
        if self.process is not None:
            self.process.send_signal(self.stop_signal)
            self.process.wait()
            self.process = None

    def stop(self):
        """End the process and delete its data."""
        self.kill()
        if self.folder is not None:
            shutil.rmtree(self.folder, ignore_errors=True)
            self.folder = None

    def log(self):
        return (self.folder / "output.log").read_text(errors="replace")

    def spawn(self, command):
        with (self.folder / "output.log").open("ab") as log:
            return subprocess.Popen(
                list(map(str, command)), stdout=log, stderr=log, **self._surroundings()
            )

    def run(self, *command):
        """Run one of the server's tools, and return what it printed."""
        done = subprocess.run(
            list(map(str, command)), capture_output=True, text=True, **self._surroundings()
        )
        if done.returncode:
            raise RuntimeError(f"{command} failed:\n{done.stdout}{done.stderr}")
        return done.stdout

    def _surroundings(self):
        place = {"cwd": self.folder, "env": self.environment(), "stdin": subprocess.DEVNULL}
        return place | self._account
