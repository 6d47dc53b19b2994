"""How the code that runs a task talks to the tracker in its worker's main process.

The main process listens on a private socket, whose address travels with each task. So a pool
process needs nothing from a fork, and no connection to the store. Threads and greenlets connect in
the same way. A message is one line: the address's secret key, then JSON. The standard library's
`multiprocessing.connection` would do the same, but it blocks all of gevent's greenlets as it reads.
"""

import json
import secrets
import selectors
import socket
import sys
from collections.abc import Iterator
from contextlib import suppress
from functools import cache
from queue import LifoQueue
from typing import Any

# Where to connect, and the key.
Address = tuple[Any, bytes]

# A thousand greenlets share this many connections, or their process would run out of descriptors.
_MOST_CONNECTIONS = 32
_LONGEST_LINE = 1 << 20
# Linux has local sockets that need no file, which a cleaner of temporary files could delete.
_HAS_ABSTRACT_SOCKETS = sys.platform == "linux"


class Wakeup:
    """Ends another thread's wait for sockets, if `reader` is one of them."""

    def __init__(self) -> None:
        self.reader, self._writer = socket.socketpair()
        self.reader.setblocking(False)
        self._writer.setblocking(False)

    def set(self) -> None:
        with suppress(BlockingIOError):  # It has been set often enough.
            self._writer.send(b"!")

    def clear(self) -> None:
        with suppress(BlockingIOError):
            self.reader.recv(65536)


class Listener:
    """The main process's end."""

    def __init__(self) -> None:
        if _HAS_ABSTRACT_SOCKETS:
            name = f"\0anchorbeat-{secrets.token_hex(8)}"
            self._socket = socket.create_server(name, family=socket.AF_UNIX)
        else:
            self._socket = socket.create_server(("127.0.0.1", 0))
        self._key = secrets.token_hex(16).encode()
        self.address: Address = self._socket.getsockname(), self._key
        self.wakeup, self._selector = Wakeup(), selectors.DefaultSelector()
        for each in (self._socket, self.wakeup.reader):
            self._selector.register(each, selectors.EVENT_READ)

    def receive(self, seconds: float) -> Iterator[tuple[socket.socket, Any]]:
        """Wait for messages or the wakeup. Yield each message with the connection to reply on."""
        for ready, _ in self._selector.select(seconds):
            connection: Any = ready.fileobj
            if connection is self._socket:
                self._selector.register(connection.accept()[0], selectors.EVENT_READ, bytearray())
            elif connection is self.wakeup.reader:
                self.wakeup.clear()
            else:
                for line in self._read_lines(connection, ready.data):
                    yield connection, json.loads(line[len(self._key) :].decode())

    def _read_lines(self, connection: socket.socket, buffer: bytearray) -> list[bytearray]:
        """Hang up if the other end has gone, or does not know the key."""
        data = b""
        with suppress(OSError):
            data = connection.recv(65536)
        *lines, buffer[:] = (buffer + data).split(b"\n")
        has_key = all(secrets.compare_digest(line[: len(self._key)], self._key) for line in lines)
        if data and has_key and len(buffer) < _LONGEST_LINE:
            return lines
        self._selector.unregister(connection)
        connection.close()
        return []


def reply(connection: socket.socket, message: Any) -> None:
    with suppress(OSError):  # The task has stopped waiting, and the pool will say so.
        connection.sendall(json.dumps(message).encode() + b"\n")


def send(address: Address, message: Any, seconds: float, *, has_reply: bool = False) -> Any:
    """Send a message from the pool, and return the reply. That is None if none comes in time."""
    (place, key), idle = address, _connections(address)
    connection, is_reusable, line = idle.get(), False, b""
    try:
        with suppress(OSError):
            if connection is None:
                is_local = isinstance(place, bytes)
                connection = socket.socket(socket.AF_UNIX if is_local else socket.AF_INET)
                if not is_local:
                    # An ending gets no reply. TCP would hold back the next task's request until
                    # that ending has been acknowledged, which takes 40 ms or more.
                    connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
                connection.connect(place)
            if connection.gettimeout() != seconds:
                connection.settimeout(seconds)
            connection.sendall(key + json.dumps(message).encode() + b"\n")
            while has_reply and not line.endswith(b"\n") and (data := connection.recv(4096)):
                line += data
            is_reusable = not has_reply or line.endswith(b"\n")
    finally:
        if connection and not is_reusable:  # A late reply would be taken for the next task's.
            connection.close()
        idle.put(connection if is_reusable else None)
    return json.loads(line.decode()) if has_reply and is_reusable else None


@cache
def _connections(address: Address) -> "LifoQueue[socket.socket | None]":
    """Return this process's idle connections. None stands for one that has yet to be made."""
    idle: LifoQueue[socket.socket | None] = LifoQueue()
    for _ in range(_MOST_CONNECTIONS):
        idle.put(None)
    return idle
