"""A node's side of copying held files: it serves its own, and fetches those that the leader names."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Callable
from concurrent.futures import Future
from pathlib import Path

from safelaunch.bulk import FetchError
from safelaunch.memfiles import MemoryFile
from safelaunch.messages import Message
from safelaunch.transfer import Transfer

from ..clock import Clock
from ..memory.interfaces import NodeMemory
from ..protocol.copying import FetchHeld, HeldFetched, WantedFile
from ..protocol.membership import Node
from ..saving.shares import cause
from .interfaces import BulkChannel, Span


class HeldCopies:
    def __init__(self, clock: Clock, memory: NodeMemory, channel: BulkChannel) -> None:
        self._clock, self._memory, self._channel = clock, memory, channel
        self._running: dict[Transfer, FetchHeld] = {}
        channel.serve(memory.find)

    def fetch(self, order: FetchHeld, reply: Callable[[Message], None]) -> None:
        self._running[transfer := Transfer()] = order

        def answer(done: Future[HeldFetched]) -> None:
            del self._running[transfer]
            try:
                reply(done.result())
            except OSError as error:
                reply(HeldFetched(tuple(file.name for file in self._lacking(order)), cause(error)))

        self._clock.then(lambda: transfer.run(lambda: self._fetch_all(order)), answer)

    def give_up(self, folder: str) -> None:
        """Spend no more memory on a checkpoint that has been dropped."""
        for transfer, order in self._running.items():
            if all(Path(file.folder).name == Path(folder).name for file in order.files):
                transfer.give_up()

    def _lacking(self, order: FetchHeld) -> list[WantedFile]:
        return [file for file in order.files if self._memory.find(Path(file.folder).name, file.name) is None]

    def _fetch_all(self, order: FetchHeld) -> HeldFetched:
        """Raises OSError if this node cannot hold the files."""
        lacking, nodes = self._lacking(order), {node.id: node for node in order.nodes}
        self._memory.check_room(sum(file.entry.size for file in lacking))
        unreachable: dict[str, str] = {}
        problems = {file.name: self._fetch_file(file, nodes, unreachable) for file in lacking}
        missing = tuple(name for name, problem in problems.items() if problem is not None)
        return HeldFetched(missing, problems[missing[0]] if missing else None)

    def _fetch_file(self, file: WantedFile, nodes: dict[str, Node], unreachable: dict[str, str]) -> str | None:
        """Returns what went wrong, if no holder has delivered. An unreachable one is waited for only once."""
        folder, problem = Path(file.folder).name, f"no node holds {file.name}"
        for holder in file.holders:
            if holder in unreachable:
                problem = unreachable[holder]
                continue
            copy = MemoryFile.create(folder, file.name)
            os.ftruncate(copy.descriptor, file.entry.size)
            try:
                self._channel.fetch(
                    nodes[holder], folder, [Span(file.name, 0, file.entry.size, copy, 0, file.entry.checksum)]
                )
            except FetchError as error:
                problem = str(error)
                if error.unreachable:
                    unreachable[holder] = problem
            else:
                with contextlib.suppress(FileExistsError):  # an earlier leader has asked for it too
                    self._memory.take(folder, file.name, copy)
                return None
        return problem
