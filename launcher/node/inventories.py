"""The inventories of a node's ranks, and the summaries of them, of their records and of their files for the leader."""

from __future__ import annotations

import math
from collections import defaultdict, deque
from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import NamedTuple

from safelaunch import messages as m
from safelaunch.journal import SLOTS, Record

from ..protocol.orders import Allotment, Unshared
from ..protocol.summaries import DataFile, DataFiles, Described, Digested, Listed, Records, SmallState, Stamp, Stamped
from ..saving.listing import Grouping

# In a larger job the first digests of all shards would be hundreds of megabytes, for the leader and for each heir.
_MANY_RANKS = 128


class GroupedInventory(NamedTuple):
    """An inventory, with the whole one that it is or that it follows."""

    rank: int
    inventory: m.Inventory
    whole: int  # that one's serial
    grouping: Grouping


class NodeInventories:
    def __init__(self, world_size: int = 1) -> None:
        self._world_size = world_size
        self._whole: dict[int, deque[GroupedInventory]] = defaultdict(lambda: deque(maxlen=SLOTS + 1))
        self._partial: dict[int, deque[GroupedInventory]] = defaultdict(lambda: deque(maxlen=SLOTS))
        self._unshared: dict[int, tuple[str, frozenset[int]]] = {}  # by rank: a grouping's name, and groups of it
        self._keeping: set[int] = set()  # the ranks that have a piece in one of those

    def add(self, rank: int, inventory: m.Inventory) -> GroupedInventory:
        """A worker's first inventory is a whole one."""
        known = self._whole[rank]
        if inventory.partial:
            self._partial[rank].append(found := GroupedInventory(rank, inventory, *known[-1][2:]))
            return found
        last = known[-1].grouping if known else None
        if last is None or (last.pieces, last.layout) != (inventory.pieces, inventory.layout):
            last = Grouping(inventory)
        known.append(GroupedInventory(rank, inventory, inventory.serial, last))
        return known[-1]

    def kept(self) -> list[GroupedInventory]:
        """All that a new leader needs."""
        return [found for by_rank in (self._whole, self._partial) for known in by_rank.values() for found in known]

    def named(self, allotment: Allotment) -> Grouping | None:
        return next((f.grouping for f in self._whole[allotment.rank] if f.grouping.name == allotment.holding), None)

    def of_record(self, rank: int, record: Record) -> Grouping | None:
        known = self._whole[rank]
        return next((f.grouping for f in known if (f.inventory.call, f.whole) == (record.call, record.inventory)), None)

    def leave_out(self, order: Unshared) -> None:
        """Only shards are left out. A whole tensor that one rank alone has, another may come to have a copy of."""
        self._unshared, self._keeping = {}, set()
        for allotment in order.allotments:
            if (grouping := self.named(allotment)) is not None:
                shards = {n: p for n in allotment.groups if (p := grouping.groups[n][0]).sizes != p.shape}
                self._unshared[allotment.rank] = grouping.name, frozenset(shards)
                if order.keep_small and any(piece.nbytes for piece in shards.values()):
                    self._keeping.add(allotment.rank)

    def _left_out(self, rank: int, grouping: Grouping) -> Collection[int]:
        name, groups = self._unshared.get(rank, ("", frozenset()))
        return groups if name == grouping.name else ()

    def _undigested(self, rank: int, inventory: m.Inventory, grouping: Grouping) -> Collection[int]:
        """Until the leader has said which, a large job takes for unshared the shards too small for each to have a copy.

        If another rank has such a shard after all, the proof that it is a copy comes only with the next digests.
        """
        # A rank whose shards all had copies, as under HSDP, is not guessed at again: its older digests would be void.
        told = rank in self._unshared and (self._unshared[rank][0] == grouping.name or not self._unshared[rank][1])
        if told or inventory.partial or self._world_size <= _MANY_RANKS:
            return self._left_out(rank, grouping)
        firsts = (pieces[0] for pieces in grouping.groups)
        return {n for n, p in enumerate(firsts) if math.prod(p.sizes) * self._world_size < 2 * math.prod(p.shape)}

    def describe(self, inventories: Iterable[GroupedInventory]) -> Described:
        tables: dict[bytes, int] = {}
        listed = []
        alike: dict[tuple[int, int, int, tuple[tuple[int, str], ...]], list[int]] = defaultdict(list)
        for rank, said, whole, grouping in inventories:
            if not said.partial:
                table, joins = tables.setdefault(grouping.table, len(tables)), said.layout.joins
                listed.append(
                    Listed(
                        rank, said.call, said.serial, grouping.name, table, grouping.boxes, said.tie, joins, said.own
                    )
                )
            if texts := grouping.digests(said, self._undigested(rank, said, grouping)):
                alike[said.call, said.serial, whole, tuple(texts.items())].append(rank)
        digested = (Digested(tuple(ranks), *when[:3], dict(when[3])) for when, ranks in alike.items())
        return Described(tuple(tables), tuple(listed), tuple(digested))

    def sum_up(self, records: Mapping[int, Sequence[Record]]) -> Records:
        alike: dict[tuple[Stamp, ...], list[int]] = defaultdict(list)
        small, parts = [], dict[bytes, int]()
        # Only while a rank holds what no other could stand in for. Otherwise a save must be able to outlive this node.
        keeps = any(self._whole[rank][-1].grouping.name == self._unshared[rank][0] for rank in self._keeping)
        # Stamps that differ only in their seconds are sent once, and then the slowest rank's should be.
        for rank in sorted(records, key=lambda rank: [-record.seconds for record in records[rank][-1:]]):
            alike[tuple(self._stamp(rank, record) for record in records[rank])].append(rank)
            for place, record in enumerate(records[rank] if not keeps else ()):
                numbers = tuple(parts.setdefault(part, len(parts)) for part in record[5:10])
                small.append(SmallState(rank, place, record.seconds, numbers))
        return Records(tuple(Stamped(tuple(r), stamps) for stamps, r in alike.items()), tuple(small), tuple(parts))

    def _stamp(self, rank: int, record: Record) -> Stamp:
        """A record whose inventory is unknown gets a serial of none that the leader could have."""
        if (grouping := self.of_record(rank, record)) is None:
            return Stamp(*record[:3], -1, "", "", "{}", (), record.seconds)
        return grouping.stamp(record, self._left_out(rank, grouping))


def sum_up_files(files: Iterable[tuple[Allotment, Grouping, m.Written]]) -> DataFiles:
    spots: dict[str, int] = {}
    summed = []
    for allotment, grouping, written in files:
        text, rest = grouping.spots(allotment.groups, written.stored)
        place = spots.setdefault(text, len(spots))
        file = written.file, written.size, written.checksum
        summed.append(DataFile(allotment.rank, *file, place, rest, written.still, written.table))
    return DataFiles(tuple(summed), tuple(spots))
