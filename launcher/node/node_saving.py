"""A node's part in snapshots and rescues: it spells the leader's orders out, and keeps its ranks' records."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Iterable, Mapping, Sequence
from concurrent.futures import Future
from pathlib import Path

from safelaunch import messages as m
from safelaunch.journal import Record
from safelaunch.locations import location
from safelaunch.still_files import for_saving
from safelaunch.tensorfile import aligned
from safelaunch.transfer import why_congested

from ..memory.interfaces import NodeMemory
from ..protocol import orders
from ..protocol.peer_copies import DropCopies
from ..protocol.summaries import DataFiles, Records, SmallFile
from ..saving.listing import Grouping
from ..saving.shares import cause
from ..storage.small_files import write_small_file
from .interfaces import RunAccess, WorkerSet
from .inventories import NodeInventories, sum_up_files
from .kept_shares import KeptShares, RankCopy
from .transfers import NodeTransfers

_REPLACED = "its state is no longer what it was"


class NodeSaving:
    def __init__(
        self,
        transfers: NodeTransfers,
        workers: WorkerSet,
        access: RunAccess,
        memory: NodeMemory,
        node: str,
        start: orders.Start,
        hear: Callable[[int, m.Message], None],
    ) -> None:
        """`hear` takes an answer that is given on a worker's behalf."""
        self.inventories = NodeInventories(start.world_size)
        self.kept = KeptShares(node, self.inventories, workers.copies)
        self._transfers, self._workers, self._access, self._hear = transfers, workers, access, hear
        self._memory, self._alone = memory, len(start.roster) == 1
        self._writes: dict[tuple[int, str], tuple[orders.Allotment, Grouping]] = {}  # by rank and file
        self._holding: dict[tuple[int, str], Path] = {}  # the folders of those that go into memory
        self._shares = orders.SetShares((), ())
        self._assigned: dict[int, tuple[m.Assign, bool]] = {}  # by rank: its last order, and whether that is whole
        self._read: Mapping[int, Sequence[Record]] = {}

    @property
    def writing(self) -> bool:
        """Whether a worker has yet to answer a `Write`."""
        return bool(self._writes)

    def obey(self, order: m.Message) -> None:
        match order:
            case orders.Unshared():
                self.inventories.leave_out(order)
            case orders.WriteShares():
                self._write(order)
            case orders.SetShares():
                self._shares = order
            case orders.CopyShares():
                self._assign(order)
            case DropCopies():
                self.kept.drop_copies()

    def keep(self, records: Mapping[int, Sequence[Record]]) -> Records:
        """Takes a reading of the journals, and returns its summary."""
        self._read = records
        return self.inventories.sum_up(records)

    # A rescue.

    def _write(self, order: orders.WriteShares) -> None:
        shares = []
        for allotment, file in zip(order.allotments, order.files, strict=True):
            if (grouping := self.inventories.named(allotment)) is None:
                self._hear(allotment.rank, m.WriteFailed(file, _REPLACED))
            else:
                self._writes[allotment.rank, file] = allotment, grouping
                shares.append((allotment.rank, file, grouping.select(allotment.groups, allotment.keys)))
        full = self._why_full(piece for *_, pieces in shares for piece in pieces) if order.held else None
        for rank, file, pieces in shares:
            if full is not None:
                self._hear(rank, m.WriteFailed(file, full))
            else:
                keys = tuple(piece.key for piece in pieces)
                write = m.Write(order.folder, file, order.serial, keys, order.basis)
                self._workers.send(rank, self._into_memory(rank, write) if order.held else write)

    def _into_memory(self, rank: int, write: m.Write) -> m.Write:
        self._holding[rank, write.file] = location(write.directory)
        recipes = self._memory.book.recipes(self._writes[rank, write.file][1].pieces, self._alone)
        return dataclasses.replace(write, held=True, recipes=recipes)

    def note_written(self, rank: int, written: m.Written) -> None:
        """The next rescue may come before this one's still files are on the storage."""
        if (folder := self._holding.pop((rank, written.file), None)) is not None:
            self._memory.book.learn_written(folder, written, self._memory.storage)

    def end_write(self, rank: int, file: str) -> tuple[orders.Allotment, Grouping] | None:
        """What the rank was told to put into that file. None if the name only labels an answer."""
        return self._writes.pop((rank, file), None)

    # A snapshot.

    def _assign(self, order: orders.CopyShares) -> None:
        self._transfers.give_up(order.side)
        self.kept.begin(order.side, order.number, self._shares.allotments)
        digests = {rank: some.keys for some in self._shares.digests for rank in some.ranks}
        for allotment in self._shares.allotments:
            # A rank whose inventory has changed gets an order all the same, since it may be waiting for one.
            rank, grouping = allotment.rank, self.inventories.named(allotment)
            pieces = grouping.select(allotment.groups, allotment.keys) if grouping is not None else []
            record_at, keys = sum(aligned(piece.nbytes) for piece in pieces), tuple(piece.key for piece in pieces)
            assign = m.Assign(
                order.number, order.call, order.step, order.side, 0, record_at, keys, digests[rank], order.wait
            )
            self._assigned[rank] = assign, grouping is not None
            self._workers.send(rank, assign)

    def take_copy(self, rank: int, reply: m.Copied) -> Record | None:
        """The record in the rank's buffer. None if the rank has missed the snapshot, or has had a later order."""
        assign, whole = self._assigned[rank]
        if not whole or reply.stored is None or not (packed := self._workers.copied_record(rank, reply)):
            return None
        record = Record.unpack(packed)
        if (grouping := self.inventories.of_record(rank, record)) is None:
            return None
        self.kept.add(assign.buffer, rank, RankCopy(record, grouping, reply.stored))
        return record

    def flush(self, order: orders.FlushShares, reply: Callable[[m.Message], None]) -> None:
        if not order.held and (congested := why_congested()) is not None:
            reply(orders.SharesFlushed(DataFiles(), congested))
            return
        portions, groupings = [], []
        for allotment in order.allotments:
            copy = self.kept.get(order.side, allotment.rank)
            if copy is None or copy.grouping.name != allotment.holding:
                reply(orders.SharesFlushed(DataFiles(), _REPLACED))
                return
            pieces, stored = copy.grouping.select(allotment.groups, allotment.keys), {s.key: s for s in copy.stored}
            portions.append(orders.Portion(allotment.rank, tuple(pieces), tuple(stored[p.key] for p in pieces)))
            groupings.append(copy.grouping)
        pieces = [piece for portion in portions for piece in portion.pieces]
        if order.held and (full := self._why_full(pieces)):
            reply(orders.SharesFlushed(DataFiles(), full))
            return

        def answer(done: Future[orders.Flushed]) -> None:
            try:
                flushed = done.result()
            except OSError as error:
                flushed = orders.Flushed((), cause(error))
            files = zip(order.allotments, groupings, flushed.written, strict=flushed.problem is None)
            reply(orders.SharesFlushed(sum_up_files(files), flushed.problem))

        book = self._memory.book
        storage = self._memory.storage if order.held else for_saving(self._access.run.checkpoints.storage)
        recipes = book.recipes(pieces, self._alone) if order.held else ()
        write = self._workers.writing(
            orders.Flush(order.folder, order.side, tuple(portions), order.basis, order.held, recipes)
        )

        def work() -> orders.Flushed:
            flushed = write()
            for written in flushed.written:
                book.learn_written(location(order.folder), written, storage)
            return flushed

        self._transfers.start(order.folder, order.side, work, answer)

    # Both.

    def _why_full(self, pieces: Iterable[m.Piece]) -> str | None:
        try:
            self._memory.check_room(sum(piece.nbytes for piece in pieces))
        except OSError as error:
            return cause(error)
        return None

    def write_small(self, order: orders.WriteSmall, reply: Callable[[m.Message], None]) -> None:
        if order.side is not None and not order.held and (congested := why_congested()) is not None:
            reply(orders.SmallWritten(None, congested))
            return
        records = []
        for wanted in order.records:
            if order.side is None:
                kept = self._read.get(wanted.source, ())
            else:
                kept = [copy.record] if (copy := self.kept.get(order.side, wanted.source)) else []
            if (record := next((r for r in kept if r[:2] == (order.call, wanted.serial)), None)) is None:
                reply(orders.SmallWritten(None, f"the small state of rank {wanted.source} is no longer kept"))
                return
            records.append((wanted, record))

        def answer(done: Future[SmallFile]) -> None:
            try:
                reply(orders.SmallWritten(done.result()))
            except OSError as error:
                reply(orders.SmallWritten(None, cause(error)))

        path = location(order.folder) / order.file
        storage = self._memory.storage if order.held else self._access.run.checkpoints.storage
        self._transfers.start(order.folder, order.side, lambda: write_small_file(storage, path, records), answer)
