"""What the leader and each node's station say to each other about workers. On one node these are plain calls."""

from __future__ import annotations

from dataclasses import dataclass

from safelaunch import messages as m
from safelaunch.journal import Progress
from safelaunch.messages import Message

from .cluster.protocol import Node

# Leader to station.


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

    @property
    def call(self) -> int:
        return max(0, len(self.resume) - 1)

    @property
    def world_size(self) -> int:
        return sum(node.ranks for node in self.roster)

    def ranks(self) -> dict[str, range]:
        """By node."""
        found, first = {}, 0
        for node in self.roster:
            found[node.id], first = range(first, first + node.ranks), first + node.ranks
        return found


@dataclass(frozen=True)
class Tell(Message):
    """For one worker, or for all. The station supplies an `Assign`'s buffer."""

    rank: int | None
    message: Message


@dataclass(frozen=True)
class Signal(Message):
    number: int


@dataclass(frozen=True)
class Say(Message):
    text: str


@dataclass(frozen=True)
class Described(Message):
    """For an heir, which must know what a rank held when that rank's node is gone."""

    rank: int
    inventory: m.Inventory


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
    records: tuple[bytes, ...]


@dataclass(frozen=True)
class Reading(Message):
    pages: tuple[Page, ...]
    room: int  # the memory that snapshots could have; only with the records


@dataclass(frozen=True)
class Dump(Message):
    rank: int
    loaders: bool  # the stacks of its loader workers, not its own
    wake: bool


@dataclass(frozen=True)
class Stacks(Message):
    text: str


@dataclass(frozen=True)
class Portion:
    rank: int
    pieces: tuple[m.Piece, ...]
    stored: tuple[m.Stored, ...]


@dataclass(frozen=True)
class Flush(Message):
    """Write these parts of a snapshot."""

    folder: str
    side: int
    portions: tuple[Portion, ...]


@dataclass(frozen=True)
class Flushed(Message):
    written: tuple[m.Written, ...]
    problem: str | None = None


# Station to leader.


@dataclass(frozen=True)
class Heard(Message):
    """A worker's message, or one of those below on its behalf."""

    attempt: int
    rank: int
    message: Message
    progress: Progress | None
    record: bytes = b""  # with `Copied`


@dataclass(frozen=True)
class Connected(Message):
    pass


@dataclass(frozen=True)
class Disconnected(Message):
    left: bool  # its socket has closed. Otherwise it only takes no messages


@dataclass(frozen=True)
class Stopped(Message):
    """By SIGSTOP or a terminal."""


@dataclass(frozen=True)
class Gone(Message):
    code: int
    crash_stack: str
    out_of_memory: bool
