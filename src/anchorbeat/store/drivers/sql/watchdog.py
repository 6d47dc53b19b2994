"""Deadlines for PostgreSQL's drivers, which would wait for ever on a silent server."""

import _socket
import os
import time
from contextlib import suppress

from anchorbeat.model.unpatched import unpatched

_PATROL = 0.2

# For each process, the deadline of every watched socket.
_deadlines: dict[int, dict[_socket.socket, float]] = {}


class Watchdog:
    """Shuts a connection down at a deadline, which wakes whatever waits on it."""

    def __init__(self, socket: _socket.socket, deadlines: dict[_socket.socket, float]) -> None:
        self._socket, self._deadlines = socket, deadlines
        self._has_fired = False

    @classmethod
    def of(cls, descriptor: int) -> "Watchdog":
        first: dict[_socket.socket, float] = {}
        deadlines = _deadlines.setdefault(os.getpid(), first)
        if deadlines is first:
            # A real thread, since a driver that waits in C stops every greenlet.
            unpatched("_thread", "start_new_thread")(_patrol, (first,))
        # A copy, so that the number cannot have passed to another file by the deadline.
        socket = _socket.socket(fileno=os.dup(descriptor))
        socket.setblocking(False)
        return cls(socket, deadlines)

    def start(self, seconds: float) -> None:
        self._deadlines[self._socket] = time.monotonic() + seconds

    def stop(self) -> None:
        self._has_fired |= self._deadlines.pop(self._socket, None) is None

    def is_readable(self) -> bool:
        try:
            self._socket.recv(1, _socket.MSG_PEEK)
        except OSError as error:
            return not isinstance(error, BlockingIOError)
        return True

    def close(self) -> None:
        if not self._has_fired:  # Otherwise the patrol closes it, and may still be using it.
            self._socket.close()


def _patrol(deadlines: dict[_socket.socket, float]) -> None:
    sleep = unpatched("time", "sleep")
    while True:
        sleep(_PATROL)
        for socket, deadline in deadlines.copy().items():
            if deadline <= time.monotonic() and deadlines.pop(socket, None) is not None:
                with suppress(OSError):
                    socket.shutdown(_socket.SHUT_RDWR)
                socket.close()
