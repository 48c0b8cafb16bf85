"""A worker's reads of checkpoints. The script never sees a restore fail, whether for the storage or for damage."""

from __future__ import annotations

import functools
from pathlib import Path
from typing import NoReturn

from safelaunch.borrowing import NotWhole
from safelaunch.reader import Reader
from safelaunch.storage import Storage
from safelaunch.tiers import CheckpointFiles, StorageTier, Tier

from . import link
from .memory_tiers import AgentTier, PeerTier
from .remarks import remark
from .restore_storage import end_rank, storage_for


class _WorkerFiles(CheckpointFiles):
    def __init__(self, folder: Path, storage: Storage) -> None:
        tiers = list[Tier]()
        if (agent := link.current()) is not None:
            tiers.append(own := AgentTier(agent.borrower, folder.name))
            if own.elsewhere is not None:
                tiers.append(PeerTier(own.elsewhere, agent.rank, remark))
        super().__init__(folder, [*tiers, StorageTier(folder, storage)])

    def note_fallback(self, name: str, wrong: str, right: str) -> None:
        if wrong == right:
            remark(f"wrong bytes of {name} of {self.folder.name} came from {wrong}, and were right when read again")
        else:
            remark(f"{name} of {self.folder.name} has wrong bytes in {wrong}, so they were read from {right}")


class _RestoreFiles(_WorkerFiles):
    def give_up(self, flaw: str) -> NoReturn:
        end_rank(NotWhole(flaw, self.folder.name))
        super().give_up(flaw)


def to_restore(checkpoint: Path, rank: int) -> Reader:
    """If it cannot be read whole, the rank tells its agent and never returns to the script."""
    return Reader(_RestoreFiles(checkpoint, storage_for(checkpoint)), rank, storage_for)


def to_export(checkpoint: Path, rank: int) -> Reader:
    """Its reads raise DamagedError and StorageError."""
    storages = functools.partial(storage_for, ends_rank=False)
    return Reader(_WorkerFiles(checkpoint, storages(checkpoint)), rank, storages)
