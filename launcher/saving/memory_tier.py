"""When a checkpoint is held in the agents' memory, and when it is let go."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path

from safelaunch.checkpoint import Folder, manifest_text

from ..cluster.peers import Peer
from ..leader.context import LeaderContext
from ..storage.checkpoints import Checkpoint
from .backlog import Backlog
from .budget import MemoryBudget
from .held import HeldCheckpoint, keepers, spread
from .held_checkpoints import HeldCheckpoints
from .shares import RescueError

MOST_BEHIND = 4  # the superseded checkpoints that may wait for the storage
LAST_TRIES = 3


class MemoryTier:
    def __init__(self, context: LeaderContext, latest: Callable[[], Checkpoint | None]) -> None:
        """`latest` returns the checkpoint that a restart would load."""
        self.held, self._budget = HeldCheckpoints(context), MemoryBudget(context)
        self.backlog = Backlog(context, self.held)
        self._context, self._latest = context, latest
        self._has_snapshot = False  # one that is newer than the latest checkpoint
        self._uncopied: str | None = None
        self._concluded = False
        self._lost: set[str] = set()
        self.backlog.lost.subscribe(self._note_lost)

    def can_build_on(self, names: Sequence[str | None]) -> bool:
        """Whether none of these checkpoints has yet to reach the storage."""
        return not any(name in self._lost or self.held.is_unsaved(name) for name in names if name is not None)

    # Holding one.

    def announce(self, shares: Mapping[Peer, int], room: Mapping[Peer, int]) -> None:
        """Say which tiers there is room for, once what is held now has been written and freed."""
        self._budget.announce(shares, _with_memory_of(self.held, room))

    def make_room(self, shares: Mapping[Peer, int], room: Mapping[Peer, int]) -> bool:
        """Whether a checkpoint with these bytes on each node can be held. Older ones give way if that helps."""
        self.announce(shares, room)
        written = [held for held in self.held if not self.held.is_unsaved(held.name)]
        for freed in (written, written + self._superseded()):
            if self._budget.fits_rescue(shares, _with_memory_of(freed, room)):
                for held in freed:
                    self._give_way(held, "memory is short")
                return True
        return False

    def hold(self, checkpoint: Checkpoint, source: str, began: float) -> None:
        """Take on a checkpoint that the nodes have just put into their memory. Raises RescueError."""
        context, manifest = self._context, checkpoint.manifest
        held = HeldCheckpoint(checkpoint, manifest_text(manifest).encode(), source, began)
        self.held.locate(held)
        if not held.whole:
            raise RescueError("a part of it is in no node's memory")
        problem = spread(held, keepers(context.group.roster, context.settings.peer_copies), context.clock)
        if held.whole:
            self.backlog.give_head_start()
            self.held.add(held)
        if not held.whole:
            raise RescueError(problem or "a part of it went with a node")
        step, seconds = manifest.step, context.clock.now() - began
        context.run.event("rescued", manifest.attempt, manifest.reason, step=step, folder=held.name, seconds=seconds)
        for old in self._superseded()[:-MOST_BEHIND]:
            self._give_way(old, "the storage is far behind")
        self._has_snapshot = False
        self.free()
        if problem is not None:
            context.console.warn(f"step {step} has no peer copy, so it is written first: {problem}")
            self._uncopied = held.name

    def write_if_uncopied(self) -> None:
        """Before the workers are ended: the loss of one node must lose nothing."""
        name, self._uncopied = self._uncopied, None
        if name is not None and self.backlog.flush():
            self.held.drop(name)  # or each rank would first wait for a node that it cannot reach

    # Letting it go.

    def note_snapshot(self) -> None:
        """A restart would now come from a newer snapshot, so a checkpoint on the storage need not be held as well."""
        self._has_snapshot = True
        self.free()

    def end_attempt(self) -> None:
        """Its snapshots go with it."""
        self._has_snapshot = False

    def note_published(self, published: Checkpoint) -> None:
        """That one has gone straight to the storage, so any before it could not be written in their turn."""
        for held in self._superseded():
            if held.checkpoint.order < published.order:
                self._give_way(held, "it could not be written in its turn")
        self.free()

    def free(self) -> None:
        """Drop those that are on the storage, and are not the nearest copy of what a restart would load."""
        wanted = None if self._has_snapshot or (latest := self._latest()) is None else latest.path.name
        for held in self.held:
            if not self.held.is_unsaved(held.name) and held.name != wanted:
                self.held.drop(held.name)

    def leave_all(self) -> None:
        """The job goes back to a checkpoint on the storage. Whoever turns it has waited for the writes."""
        for name in filter(self.held.is_unsaved, self._context.ledger.held):
            self.lose(name, f"the job goes back, and it cannot be written: {self.backlog.problem}")
        self._drop_all()

    def _drop_all(self) -> None:
        for name in dict.fromkeys([*self._context.ledger.held, *(held.name for held in self.held)]):
            self.backlog.drop(name)

    def _superseded(self) -> list[HeldCheckpoint]:
        """Those that are not yet written, and that neither a restart nor the run's history needs."""
        needed = latest.lineage if (latest := self._latest()) is not None else ()
        unsaved = (held for held in self.held if self.held.is_unsaved(held.name) and held.name not in needed)
        return [held for held in unsaved if not (held.checkpoint.manifest.milestone or held.checkpoint.manifest.due)]

    def _give_way(self, held: HeldCheckpoint, why: str) -> None:
        if self.held.is_unsaved(held.name):
            context, manifest = self._context, held.checkpoint.manifest
            context.console.warn(f"step {manifest.step} is not saved, since {why}; a later step takes its place")
            context.run.event("not_saved", manifest.attempt, why, step=manifest.step)
        self.backlog.drop(held.name)

    def lose(self, name: str, problem: str) -> None:
        self.backlog.drop(name)
        self._note_lost(name, problem)

    def _note_lost(self, name: str, problem: str = "no node has all of it whole any more") -> None:
        context, folder = self._context, Folder.at(Path(name))
        assert folder is not None
        self._lost.add(name)
        context.group.amend(settled=False)
        context.checkpoints.overlook(name)
        if context.group.deposed or any(peer.silent for peer in context.group.roster):
            context.console.warn(f"step {folder.step} cannot be saved from here; the nodes out of reach may save it")
        else:
            context.console.warn(f"step {folder.step} was lost before it was saved: {problem}")
            context.run.event("not_saved", folder.attempt, problem, step=folder.step)
        for held in self.held:
            if name in held.checkpoint.manifest.earlier and self.held.is_unsaved(held.name):
                self.lose(held.name, f"it builds on step {folder.step} of an earlier call")

    # The end of this leader.

    def conclude(self) -> None:
        """Wait for the writes, once, and say so if they cannot end."""
        context = self._context
        if not self._concluded:
            self._concluded = True
            self.backlog.flush(LAST_TRIES)
            if (held := self.held.newest) is not None:
                problem, manifest = self.backlog.problem or "interrupted", held.checkpoint.manifest
                context.console.announce(f"error: step {manifest.step} was rescued, but is not saved: {problem}")
                context.run.event("not_saved", manifest.attempt, problem, step=manifest.step)

    def close(self) -> None:
        """Once the job is over, no node is to wait for what could not be written.

        A leader that a fault of ours has ended has not tried, and leaves that to its agent.
        """
        if (self._context.settings.alone and self._concluded) or self._context.ledger.status is not None:
            self._drop_all()
        self.backlog.close()
        self.held.close()


def _with_memory_of(held: Iterable[HeldCheckpoint], room: Mapping[Peer, int]) -> Counter[Peer]:
    return sum((found.nbytes() for found in held), Counter(room))
