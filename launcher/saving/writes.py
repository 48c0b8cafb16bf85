"""The checkpoints that are made of snapshots while training goes on.

Periodic ones take turns, and only the newest waits for its turn. A demanded one begins at once.
"""

from __future__ import annotations

from collections.abc import Sequence

from ..leader.context import LeaderContext
from .demands import MOST_TRIES, Commit, Demands
from .holdings import Holdings
from .latest import LatestCheckpoint
from .movement import STALLED
from .snapshot import Snapshot, SnapshotWrite


class BackgroundWrites:
    def __init__(self, context: LeaderContext, latest: LatestCheckpoint, holdings: Holdings, demands: Demands) -> None:
        self._context, self._latest, self._holdings, self._demands = context, latest, holdings, demands
        self._running: list[SnapshotWrite] = []
        self._queued: Snapshot | None = None

    @property
    def busy(self) -> bool:
        return bool(self._running)

    @property
    def is_writing(self) -> bool:
        return not all(write.done for write in self._running)

    def has_news(self) -> bool:
        return any(write.done for write in self._running)

    def has(self, call: int, step: int) -> bool:
        """Whether this step, or a later one of its call, is saved or being saved."""
        plans = (write.snapshot.plan for write in self._running)
        return self._latest.saved(call)[1] >= step or any(plan.call == call and plan.step >= step for plan in plans)

    def sides(self, queued: bool) -> set[int | None]:
        """Those whose buffers are being read, and with `queued` that of the snapshot that waits."""
        waiting = [self._queued] if queued and self._queued is not None else []
        return {snapshot.side for snapshot in (*waiting, *(write.snapshot for write in self._running))}

    def queue(self, snapshot: Snapshot) -> None:
        self._queued = snapshot

    def drop_queued(self, side: int) -> None:
        """A later snapshot takes these buffers."""
        if self._queued is not None and self._queued.side == side:
            self._queued = None

    def begin_demanded(self, snapshots: Sequence[Snapshot]) -> None:
        ranks = self._holdings.ranks
        for snapshot in snapshots:
            commit = Commit.of(snapshot.plan)
            met = [d for d in self._demands.unmet() if d.is_met_by(commit) and d.tries < MOST_TRIES]
            # One that is begun now is the newest in the order of the checkpoints, so nothing later may precede it.
            if not met or self._is_overtaken(commit) or any(ranks[rank].lost for rank in snapshot.parts):
                continue
            for demand in met:
                demand.tries += 1
            if self._queued is not None and Commit.of(self._queued.plan) <= commit:
                self._begin_queued()
            if any(demand.label is None for demand in self._demands.unmet() if demand in met):
                self._begin(snapshot, max(demand.reason for demand in met))

    def _is_overtaken(self, commit: Commit) -> bool:
        later = (Commit.of(write.snapshot.plan) > commit for write in self._running)
        return self._latest.has(commit.call, commit.serial) or any(later)

    def _begin_queued(self) -> None:
        queued, self._queued = self._queued, None
        if queued is not None and not self._is_overtaken(Commit.of(queued.plan)):
            self._begin(queued, "periodic")

    def _begin(self, snapshot: Snapshot, reason: str) -> None:
        label = self._demands.label(snapshot.plan)
        self._running.append(SnapshotWrite(self._context, self._latest, self._holdings, snapshot, reason, label))

    def tend(self) -> None:
        """Take in those that have ended, and begin the next."""
        for write in [write for write in self._running if write.done]:
            self._conclude(write)
        if not self._running:
            self._begin_queued()

    def settle(self, wait: bool) -> None:
        """The ranks have stopped for a later checkpoint. With `wait`, see all in progress to their end."""
        self._queued = None
        for write in self._running:
            write.go_without_witnesses()
        while wait and self._running:
            self._conclude(self._running[0])

    def finish_demanded(self) -> None:
        self.settle(wait=False)
        while write := next((write for write in self._running if write.label.demanded), None):
            self._conclude(write)

    def _conclude(self, write: SnapshotWrite) -> None:
        context, attempt, step = self._context, self._context.ledger.attempt, write.snapshot.plan.step
        outcome = write.conclude()
        self._running.remove(write)
        if isinstance(outcome, str):
            text = f"the {write.reason} checkpoint of step {step} is not saved: {outcome}"
            context.console.warn(text, None if outcome == STALLED else outcome)  # stalls are minutes apart
            context.run.event("not_saved", attempt, outcome, step=step)
        elif outcome is self._latest.durable:
            self._latest.announce(write.reason)
        else:  # a later one has been saved meanwhile
            context.run.event("checkpoint", attempt, write.reason, step=step, folder=outcome.path.name)

    def close(self) -> None:
        for write in self._running:
            write.abandon()
        self._running, self._queued = [], None
