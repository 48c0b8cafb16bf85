"""How a node sums up its workers' state for the leader, which never handles the pieces of all ranks one by one.

Ranks that say the same are named together. Long lists travel as text, which the leader compares as a whole and parses
once for all the ranks that share it. `saving/listing.py` defines those texts.
"""

from __future__ import annotations

from dataclasses import dataclass, field

from safelaunch.journal import Progress
from safelaunch.messages import Message, StillFile, Stored, Witnessed


@dataclass(frozen=True)
class Listed:
    """One rank's whole `Inventory`, without its digests."""

    rank: int
    call: int
    serial: int
    name: str  # a digest of its table and its boxes
    table: int  # its place in `Described.tables`
    boxes: str
    tie: int
    joins: bool
    own: dict[str, str]


@dataclass(frozen=True)
class Digested:
    """The digests in an `Inventory` that each of these ranks sent."""

    ranks: tuple[int, ...]
    call: int
    serial: int
    inventory: int  # the serial of the whole one, whose table numbers the groups
    groups: dict[int, str]  # an empty text: the node has left that group's digests out


@dataclass(frozen=True)
class Described(Message):
    """Inventories, from a node to the leader, and on to each heir, which must know what a lost node's ranks held."""

    tables: tuple[bytes, ...]
    listed: tuple[Listed, ...]
    digested: tuple[Digested, ...]


@dataclass(frozen=True)
class Stamp:
    """A `Record` without its small state."""

    call: int
    serial: int
    step: int
    inventory: int
    caveats: str
    buffers: str  # a digest of its table of small buffers
    collectives: str  # JSON: how many it had begun, by process group
    samples: tuple[str, ...]  # by group. An empty text: the node has left that group out
    seconds: float = field(compare=False)


@dataclass(frozen=True)
class Stamped:
    ranks: tuple[int, ...]
    stamps: tuple[Stamp, ...]  # oldest first


@dataclass(frozen=True)
class SmallState:
    rank: int
    stamp: int  # its place among the rank's stamps
    seconds: float
    parts: tuple[int, ...]  # the places in `Records.parts` of the fields of its `Record` from `caveats` to `buffers`


@dataclass(frozen=True)
class Records:
    """The records of a node's ranks. Their small state comes along only if the leader has asked for it."""

    stamped: tuple[Stamped, ...] = ()
    small: tuple[SmallState, ...] = ()
    parts: tuple[bytes, ...] = ()


@dataclass(frozen=True)
class DataFile:
    """A `Written`."""

    rank: int
    file: str
    size: int
    checksum: str
    spots: int  # the place in `DataFiles.spots` of the text that says where its whole groups lie
    stored: tuple[Stored, ...]  # its other pieces
    still: tuple[StillFile, ...] = ()
    table: str = ""


@dataclass(frozen=True)
class DataFiles:
    files: tuple[DataFile, ...] = ()
    spots: tuple[str, ...] = ()


@dataclass(frozen=True)
class CopiedShares:
    """The `Copied` of some ranks, for one snapshot."""

    number: int
    missed: bool  # by any of them
    seconds: float  # the longest
    records: Records  # of the others
    changed: str = ""  # as in `Copied`, of any of them


@dataclass(frozen=True)
class Said:
    """A `Heard` of each of these ranks."""

    ranks: tuple[int, ...]
    message: Message
    progress: Progress | None


@dataclass(frozen=True)
class Summary(Message):
    """What a node's workers have said at about one time. Its inventories count as having come first."""

    attempt: int
    described: Described | None
    said: tuple[Said, ...]
    due: tuple[int, ...]  # the furthest call and step of a `Due`, if there was one
    copied: tuple[CopiedShares, ...]
    written: DataFiles
    witnessed: dict[int, Witnessed]  # by rank


@dataclass(frozen=True)
class Moved(Message):
    """The bytes that a node has written into a checkpoint's folder since it last said so."""

    folder: str
    files: dict[str, int]  # what the agent has written itself is under the empty name


@dataclass(frozen=True)
class SmallTensor:
    """A record or a small buffer in a file of small state. The last three fields are as in `Chunk`."""

    rank: int
    key: str
    dtype: str
    shape: tuple[int, ...]
    start: int
    data: int
    nbytes: int


@dataclass(frozen=True)
class SmallFile:
    file: str
    size: int
    checksum: str
    tensors: tuple[SmallTensor, ...]
    table: str = ""  # as in `FileEntry`
