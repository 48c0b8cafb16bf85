"""What agents say to each other about membership. `orders.py` has what they say about workers."""

from __future__ import annotations

from dataclasses import dataclass, field
from pathlib import Path

from safelaunch.checkpoint import Folder
from safelaunch.errors import FatalError, NodeError, UsageError
from safelaunch.messages import Message

from .turns import Turn


@dataclass(frozen=True)
class Node:
    id: str  # new for each start of an agent
    host: str
    ranks: int = 1
    role: str = "default"
    address: str = ""
    port: int = 0
    secret: str = ""  # shows that a caller had this record from the store or from the leader
    node_rank: int | None = None  # under `static`
    serves_store: bool = False
    data_port: int = 0  # of the binary channel


@dataclass(frozen=True)
class Budget:
    spent: int = 0
    seen: tuple[str, ...] = ()  # the signatures of the latest failures
    blamed: tuple[str, ...] = ()  # their nodes


@dataclass(frozen=True)
class Opening:
    """An attempt that began without waiting for its record on the storage."""

    attempt: int
    checkpoint: str | None
    leader: str


@dataclass(frozen=True)
class Doubt:
    """A checkpoint that ranks could not read whole."""

    checkpoint: str
    accusers: dict[str, str] = field(default_factory=dict)  # by node: what its ranks found. Empty once it is verified
    whole: bool = False  # the nodes have verified it since
    excused: tuple[str, ...] = ()  # the nodes that have accused it though it was whole


@dataclass(frozen=True)
class Ledger(Message):
    """What a launch must remember when its leader changes. Every node has a copy."""

    launch: str  # the id of its first leader
    seed: int
    run_dir: str
    attempt: int  # the last number that was used
    extending: bool = False  # as in `Welcome`
    begun: bool = False  # whether this launch has made an attempt
    restarts: int = 0  # its attempts after the first, for whatever reason
    running: bool = False  # whether workers may hold steps that are not saved
    members: tuple[str, ...] = ()  # the nodes of the attempt that are still there, in the order of their ranks
    heirs: tuple[Node, ...] = ()  # who takes over if the leader is lost, in order
    protected: bool = False
    latest: str | None = None  # the group's newest checkpoint on the storage
    step: int = 0  # and its step
    settled: bool = False  # whether the newest, held or not, has every step that the attempt finished
    world_size: int | None = None  # if the state loads at no other
    budget: Budget = Budget()
    judged: int | None = None  # the last attempt whose failure `budget` has counted
    status: int | None = None  # the job's, once it is decided
    longest_pause: float = 0.0
    turn: Turn | None = None  # the run's last
    turning: bool = False  # whether the next attempt is the first to follow it
    course: int = 0  # grows when a turn is decided, and again when it is recorded
    turned_at: tuple[int, ...] = ()  # the steps at which the job has turned since it last got further than before
    held: tuple[str, ...] = ()  # the checkpoints that are only in memory so far, the newest last
    unrecorded: tuple[Opening, ...] = ()  # nothing is published until these are on the storage
    doubts: tuple[Doubt, ...] = ()

    @property
    def age(self) -> tuple[bool, int, int, tuple[int, int], bool, int]:
        """Of two ledgers, the one with the greater age is the one to go on from.

        Checkpoints count by their order, since an heir may rescue an earlier step than one that went with its leader.
        A turn comes before them, since it leaves the newest behind.
        """
        folders = (Folder.at(Path(name)) for name in (self.latest, *self.held) if name is not None)
        newest = max(((folder.attempt, folder.sequence) for folder in folders if folder is not None), default=(-1, 0))
        return self.begun, self.attempt, self.course, newest, self.judged == self.attempt, len(self.members)


@dataclass(frozen=True)
class Verdict(Message):
    """The agent that gets this exits. One that has no part in `launch` looks for another leader."""

    launch: str
    status: int
    text: str = ""  # for the user, unless it has been said


@dataclass(frozen=True)
class Claim:
    """The one value that a job keeps in the store."""

    node: Node  # the leader
    established: bool  # it leads workers, or is about to
    verdict: Verdict | None = None  # once the job is over


# To a leader.


@dataclass(frozen=True)
class Join(Message):
    node: Node
    secret: str  # the leader's
    flags: dict[str, str]  # what all nodes must agree on
    ledger: Ledger | None
    running: int | None  # the attempt whose workers it has


@dataclass(frozen=True)
class Warm(Message):
    """The node can start workers at once."""


@dataclass(frozen=True)
class Leaving(Message):
    signal: int


@dataclass(frozen=True)
class Objection(Message):
    """The node is misconfigured, or finds that the leader's machine is at fault, and exits."""

    reason: str
    of_machine: bool = False  # and not of a flag


# From a leader, or from a node that was taken for one. A `Ledger` is the answer that admits.


@dataclass(frozen=True)
class Refusal(Message):
    reason: str
    of_machine: bool = False  # a replacement with the same flags may be admitted

    def error(self) -> FatalError:
        return NodeError(self.reason) if self.of_machine else UsageError(self.reason)


@dataclass(frozen=True)
class Elsewhere(Message):
    """This node does not lead, or no longer. With `gone`, the node that was asked for never will again."""

    gone: bool = False


@dataclass(frozen=True)
class Finish(Message):
    """End the workers, and forget their attempt."""


@dataclass(frozen=True)
class Call(Message):
    number: int
    request: Message


@dataclass(frozen=True)
class Reply(Message):
    number: int
    result: Message | None  # None: the node has no workers
