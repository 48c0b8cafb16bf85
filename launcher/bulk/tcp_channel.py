"""One agent's end of the binary channel."""

from __future__ import annotations

import contextlib
import mmap
import os
import socket
from collections.abc import Generator, Sequence

from safelaunch.bulk import BLOCK_BYTES, ShelfConnection

from ..protocol.membership import Node
from .interfaces import Blob, Finder, Span
from .server import BulkServer
from .shelves import shelf_on

_WINDOW_BYTES = 4 * BLOCK_BYTES


class TcpChannel:
    """A `BulkChannel`. It has no port and no thread until it is told to listen, so a job of one node has none."""

    def __init__(self, secret: str, seconds: float) -> None:
        self._secret, self._seconds = secret, seconds
        self._finders: list[Finder] = []

    def listen(self, listener: socket.socket) -> None:
        BulkServer(listener, self._secret, self._find, self._seconds)

    def serve(self, find: Finder) -> None:
        self._finders.append(find)

    def _find(self, shelf: str, name: str) -> Blob | None:
        return next((blob for find in self._finders if (blob := find(shelf, name)) is not None), None)

    def fetch(self, node: Node, shelf: str, spans: Sequence[Span]) -> list[str]:
        checksums = []
        with contextlib.closing(ShelfConnection(shelf_on(node, shelf))) as connection:
            for span in spans:
                with contextlib.closing(_windows(span)) as windows:
                    place = span.name, span.offset, span.nbytes
                    checksums.append(connection.read(*place, windows, self._seconds, span.checksum or True))
        return checksums


def _windows(span: Span) -> Generator[memoryview, None, None]:
    """The span's place, a part at a time. Mapping all its pages at once costs half as much as a fault for each."""
    end = span.at + span.nbytes
    for start in range(span.at, end, _WINDOW_BYTES):
        first, last = start - start % mmap.PAGESIZE, min(start + _WINDOW_BYTES, end)
        os.posix_fallocate(span.into.descriptor, first, last - first)
        with (
            mmap.mmap(span.into.descriptor, last - first, mmap.MAP_SHARED | mmap.MAP_POPULATE, offset=first) as mapped,
            memoryview(mapped) as whole,
            whole[start - first :] as window,
        ):
            yield window
