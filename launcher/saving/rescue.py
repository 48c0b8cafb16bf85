"""The rescue: clean ranks write their shares, and another holder takes over from one that fails or stalls."""

from __future__ import annotations

import itertools
import math
from collections import OrderedDict, defaultdict
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from safelaunch import messages as m
from safelaunch.checkpoint import DATA_SUFFIX

from ..cluster.peers import Peer
from ..leader.rank_state import RankState
from ..protocol.orders import Allotment, WriteShares
from ..protocol.summaries import DataFiles
from .copies import Copies
from .coverage import Plan, share_out
from .holdings import Holdings
from .movement import STALLED, Movement
from .shares import RescueError, Share

# A writer has stalled if it takes this many times as long as the slowest that has finished, and at least this long;
# or if it writes nothing for half of the timeout. It goes on, and the first to finish its share counts.
STALL_FACTOR = 4
STALL_SECONDS = 5.0


@dataclass(frozen=True, eq=False)
class _Write:
    """One file that a rank has been told to write."""

    rank: int
    file: str
    disjoint: bool  # it has the rank's disjoint pieces, which no other rank can take over
    copies: list[Copies]
    began: float


class Rescue:
    def __init__(
        self,
        holdings: Holdings,
        plan: Plan,
        folder: Path,
        basis: m.Basis,
        movement: Movement,
        say: Callable[[str], None],
        held: bool = False,
    ) -> None:
        """With `held`, the files go into the nodes' memory."""
        self._say, self._basis, self._held = say, basis, held
        self._ranks, self._clock = holdings.ranks, holdings.ranks.clock
        self._holdings, self._plan, self._folder, self._movement = holdings, plan, folder, movement
        self._able, self._idle = set(plan.writers), set(plan.writers)
        self._running: dict[int, dict[str, _Write]] = {}  # by rank and file
        self._moving: OrderedDict[_Write, None] = OrderedDict()  # those that have not stalled, oldest first
        self._moved_at: OrderedDict[str, tuple[float, _Write]] = OrderedDict()  # the same, by file, quietest first
        self._ended: dict[_Write, Share | m.WriteFailed | None] = {}  # None: its rank has died
        self._done: list[Share] = []
        self._slowest = 0.0
        self._last_problem = ""
        self._must_assign = True
        self._missing = {found for found in plan.copies if found.piece.nbytes}
        self._missing_disjoint = {rank for rank, nbytes in plan.division.disjoint_bytes.items() if nbytes}

    @property
    def _complete(self) -> bool:
        return not self._missing and not self._missing_disjoint

    def run(self) -> list[Share]:
        """Returns shares that hold each piece exactly once."""
        clock, ranks, movement = self._clock, self._ranks, self._movement
        with (
            movement.moved.subscribe(self._hear_move),
            self._holdings.written.subscribe(self._hear_written),
            ranks.heard.subscribe(self._hear_failure),
            ranks.changed.subscribe(self._look_at),
        ):
            while not self._complete:
                if self._must_assign:
                    self._assign()
                clock.until(
                    lambda: clock.hurried or self._ended or movement.stalled, self._next_stall()[0] - clock.now()
                )
                self._collect()
                if not self._complete and clock.hurried:
                    raise RescueError("interrupted")
                if not self._complete and movement.stalled:
                    late = f"rank {next(iter(self._running), 0)} had not finished writing, and {STALLED}"
                    raise RescueError(late if self._running else self._last_problem)
        return self._done

    def _hear_move(self, file: str) -> None:
        if file in self._moved_at:
            self._moved_at[file] = self._clock.now(), self._moved_at.pop(file)[1]

    def _hear_written(self, written: DataFiles) -> None:
        for file in written.files:
            if (write := self._running.get(file.rank, {}).get(file.file)) is not None:
                self._ended[write] = Share(file, written.spots[file.spots], write.copies)

    def _hear_failure(self, state: RankState, message: m.Message) -> None:
        if isinstance(message, m.WriteFailed) and (write := self._running.get(state.rank, {}).get(message.file)):
            self._ended[write] = message

    def _look_at(self, state: RankState) -> None:
        for write in self._running.get(state.rank, {}).values() if not state.connected else ():
            self._ended.setdefault(write, None)

    def _writes(self) -> list[_Write]:
        return [write for writes in self._running.values() for write in writes.values()]

    def _assign(self) -> None:
        """Give out all that is missing, and is not being written by a rank that moves."""
        self._must_assign, division, now = False, self._plan.division, self._clock.now()
        busy = {found for write in self._moving for found in write.copies}
        free = self._able - {write.rank for write in self._writes() if write not in self._moving}
        disjoint = self._missing_disjoint.intersection(free) - {
            write.rank for write in self._writes() if write.disjoint
        }
        waiting = [found for found in self._plan.copies if found in self._missing and found not in busy]
        shares = share_out(waiting, {rank: division.disjoint_bytes[rank] * (rank in disjoint) for rank in free})
        by_node: dict[Peer, list[_Write]] = defaultdict(list)
        for rank in sorted(disjoint | shares.keys()):
            file = f"__{rank}_{self._holdings.next_file()}{DATA_SUFFIX}"
            write = self._running.setdefault(rank, {})[file] = _Write(
                rank, file, rank in disjoint, shares.get(rank, []), now
            )
            self._moving[write], self._moved_at[file] = None, (now, write)
            self._idle.discard(rank)
            self._look_at(self._ranks[rank])
            by_node[self._ranks[rank].peer].append(write)
        for peer, writes in by_node.items():
            files = tuple(write.file for write in writes)
            allotments = tuple(map(self._allotment, writes))
            peer.send(WriteShares(str(self._folder), self._plan.serial, allotments, files, self._basis, self._held))
        writes = self._writes()
        if self._missing.difference(*(w.copies for w in writes)) or self._missing_disjoint - {
            w.rank for w in writes if w.disjoint
        }:
            raise RescueError(self._last_problem)

    def _allotment(self, write: _Write) -> Allotment:
        division, keys = self._plan.division, tuple(found.piece.key for found in write.copies)
        groups = division.disjoint(write.rank) if write.disjoint else ()
        return Allotment(write.rank, division.by_rank[write.rank].name, groups, keys)

    def _next_stall(self) -> tuple[float, _Write | None]:
        """The next write to count as stalled, and when. None does until a writer is free to take over."""
        if not self._moving or not self._idle:
            return math.inf, None
        oldest, (moved_at, quietest) = next(iter(self._moving)), next(iter(self._moved_at.values()))
        behind = oldest.began + max(STALL_SECONDS, STALL_FACTOR * self._slowest) if self._done else math.inf
        silent = moved_at + self._movement.timeout / 2
        return (behind, oldest) if behind < silent else (silent, quietest)

    def _collect(self) -> None:
        ended, self._ended = self._ended, {}
        for write, outcome in ended.items():
            self._remove(write)
            if isinstance(outcome, Share):
                self._accept(write, outcome)
            elif outcome is not None and outcome.not_finite:
                raise RescueError(outcome.reason)
            else:
                self._able.discard(write.rank)
                self._idle.discard(write.rank)
                self._must_assign = True
                self._last_problem = f"rank {write.rank} could not write: {outcome.reason if outcome else 'it died'}"
                if self._has_holders(write, 1):
                    self._say(f"{self._last_problem}; another rank takes its share")
        while not self._complete and not self._movement.stalled:
            stalls_at, slow = self._next_stall()
            if slow is None or stalls_at > self._clock.now():
                break
            del self._moving[slow], self._moved_at[slow.file]
            self._must_assign = True
            if self._has_holders(slow, 2):
                self._say(f"rank {slow.rank} has stalled in its write; another rank takes its share")

    def _remove(self, write: _Write) -> None:
        self._must_assign |= write not in self._moving  # its rank is free again
        self._moving.pop(write, None)
        self._moved_at.pop(write.file, None)
        del self._running[write.rank][write.file]
        if not self._running[write.rank]:
            del self._running[write.rank]
            if write.rank in self._able:
                self._idle.add(write.rank)

    def _has_holders(self, write: _Write, least: int) -> bool:
        """Whether at least this many able ranks hold each of the write's pieces."""
        holders = (itertools.islice(filter(self._able.__contains__, found.ranks), least) for found in write.copies)
        return not write.disjoint and all(len(list(some)) == least for some in holders)

    def _accept(self, write: _Write, share: Share) -> None:
        self._movement.note()
        copies = [found for found in write.copies if found in self._missing]
        self._missing.difference_update(copies)
        self._slowest = max(self._slowest, self._clock.now() - write.began)
        if write.disjoint:
            self._missing_disjoint.remove(write.rank)
        if copies or write.disjoint:
            self._done.append(Share(share.written, share.spots, copies))
