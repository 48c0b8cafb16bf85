"""Standbys: workers that are forked while training goes on, and wait for the next attempt.

Most of a small job's restart is the fork, and then copying each page of the template that the worker writes to.
A standby has done both. It has run nothing, and takes its rank and variables when it is called.
"""

from __future__ import annotations

import contextlib
import mmap
import os
import re
import select
import socket
import time
from collections.abc import Iterator, Sequence

from safelaunch import messages as m
from safelaunch.channel import Channel
from safelaunch.pages import POPULATE_WRITE, advise

MOST_BYTES = 1 << 26  # that one of them copies
_LARGEST_MAPPING = 1 << 30
_ENTRY_BYTES = 8
_LOOK_SECONDS = 60.0
# Of the last byte of an entry in /proc/PID/pagemap: the page is present, is not a file's, and no other process maps it.
_IS_OWN = bytes(byte & 0xA1 == 0x81 for byte in range(256))


class Standbys:
    def __init__(self) -> None:
        self.stretches: list[tuple[int, int]] = []  # the address and length of what they copy
        self._waiting: dict[int, Channel] = {}
        self._looked_at = -_LOOK_SECONDS

    def __len__(self) -> int:
        return len(self._waiting)

    def look_at(self, worker: int) -> None:
        """`worker` is a running fork of this template. Each writes to much the same pages."""
        if worker and time.monotonic() >= self._looked_at + _LOOK_SECONDS:
            with contextlib.suppress(OSError):
                self.stretches = list(_written_by(worker))
            self._looked_at = time.monotonic() if self.stretches else self._looked_at

    def fork(self) -> int | Channel:
        """Returns the new one's id, and in the new one the channel on which it is to wait."""
        ours, theirs = socket.socketpair()
        if pid := os.fork():
            theirs.close()
            self._waiting[pid] = Channel(ours)
            return pid
        ours.close()
        return Channel(theirs)

    def call(self, order: m.Spawn) -> int | None:
        """The id of the one that takes the order, if any is left."""
        while self._waiting:
            pid, channel = self._waiting.popitem()
            taken = channel.send(order)
            channel.close()
            if taken:
                return pid
        return None

    def dismiss(self, pid: int | None = None) -> None:
        """One, or all. In a fork of the template this only lets go of their sockets."""
        for found in [found for found in self._waiting if pid in (None, found)]:
            self._waiting.pop(found).close()


def wait(channel: Channel, stretches: Sequence[tuple[int, int]]) -> m.Spawn:
    """In a standby."""
    called = select.poll()
    called.register(channel.socket, select.POLLIN)
    for count, (address, nbytes) in enumerate(stretches):
        if not count % 16 and called.poll(0):
            break
        advise(address, nbytes, POPULATE_WRITE)
    if not isinstance(order := channel.receive(), m.Spawn):
        os._exit(0)
    channel.close()
    return order


def _written_by(worker: int) -> Iterator[tuple[int, int]]:
    """The stretches of this process's memory of which the worker has made a copy for itself."""
    with open("/proc/self/maps") as maps:
        spans = re.findall(r"^(\w+)-(\w+) rw-p", maps.read(), re.MULTILINE)
    room = MOST_BYTES
    with open(f"/proc/{worker}/pagemap", "rb", buffering=0) as pagemap:
        for start, end in ((int(start, 16), int(end, 16)) for start, end in spans):
            first, pages = start // mmap.PAGESIZE, min(end - start, _LARGEST_MAPPING) // mmap.PAGESIZE
            entries = os.pread(pagemap.fileno(), pages * _ENTRY_BYTES, first * _ENTRY_BYTES)
            for run in re.finditer(b"\1+", entries[_ENTRY_BYTES - 1 :: _ENTRY_BYTES].translate(_IS_OWN)):
                if (room := room - (nbytes := len(run[0]) * mmap.PAGESIZE)) < 0:
                    return
                yield start + run.start() * mmap.PAGESIZE, nbytes
