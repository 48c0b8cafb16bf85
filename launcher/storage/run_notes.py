"""An agent's copies of the small files that workers read as they start, so that a restart need not ask the storage."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from pathlib import Path

from safelaunch.locations import location
from safelaunch.notes import Noted


class RunNotes:
    def __init__(self, append: Callable[[Path, bytes], None]) -> None:
        """`append` adds to a file on the storage, later."""
        self._append = append
        self._last: tuple[int, Sequence[str]] | None = None
        self._common: dict[str, bytes | None] = {}
        self._own: dict[int, dict[str, bytearray]] = {}  # by rank

    def begin(self, attempt: int, nodes: Sequence[str]) -> None:
        """Unless the attempt before had the same nodes, all read the storage again: some may have missed a change."""
        if self._last != (attempt - 1, nodes):
            self._common, self._own = {}, {}
        self._last = attempt, nodes

    def forget_own(self) -> None:
        """From any thread: files may have been deleted, and their ranks are to find that out."""
        self._own = {}

    def for_rank(self, rank: int) -> dict[str, bytes | None]:
        return self._common | {path: bytes(data) for path, data in self._own.get(rank, {}).items()}

    def replace(self, note: Noted) -> None:
        """A `written` note counts once the leader passes it on, also on its own node. So all have it, or none."""
        self._common[note.path] = note.data

    def hear(self, rank: int, note: Noted) -> None:
        data, own = note.data or b"", self._own.setdefault(rank, {})
        if note.how == "read":
            self._common.setdefault(note.path, note.data)
        elif note.how == "own":
            own[note.path] = bytearray(data)
        elif note.how == "appended":
            if note.path in own:
                own[note.path] += data
            self._append(location(note.path), data)
