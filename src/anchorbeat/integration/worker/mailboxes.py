"""Shared memory through which a worker's main process and the code that runs a task talk.

With it a pool process needs no connection to the store, and an ending costs no system call. Each
delivery has a slot of three values, and each value has one writer.
"""

import json
import mmap
import os
import select
import struct
from contextlib import suppress
from typing import Any
from zlib import crc32

# Written by the main process: whether the task may start. By the task: when it came to start,
# and how it ended.
ANSWER, ARRIVAL, ENDING = 0, 96, 128
_SLOT_BYTES = 2048
# Memory is only taken for slots that are used. Messages with an ETA may need this many.
_SLOTS = 200_000
# A length and a checksum, so that a value that is half written reads as absent.
_PREFIX = struct.Struct("<HI")
_dumps = json.JSONEncoder(ensure_ascii=False, separators=(",", ":")).encode


class Doorbell:
    """Wakes a loop from any thread, or from a process that was forked later."""

    def __init__(self) -> None:
        self.descriptor, self._write_end = os.pipe()
        for end in (self.descriptor, self._write_end):
            os.set_blocking(end, False)

    def ring(self) -> None:
        with suppress(BlockingIOError):  # It has been rung often enough.
            os.write(self._write_end, b"!")

    def clear(self) -> None:
        with suppress(BlockingIOError):
            os.read(self.descriptor, 65536)

    def wait(self, seconds: float) -> None:
        poller = select.poll()
        poller.register(self.descriptor, select.POLLIN)
        if poller.poll(seconds * 1000):
            self.clear()


class Mailboxes:
    def __init__(self) -> None:
        self._memory = mmap.mmap(-1, _SLOT_BYTES * _SLOTS)
        self._free: list[int] = []
        self._used = 0
        self.doorbell = Doorbell()

    @property
    def is_full(self) -> bool:
        return self._used == _SLOTS and not self._free

    def take(self) -> int:
        if not self._free:
            self._free.append(self._used)
            self._used += 1
        slot = self._free.pop()
        for place in (ARRIVAL, ENDING):
            _PREFIX.pack_into(self._memory, slot * _SLOT_BYTES + place, 0, 0)
        return slot

    def release(self, slot: int) -> None:
        self._free.append(slot)

    def write(self, slot: int, place: int, value: Any) -> None:
        data, start = _dumps(value).encode(), slot * _SLOT_BYTES + place
        data = _PREFIX.pack(len(data), crc32(data)) + data
        self._memory[start : start + len(data)] = data

    def read(self, slot: int, place: int) -> Any:
        start = slot * _SLOT_BYTES + place
        size, checksum = _PREFIX.unpack_from(self._memory, start)
        if not size:
            return None
        data = self._memory[start + _PREFIX.size : start + _PREFIX.size + size]
        return json.loads(data) if crc32(data) == checksum else None
