"""A checkpoint's files of small state: ranks' records, and their small buffers once more as ordinary tensors."""

from __future__ import annotations

import pickle
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

from safelaunch.block_sums import FileSums
from safelaunch.checkpoint import FileEntry, record_key
from safelaunch.dcp_format import header
from safelaunch.files import batches
from safelaunch.journal import Record
from safelaunch.storage import Storage
from safelaunch.tensorfile import contiguous_strides

from ..protocol.orders import RecordOrder
from ..protocol.summaries import SmallFile, SmallTensor
from ..saving.coverage import Plan


class SmallStates(NamedTuple):
    """The small state of all ranks."""

    unwritten: Sequence[tuple[RecordOrder, Record]]  # for the leader to write
    files: Sequence[SmallFile]  # that other nodes have written


def record_orders(plan: Plan) -> list[RecordOrder]:
    """One for each rank. A small buffer that several ranks have is taken from the first of them in this list."""
    orders, tables = [], set[str]()
    for rank in sorted(plan.records, key=lambda rank: (rank in plan.donors, rank)):
        stamp, source = plan.records[rank], plan.donors[rank] if rank in plan.unrecorded else rank
        orders.append(RecordOrder(rank, source, stamp.serial, stamp.buffers not in tables))
        tables.add(stamp.buffers)
    return orders


def write_small_file(storage: Storage, path: Path, records: Iterable[tuple[RecordOrder, Record]]) -> SmallFile:
    tensors: dict[str, SmallTensor] = {}

    def parts() -> Iterator[bytes]:
        start = 0
        for order, record in records:
            if order.source != order.rank:  # its donor's, without what only the rank itself could have supplied
                record = record._replace(serial=0, own=pickle.dumps({}, 5))
            packed = record._replace(samples=b"").pack()
            buffers = record.small_tensors() if order.with_buffers else ()
            for key, dtype, shape, data in ((record_key(order.rank), "uint8", (len(packed),), packed), *buffers):
                if key not in tensors:
                    head = header(dtype, shape, contiguous_strides(shape), len(data))
                    tensors[key] = SmallTensor(order.rank, key, dtype, shape, start, start + len(head), len(data))
                    yield from (head, data)
                    start += len(head) + len(data)

    entry = write_file(storage, path, parts(), with_table=True)
    return SmallFile(path.name, entry.size, entry.checksum, tuple(tensors.values()), entry.table)


def write_file(storage: Storage, path: Path, parts: Iterable[bytes], with_table: bool = False) -> FileEntry:
    """Creates a file of a checkpoint, with little of it in memory. One that ranks read needs its block checksums."""
    sums = FileSums(with_table)

    def summed() -> Iterator[bytes]:
        for batch in batches(parts):
            sums.add(batch)
            yield bytes(batch)
        yield sums.finish()

    storage.put_if_absent(path, summed())
    return sums.entry
