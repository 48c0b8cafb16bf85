"""Serves buckets to this node's workers, with a thread for each connection. `RelayedStorage` is the other side."""

from __future__ import annotations

import contextlib
import errno
import math
import socket
import struct
import threading
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from safelaunch.locations import location
from safelaunch.range_cache import CAPACITY_BYTES, CachedFile, RangeCache
from safelaunch.relay import FrameSocket, error_fields
from safelaunch.storage import SizedParts, Storage
from safelaunch.transfer import REPORT_SECONDS, Transfer

from ..loop import Loop
from . import cgroup
from .private_socket import PrivateListener

_LEAST_CACHE_BYTES = 1 << 25
_CACHE_SHARE = 8  # of the free memory, one part in so many
_TIDY_SECONDS = 5.0
SILENT_SECONDS = 30.0  # of a writer, whose upload holds memory that the others wait for


class StorageRelay:
    """It lasts for one attempt. An upload that is under way at its end is broken off."""

    def __init__(self, loop: Loop, storage_of: Callable[[Path], Storage], ranks: int) -> None:
        self._loop, self._storage_of = loop, storage_of
        self._cache = RangeCache(
            lambda path, start, length: storage_of(path).view(path, start, length),
            lambda path: storage_of(path).size(path),
            max(_LEAST_CACHE_BYTES, min(2 * CAPACITY_BYTES, cgroup.free_memory() // _CACHE_SHARE)),
            ranks,
        )
        self._connections: set[FrameSocket] = set()
        self._closed = False
        self._listener = PrivateListener(loop, socket.SOMAXCONN, self._accept)
        self.address = self._listener.address
        loop.later(_TIDY_SECONDS, self._tidy)

    def close(self) -> None:
        self._closed = True
        self._listener.close()
        for frames in list(self._connections):
            frames.shut()

    def _tidy(self) -> None:
        self._cache.forget()
        if not self._closed:
            self._loop.later(_TIDY_SECONDS, self._tidy)

    def _accept(self, connection: socket.socket, pid: int) -> None:
        self._connections.add(frames := FrameSocket(connection))
        threading.Thread(target=self._serve, args=(frames, pid), name="safelaunch-relay", daemon=True).start()

    def _serve(self, frames: FrameSocket, pid: int) -> None:
        files: dict[str, CachedFile] = {}
        try:
            with contextlib.suppress(OSError):  # the worker has gone
                while True:
                    (name, text, *arguments), nbytes = frames.receive()
                    data = frames.take(nbytes)
                    try:
                        if name != "read":
                            self._do(frames, name, location(text), arguments, data)
                            continue
                        if text not in files:
                            files[text] = CachedFile(self._cache, location(text), pid)
                        frames.send({}, *files[text].read(*arguments))
                    except OSError as error:
                        frames.send(error_fields(error))
                        return
        finally:
            self._loop.post(lambda: self._drop(frames))
            frames.shut()

    def _drop(self, frames: FrameSocket) -> None:
        self._connections.discard(frames)
        frames.close()

    def _do(self, frames: FrameSocket, name: str, path: Path, arguments: list[Any], data: bytes) -> None:
        storage = self._storage_of(path)
        if name == "get":
            frames.send({}, storage.get(path, *arguments))
            return
        work: dict[str, Callable[[], object]] = {
            "put": lambda: storage.put(path, data),
            "upload": lambda: self._upload(frames, storage, path, *arguments),
            "size": lambda: storage.size(path),
            "list": lambda: list(storage.list(path)),
            "delete": lambda: storage.delete(path),
            "clone": lambda: storage.clone(location(arguments[0]), path),
        }
        frames.send({"result": work[name]()})

    def _upload(self, frames: FrameSocket, storage: Storage, path: Path, about: int) -> None:
        """The worker counts what it sends. While it waits for us, it is told that the upload still moves."""
        told_at = -math.inf

        def parts() -> Iterator[bytes]:
            limit = struct.pack("2l", int(SILENT_SECONDS), int(SILENT_SECONDS % 1 * 1e6))
            frames.socket.setsockopt(socket.SOL_SOCKET, socket.SO_RCVTIMEO, limit)
            try:
                while nbytes := frames.receive()[1]:
                    yield frames.take(nbytes)
            except BlockingIOError:
                raise TimeoutError(errno.ETIMEDOUT, f"it sent its agent nothing for {SILENT_SECONDS:g} s") from None

        def tell(transfer: Transfer) -> None:
            nonlocal told_at
            if self._closed:
                raise OSError(errno.ECANCELED, "it was given up")
            if (now := time.monotonic()) - told_at >= REPORT_SECONDS and transfer.take_moved():
                told_at = now
                frames.send({"moved": True})

        Transfer(tell).run(lambda: storage.put_if_absent(path, SizedParts(parts(), about) if about else parts()))
