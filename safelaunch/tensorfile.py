"""A checkpoint's data file: tensors end to end, each readable by `torch.load` and by a plain read.

`torch.distributed.checkpoint` calls `torch.load` on a slice of the file. Each slice here is in `torch.save`'s
stream format, a short header and then the raw bytes, so a tensor of any size is written block by block without a
copy, and read straight into its place.
"""

from __future__ import annotations

import math
import os
from collections.abc import Iterable, Sequence
from pathlib import Path

from .block_sums import FileSums
from .dcp_format import header
from .files import write_all
from .folder_storage import FILE_SYSTEM
from .free_memory import check_room, free_memory
from .memfiles import Hand, MemoryFile
from .messages import Stored, Written
from .pages import HUGE_BYTES, make_huge_pages
from .sinks import FileSink, Sink
from .storage import Storage

_BUFFER_BYTES = 1 << 18
_LOOKS_AT_MEMORY = 64  # a writer looks again when it has taken this fraction of what was free, since others take too
_LEAST_UNLOOKED_BYTES = 1 << 20
_HUGE_STRETCH_BYTES = 1 << 24  # asked for at once, since each request interrupts the other processors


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
    """Writes a new file, with its checksums. An existing file is never opened."""

    def __init__(self, path: Path, nbytes: int = 0, storage: Storage = FILE_SYSTEM) -> None:
        """It will have about `nbytes`."""
        self._name, self._output = path.name, self._create(path, nbytes, storage)
        self._sums = FileSums()
        self._buffer = bytearray()
        self._size = 0
        self._stored: list[Stored] = []

    def _create(self, path: Path, nbytes: int, storage: Storage) -> Sink:
        return storage.writer(path, nbytes)

    def __enter__(self) -> FileWriter:
        return self

    def __exit__(self, *exception: object) -> None:
        self._output.close()

    def add_tensor(
        self,
        key: str,
        dtype: str,
        sizes: Sequence[int],
        strides: Sequence[int],
        nbytes: int,
        blocks: Iterable[bytes | memoryview],
    ) -> Stored:
        start = self._size
        self.add(header(dtype, sizes, strides, nbytes))
        self._stored.append(stored := Stored(key, tuple(strides), start, self._size))
        for block in blocks:
            self.add(block)
        return stored

    def add(self, data: bytes | memoryview) -> None:
        self._size += len(data)
        if len(data) < _BUFFER_BYTES:
            self._buffer += data
            if len(self._buffer) >= _BUFFER_BYTES:
                self._flush()
        else:
            self._flush()
            self._write(data)

    def finish(self) -> Written:
        self._flush()
        self._output.write(self._sums.finish())
        self._keep()
        entry = self._sums.entry
        return Written(self._name, entry.size, entry.checksum, tuple(self._stored), table=entry.table)

    def _keep(self) -> None:
        self._output.finish()

    def _flush(self) -> None:
        buffered, self._buffer = self._buffer, bytearray()
        self._write(buffered)

    def _write(self, data: bytes | bytearray | memoryview) -> None:
        self._sums.add(data)
        self._put(data)

    def _put(self, data: bytes | bytearray | memoryview) -> None:
        self._output.write(data)


class MemoryWriter(FileWriter):
    """Writes the same bytes into memory, and gives the whole file to `hand`. Raises OSError if memory is short."""

    def __init__(self, path: Path, hand: Hand) -> None:
        self._folder, self._hand = path.parent.name, hand
        self._file = MemoryFile.create(self._folder, path.name)
        self._unlooked = _LEAST_UNLOOKED_BYTES
        self._position = self._allowance = 0
        self._huge_until: float = HUGE_BYTES  # a small file gets no huge page
        super().__init__(path)

    def _create(self, path: Path, nbytes: int, storage: Storage) -> Sink:
        self._descriptor = os.dup(self._file.descriptor)
        return FileSink(self._descriptor)

    def _put(self, data: bytes | bytearray | memoryview) -> None:
        if (unlooked := self._unlooked - len(data)) < 0:
            self._allowance = check_room(len(data), free_memory()) // _LOOKS_AT_MEMORY
            unlooked = max(_LEAST_UNLOOKED_BYTES, self._allowance)
        self._unlooked = unlooked
        self._position += len(data)
        while self._huge_until < self._position:
            self._make_pages()
        write_all(self._descriptor, data)

    def _make_pages(self) -> None:
        """Huge ones are made, filled and freed in a third of the time. They lie ahead of the bytes, so need room."""
        start, nbytes = int(self._huge_until), min(int(self._huge_until), _HUGE_STRETCH_BYTES)
        is_made = nbytes <= self._allowance and make_huge_pages(self._descriptor, start, nbytes)
        self._huge_until = start + nbytes if is_made else math.inf

    def _keep(self) -> None:
        os.ftruncate(self._descriptor, self._sums.entry.size)
        self._hand(self._folder, self._name, self._file)
