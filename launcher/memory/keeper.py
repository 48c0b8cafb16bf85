"""A node's answers to the leader's orders about its held files."""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping
from concurrent.futures import Future
from pathlib import Path

from safelaunch.checkpoint import MANIFEST, FileEntry
from safelaunch.messages import Message
from safelaunch.storage import Storage
from safelaunch.transfer import Transfer, why_congested

from ..clock import Clock
from ..node.transfers import NodeTransfers
from ..protocol.held import DropHeld, FilesStored, HeldListing, StoreFiles
from ..protocol.membership import Ledger
from ..saving.shares import cause
from .interfaces import NodeMemory
from .storing import store_files


class Keeper:
    """It outlives attempts and leaders, and so do the copies to the storage that it has begun."""

    def __init__(self, clock: Clock, memory: NodeMemory, send: Callable[[Message], None]) -> None:
        self._memory = memory
        self._transfers = NodeTransfers(clock, 1, send)
        self._asked: dict[str, dict[str, FileEntry]] = {}  # by checkpoint: the files that it has been told to store
        self._copying: dict[str, dict[str, Transfer]] = {}  # by the same, and by file: the last try

    def owed(self, ledger: Ledger) -> list[str]:
        """The checkpoints that are not on the storage yet and of which this node has a part, oldest first."""
        held = self._memory.listing()
        return [name for name in ledger.held if name in held]

    def listing(self) -> HeldListing:
        folders = {folder: tuple(files) for folder, files in self._memory.listing().items()}
        read = self._memory.storage.get
        manifests = {name: read(Path(name, MANIFEST)) for name, files in folders.items() if MANIFEST in files}
        # The leader finds out whether one is damaged.
        return HeldListing(folders, {name: text.decode(errors="replace") for name, text in manifests.items()})

    def store(self, order: StoreFiles, storage: Storage, reply: Callable[[Message], None]) -> None:
        """An earlier try at any of these files is given up, so that those that have stalled are counted."""
        name = Path(order.folder).name
        self._asked.setdefault(name, {}).update(order.files)
        copying = self._copying.setdefault(name, {})
        for file in filter(copying.__contains__, order.files):
            self._transfers.cancel(copying[file])
        if (congested := why_congested()) is not None:
            reply(FilesStored({}, congested))
            return

        def answer(done: Future[FilesStored]) -> None:
            try:
                reply(done.result())
            except OSError as error:
                reply(FilesStored({}, cause(error)))

        work = functools.partial(store_files, self._memory.storage, storage, order)
        copying |= dict.fromkeys(order.files, self._transfers.start(order.folder, None, work, answer))

    def drop(self, order: DropHeld) -> None:
        name = Path(order.folder).name
        if not order.keep:
            self.stop_copying(name)
        self._memory.drop(name, order.keep)

    def stop_copying(self, name: str) -> Mapping[str, FileEntry]:
        """Returns the checkpoint's files that this node has been told to store."""
        for transfer in self._copying.pop(name, {}).values():
            self._transfers.cancel(transfer)
        return self._asked.pop(name, {})
