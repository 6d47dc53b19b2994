"""Deadlines for PostgreSQL's drivers, which would wait for ever on a silent server."""

import _socket
import importlib
import os
import sys
import time
from collections.abc import Callable
from contextlib import suppress
from typing import Any

_PATROL = 0.2

# For each process, the deadline of every watched socket.
_deadlines: dict[int, dict[_socket.socket, float]] = {}


def watch(descriptor: int, seconds: float) -> Callable[[], None]:
    """Shut a connection down, which wakes whatever waits on it. Return what cancels that."""
    first: dict[_socket.socket, float] = {}
    deadlines = _deadlines.setdefault(os.getpid(), first)
    if deadlines is first:
        _unpatched("_thread", "start_new_thread")(_patrol, (first,))
    # A copy, so that the number cannot have passed to another file by the deadline.
    socket = _socket.socket(fileno=os.dup(descriptor))
    deadlines[socket] = time.monotonic() + seconds

    def cancel() -> None:
        # Whoever removes the socket is the one to close it.
        if deadlines.pop(socket, None):
            socket.close()

    return cancel


def _patrol(deadlines: dict[_socket.socket, float]) -> None:
    sleep = _unpatched("time", "sleep")
    while True:
        sleep(_PATROL)
        for socket, deadline in deadlines.copy().items():
            if deadline <= time.monotonic() and deadlines.pop(socket, None) is not None:
                with suppress(OSError):
                    socket.shutdown(_socket.SHUT_RDWR)
                socket.close()


def _unpatched(module: str, name: str) -> Any:
    """The patrol needs a real thread: a driver that waits in C stops every greenlet."""
    if monkey := sys.modules.get("gevent.monkey"):
        return monkey.get_original(module, name)
    return getattr(importlib.import_module(module), name)
