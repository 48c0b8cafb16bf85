"""Where a new checkpoint's files go: to the storage, or into the nodes' memory."""

from __future__ import annotations

from concurrent.futures import Future
from pathlib import Path

from safelaunch.checkpoint import Manifest

from ..leader.context import LeaderContext
from ..storage import publish
from ..storage.checkpoints import Checkpoint
from .latest import LatestCheckpoint
from .shares import RescueError


class Destination:
    """`begin`, `publish` and `discard` may wait for the storage, so they are for a thread other than the agent's."""

    def __init__(self, context: LeaderContext, latest: LatestCheckpoint, held: bool) -> None:
        self.held = held
        self._context, self._latest = context, latest
        self._checkpoints, self._memory = context.checkpoints, context.node.held

    def turn(self) -> Future[None]:
        """It is done when the folder may be begun. Checkpoints reach the storage in order, unless one cannot."""
        if not self.held:
            return self._latest.backlog.turn()
        at_once = Future[None]()
        at_once.set_result(None)
        return at_once

    def check(self, manifest: Manifest) -> None:
        """Raises RescueError if, now that it is its turn, this checkpoint must still not be published."""
        if not self.held and (
            self._context.ledger.unrecorded or not self._latest.memory.can_build_on(manifest.earlier)
        ):
            raise RescueError(self._latest.backlog.problem or "a checkpoint that it builds on is lost")

    def begin(self, folder: Path) -> None:
        if not self.held:
            self._checkpoints.begin(folder)

    def publish(self, folder: Path, contents: publish.Contents) -> Checkpoint:
        if not self.held:
            return self._checkpoints.publish(folder, contents)
        return Checkpoint(folder, publish.finish(folder, contents, self._memory.storage, check_sizes=False))

    def discard(self, folder: Path) -> None:
        """What the nodes have in memory goes with `LatestCheckpoint.held.drop`."""
        if not self.held:
            self._checkpoints.discard(folder)
