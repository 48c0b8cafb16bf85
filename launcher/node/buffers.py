"""The memory that holds this node's share of the snapshots, and how it becomes a checkpoint's files."""

from __future__ import annotations

import contextlib
import contextvars
import functools
import itertools
import mmap
import os
import weakref
from collections.abc import Callable, Generator, Mapping, Sequence

from safelaunch.checkpoint import DATA_SUFFIX, checksum
from safelaunch.errors import NotFiniteError
from safelaunch.folder_storage import FILE_SYSTEM
from safelaunch.held_share import hold_share
from safelaunch.locations import location
from safelaunch.memfiles import AgentMemory
from safelaunch.messages import Assign, Copied, Piece, Stored, Written
from safelaunch.share_writer import Item, write_share
from safelaunch.still_files import Heritage, place
from safelaunch.storage import Storage
from safelaunch.tensors import is_finite_memory

from ..loop import in_thread
from ..protocol.orders import Flush, Flushed, Portion
from ..saving.shares import RescueError, cause
from . import cgroup

_BLOCK_BYTES = 1 << 20


class Buffer:
    """A memfd: it needs no room in /dev/shm, and no resource tracker deletes it when a worker dies."""

    def __init__(self, nbytes: int, kind: str = "snapshot") -> None:
        self.nbytes = nbytes
        self.descriptor = os.memfd_create(f"safelaunch-{kind}")
        weakref.finalize(self, os.close, self.descriptor)
        os.ftruncate(self.descriptor, nbytes)
        self.readers: set[object] = set()  # a token for each thread that is writing it to a file
        self.released = False

    def taken(self) -> int:
        """The bytes of the pages that exist."""
        return os.fstat(self.descriptor).st_blocks * 512

    def release(self) -> None:
        """Free its pages even if a stalled write still has it mapped. That write would read zeros, and must fail."""
        self.released = True
        if self.readers:
            with contextlib.suppress(OSError), mmap.mmap(self.descriptor, self.nbytes) as memory:
                memory.madvise(mmap.MADV_REMOVE)


class SnapshotBuffers:
    """Each rank has a buffer for each side, and a common one in which it keeps the pieces that are not changing."""

    def __init__(self) -> None:
        self._buffers: dict[tuple[int, int], tuple[Buffer, Buffer]] = {}  # by side and rank: its own, and the common
        self._orders: dict[int, Assign] = {}

    def _all(self) -> set[Buffer]:
        return {buffer for pair in self._buffers.values() for buffer in pair}

    def room(self) -> int:
        return cgroup.free_memory() + sum(buffer.taken() for buffer in self._all())

    def provide(self, rank: int, order: Assign, record_bytes: int) -> tuple[Buffer, Buffer]:
        """A new share gets a new common buffer, since the other side's snapshot may still need the old one."""
        last, self._orders[rank] = self._orders.get(rank), order
        needed, before = order.record_at + record_bytes, self._buffers.get((order.buffer, rank), ())
        own = before[0] if before and before[0].nbytes >= needed else Buffer(needed + record_bytes)
        if last is not None and (last.call, last.keys, last.record_at) == (order.call, order.keys, order.record_at):
            common = self._buffers[last.buffer, rank][1]
        else:
            common = Buffer(max(1, order.record_at))
        self.put(order.buffer, rank, (own, common))
        return own, common

    def pair(self, side: int, rank: int) -> tuple[Buffer, Buffer]:
        return self._buffers[side, rank]

    def put(self, side: int, rank: int, pair: tuple[Buffer, Buffer] | None) -> None:
        """The rank may be another node's, of whose buffers these are mirrors."""
        before = self._buffers.pop((side, rank), ())
        if pair is not None:
            self._buffers[side, rank] = pair
        for buffer in set(before) - self._all():
            buffer.release()

    def record(self, rank: int, reply: Copied) -> bytes:
        order = self._orders[rank]
        if reply.stored is None or reply.number != order.number:
            return b""
        return os.pread(self._buffers[order.buffer, rank][0].descriptor, reply.record, order.record_at)

    def writing(
        self, order: Flush, memory: AgentMemory | None = None, storage: Storage = FILE_SYSTEM
    ) -> Callable[[], Flushed]:
        """The work, for another thread. `memory` takes the files if they are to be held."""
        buffers = {p.rank: self._buffers[order.side, p.rank] for p in order.portions}
        return _Flushing(order, buffers, memory, storage).run

    def close(self) -> None:
        for buffer in self._all():
            buffer.release()
        self._buffers = {}


class _Flushing:
    """Carries out one `Flush`, with a thread for each rank's buffers."""

    def __init__(
        self, order: Flush, buffers: Mapping[int, Sequence[Buffer]], memory: AgentMemory | None, storage: Storage
    ) -> None:
        self._order, self._buffers, self._memory = order, buffers, memory
        self._heritage = Heritage(location(order.folder), order.basis, storage)

    def run(self) -> Flushed:
        # Each thread gets this one's context, which says whose transfer it is.
        futures = [in_thread(contextvars.copy_context().run, self._write, p) for p in self._order.portions]
        for future in futures:
            future.exception()  # all must have ended before the leader clears up after one
        try:
            return Flushed(tuple(future.result() for future in futures))
        except (RescueError, NotFiniteError, OSError) as error:
            return Flushed((), cause(error))

    def _write(self, portion: Portion) -> Written:
        token, buffers = object(), self._buffers[portion.rank]
        for buffer in buffers:
            buffer.readers.add(token)
        try:
            written = self._write_files(portion)
        finally:
            for buffer in buffers:
                buffer.readers.remove(token)
        if any(buffer.released for buffer in buffers):
            raise RescueError("it was given up")
        return written

    def _write_files(self, portion: Portion) -> Written:
        order, sources, items = self._order, dict[str, tuple[Buffer, Stored]](), list[list[Item]]()
        for some in (*(order.portions if order.recipes else ()), portion):  # its own count before another rank's
            stored = {at.key: at for at in some.stored}
            found = [(piece, stored[piece.key]) for piece in some.pieces]
            sources |= {place(piece): (self._buffers[some.rank][at.file], at) for piece, at in found}
            items.append([Item(piece, at.strides, bool(at.digest)) for piece, at in found])
        mapped = functools.cache(lambda buffer: memoryview(mmap.mmap(buffer.descriptor, buffer.nbytes)))

        def blocks(piece: Piece) -> Generator[memoryview, None, None]:
            buffer, at = sources[place(piece)]
            for position in range(at.data, at.data + piece.nbytes, _BLOCK_BYTES):
                if buffer.released:
                    raise RescueError("it was given up")
                block = mapped(buffer)[position : min(position + _BLOCK_BYTES, at.data + piece.nbytes)]
                if piece.finite and not is_finite_memory(block, piece.dtype):
                    raise NotFiniteError(piece.key)
                yield block

        def digest(piece: Piece) -> str:
            return sources[place(piece)][1].digest or checksum(blocks(piece))

        path, own = location(order.folder) / f"__{portion.rank}_0{DATA_SUFFIX}", items.pop()
        if self._memory is None:
            return write_share(path, portion.rank, own, blocks, digest, self._heritage)
        others = list(itertools.chain(*items))
        return hold_share(path, own, others, blocks, digest, order.recipes, self._memory, self._heritage.storage)
