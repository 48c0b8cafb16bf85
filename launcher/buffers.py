"""The memory that holds this node's share of the snapshots, and how it becomes a checkpoint's files."""

from __future__ import annotations

import mmap
import os
import threading
import weakref
from collections.abc import Callable, Iterator
from pathlib import Path

import torch

from safelaunch.checkpoint import DATA_SUFFIX
from safelaunch.errors import NotFiniteError
from safelaunch.messages import Assign, Copied, Piece, Written
from safelaunch.tensorfile import FileWriter
from safelaunch.tensors import dtype_named, is_finite

from . import cgroup
from .loop import in_thread
from .orders import Flush, Flushed, Portion
from .rescue import RescueError, cause

_BLOCK_BYTES = 1 << 20


class Buffer:
    """A memfd: it needs no room in /dev/shm, and no resource tracker deletes it when a worker dies."""

    def __init__(self, nbytes: int) -> None:
        self.nbytes = nbytes
        self.descriptor = os.memfd_create("safelaunch-snapshot")
        weakref.finalize(self, os.close, self.descriptor)
        os.ftruncate(self.descriptor, nbytes)


class Buffers:
    def __init__(self) -> None:
        self._buffers: dict[tuple[int, int], Buffer] = {}
        self._orders: dict[int, Assign] = {}
        self._closed = threading.Event()

    def room(self) -> int:
        return cgroup.free_memory() + sum(buffer.nbytes for buffer in self._buffers.values())

    def provide(self, rank: int, order: Assign, record_bytes: int) -> Buffer:
        self._orders[rank] = order
        needed, buffer = order.record_at + record_bytes, self._buffers.get((order.buffer, rank))
        if buffer is None or buffer.nbytes < needed:
            buffer = self._buffers[order.buffer, rank] = Buffer(needed + record_bytes)
        return buffer

    def record(self, rank: int, reply: Copied) -> bytes:
        order = self._orders[rank]
        if reply.stored is None or reply.number != order.number:
            return b""
        return os.pread(self._buffers[order.buffer, rank].descriptor, reply.record, order.record_at)

    def writing(self, order: Flush) -> Callable[[], Flushed]:
        """The work, for another thread."""
        jobs = [(portion, self._buffers[order.side, portion.rank]) for portion in order.portions]

        def write() -> Flushed:
            futures = [in_thread(self._write, *job, Path(order.folder)) for job in jobs]
            for future in futures:
                future.exception()  # all must have ended before the leader clears up after one
            try:
                return Flushed(tuple(future.result() for future in futures))
            except (RescueError, NotFiniteError, OSError) as error:
                return Flushed((), cause(error))

        return write

    def _write(self, portion: Portion, buffer: Buffer, folder: Path) -> Written:
        memory = memoryview(mmap.mmap(buffer.descriptor, buffer.nbytes))

        def blocks(piece: Piece, start: int) -> Iterator[memoryview]:
            for position in range(start, start + piece.nbytes, _BLOCK_BYTES):
                if self._closed.is_set():
                    raise RescueError("it was given up")
                block = memory[position : min(position + _BLOCK_BYTES, start + piece.nbytes)]
                if piece.finite and not is_finite(torch.frombuffer(block, dtype=dtype_named(piece.dtype))):
                    raise NotFiniteError(piece.key)
                yield block

        with FileWriter(folder / f"__{portion.rank}_0{DATA_SUFFIX}") as file:
            for piece, stored in zip(portion.pieces, portion.stored, strict=True):
                file.add_tensor(
                    piece.key, piece.dtype, piece.sizes, stored.strides, piece.nbytes, blocks(piece, stored.data)
                )
            return file.finish()

    def close(self) -> None:
        self._closed.set()
        self._buffers = {}
