"""A bucket as a worker reaches it: through its agent, which alone has a client.

Each call is one frame on a Unix socket, and is answered by one. A frame is a line of JSON and some bytes. An upload's
frame is followed by one for each part and an empty one, so an upload that is broken off never passes for a whole one.
"""

from __future__ import annotations

import contextlib
import errno
import json
import os
import select
import socket
import struct
import threading
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

from .errors import StorageError
from .sinks import Sink
from .storage import OpenFile, Storage
from .transfer import note_moved

PART_BYTES = 1 << 22  # at most, in one frame of an upload
_LENGTHS = struct.Struct("!IQ")
_BUFFER_BYTES = 1 << 21  # the kernel may grant less
_PATIENCE_MILLISECONDS = 200

Waiting = Callable[[], contextlib.AbstractContextManager[None]]


class FrameSocket:
    def __init__(self, connection: socket.socket) -> None:
        self.socket = connection
        connection.settimeout(None)  # the script may have set a default
        connection.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, _BUFFER_BYTES)

    def send(self, fields: object, *parts: bytes | bytearray | memoryview, held_up: Callable[[], object] = int) -> None:
        """`held_up` is called each time that the socket's send timeout passes, if it has one."""
        text = json.dumps(fields).encode()
        for data in (_LENGTHS.pack(len(text), sum(map(len, parts))) + text, *filter(len, parts)):
            view = memoryview(data).cast("B")
            while True:
                with contextlib.suppress(BlockingIOError):
                    view = view[self.socket.send(view, socket.MSG_NOSIGNAL) :]
                if not view:
                    break
                held_up()

    def receive(self) -> tuple[Any, int]:
        """The next frame's fields, and the number of its bytes, which the caller must take."""
        text, nbytes = _LENGTHS.unpack(self.take(_LENGTHS.size))
        return json.loads(self.take(text)), nbytes

    def take(self, nbytes: int) -> bytes:
        data = self.socket.recv(nbytes, socket.MSG_WAITALL) if nbytes else b""
        if len(data) < nbytes:
            self.take_into(memoryview(rest := bytearray(nbytes - len(data))))
            data += rest
        return data

    def take_into(self, memory: memoryview) -> None:
        while memory:
            if not (nbytes := self.socket.recv_into(memory, 0, socket.MSG_WAITALL)):
                raise ConnectionResetError(errno.ECONNRESET, "the other side has gone")
            memory = memory[nbytes:]

    def is_readable(self, milliseconds: int) -> bool:
        poller = select.poll()
        poller.register(self.socket, select.POLLIN)
        return bool(poller.poll(milliseconds))

    def shut(self) -> None:
        """End it for every thread, and for a fork that has the descriptor too."""
        with contextlib.suppress(OSError):
            self.socket.shutdown(socket.SHUT_RDWR)

    def close(self) -> None:
        self.shut()
        self.socket.close()


def error_fields(error: OSError) -> dict[str, object]:
    file = None if error.filename is None else str(error.filename)
    return {"error": (error.errno, error.strerror or str(error), file), "retried": isinstance(error, StorageError)}


def _answer(frames: FrameSocket) -> tuple[Any, int]:
    while "moved" in (frame := frames.receive())[0]:
        note_moved(0)
    _raise_error_in(frame[0])
    return frame[0].get("result"), frame[1]


def _raise_error_in(fields: Any) -> None:
    if "error" in fields:
        raise (StorageError if fields["retried"] else OSError)(*fields["error"])


class RelayedStorage(Storage):
    """It keeps a connection only while a file is open, since the script may close descriptors or fork."""

    def __init__(self, address: str, waiting: Waiting = contextlib.nullcontext) -> None:
        """`waiting` is entered around a call that takes long."""
        self._address, self._waiting = address, waiting
        self._lock = threading.Lock()
        self._idle: list[FrameSocket] = []
        self._open: set[OpenFile] = set()

    def put(self, path: Path, data: bytes) -> None:
        self._call("put", path, data=data)

    def put_if_absent(self, path: Path, parts: Iterable[bytes] = ()) -> None:
        with contextlib.closing(self.writer(path)) as sink:
            for part in parts:
                sink.write(part)
            sink.finish()

    def writer(self, path: Path, nbytes: int = 0) -> Sink:
        return _RelayedSink(self._connect(), path, nbytes)

    def get(self, path: Path, start: int = 0, length: int | None = None) -> bytes:
        with self._asking("get", path, start, length) as (frames, _, nbytes):
            return frames.take(nbytes)

    def size(self, path: Path) -> int:
        return int(self._call("size", path))

    def list(self, folder: Path) -> Sequence[str]:
        return tuple(self._call("list", folder))

    def delete(self, path: Path) -> None:
        self._call("delete", path)

    def clone(self, source: Path, target: Path) -> None:
        self._call("clone", target, str(source))
        note_moved(0)

    def file(self, path: Path) -> OpenFile:
        return _RelayedFile(self, path)

    def read_into(self, file: OpenFile, path: Path, memory: memoryview, position: int) -> int:
        self._open.add(file)
        with self._asking("read", path, position, len(memory)) as (frames, _, nbytes):
            frames.take_into(memory[:nbytes])
            return nbytes

    def release(self, file: OpenFile) -> None:
        self._open.discard(file)
        self._close_idle()

    def _call(self, name: str, path: Path, *arguments: object, data: bytes = b"") -> Any:
        with self._asking(name, path, *arguments, data=data) as (_, result, _):
            return result

    @contextlib.contextmanager
    def _asking(
        self, name: str, path: Path, *arguments: object, data: bytes = b""
    ) -> Iterator[tuple[FrameSocket, Any, int]]:
        with self._lock:
            idle = self._idle.pop() if self._idle else None
        try:
            with contextlib.ExitStack() as failing:
                failing.callback((frames := idle or self._connect()).close)
                frames.send([name, str(path), *arguments], data)
                with contextlib.nullcontext() if frames.is_readable(_PATIENCE_MILLISECONDS) else self._waiting():
                    answer = _answer(frames)
                yield frames, *answer
                failing.pop_all()
        except StorageError:
            raise
        except OSError as error:
            if name in ("clone", "put", "delete") or error.errno == errno.ENOENT:
                raise
            raise StorageError(error.errno, error.strerror, str(path)) from error  # it says nothing about the data
        with self._lock:
            self._idle.append(frames)
        self._close_idle()

    def _connect(self) -> FrameSocket:
        frames = FrameSocket(socket.socket(socket.AF_UNIX))
        try:
            frames.socket.connect(f"\0{self._address}")
        except OSError as error:
            frames.close()
            raise OSError(error.errno, f"the agent cannot be reached: {os.strerror(error.errno or 0)}") from error
        return frames

    def _close_idle(self) -> None:
        with self._lock:
            while self._idle and not self._open:
                self._idle.pop().close()


class _RelayedFile:
    def __init__(self, storage: RelayedStorage, path: Path) -> None:
        self._storage, self._path = storage, path

    def read_into(self, memory: memoryview, position: int) -> int:
        return self._storage.read_into(self, self._path, memory, position)

    def close(self) -> None:
        self._storage.release(self)


class _RelayedSink:
    def __init__(self, frames: FrameSocket, path: Path, nbytes: int) -> None:
        self._frames = frames
        timeout = struct.pack("ll", 0, 1000 * _PATIENCE_MILLISECONDS)
        frames.socket.setsockopt(socket.SOL_SOCKET, socket.SO_SNDTIMEO, timeout)
        self._send(["upload", str(path), nbytes])

    def write(self, data: bytes | bytearray | memoryview) -> None:
        view = memoryview(data)
        for start in range(0, len(view), PART_BYTES):
            self._send(None, part := view[start : start + PART_BYTES])
            note_moved(len(part))

    def finish(self) -> None:
        self._send(None)
        _answer(self._frames)

    def close(self) -> None:
        self._frames.close()

    def _send(self, fields: object, *parts: memoryview) -> None:
        try:
            self._frames.send(fields, *parts, held_up=self._hear)
        except ConnectionError:
            with contextlib.suppress(ConnectionError):
                _answer(self._frames)  # the agent has said why it takes no more
            raise

    def _hear(self) -> None:
        """The agent takes nothing now, as its link is slow or other uploads come first. It says if the link moves."""
        while self._frames.is_readable(0):
            _raise_error_in(self._frames.receive()[0])
            note_moved(0)
