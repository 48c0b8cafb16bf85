"""What the leader and each node say to each other about workers. On one node these are plain calls."""

from __future__ import annotations

from dataclasses import dataclass

from safelaunch import messages as m
from safelaunch.borrowing import Whereabouts
from safelaunch.journal import Progress
from safelaunch.messages import Message

from .membership import Node
from .summaries import DataFiles, Records, SmallFile

# Leader to node.


@dataclass(frozen=True)
class Start(Message):
    attempt: int
    roster: tuple[Node, ...]
    store_address: str
    store_port: int
    shared_store: bool  # the leader's agent serves it, not rank 0
    restarts: int
    most_restarts: int
    seed: int
    resume: tuple[str | None, ...]  # the name of the checkpoint for each call of `protect`
    step: int | None  # of the last of them
    extending: bool
    every: tuple[int, ...]
    relaunched: bool = False  # this and the rest are as in `Welcome`
    skip_batches: int = 0
    take_new_settings: bool = False
    on_nonfinite: str = "warn"
    replay: int | None = None
    command: tuple[str, ...] = ()
    held: tuple[Whereabouts, ...] = ()  # of those in `resume` that are in the nodes' memory

    @property
    def call(self) -> int:
        return max(0, len(self.resume) - 1)

    @property
    def world_size(self) -> int:
        return sum(node.ranks for node in self.roster)

    def ranks(self) -> dict[str, range]:
        """The ranks of each node, by its id."""
        found, first = {}, 0
        for node in self.roster:
            found[node.id], first = range(first, first + node.ranks), first + node.ranks
        return found


@dataclass(frozen=True)
class Tell(Message):
    """A message for one worker, or for all. The node supplies an `Assign`'s buffer."""

    rank: int | None
    message: Message


@dataclass(frozen=True)
class Signal(Message):
    number: int


@dataclass(frozen=True)
class Say(Message):
    text: str


@dataclass(frozen=True)
class TellSome(Message):
    ranks: tuple[int, ...]
    message: Message


@dataclass(frozen=True)
class Allotment:
    """Some of a rank's pieces."""

    rank: int
    holding: str  # the name of the inventory that numbers the groups, as in `Listed`
    groups: tuple[int, ...]  # all the pieces of these, but for empty ones
    keys: tuple[str, ...]


@dataclass(frozen=True)
class Unshared(Message):
    """No other rank holds a piece of these groups. So the node need not send their samples or their digests."""

    allotments: tuple[Allotment, ...]
    keep_small: bool  # nor its small state, if it has such a piece: no step could then be saved without this node


@dataclass(frozen=True)
class WriteShares(Message):
    """A `Write` for each allotment."""

    folder: str
    serial: int
    allotments: tuple[Allotment, ...]
    files: tuple[str, ...]
    basis: m.Basis
    held: bool = False  # into the node's memory, and not to the storage


@dataclass(frozen=True)
class KeysToDigest:
    ranks: tuple[int, ...]
    keys: tuple[str, ...]


@dataclass(frozen=True)
class SetShares(Message):
    """What each of the node's ranks is to copy and digest in all snapshots from here on."""

    allotments: tuple[Allotment, ...]
    digests: tuple[KeysToDigest, ...]


@dataclass(frozen=True)
class CopyShares(Message):
    """An `Assign` for each rank, by the last `SetShares`."""

    number: int
    call: int
    step: int
    side: int
    wait: bool = False


# Requests, each followed by its result.


@dataclass(frozen=True)
class Recall(Message):
    """Tell a new leader all that still holds of what the workers have said. The result is a `Reading`."""


@dataclass(frozen=True)
class Read(Message):
    records: bool


@dataclass(frozen=True)
class Page:
    """One rank's journal."""

    rank: int
    progress: Progress | None
    seconds: tuple[float, ...]  # that its last steps took
    records: tuple[bytes, ...]  # packed. The node sums them up, and sends the leader none


@dataclass(frozen=True)
class Reading(Message):
    pages: tuple[Page, ...]
    room: int  # the memory that snapshots could have; only with the records
    records: Records | None = None


@dataclass(frozen=True)
class Dump(Message):
    rank: int
    loaders: bool  # the stacks of its loader workers, not its own
    wake: bool


@dataclass(frozen=True)
class Stacks(Message):
    text: str


@dataclass(frozen=True)
class FlushShares(Message):
    """Write these parts of a snapshot."""

    folder: str
    side: int
    allotments: tuple[Allotment, ...]
    basis: m.Basis
    held: bool = False  # as in `WriteShares`


@dataclass(frozen=True)
class SharesFlushed(Message):
    written: DataFiles
    problem: str | None = None


@dataclass(frozen=True)
class RecordOrder:
    rank: int
    source: int  # the rank whose record it is: the same, or its donor
    serial: int
    with_buffers: bool  # whether to write its small buffers as tensors too


@dataclass(frozen=True)
class WriteSmall(Message):
    """Write the small state that the node has kept, from its last reading or from the snapshot in `side`."""

    folder: str
    file: str
    call: int
    side: int | None
    records: tuple[RecordOrder, ...]
    held: bool = False  # as in `WriteShares`


@dataclass(frozen=True)
class SmallWritten(Message):
    written: SmallFile | None
    problem: str = ""


# Between a node and its `WorkerSet`.


@dataclass(frozen=True)
class Portion:
    rank: int
    pieces: tuple[m.Piece, ...]
    stored: tuple[m.Stored, ...]


@dataclass(frozen=True)
class Flush:
    """A `FlushShares`, piece by piece."""

    folder: str
    side: int
    portions: tuple[Portion, ...]
    basis: m.Basis
    held: bool = False
    recipes: tuple[m.Recipe, ...] = ()


@dataclass(frozen=True)
class Flushed:
    written: tuple[m.Written, ...]
    problem: str | None = None


# Node to leader.


@dataclass(frozen=True)
class Alike:
    """Ranks whose last pulses say the same."""

    ranks: tuple[int, ...]
    pulse: m.Pulse
    progress: Progress | None


@dataclass(frozen=True)
class Pulses(Message):
    """One beat of a node's workers."""

    attempt: int
    groups: tuple[Alike, ...]


@dataclass(frozen=True)
class Heard(Message):
    """A worker's message, or one of those below on its behalf."""

    attempt: int
    rank: int
    message: Message
    progress: Progress | None


@dataclass(frozen=True)
class Connected(Message):
    pass


@dataclass(frozen=True)
class Disconnected(Message):
    left: bool  # its socket has closed. Otherwise it only takes no messages


@dataclass(frozen=True)
class Stopped(Message):
    """The worker has been stopped, by SIGSTOP or a terminal."""


@dataclass(frozen=True)
class Gone(Message):
    code: int
    crash_stack: str
    out_of_memory: bool
