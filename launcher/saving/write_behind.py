"""One try at putting a held checkpoint on the storage, while the leader does other things."""

from __future__ import annotations

import functools
from collections.abc import Callable
from concurrent.futures import Future

from safelaunch.messages import Message
from safelaunch.still_files import basis_of

from ..cluster.peers import Peer
from ..leader.context import LeaderContext
from ..protocol.held import FilesStored, StoreFiles
from ..storage.checkpoints import Checkpoint
from .held import HeldCheckpoint
from .movement import Movement
from .shares import cause


class WriteBehind:
    """The folder is made, the holders copy the files into it, and the manifest is published.

    Every stage can be repeated, also while an earlier try or an earlier leader is still at it: all write the same
    bytes, and none removes a file.
    """

    def __init__(
        self, context: LeaderContext, held: HeldCheckpoint, movement: Movement, end: Callable[[str | None], None]
    ) -> None:
        """`end` gets what went wrong, or None. The try goes no further once `movement` is closed."""
        self._context, self._held, self._movement, self._end = context, held, movement, end
        self._checkpoints = context.checkpoints
        # The job may have moved since the rescue, and left that run directory to another.
        self._checkpoint = Checkpoint(self._checkpoints.directory / held.name, held.checkpoint.manifest)
        self._left = dict.fromkeys(held.checkpoint.manifest.files)
        self._copying: set[Peer] = set()
        self._problem: str | None = None
        self._then(lambda: self._checkpoints.begin_again(self._checkpoint.path), self._copy)

    def _then(self, work: Callable[[], None], go_on: Callable[[], None]) -> None:
        def ended(done: Future[None]) -> None:
            try:
                done.result()
            except OSError as error:
                self._end(cause(error))
            else:
                go_on()

        self._context.clock.then(self._movement.watched(work), ended)

    def _copy(self) -> None:
        held, checkpoint = self._held, self._checkpoint
        if self._movement.closed:
            return
        if self._problem is not None:
            self._end(self._problem)
        elif not self._left:
            self._then(lambda: self._checkpoints.publish_held(checkpoint, held.manifest), lambda: self._end(None))
        elif not held.whole:
            self._end("a part of it is gone")
        else:
            shares = held.by_first_holder(self._left)
            self._copying = set(shares)
            for peer, files in shares.items():
                call = peer.call(StoreFiles(str(checkpoint.path), files, basis_of(checkpoint.manifest)))
                call.add_done_callback(functools.partial(self._note_copied, peer, tuple(files)))

    def _note_copied(self, peer: Peer, files: tuple[str, ...], call: Future[Message | None]) -> None:
        """The files of a holder that is lost, or whose copy is damaged, are left for the next round."""
        self._copying.remove(peer)
        self._movement.note()
        if isinstance(result := call.result(), FilesStored) and not self._movement.closed:
            self._problem = self._problem or result.problem
            for file, flaw in result.flaws.items():
                self._held.distrust(peer, file)
                self._context.console.warn(f"{self._held.name}: {file} {flaw} in the memory of {peer.node.host}")
            for file in files if result.problem is None else ():
                if file not in result.flaws:
                    del self._left[file]
        if not self._copying:
            self._context.clock.post(self._copy)  # not from here, since the peer may be in the middle of being lost
