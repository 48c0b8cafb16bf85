"""Reads from a file system that other machines write to, and that may fail for a while.

Every read of a run directory ends in one of three ways: with the bytes as they are now, with FileNotFoundError if the
name is really not there, or with StorageError. The last says nothing about the data, so nothing is passed over for it.
"""

from __future__ import annotations

import contextlib
import ctypes
import errno
import os
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import TypeVar

from .errors import StorageError
from .locations import require_local
from .messages import Refused

T = TypeVar("T")

RETRY_SECONDS = 20.0  # of pauses, for one read
_FIRST_PAUSE, _LONGEST_PAUSE = 0.05, 2.0
ABSENT = (FileNotFoundError, NotADirectoryError, IsADirectoryError)  # what the storage holds, and no fault of its

_statx = getattr(ctypes.CDLL(None, use_errno=True), "statx", None)
_AT_EMPTY_PATH, _AT_STATX_FORCE_SYNC, _STATX_BASIC_STATS, _STATX_BYTES = 0x1000, 0x2000, 0x7FF, 256


@dataclass(frozen=True)
class Unreadable(Refused):
    """From a worker: its restore has got a StorageError. That ends its node, and not the job."""


def retried(path: Path, read: Callable[[], T], pause: Callable[[float], None]) -> T:
    """Call `read` until the storage answers. Raises StorageError if it has not done so in RETRY_SECONDS."""
    waited, seconds = 0.0, _FIRST_PAUSE
    while True:
        try:
            return read()
        except (StorageError, *ABSENT):
            raise
        except OSError as error:
            if waited >= RETRY_SECONDS:
                raise StorageError(error.errno, error.strerror or str(error), str(path)) from error
        pause(seconds)
        waited, seconds = waited + seconds, min(2 * seconds, _LONGEST_PAUSE)


def open_fresh(path: Path, flags: int = os.O_RDONLY) -> int:
    """Open a file or a folder, past what this machine remembers of its size, its entries or its absence."""
    try:
        descriptor = os.open(path, flags)
    except FileNotFoundError:
        require_local(path)
        if not _is_listed(path):
            raise
        try:
            descriptor = os.open(path, flags)
        except FileNotFoundError as error:
            if path.is_symlink():  # to nothing
                raise
            raise OSError(errno.ESTALE, "its folder lists it, but it cannot be opened") from error
    try:
        _refresh(descriptor)
    except OSError:
        os.close(descriptor)
        raise
    return descriptor


def _is_listed(path: Path) -> bool:
    """A fresh look at the folder also makes NFS forget which names it has found missing there."""
    if path.parent == path:
        return False
    try:
        descriptor = open_fresh(path.parent, os.O_RDONLY | os.O_DIRECTORY)
    except (FileNotFoundError, PermissionError):
        return False
    try:
        return path.name in os.listdir(descriptor)
    finally:
        os.close(descriptor)


def _refresh(descriptor: int) -> None:
    """Have the kernel ask the server for the attributes.

    Opening does that on NFS, unless it is mounted with `nocto`. Under FUSE it does not, and even a read then ends at
    the size that was cached. Where there is no `statx`, opening has to do.
    """
    if _statx is not None:
        flags, result = _AT_EMPTY_PATH | _AT_STATX_FORCE_SYNC, ctypes.create_string_buffer(_STATX_BYTES)
        failed = _statx(descriptor, b"", flags, _STATX_BASIC_STATS, result)
        if failed and (number := ctypes.get_errno()) not in (errno.ENOSYS, errno.EPERM, errno.EINVAL):
            raise OSError(errno.ESTALE if number == errno.ENOENT else number, os.strerror(number))


def is_folder(entry: os.DirEntry[str], folder: Path) -> bool:
    """As `entry.is_dir`, which says no if it has to look the name up and a cache says that there is none."""
    if entry.is_dir():
        return True
    if entry.is_file() or entry.is_symlink():
        return False
    try:
        os.close(open_fresh(folder / entry.name, os.O_RDONLY | os.O_DIRECTORY))
    except ABSENT:
        return False
    return True


class SteadyFile:
    """A file that is opened when it is first read, and again after each error, since its handle may be stale."""

    def __init__(
        self, path: Path, opener: Callable[[Path], int], retry: Callable[[Path, Callable[[], int]], int]
    ) -> None:
        self._path, self._opener, self._retry = path, opener, retry
        self._descriptor: int | None = None

    def read_into(self, memory: memoryview, position: int) -> int:
        """Returns how many bytes were read, which is 0 at the file's end."""

        def read() -> int:
            try:
                if self._descriptor is None:
                    self._descriptor = self._opener(self._path)
                return os.preadv(self._descriptor, [memory], position)
            except OSError:
                self.close()
                raise

        return self._retry(self._path, read)

    def close(self) -> None:
        descriptor, self._descriptor = self._descriptor, None
        if descriptor is not None:
            with contextlib.suppress(OSError):
                os.close(descriptor)
