"""A run's checkpoints, one row each."""

from __future__ import annotations

import contextlib
import dataclasses
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path

from safelaunch import checkpoint as ckpt
from safelaunch.errors import DamagedError
from safelaunch.still_files import retire
from safelaunch.storage import Storage
from safelaunch.text import size

from ..storage.history import History, Past
from ..storage.opening import storage_for
from ..storage.pins import Pinned, Pins
from ..storage.retention import CUT_OFF
from ..storage.selection import is_pruned

_CAUSES = {"flag": "--resume-from", "rewind": "a Rewind", "nonfinite": "weights that were not finite"}


@dataclass(frozen=True)
class Row:
    name: str
    step: int
    attempt: int
    state: str  # "committed", "verified", "uncommitted", "abandoned" or "damaged"
    problem: str | None = None
    world_size: int | None = None
    reason: str | None = None
    exact: bool | None = None
    bytes: int | None = None
    created: str | None = None
    pinned: bool = False
    milestone: bool = False  # and not released
    abandoned_by: str | None = None  # the cause of a `Turn`, or "cut off"

    @property
    def kept(self) -> str | None:
        """Why it is never pruned."""
        if self.pinned or self.milestone:
            return "pinned" if self.pinned else "milestone"
        return "left behind" if self.abandoned_by == "flag" else None


def _read(folder: ckpt.Folder, storage: Storage, verify: bool) -> ckpt.Manifest | None:
    """None if the checkpoint is not published."""
    if not verify:
        with contextlib.suppress(DamagedError, FileNotFoundError):  # only then is there a need for the lock
            return ckpt.read_manifest(folder.path, storage)
    with storage.reading(folder.path):
        if folder.unpublished(storage):
            return None
        try:
            return ckpt.verify(folder.path, storage) if verify else ckpt.read_manifest(folder.path, storage)
        except DamagedError:
            if is_pruned(folder.path, storage):
                raise FileNotFoundError from None
            raise


def _describe(folder: ckpt.Folder, storage: Storage, verify: bool, past: Past, pins: Pinned) -> Row | None:
    head, pinned = (folder.name, folder.step, folder.attempt), folder.name in pins.pinned
    try:
        if (found := _read(folder, storage, verify)) is None:
            return Row(*head, "uncommitted", "its save has not finished")
    except FileNotFoundError:  # pruned since it was listed
        return None
    except DamagedError as error:
        if verify:
            retire(folder.path, storage)
        return Row(*head, "damaged", str(error), pinned=pinned)
    state, problem, cause = "verified" if verify else "committed", None, None
    if (attempt := past.passed_over_by(folder)) is not None:
        state, problem = "abandoned", f"attempt {attempt} went on from an earlier one"
        cause = turn.cause if (turn := past.turn_of(folder)) is not None else CUT_OFF
    row = Row(*head, state, problem, found.world_size, found.reason, found.exact, found.nbytes, found.created)
    milestone = found.milestone and folder.name not in pins.released
    return dataclasses.replace(row, pinned=pinned, milestone=milestone, abandoned_by=cause)


def rows(directory: Path, verify: bool) -> list[Row]:
    """A row for each checkpoint, newest first."""
    storage = storage_for(directory)
    past, pins = History(directory.parent, storage).read(), Pins(directory.parent, storage).read()
    folders = ckpt.list_folders(directory, storage)
    found = storage.each(lambda folder: _describe(folder, storage, verify, past, pins), folders)
    return [row for row in found if row is not None]


def table_rows(found: Iterable[Row]) -> list[tuple[str, ...]]:
    table: list[tuple[str, ...]] = [("name", "step", "attempt", "ranks", "size", "reason", "exact", "kept", "state")]
    for row in found:
        details = ("-",) * 4
        if row.bytes is not None:
            details = str(row.world_size), size(row.bytes), str(row.reason), "yes" if row.exact else "no"
        state = f"{row.state}: {row.problem}" if row.problem else row.state
        if row.abandoned_by in _CAUSES:
            state += f", for {_CAUSES[row.abandoned_by]}"
        table.append((row.name, str(row.step), str(row.attempt), *details, row.kept or "-", state))
    return table
