"""What the leader and the nodes say to each other about the copies of snapshots on other nodes."""

from __future__ import annotations

from dataclasses import dataclass

from safelaunch.messages import Message, Stored, Witnessed

from .membership import Node
from .orders import Allotment
from .summaries import Described, Records


@dataclass(frozen=True)
class SharesAccount(Message):
    """All that a leader must know of one node's shares of a snapshot, if it knows nothing else of that node."""

    described: Described
    records: Records
    allotments: tuple[Allotment, ...]  # what each rank has copied
    witnessed: dict[int, Witnessed]  # by rank, as far as they had come


@dataclass(frozen=True)
class Extent:
    """A range of one of a rank's buffers that a snapshot uses."""

    file: int  # as in `Stored`
    start: int
    nbytes: int
    digest: str = ""  # in the common buffer, that of its one piece


@dataclass(frozen=True)
class RankShare:
    rank: int
    record: bytes  # packed
    inventory: bytes  # compressed, since it is read only if the rank is lost
    stored: tuple[Stored, ...]
    extents: tuple[Extent, ...]


@dataclass(frozen=True)
class SharesLabel:
    """What goes from node to node with the bytes of the shares. It never passes through the leader."""

    number: int
    side: int
    account: SharesAccount
    shares: tuple[RankShare, ...]


@dataclass(frozen=True)
class DropCopies(Message):
    """Free the memory of all copies of other nodes' shares."""


# Requests, each followed by its result.


@dataclass(frozen=True)
class OfferShares(Message):
    """This snapshot is whole. Let other nodes fetch the node's shares of it, until its side is used again."""

    number: int
    side: int
    copies: int  # how many will


@dataclass(frozen=True)
class SharesOffered(Message):
    label_bytes: int | None  # None: the node no longer has them


@dataclass(frozen=True)
class FetchShares(Message):
    """Keep a copy of what `source` offers. It ends by itself if the bytes stop coming."""

    number: int
    side: int
    source: Node
    label_bytes: int


@dataclass(frozen=True)
class SharesFetched(Message):
    problem: str | None = None


@dataclass(frozen=True)
class ListSnapshots(Message):
    pass


@dataclass(frozen=True)
class KeptSnapshot:
    """A snapshot of which a node has the shares of all its own ranks."""

    number: int
    side: int
    call: int
    serial: int
    step: int
    copies: int  # as in `OfferShares`, or 0
    held: tuple[str, ...]  # the other nodes of whose shares it has a whole copy, by id


@dataclass(frozen=True)
class SnapshotsListed(Message):
    snapshots: tuple[KeptSnapshot, ...]


@dataclass(frozen=True)
class DescribeShares(Message):
    """The result is the `SharesAccount` of `source`, which is the node's own id or that of a node in `held`."""

    number: int
    side: int
    source: str


@dataclass(frozen=True)
class NoSuchShares(Message):
    pass
