"""A checkpoint's files as memfds, in which workers and agents hand them to each other."""

from __future__ import annotations

import fcntl
import os
import weakref
from collections.abc import Callable
from dataclasses import dataclass
from typing import Protocol

from .messages import Message

_SEALS = fcntl.F_SEAL_WRITE | fcntl.F_SEAL_GROW | fcntl.F_SEAL_SHRINK


@dataclass(frozen=True)
class Handed(Message):
    """From a worker, before its `Written`: a whole file, whose descriptor comes with this."""

    folder: str
    file: str


class MemoryFile:
    """A memfd that is open for as long as this object is referred to. Its readers share a position, so use `pread`."""

    def __init__(self, descriptor: int) -> None:
        self.descriptor = descriptor
        weakref.finalize(self, os.close, descriptor).atexit = False

    @classmethod
    def create(cls, folder: str, file: str) -> MemoryFile:
        """An empty one. Its names are for those who look into /proc."""
        return cls(os.memfd_create(f"safelaunch-held/{folder}/{file}", os.MFD_CLOEXEC | os.MFD_ALLOW_SEALING))

    @property
    def nbytes(self) -> int:
        return os.fstat(self.descriptor).st_size

    def seal(self) -> None:
        """From now on no process can change it. Raises OSError while it is mapped for writing."""
        fcntl.fcntl(self.descriptor, fcntl.F_ADD_SEALS, _SEALS)


class AgentMemory(Protocol):
    """An agent's held files, as a writer reaches them."""

    def find(self, folder: str, name: str) -> MemoryFile | None: ...

    def take(self, folder: str, name: str, file: MemoryFile) -> None: ...


# Takes a whole file, after the name of its checkpoint and its own.
Hand = Callable[[str, str, MemoryFile], None]
