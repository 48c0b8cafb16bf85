"""What a node's logic needs of its machine: worker processes, and a run directory."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Protocol

from safelaunch import messages as m
from safelaunch.journal import Progress

from ..diagnosis.report import Report
from ..memory.interfaces import NodeMemory
from ..protocol import orders
from ..protocol.health import Health
from ..protocol.membership import Ledger
from ..protocol.peer_copies import FetchShares, SharesLabel
from ..storage.checkpoints import Checkpoints
from ..storage.run_notes import RunNotes

OPENING_SECONDS = 300.0  # for the run directory
UNANSWERED = "the storage of the run directory has not answered for {:g} s"


class ShareStore(Protocol):
    """The bytes of peer copies. `WorkerSet.writing` writes the ranks that were fetched as it does the node's own."""

    def offer(self, label: SharesLabel) -> int:
        """Let other nodes fetch these shares, with their label. Returns the label's size."""

    def withdraw(self, side: int) -> None:
        """This side is to be used again: all fetches from it and into it fail, and its copies are void."""

    def fetch(self, order: FetchShares, then: Callable[[SharesLabel | str], None]) -> None:
        """Copy and check another node's shares. `then` gets their label, or what went wrong."""

    def is_sound(self, side: int, rank: int) -> bool:
        """Whether there is a copy of that rank's share, in which no write has found damage."""

    def clear(self) -> None:
        """Withdraw both sides, and free the copies' memory."""


class WorkerSet(Protocol):
    """This node's workers in one attempt, with their journals and their snapshot buffers."""

    @property
    def copies(self) -> ShareStore: ...

    @property
    def busy(self) -> bool:
        """Whether any worker has yet to end with status 0."""

    def spawn(self) -> None:
        """Raises UsageError if the command line rules it out, and NodeError if the machine does."""

    def send(self, rank: int, message: m.Message) -> None:
        """Tell a worker, with a buffer for an `Assign`. One that connects later gets the last `Notice` or `Release`."""

    def signal(self, number: int) -> None: ...

    def progress(self, rank: int) -> Progress | None:
        """The rank's progress, from its journal, which outlives it."""

    def read(self, rank: int, with_records: bool) -> orders.Page:
        """The rank's journal. All that the worker has said by now is passed on first."""

    def dump(self, order: orders.Dump) -> str: ...

    def room(self) -> int:
        """The bytes that snapshots could have."""

    def copied_record(self, rank: int, reply: m.Copied) -> bytes:
        """The packed record in the rank's buffer. Empty if it missed the snapshot, or has had a later `Assign`."""

    def writing(self, order: orders.Flush) -> Callable[[], orders.Flushed]:
        """The work of writing a snapshot's buffers to files, for `Clock.start`."""

    def note_failures(self, report: Report) -> None:
        """Write the traceback files of the ranks that could not write their own."""

    def close(self) -> None:
        """End the workers, and free their memory."""


class WorkerHost(Protocol):
    """Makes this node's workers."""

    @property
    def warm(self) -> bool:
        """Whether they are forked from a template."""

    @property
    def held(self) -> NodeMemory:
        """Where the workers' files go when they are to be held."""

    def use_seed(self, seed: int) -> None:
        """Take the seed from which the workers' hash seed follows. There must be no workers."""

    def await_ready(self) -> bool:
        """Wait until workers can start at once. False if a signal came first."""

    def open(self, start: orders.Start, on_message: Callable[[int, m.Message], None]) -> WorkerSet:
        """`on_message` gets a rank and its message, or one of `orders` on its behalf. Nothing runs before `spawn`."""


class HealthChecks(Protocol):
    def examine(self, then: Callable[[Health], None]) -> None:
        """Begin the checks, and do not wait for them. `then` is called on the agent's thread, unless a signal comes."""


class RunRecords(Protocol):
    """A run directory, as the leader and the nodes use it. Only `checkpoints` makes its caller wait."""

    @property
    def path(self) -> Path: ...

    @property
    def checkpoints(self) -> Checkpoints: ...

    @property
    def notes(self) -> RunNotes: ...

    def failures(self, attempt: int) -> Path: ...

    def event(self, name: str, attempt: int, reason: str, **details: object) -> None: ...

    def write_report(self, report: Report, lines: Sequence[str], disputed: bool = False) -> None: ...

    def write_traceback(self, attempt: int, rank: int, fault: m.Fault) -> None: ...

    def later(self, work: Callable[[], object]) -> None:
        """Do `work` off the agent's thread, after all that was asked for before."""


class RunAccess(Protocol):
    """Which run directory this node uses. On several nodes the first leader names it, unless the user has."""

    @property
    def run(self) -> RunRecords:
        """The open directory. There is none before `found` or `join`."""

    @property
    def shared(self) -> bool:
        """Whether `run` is the same directory as the leader's."""

    def found(self, launch: str) -> Ledger:
        """Open the directory for a new launch, and return that launch's first ledger."""

    def join(self, ledger: Ledger) -> None:
        """Open the directory of a launch that another node began. Raises UsageError if this node cannot."""
