"""New objects that are written piece by piece, for a writer that cannot hand over an iterator."""

from __future__ import annotations

import contextvars
import errno
import os
import threading
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from typing import Protocol

from .files import SteadyWriter

_WAITING_BYTES = 1 << 22


class Sink(Protocol):
    def write(self, data: bytes | bytearray | memoryview) -> None:
        """The caller may reuse `data` afterwards."""

    def finish(self) -> None:
        """The object is whole. Once this has returned, it is on the storage."""

    def close(self) -> None:
        """It never waits. What was not finished is left short, or does not appear."""


class FileSink:
    """Takes over the descriptor of an empty file."""

    def __init__(self, descriptor: int) -> None:
        self._descriptor, self._output = descriptor, SteadyWriter(descriptor)

    def write(self, data: bytes | bytearray | memoryview) -> None:
        self._output.write(data)

    def finish(self) -> None:
        os.fsync(self._descriptor)

    def close(self) -> None:
        os.close(self._descriptor)


class IteratorSink:
    """Runs `put` on a thread, in the caller's transfer, with what is written as its parts."""

    def __init__(self, put: Callable[[Iterable[bytes]], None]) -> None:
        self._changed = threading.Condition()
        self._waiting: deque[bytes] = deque()
        self._finished = self._closed = self._ended = False
        self._error: BaseException | None = None
        run = contextvars.copy_context().run
        threading.Thread(target=run, args=(self._run, put), name="safelaunch-upload", daemon=True).start()

    def write(self, data: bytes | bytearray | memoryview) -> None:
        part = bytes(data)
        with self._changed:
            self._changed.wait_for(lambda: self._ended or sum(map(len, self._waiting)) < _WAITING_BYTES)
            if self._error is not None:
                raise self._error
            self._waiting.append(part)
            self._changed.notify_all()

    def finish(self) -> None:
        with self._changed:
            self._finished = True
            self._changed.notify_all()
            self._changed.wait_for(lambda: self._ended)
        if self._error is not None:
            raise self._error

    def close(self) -> None:
        with self._changed:
            self._closed = True
            self._waiting.clear()
            self._changed.notify_all()

    def _run(self, put: Callable[[Iterable[bytes]], None]) -> None:
        try:
            put(self._parts())
        except BaseException as error:
            self._error = error
        with self._changed:
            self._ended = True
            self._changed.notify_all()

    def _parts(self) -> Iterator[bytes]:
        while True:
            with self._changed:
                self._changed.wait_for(lambda: self._waiting or self._finished or self._closed)
                if self._closed:
                    raise OSError(errno.ECANCELED, "it was given up")
                if not self._waiting:
                    return
                part = self._waiting.popleft()
                self._changed.notify_all()
            yield part
