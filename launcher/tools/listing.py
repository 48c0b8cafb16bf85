"""A run's checkpoints, one row each."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path

from safelaunch import checkpoint as ckpt
from safelaunch.errors import DamagedError
from safelaunch.text import size

from ..history import History
from ..store import reading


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


def _describe(folder: ckpt.Folder, verify: bool, history: History) -> Row | None:
    head = folder.name, folder.step, folder.attempt
    try:
        with reading(folder.path):
            if folder.never_committed():
                return Row(*head, "uncommitted", "its save has not finished")
            found = ckpt.verify(folder.path) if verify else ckpt.read_manifest(folder.path)
    except FileNotFoundError:  # pruned since it was listed
        return None
    except DamagedError as error:
        return Row(*head, "damaged", str(error))
    state, problem = "verified" if verify else "committed", None
    if (attempt := history.passed_over_by(folder)) is not None:
        state, problem = "abandoned", f"attempt {attempt} went on from an earlier one"
    return Row(*head, state, problem, found.world_size, found.reason, found.exact, found.nbytes, found.created)


def rows(directory: Path, verify: bool) -> list[Row]:
    """Newest first."""
    history = History(directory.parent)
    return [row for folder in ckpt.list_folders(directory) if (row := _describe(folder, verify, history)) is not None]


def table_rows(found: Iterable[Row]) -> list[tuple[str, ...]]:
    table: list[tuple[str, ...]] = [("name", "step", "attempt", "ranks", "size", "reason", "exact", "state")]
    for row in found:
        details = ("-",) * 4
        if row.bytes is not None:
            details = str(row.world_size), size(row.bytes), str(row.reason), "yes" if row.exact else "no"
        state = f"{row.state}: {row.problem}" if row.problem else row.state
        table.append((row.name, str(row.step), str(row.attempt), *details, state))
    return table
