"""The agent's held files, as a worker's writers reach them."""

from __future__ import annotations

from safelaunch.memfiles import Handed, MemoryFile

from .connection import AgentConnection
from .memory_tiers import Borrower


class AgentFiles:
    """An `AgentMemory`."""

    def __init__(self, connection: AgentConnection, borrower: Borrower) -> None:
        self._connection, self._borrower = connection, borrower

    def find(self, folder: str, name: str) -> MemoryFile | None:
        descriptor = self._borrower.borrow(folder, name)[0]
        return None if descriptor is None else MemoryFile(descriptor)

    def take(self, folder: str, name: str, file: MemoryFile) -> None:
        self._connection.send(Handed(folder, name), [file.descriptor])
