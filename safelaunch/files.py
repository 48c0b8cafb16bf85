"""The few file operations that durability rests on."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Iterable, Iterator
from pathlib import Path

from .locations import require_local
from .transfer import note_moved

_WRITE_BYTES = 1 << 23  # in one call, so that a slow write is seen to move
_BUFFER_BYTES = 1 << 18
_WRITEBACK_BYTES = 1 << 24
_UNSYNCED_BYTES = 1 << 29  # a sync shows no progress, so none may have so much to do that it looks like a stall


def write_all(descriptor: int, data: bytes | bytearray | memoryview) -> None:
    view = memoryview(data)
    while view:
        written = os.write(descriptor, view[:_WRITE_BYTES])
        view = view[written:]
        note_moved(written)


class SteadyWriter:
    """Appends to a new file, and has the disk keep up, so that the last sync has little left to do."""

    def __init__(self, descriptor: int) -> None:
        self._descriptor = descriptor
        self._size = self._handed_over = self._synced = 0

    def write(self, data: bytes | bytearray | memoryview) -> None:
        write_all(self._descriptor, data)
        self._size += len(data)
        if (length := self._size - self._handed_over) >= _WRITEBACK_BYTES:
            with contextlib.suppress(OSError):
                os.posix_fadvise(self._descriptor, self._handed_over, length, os.POSIX_FADV_DONTNEED)
            self._handed_over = self._size
            if self._size - self._synced >= _UNSYNCED_BYTES:
                os.fdatasync(self._descriptor)
                self._synced = self._size


def batches(parts: Iterable[bytes]) -> Iterator[bytes | bytearray]:
    """The same bytes, with small parts joined so that they take few system calls."""
    buffer = bytearray()
    for part in parts:
        if len(part) >= _BUFFER_BYTES:
            yield from (buffer, part)
            buffer = bytearray()
        else:
            buffer += part
            if len(buffer) >= _BUFFER_BYTES:
                yield buffer
                buffer = bytearray()
    yield buffer


def sync_directory(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY | os.O_DIRECTORY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def sync_tree(folder: Path) -> None:
    """Call it before a folder gets its name, or a power cut could leave the name without the contents."""
    for parent, _, names in os.walk(folder):
        for path in (Path(parent, name) for name in names):
            if path.is_file() and not path.is_symlink():
                with open(path, "rb") as file:
                    os.fsync(file.fileno())
        sync_directory(Path(parent))


def text_bytes(text: str) -> bytes:
    """UTF-8, with an escape for what it cannot hold, such as the stray bytes of a file's name."""
    return text.encode("utf-8", "backslashreplace")


def replace_text(path: Path, text: str) -> None:
    replace_bytes(path, text_bytes(text))


def replace_bytes(path: Path, data: bytes) -> None:
    """Write so that a reader sees the old file or the new one, never half of one."""
    require_local(path).parent.mkdir(parents=True, exist_ok=True)
    temporary = path.with_name(f".{path.name}.{os.urandom(4).hex()}")  # hosts share process ids
    try:
        temporary.write_bytes(data)
        temporary.replace(path)
    except OSError:
        temporary.unlink(missing_ok=True)
        raise
