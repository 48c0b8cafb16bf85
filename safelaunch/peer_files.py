"""A rank's way to the files of a checkpoint that other nodes hold in their memory."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

from .bulk import FetchError, Shelf, ShelfConnection

QUICK_SECONDS = 1.0  # of silence, after which a holder gives way to the next
_MOST_CONNECTIONS = 16


@dataclass(frozen=True)
class PeerShelves:
    """Which other nodes hold which files of one checkpoint. A worker gets this from its agent."""

    shelves: tuple[Shelf, ...]
    files: dict[str, tuple[int, ...]]  # by name: the numbers of its shelves
    seconds: float  # of silence, after which a holder is given up


class PeerFiles:
    """For one thread at a time."""

    def __init__(self, where: PeerShelves, rank: int, warn: Callable[[str], None] = lambda _: None) -> None:
        """`warn` is told of the first holder that is given up."""
        self._where, self._rank, self._warn = where, rank, warn
        self._has_read = False
        self._connections: dict[int, ShelfConnection] = {}  # the last used is last
        self._silences: Counter[int] = Counter()
        self._gone: set[int] = set()

    def __contains__(self, name: str) -> bool:
        return name in self._where.files

    def fills(self, name: str, position: int, memory: memoryview) -> Iterator[str]:
        """Fill `memory` from one holder of the file after the other, and yield the host's name after each.

        The caller checks the bytes, and stops when they are right. A holder that does not deliver is passed over.
        """
        holders = self._holders(name)
        while holders:
            # One that falls silent gives way to the others, and gets twice the time if its turn comes again.
            number = min(holders, key=self._silences.__getitem__)
            seconds = QUICK_SECONDS * 2 ** self._silences[number] if len(holders) > 1 else math.inf
            seconds, host = min(seconds, self._where.seconds), self._where.shelves[number].host
            try:
                self._connection(number).read(name, position, len(memory), [memory], seconds, check=False)
            except FetchError as error:
                if error.unreachable and seconds < self._where.seconds:
                    self._silences[number] += 1
                    continue
                if error.unreachable:
                    self._give_up(number, str(error))
            else:
                self._has_read = True
                yield host
            holders = [other for other in holders if other != number and other not in self._gone]

    def _give_up(self, number: int, why: str) -> None:
        """If two are out of reach before any has delivered, so are all. Waiting for each of a thousand is a hang."""
        if not self._gone:
            self._warn(why)
        self._gone.add(number)
        if len(self._gone) > 1 and not self._has_read:
            self._gone.update(range(len(self._where.shelves)))

    def close(self) -> None:
        while self._connections:
            self._connections.popitem()[1].close()

    def _holders(self, name: str) -> list[int]:
        """Each rank begins with another one, so that they share the work."""
        numbers: Sequence[int] = self._where.files.get(name, ())
        first = self._rank % max(1, len(numbers))
        return [number for number in (*numbers[first:], *numbers[:first]) if number not in self._gone]

    def _connection(self, number: int) -> ShelfConnection:
        connection = self._connections.pop(number, None) or ShelfConnection(self._where.shelves[number])
        if len(self._connections) >= _MOST_CONNECTIONS:
            self._connections.pop(next(iter(self._connections))).close()
        self._connections[number] = connection
        return connection
