"""What the leader's and the nodes' logic need of an agent's memory."""

from __future__ import annotations

from collections.abc import Collection, Mapping, Sequence
from typing import Protocol

from safelaunch.memfiles import MemoryFile
from safelaunch.storage import Storage

from .recipe_book import RecipeBook


class NodeMemory(Protocol):
    """A node's held files, each known by its checkpoint's name and its own. Any thread may call, and none waits."""

    @property
    def storage(self) -> Storage:
        """The same files as objects. Only the last two parts of a path count, so a path on the storage will do."""

    @property
    def book(self) -> RecipeBook: ...

    def listing(self) -> Mapping[str, Sequence[str]]:
        """The names of the files, by checkpoint."""

    def nbytes(self) -> int: ...

    def check_room(self, nbytes: int) -> None:
        """Raises OSError unless this much more can be held."""

    def find(self, folder: str, name: str) -> MemoryFile | None: ...

    def take(self, folder: str, name: str, file: MemoryFile) -> None:
        """Hold a whole file. Raises FileExistsError, or FileNotFoundError if it has been dropped."""

    def drop(self, folder: str, keep: Collection[str] = ()) -> None:
        """Free a checkpoint's files but those in `keep`, and refuse any others from now on."""
