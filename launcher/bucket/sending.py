"""Waits for a request with a large body for as long as it moves, and no longer."""

from __future__ import annotations

import asyncio
import ctypes
import errno
import os
import socket
import struct
import time
from collections.abc import Awaitable, Callable, Collection
from typing import Any

from safelaunch.transfer import REPORT_SECONDS, note_moved

from .replies import RequestError, failure, is_obstores

STALL_SECONDS = 60.0

_libc = ctypes.CDLL(None)
_TCP_INFO = struct.Struct("24xI92xQ16xI")  # segments in flight, bytes acknowledged, bytes not yet sent
_SMALL_REQUEST = 4  # segments


def _backlogs(ports: Collection[int]) -> dict[int, tuple[int, bool]]:
    """For each of our connections to these ports, the bytes that it has delivered, and whether it has many more."""
    found = {}
    for descriptor in map(int, os.listdir("/proc/self/fd")):
        peer, info = ctypes.create_string_buffer(128), ctypes.create_string_buffer(_TCP_INFO.size)
        if _libc.getpeername(descriptor, peer, ctypes.byref(ctypes.c_uint(len(peer)))):
            continue
        if int.from_bytes(peer.raw[2:4], "big") in ports and not _libc.getsockopt(
            descriptor, socket.IPPROTO_TCP, socket.TCP_INFO, info, ctypes.byref(ctypes.c_uint(len(info)))
        ):
            in_flight, delivered, unsent = _TCP_INFO.unpack(info.raw)
            found[descriptor] = delivered, unsent > 0 or in_flight > _SMALL_REQUEST
    return found


class Sending:
    """One write's movement, reported to the transfer of the thread that makes it.

    obstore shows only that it has taken another part. On a slow link that is rare, so the kernel is asked whether the
    server still takes large bodies from us. Those may be another write's, which this one shares the link with.
    """

    def __init__(self, ports: Collection[int]) -> None:
        self._ports = ports
        self._moved_at = time.monotonic()
        self._seen: dict[int, tuple[int, bool]] = {}
        self._advanced = 0  # bytes that were reported before they were counted

    def note(self, nbytes: int) -> None:
        self._moved_at = time.monotonic()
        repaid = min(self._advanced, max(nbytes - 1, 0))
        self._advanced -= repaid
        note_moved(nbytes - repaid)

    def look(self) -> float:
        """Seconds since the last movement. Raises OSError if the transfer has been given up."""
        moves = False
        if time.monotonic() - self._moved_at >= REPORT_SECONDS:
            before, self._seen = self._seen, _backlogs(self._ports)
            moves = any(
                descriptor in before and before[descriptor][1] and delivered > before[descriptor][0]
                for descriptor, (delivered, _) in self._seen.items()
            )
        if moves:
            self._moved_at, self._advanced = time.monotonic(), self._advanced + 1
        note_moved(int(moves))
        return time.monotonic() - self._moved_at

    def run(self, start: Callable[[], Awaitable[Any]], extra_seconds: float = 0) -> Any:
        """The result of one of obstore's async calls, which alone can be cancelled. Its loop runs on this thread."""

        async def call() -> Any:
            try:
                return await start()
            except BaseException as error:
                if not is_obstores(error):
                    raise
                return failure(type(error).__name__, str(error))

        async def watch() -> Any:
            request = asyncio.ensure_future(call())
            while not (await asyncio.wait([request], timeout=REPORT_SECONDS))[0]:
                if self.look() > STALL_SECONDS + extra_seconds:
                    return RequestError(errno.ETIMEDOUT, f"nothing has moved for {STALL_SECONDS:g} s")
            return request.result()

        self._moved_at = time.monotonic()
        if isinstance(result := asyncio.run(watch()), OSError):
            raise result
        return result
