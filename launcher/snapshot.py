"""A copy of one commit in memory that the agent owns, and how it becomes a checkpoint's files."""

from __future__ import annotations

import mmap
import os
import threading
import weakref
from collections.abc import Iterator
from concurrent.futures import Future
from dataclasses import dataclass
from pathlib import Path

import torch

from safelaunch.checkpoint import DATA_SUFFIX
from safelaunch.errors import NotFiniteError
from safelaunch.messages import Piece, Stored
from safelaunch.tensorfile import FileWriter
from safelaunch.tensors import dtype_named, is_finite

from .coverage import Plan
from .evidence import Copies
from .loop import in_thread
from .rescue import RescueError, Share

_BLOCK_BYTES = 1 << 20


class Buffer:
    """A memfd: it needs no room in /dev/shm, and no resource tracker deletes it when a worker dies."""

    def __init__(self, nbytes: int) -> None:
        self.nbytes = nbytes
        self.descriptor = os.memfd_create("safelaunch-snapshot")
        weakref.finalize(self, os.close, self.descriptor)
        os.ftruncate(self.descriptor, nbytes)

    def read(self, position: int, length: int) -> bytes:
        return os.pread(self.descriptor, length, position)


@dataclass(frozen=True)
class Part:
    rank: int
    buffer: Buffer
    copies: tuple[tuple[Copies, Stored], ...]


@dataclass(frozen=True, eq=False)
class Snapshot:
    plan: Plan
    parts: tuple[Part, ...]
    side: int  # which of the two sets of buffers it is in

    def write(self, folder: Path, abandoned: threading.Event) -> list[Share]:
        futures: list[Future[Share]] = [in_thread(_write_part, part, folder, abandoned) for part in self.parts]
        for future in futures:
            future.exception()  # all must have ended before the caller clears up after one
        return [future.result() for future in futures]


def _write_part(part: Part, folder: Path, abandoned: threading.Event) -> Share:
    memory, name = memoryview(mmap.mmap(part.buffer.descriptor, part.buffer.nbytes)), f"__{part.rank}_0{DATA_SUFFIX}"

    def blocks(piece: Piece, start: int) -> Iterator[memoryview]:
        for position in range(start, start + piece.nbytes, _BLOCK_BYTES):
            if abandoned.is_set():
                raise RescueError("it was given up")
            block = memory[position : min(position + _BLOCK_BYTES, start + piece.nbytes)]
            if piece.finite and not is_finite(torch.frombuffer(block, dtype=dtype_named(piece.dtype))):
                raise NotFiniteError(piece.key)
            yield block

    with FileWriter(folder / name) as file:
        for copies, stored in part.copies:
            piece = copies.piece
            file.add_tensor(
                piece.key, piece.dtype, piece.sizes, stored.strides, piece.nbytes, blocks(piece, stored.data)
            )
        return Share(part.rank, name, [copies for copies, _ in part.copies], 0.0, file.finish())
