"""The leader's reads of checkpoints: the newest that is not damaged, or a given one."""

from __future__ import annotations

import contextlib
import functools
import itertools
from collections.abc import Callable, Collection
from pathlib import Path
from typing import TypeVar

from safelaunch import checkpoint as ckpt
from safelaunch.checkpoint import FileEntry, Manifest
from safelaunch.errors import DamagedError, NodeError, StorageError
from safelaunch.locations import location
from safelaunch.still_files import retire

from ..leader.context import LeaderContext
from ..meter import metered
from ..storage.checkpoints import Checkpoint
from ..storage.selection import storage_of
from .doubts import send_away
from .verification import Verification

T = TypeVar("T")

_GRACE_SECONDS = 1.0  # after a signal, for a read that may be about to end
_numbers = itertools.count()  # of orders to nodes, which may answer one that an earlier verification gave


class StoppedError(Exception):
    """A signal has come while the leader was reading, or it no longer leads."""


class CheckpointFinder:
    """Its methods raise NodeError if the storage fails or stands still, and StoppedError."""

    def __init__(self, context: LeaderContext) -> None:
        self._context = context

    def read(self, work: Callable[[], T]) -> T:
        """A short read on this node. While there are workers, a signal does not end it: they are yet to be saved."""
        context, clock = self._context, self._context.clock
        future, timeout = clock.start(work), context.settings.rescue_timeout

        def is_signalled() -> bool:
            return clock.hurried or bool(clock.signals and context.node.attempt is None)

        clock.until(lambda: future.done() or is_signalled(), timeout)
        if is_signalled() and not clock.until(future.done, 0 if clock.hurried else _GRACE_SECONDS):
            raise StoppedError
        try:
            return clock.result(future, 0)
        except StorageError:
            raise
        except OSError as error:
            raise NodeError(f"cannot read the checkpoints in {context.checkpoints.directory}: {error}") from error

    def newest(self, up_to: str | None = None, doubted: Collection[str] = ()) -> Checkpoint | None:
        """As `Checkpoints.newest`, but the nodes read only what is `doubted`, or cannot be checked by the ranks.

        Behind a doubted checkpoint they read all, since each damaged one that the ranks find costs a start.
        """
        candidates, search = self._context.checkpoints.candidates(up_to), _Search(self._context, self.read)
        found = self.read(lambda: next(candidates))
        every_byte = False
        while found is not None:
            every_byte = every_byte or any(name in doubted for name in found.lineage)
            try:
                search.verify(found, every_byte)
                break
            except DamagedError as error:
                found = self.read(functools.partial(candidates.throw, error))
        self._context.clock.start(candidates.close)
        return found

    def verify(self, folder: Path) -> Checkpoint:
        """Read every byte of a checkpoint, which may be another run's, and of those that it builds on.

        Raises DamagedError.
        """
        storage, held = storage_of(self._context.checkpoints, folder), contextlib.ExitStack()

        def hold() -> Checkpoint:
            try:
                held.enter_context(storage.reading(folder))
            except FileNotFoundError as error:
                raise DamagedError("it has been removed") from error
            return Checkpoint(folder, ckpt.read_manifest(folder, storage))

        try:
            _Search(self._context, self.read).verify(found := self.read(hold), every_byte=True)
        except DamagedError:
            if folder.parent == self._context.checkpoints.directory:
                self.read(lambda: retire(folder, storage))
            raise
        finally:
            self._context.clock.start(held.close)
        return found


class _Search:
    """Verifies checkpoints one after another. It reads no file twice, and asks no node again that has failed it."""

    def __init__(self, context: LeaderContext, read: Callable[[Callable[[], object]], object]) -> None:
        self._context, self._read = context, read
        self._peers = [peer for peer in context.group.roster if peer.link is not None]
        self._known: dict[FileEntry, tuple[Path, str | None]] = {}  # the last file of those contents, and its flaw

    def verify(self, checkpoint: Checkpoint, every_byte: bool) -> None:
        context, group, files = self._context, self._context.group, dict[str, FileEntry]()
        self._read(lambda: files.update(self._unread(checkpoint, every_byte)))
        verification = Verification(group, self._peers, context.settings.rescue_timeout, _numbers, context.console.warn)
        total = sum(entry.size for entry in files.values())
        with metered(f"checking step {checkpoint.manifest.step}", total, lambda: verification.nbytes):
            verification.run(files, lambda: bool(context.clock.signals) or group.deposed)
        self._peers = [peer for peer in verification.able if peer not in verification.misreaders]
        self._known.update((files[path], (location(path), flaw)) for path, flaw in verification.flaws.items())
        for peer, path in verification.misreaders.items():  # its ranks would load those bytes
            reason = f"{peer.node.host} reads wrong bytes from {path}, which another node finds whole"
            send_away(group, context.console, peer, reason)
        if verification.damaged is not None:
            raise _damage(checkpoint, location(verification.damaged), verification.flaws[verification.damaged])
        if len(verification.flaws) < len(files):
            raise StoppedError

    def _unread(self, checkpoint: Checkpoint, every_byte: bool) -> dict[str, FileEntry]:
        """The files of its lineage, but for those that have been read under any name. Raises DamagedError."""
        storage, files = storage_of(self._context.checkpoints, checkpoint.path), dict[FileEntry, list[Path]]()
        for name in filter(None, reversed(checkpoint.lineage)):
            manifest = self._manifest(checkpoint, folder := checkpoint.path.with_name(name))
            for file, entry in manifest.files.items() if every_byte or not manifest.has_block_sums else ():
                path, known, alike = folder / file, self._known.get(entry), files.setdefault(entry, [])
                if known is not None and storage.is_same(path, known[0]):
                    if known[1] is not None:
                        raise _damage(checkpoint, path, known[1])
                elif not (alike and alike[-1].parent != folder and storage.is_same(path, alike[-1])):
                    alike.append(path)
        return {str(path): entry for entry, paths in files.items() for path in paths}

    def _manifest(self, checkpoint: Checkpoint, folder: Path) -> Manifest:
        if folder == checkpoint.path:
            return checkpoint.manifest
        try:
            return ckpt.read_manifest(folder, storage_of(self._context.checkpoints, folder))
        except DamagedError as error:
            raise DamagedError(f"it builds on {folder.name}, whose {error}") from error


def _damage(checkpoint: Checkpoint, file: Path, flaw: str | None) -> DamagedError:
    builds_on = f"it builds on {file.parent.name}, whose " if file.parent != checkpoint.path else ""
    return DamagedError(f"{builds_on}{file.name} {flaw}")
