"""A writer's share of a checkpoint, and the error of a save that fails."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from safelaunch.errors import NotFiniteError

from ..protocol.summaries import DataFile
from .copies import Copies


class RescueError(Exception):
    """Why the step could not be saved."""


def cause(error: Exception) -> str:
    if isinstance(error, NotFiniteError):
        return f"{error} is not finite"
    return (error.strerror if isinstance(error, OSError) else None) or str(error)


@dataclass(frozen=True)
class Share:
    """A file that a rank or its node has written, and the contested pieces that the checkpoint takes from it."""

    written: DataFile
    spots: str  # where the rank's disjoint groups lie, if they are in this file
    copies: Sequence[Copies]

    def file(self, number: int) -> str:
        """The name of the file that `Stored.file` means."""
        return self.written.still[number - 1].file if number else self.written.file
