"""What a node knows of the shares of snapshots in its memory: its own ranks', and the copies of other nodes'."""

from __future__ import annotations

import dataclasses
import json
import zlib
from collections.abc import Callable, Collection, Iterator
from dataclasses import dataclass, field
from typing import NamedTuple

from safelaunch import codec
from safelaunch import messages as m
from safelaunch.journal import Record
from safelaunch.tensorfile import aligned

from ..protocol import peer_copies as p
from ..protocol.orders import Allotment
from ..saving.listing import Grouping
from .interfaces import ShareStore
from .inventories import NodeInventories

_SUPERSEDED = "a later snapshot has taken its place"


class RankCopy(NamedTuple):
    """What one rank has put into a snapshot's buffers."""

    record: Record
    grouping: Grouping
    stored: tuple[m.Stored, ...]


@dataclass
class _Side:
    number: int
    allotments: tuple[Allotment, ...]
    own: dict[int, RankCopy] = field(default_factory=dict)
    witnessed: dict[int, m.Witnessed] = field(default_factory=dict)
    account: p.SharesAccount | None = None
    copies: int = 0
    held: dict[str, p.SharesLabel] = field(default_factory=dict)  # by the id of their node

    @property
    def is_whole(self) -> bool:
        return len(self.own) == len(self.allotments) > 0


class KeptShares:
    def __init__(self, node: str, inventories: NodeInventories, store: ShareStore) -> None:
        self._node, self._inventories, self._store = node, inventories, store
        self._sides: dict[int, _Side] = {}
        self._packed: dict[int, tuple[Grouping, bytes]] = {}  # by rank, its last `RankShare.inventory`

    def begin(self, side: int, number: int, allotments: tuple[Allotment, ...]) -> None:
        """A new snapshot takes this side. It must come before any rank is told."""
        self._store.withdraw(side)
        self._sides[side] = _Side(number, allotments)

    def add(self, side: int, rank: int, copy: RankCopy) -> None:
        self._sides[side].own[rank] = copy

    def add_witness(self, rank: int, witness: m.Witnessed) -> None:
        for side in self._sides.values():
            record = side.own[rank].record if rank in side.own else None
            if record is not None and record.call == witness.call and witness.since <= record.serial <= witness.serial:
                side.witnessed[rank] = witness

    def get(self, side: int, rank: int) -> RankCopy | None:
        """Of one of this node's ranks, or of one that it can stand in for."""
        if (kept := self._sides.get(side)) is None:
            return None
        for share in (share for label in kept.held.values() for share in label.shares if share.rank == rank):
            inventory = codec.decode(m.Inventory, json.loads(zlib.decompress(share.inventory)))
            return RankCopy(Record.unpack(share.record), Grouping(inventory), share.stored)
        return kept.own.get(rank)

    def drop_copies(self) -> None:
        self._store.clear()
        for side in self._sides.values():
            side.held = {}

    def answer(self, request: m.Message, reply: Callable[[m.Message], None]) -> None:
        match request:
            case p.OfferShares():
                reply(p.SharesOffered(self._offer(request)))
            case p.FetchShares():
                self._fetch(request, reply)
            case p.ListSnapshots():
                reply(p.SnapshotsListed(tuple(self._list())))
            case p.DescribeShares():
                reply(self._describe(request) or p.NoSuchShares())

    def _whole(self, side: int, number: int) -> _Side | None:
        kept = self._sides.get(side)
        return kept if kept is not None and kept.number == number and kept.is_whole else None

    def _offer(self, order: p.OfferShares) -> int | None:
        if (kept := self._whole(order.side, order.number)) is None:
            return None
        kept.copies = order.copies
        shares = tuple(
            p.RankShare(rank, copy.record.pack(), self._pack(rank, copy.grouping), copy.stored, _extents(copy))
            for rank, copy in sorted(kept.own.items())
        )
        return self._store.offer(p.SharesLabel(order.number, order.side, self._account(kept), shares))

    def _pack(self, rank: int, grouping: Grouping) -> bytes:
        if rank not in self._packed or self._packed[rank][0] is not grouping:
            inventory = m.Inventory(0, 0, grouping.pieces, {}, layout=grouping.layout)
            self._packed[rank] = grouping, zlib.compress(codec.dumps(inventory).encode(), 1)
        return self._packed[rank][1]

    def _account(self, kept: _Side) -> p.SharesAccount:
        """It is made once, since the node forgets old inventories and digests as training goes on."""
        if kept.account is None:
            described = self._inventories.describe(self._inventories.kept())
            records = self._inventories.sum_up({rank: [copy.record] for rank, copy in kept.own.items()})
            kept.account = p.SharesAccount(described, records, kept.allotments, {})
        return dataclasses.replace(kept.account, witnessed=dict(kept.witnessed))

    def _fetch(self, order: p.FetchShares, reply: Callable[[m.Message], None]) -> None:
        def keep(label: p.SharesLabel | str) -> None:
            if (kept := self._whole(order.side, order.number)) is None:
                label = _SUPERSEDED
            elif not isinstance(label, str):
                kept.held[order.source.id] = label
            reply(p.SharesFetched(label if isinstance(label, str) else None))

        if (kept := self._whole(order.side, order.number)) is None:
            keep(_SUPERSEDED)
        else:
            kept.held.pop(order.source.id, None)
            self._store.fetch(order, keep)

    def _sound(self, side: int, kept: _Side) -> Collection[str]:
        sound = self._store.is_sound
        return [node for node, label in kept.held.items() if all(sound(side, share.rank) for share in label.shares)]

    def _list(self) -> Iterator[p.KeptSnapshot]:
        for side, kept in self._sides.items():
            if kept.is_whole:
                record, held = next(iter(kept.own.values())).record, tuple(self._sound(side, kept))
                yield p.KeptSnapshot(kept.number, side, record.call, record.serial, record.step, kept.copies, held)

    def _describe(self, order: p.DescribeShares) -> p.SharesAccount | None:
        if (kept := self._whole(order.side, order.number)) is None:
            return None
        if order.source == self._node:
            return self._account(kept)
        return kept.held[order.source].account if order.source in kept.held else None


def _extents(copy: RankCopy) -> tuple[p.Extent, ...]:
    """Neighbours in the side's own buffer make one extent, so that they are fetched with one request."""
    sizes = {piece.key: piece.nbytes for piece in copy.grouping.pieces}
    extents: list[p.Extent] = []
    for at in (at for at in copy.stored if sizes[at.key]):
        last = extents[-1] if extents else None
        if last is not None and last.file == at.file == 0 and aligned(last.start + last.nbytes) == at.data:
            extents[-1] = p.Extent(0, last.start, at.data + sizes[at.key] - last.start)
        else:
            extents.append(p.Extent(at.file, at.data, sizes[at.key], at.digest if at.file else ""))
    return tuple(extents)
