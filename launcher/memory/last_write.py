"""An agent that has to end first writes what it holds and owes to the storage, as far as it can without a leader."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Mapping
from pathlib import Path

from safelaunch.checkpoint import MANIFEST, FileEntry, Manifest, read_manifest
from safelaunch.errors import DamagedError
from safelaunch.messages import Basis
from safelaunch.transfer import Transfer

from ..clock import Clock
from ..protocol.held import StoreFiles
from ..protocol.membership import Ledger
from ..saving.movement import STALLED
from ..storage.checkpoints import Checkpoint, Checkpoints
from .interfaces import NodeMemory
from .storing import store_files

_LOOKS = 8  # in one timeout


class LastWrite:
    def __init__(
        self, clock: Clock, memory: NodeMemory, checkpoints: Checkpoints, ledger: Ledger, timeout: float
    ) -> None:
        self._clock, self._memory, self._checkpoints, self._timeout = clock, memory, checkpoints, timeout
        self._ledger = ledger

    def write(self, name: str, asked: Mapping[str, FileEntry]) -> Manifest | None:
        """`asked` are the files that a leader has had this node store. It waits for as long as the write moves.

        Returns the manifest if this node has completed the checkpoint. Raises OSError.
        """
        return self._while_moving(lambda: self._write(self._checkpoints.directory / name, asked))

    def _while_moving(self, work: Callable[[], Manifest | None]) -> Manifest | None:
        clock, transfer, quiet = self._clock, Transfer(), 0
        writing = clock.start(lambda: transfer.run(work))
        while quiet < _LOOKS and not clock.until(lambda: writing.done() or clock.hurried, self._timeout / _LOOKS):
            quiet = 0 if transfer.take_moved() else quiet + 1
        if not writing.done():
            transfer.give_up()
            raise TimeoutError("interrupted" if clock.hurried else STALLED)
        return writing.result()

    def _write(self, folder: Path, asked: Mapping[str, FileEntry]) -> Manifest | None:
        """A file is copied only if there is an entry to check it against."""
        memory, storage, manifest = self._memory.storage, self._checkpoints.storage, None
        with contextlib.suppress(DamagedError):
            manifest = read_manifest(folder, memory)
        entries = asked if manifest is None else manifest.files
        own = {file: entry for file, entry in entries.items() if memory.exists(folder / file)}
        if not own or storage.exists(folder / MANIFEST):
            return None
        self._checkpoints.begin_again(folder)
        stored = store_files(memory, storage, StoreFiles(str(folder), own, Basis(self._ledger.latest)))
        if problem := stored.problem or next((f"{file} {flaw}" for file, flaw in stored.flaws.items()), None):
            raise OSError(problem)
        if manifest is None:
            return None
        earlier = (folder.with_name(name) / MANIFEST for name in manifest.earlier if name is not None)
        if not all(map(storage.exists, (*earlier, *(folder / file for file in manifest.files)))):
            return None
        ledger, history = self._ledger, self._checkpoints.history
        is_unrecorded = any(opening.attempt == manifest.attempt for opening in ledger.unrecorded)
        if is_unrecorded and not history.catch_up(ledger.launch, ledger.unrecorded):
            raise OSError("another leader has claimed its attempt")
        self._checkpoints.publish_held(Checkpoint(folder, manifest), memory.get(folder / MANIFEST))
        return manifest
