"""The rescue: clean ranks write their shares, and another holder takes over from one that fails or stalls."""

from __future__ import annotations

import time
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from safelaunch import messages as m
from safelaunch.checkpoint import DATA_SUFFIX
from safelaunch.errors import NotFiniteError

from .coverage import Plan, share_out
from .crew import Crew
from .evidence import Copies

# A writer has stalled if it takes this many times as long as the slowest that has finished, and at least this long.
STALL_FACTOR = 4
STALL_SECONDS = 5.0


class RescueError(Exception):
    """Why the step could not be saved."""


def cause(error: Exception) -> str:
    if isinstance(error, NotFiniteError):
        return f"{error} is not finite"
    return (error.strerror if isinstance(error, OSError) else None) or str(error)


@dataclass
class Share:
    rank: int
    file: str
    copies: list[Copies]
    began: float
    written: m.Written | None = None
    stalled: bool = False


class Rescue:
    def __init__(self, crew: Crew, plan: Plan, folder: Path, deadline: float, say: Callable[[str], None]) -> None:
        self._say = say
        self._crew, self._plan, self._folder, self._deadline = crew, plan, folder, deadline
        self._able = set(plan.writers)
        self._running: list[Share] = []
        self._done: list[Share] = []
        self._slowest = 0.0
        self._last_problem = ""
        self._missing = {found for found in plan.copies if found.piece.nbytes}

    def run(self) -> list[Share]:
        """Returns shares that hold each piece exactly once."""
        self._crew.writes.clear()
        loop = self._crew.loop
        while self._missing:
            self._assign()
            loop.until(lambda: loop.hurried or any(map(self._has_ended, self._running)), self._next_look())
            self._collect()
            if self._missing and loop.hurried:
                raise RescueError("interrupted")
            if self._missing and time.monotonic() >= self._deadline:
                raise RescueError(
                    f"rank {self._running[0].rank} had not finished writing after --rescue-timeout"
                    if self._running
                    else self._last_problem
                )
        return self._done

    def _assign(self) -> None:
        busy = {found for share in self._running if not share.stalled for found in share.copies}
        stalled = {share.rank for share in self._running if share.stalled}
        waiting = [found for found in self._plan.copies if found in self._missing and found not in busy]
        for rank, copies in share_out(waiting, self._able - stalled).items():
            share = Share(rank, f"__{rank}_{self._crew.next_file()}{DATA_SUFFIX}", copies, time.monotonic())
            self._running.append(share)
            keys = tuple(found.piece.key for found in copies)
            self._crew.send(self._crew.members[rank], m.Write(str(self._folder), share.file, self._plan.serial, keys))
        if self._missing - {found for share in self._running for found in share.copies}:
            raise RescueError(self._last_problem)

    def _has_ended(self, share: Share) -> bool:
        return share.file in self._crew.writes or not self._crew.members[share.rank].connected

    def _stalls_at(self, share: Share) -> float:
        """Nothing tells a stall from a slow disk until another writer has finished, or has nothing to write."""
        idle = self._able - {other.rank for other in self._running}
        if share.stalled or not idle:
            return self._deadline
        if not self._done:
            return (share.began + self._deadline) / 2
        return share.began + max(STALL_SECONDS, STALL_FACTOR * self._slowest)

    def _next_look(self) -> float:
        return min(self._deadline, *map(self._stalls_at, self._running)) - time.monotonic()

    def _collect(self) -> None:
        for share in [share for share in self._running if self._has_ended(share)]:
            self._running.remove(share)
            outcome = self._crew.writes.get(share.file)
            if isinstance(outcome, m.Written):
                self._accept(share, outcome)
            elif outcome is not None and outcome.not_finite:
                raise RescueError(outcome.reason)
            else:
                self._able.discard(share.rank)
                self._last_problem = f"rank {share.rank} could not write: {outcome.reason if outcome else 'it died'}"
                if all(self._able.intersection(found.ranks) for found in share.copies):
                    self._say(f"{self._last_problem}; another rank takes its share")
        now = time.monotonic()
        for share in self._running:
            if self._missing and self._stalls_at(share) <= now < self._deadline:
                share.stalled = True
                if all(len(self._able.intersection(found.ranks)) > 1 for found in share.copies):
                    self._say(f"rank {share.rank} has stalled in its write; another rank takes its share")

    def _accept(self, share: Share, written: m.Written) -> None:
        share.written, share.copies = written, [found for found in share.copies if found in self._missing]
        self._missing.difference_update(share.copies)
        self._slowest = max(self._slowest, time.monotonic() - share.began)
        if share.copies:
            self._done.append(share)
