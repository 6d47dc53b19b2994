"""How the code that runs a task talks to the tracker in its worker's main process.

The main process listens on a private socket, whose address travels with each task. So a pool
process needs nothing from a fork, and no connection to the store. Threads and greenlets connect in
the same way. A message is one line: the address's secret key, a space and JSON. The standard
library's `multiprocessing.connection` would do the same, but it blocks all of gevent's greenlets as
it reads.
"""

import secrets
import selectors
import socket
import sys
from collections.abc import Iterator
from contextlib import suppress
from functools import cache
from threading import Lock
from typing import Any

from msgspec.json import decode, encode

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
        # If the socket is full, the reader has unread bytes and will wake up anyway.
        with suppress(BlockingIOError):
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
                try:
                    yield from self._read(connection, ready.data)
                except OSError:
                    self._selector.unregister(connection)
                    connection.close()

    def _read(self, connection: socket.socket, buffer: bytearray) -> Iterator[Any]:
        """Yield the whole messages that have come. `buffer` keeps the start of the next one."""
        data = connection.recv(65536)
        *lines, buffer[:] = (buffer + data).split(b"\n")
        if not data or len(buffer) > _LONGEST_LINE:
            raise ConnectionError("The other end has gone, or is no pool process")
        for line in lines:
            key, _, message = line.partition(b" ")
            if not secrets.compare_digest(key, self._key):
                raise PermissionError("The other end does not know the key")
            yield connection, decode(message)


def reply(connection: socket.socket, message: Any) -> None:
    with suppress(OSError):  # The task has stopped waiting, and the pool will say so.
        connection.sendall(encode(message) + b"\n")


def send(address: Address, message: Any, seconds: float, *, has_reply: bool = False) -> Any:
    """Send a message from the pool, and return the reply. That is None if none comes in time."""
    connections = _connections(address)
    for connection in connections:
        if not connection.lock.locked():
            break
    else:
        connection = secrets.choice(connections)
        seconds /= 2  # It waits for its turn and then for the reply, within one time limit.
    # The task that has this connection may have a much longer time limit, and so more patience.
    # An ending waits for its turn however long that takes, since it cannot be sent again.
    if not connection.lock.acquire(timeout=seconds if has_reply else -1):
        return None
    try:
        return connection.exchange(message, seconds, has_reply)
    except OSError:
        return None
    finally:
        connection.lock.release()


class _Connection:
    """The pool's end. It connects when it is first used, and again after a failure."""

    def __init__(self, address: Address) -> None:
        self._place, self._key = address
        self.lock = Lock()
        self._socket: socket.socket | None = None

    def exchange(self, message: Any, seconds: float, has_reply: bool) -> Any:
        # The socket is kept only after a whole exchange. Otherwise a reply that comes late would
        # be taken for the next task's.
        connection, self._socket, line = self._socket or self._connect(), None, b""
        try:
            if connection.gettimeout() != seconds:
                connection.settimeout(seconds)
            connection.sendall(b"%b %b\n" % (self._key, encode(message)))
            while has_reply and not line.endswith(b"\n"):
                if not (data := connection.recv(4096)):
                    raise ConnectionError("The main process has gone")
                line += data
        except BaseException:
            connection.close()
            raise
        self._socket = connection
        return decode(line) if has_reply else None

    def _connect(self) -> socket.socket:
        if isinstance(self._place, bytes):
            connection = socket.socket(socket.AF_UNIX)
            connection.connect(self._place)
        else:
            connection = socket.create_connection(self._place)
            # An ending gets no reply. TCP would hold back the next task's request until that
            # ending has been acknowledged, which takes 40 ms or more.
            connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        return connection


@cache
def _connections(address: Address) -> list[_Connection]:
    return [_Connection(address) for _ in range(_MOST_CONNECTIONS)]
