"""Shared memory through which a worker's main process and the code that runs a task talk.

With it a pool process needs no connection to the store, and an ending costs no system call. Each
delivery has a slot of three values, and each value has one writer.
"""

import marshal
import mmap
import socket
import struct
from collections.abc import Iterable
from contextlib import suppress
from typing import Any
from zlib import crc32

# Written by the main process: whether the task may start. By the task: when and in which process
# it came to start, and how it ended.
ANSWER, ARRIVAL, ENDING = 0, 96, 160
_SLOT_BYTES = 2048
# Memory is only taken for slots that are used. Messages with an ETA may need this many.
_SLOTS = 65_536
# A length and a checksum, so that a value that is half written reads as absent.
_PREFIX = struct.Struct("<HI")
# Slots share these. A task whose ring another has taken finds its answer when it next looks.
_BELLS = 16


class Doorbell:
    """Wakes a loop from any thread, or from a process that was forked later."""

    def __init__(self) -> None:
        self._reader, self._writer = socket.socketpair()
        self.descriptor = self._reader.fileno()
        for end in (self._reader, self._writer):
            end.setblocking(False)

    def ring(self) -> None:
        with suppress(BlockingIOError):  # It has been rung often enough.
            self._writer.send(b"!")

    def clear(self) -> None:
        with suppress(BlockingIOError):
            self._reader.recv(65536)

    def wait(self, seconds: float) -> None:
        """For a bell that has one listener, who never clears it."""
        _wait(self._reader, seconds)

    def wait_among_others(self, seconds: float) -> None:
        # On a copy of the socket, since green threads may not wait on the same one together.
        with self._reader.dup() as reader:
            _wait(reader, seconds)


def _wait(reader: socket.socket, seconds: float) -> None:
    # Each system call lets go of the GIL, and it is costly to get back from a busy consumer.
    if reader.gettimeout() != seconds:
        reader.settimeout(seconds)
    with suppress(TimeoutError):
        reader.recv(65536)


class Mailboxes:
    def __init__(self) -> None:
        self._memory = mmap.mmap(-1, _SLOT_BYTES * _SLOTS)
        self._free: list[int] = []
        self._used = 0
        # The first wakes the tracker, and the others the tasks that wait for an answer.
        self.doorbell = Doorbell()
        self._bells = [Doorbell() for _ in range(_BELLS)]

    def bell_of(self, slot: int) -> Doorbell:
        return self._bells[slot % _BELLS]

    def take(self) -> int | None:
        """Return an empty slot, or None if all are in use."""
        if not self._free:
            if self._used == _SLOTS:
                return None
            self._free.append(self._used)
            self._used += 1
        slot = self._free.pop()
        self.write(slot, ANSWER, (None, None, None))  # From here on it is not its last owner's.
        for place in (ARRIVAL, ENDING):
            _PREFIX.pack_into(self._memory, slot * _SLOT_BYTES + place, 0, 0)
        return slot

    def release(self, slot: int) -> None:
        self._free.append(slot)

    def write(self, slot: int, place: int, value: Iterable[Any]) -> None:
        data, start = marshal.dumps(tuple(value)), slot * _SLOT_BYTES + place
        data = _PREFIX.pack(len(data), crc32(data)) + data
        self._memory[start : start + len(data)] = data

    def read(self, slot: int, place: int) -> Any:
        start = slot * _SLOT_BYTES + place
        size, checksum = _PREFIX.unpack_from(self._memory, start)
        if not size:
            return None
        data = self._memory[start + _PREFIX.size : start + _PREFIX.size + size]
        return marshal.loads(data) if crc32(data) == checksum else None
