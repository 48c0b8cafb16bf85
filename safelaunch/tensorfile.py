"""A checkpoint's data file: tensors end to end, each readable by `torch.load` and by a plain read.

`torch.distributed.checkpoint` calls `torch.load` on a slice of the file. Each slice here is in `torch.save`'s
stream format, a short header and then the raw bytes, so a tensor of any size is written block by block without a
copy, and read straight into its place.
"""

from __future__ import annotations

import contextlib
import os
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path

import xxhash

from .dcp_format import header
from .files import write_all
from .messages import Stored, Written

_BUFFER_BYTES = 1 << 18
_WRITEBACK_BYTES = 1 << 24


def contiguous_strides(sizes: Sequence[int]) -> tuple[int, ...]:
    strides, stride = [], 1
    for length in reversed(sizes):
        strides.append(stride)
        stride *= max(length, 1)
    return tuple(reversed(strides))


def aligned(nbytes: int) -> int:
    """The room that a tensor takes in a snapshot's buffer."""
    return -(-nbytes // 64) * 64


class FileWriter:
    """Writes a new file, with its checksum. An existing file is never opened."""

    def __init__(self, path: Path) -> None:
        self._name = path.name
        self._descriptor = os.open(path, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o666)
        self._checksum = xxhash.xxh3_128()
        self._buffer = bytearray()
        self._size = self._handed_over = 0
        self._stored: list[Stored] = []

    def __enter__(self) -> FileWriter:
        return self

    def __exit__(self, *exception: object) -> None:
        os.close(self._descriptor)

    def add_tensor(
        self,
        key: str,
        dtype: str,
        sizes: Sequence[int],
        strides: Sequence[int],
        nbytes: int,
        blocks: Iterable[bytes | memoryview],
    ) -> None:
        start = self._size
        self.add(header(dtype, sizes, strides, nbytes))
        self._stored.append(Stored(key, tuple(strides), start, self._size))
        for block in blocks:
            self.add(block)

    def add(self, data: bytes | memoryview) -> None:
        self._size += len(data)
        if len(data) < _BUFFER_BYTES:
            self._buffer += data
            if len(self._buffer) >= _BUFFER_BYTES:
                self._flush()
        else:
            self._flush()
            self._write(data)
        if self._size - self._handed_over >= _WRITEBACK_BYTES:
            # This starts the disk on what is written so far, so the last fsync has little left to do.
            with contextlib.suppress(OSError):
                length = self._size - self._handed_over
                os.posix_fadvise(self._descriptor, self._handed_over, length, os.POSIX_FADV_DONTNEED)
            self._handed_over = self._size

    def finish(self) -> Written:
        self._flush()
        os.fsync(self._descriptor)
        return Written(self._name, self._size, self._checksum.hexdigest(), tuple(self._stored))

    def _flush(self) -> None:
        buffered, self._buffer = self._buffer, bytearray()
        self._write(buffered)

    def _write(self, data: bytes | bytearray | memoryview) -> None:
        self._checksum.update(data)
        write_all(self._descriptor, data)


def file_checksum(path: Path, on_read: Callable[[int], None] = lambda nbytes: None) -> str:
    checksum, buffer = xxhash.xxh3_128(), memoryview(bytearray(_BUFFER_BYTES))
    with open(path, "rb", buffering=0) as file:
        while length := file.readinto(buffer):
            checksum.update(buffer[:length])
            on_read(length)
    return checksum.hexdigest()
