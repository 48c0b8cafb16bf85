"""Reads the recipes of the still files that other nodes and earlier launches have written, ahead of any rescue."""

from __future__ import annotations

import contextlib
from pathlib import Path

from safelaunch.checkpoint import read_manifest
from safelaunch.errors import DamagedError, UsageError
from safelaunch.still_files import STILL_FILE, for_saving
from safelaunch.storage import Storage

from ..clock import Clock
from .local_node import LocalNode

# Every node reads the manifest, and every still file's end. In a larger job each knows only those that it has used.
MOST_RANKS = 256


class RecipeWatch:
    def __init__(self, clock: Clock, node: LocalNode) -> None:
        self._clock, self._node = clock, node
        self._last: str | None = None
        self._reading = False
        node.changed.subscribe(self._look)

    def _look(self) -> None:
        ledger, start = self._node.ledger, self._node.running
        if self._reading or ledger is None or start is None or start.world_size > MOST_RANKS:
            return
        if (name := ledger.latest) is not None and name != self._last:
            self._last, self._reading, checkpoints = name, True, self._node.access.run.checkpoints
            self._clock.then(
                lambda: self._read(checkpoints.directory / name, for_saving(checkpoints.storage)),
                lambda _: self._go_on(),
            )

    def _read(self, folder: Path, storage: Storage) -> None:
        with contextlib.suppress(OSError, DamagedError, UsageError):
            files = read_manifest(folder, storage).files
            still = {name: files[name] for name in filter(STILL_FILE.fullmatch, files)}
            self._node.held.book.learn(folder, still, storage)

    def _go_on(self) -> None:
        self._reading = False
        self._look()
