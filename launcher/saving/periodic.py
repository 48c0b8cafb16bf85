"""Snapshots and periodic checkpoints, taken while training goes on.

There are two sets of buffers. The one with the newest whole snapshot is never written to, and neither is one that a
checkpoint is being made from. Only a demanded checkpoint may take the first, if it would otherwise pause training.
With peer copies, the one that is kept is the newest whose copies are whole, and nothing takes the last of those.
"""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field

from safelaunch import messages as m
from safelaunch.asking import CopyNow
from safelaunch.text import size

from ..cluster.peers import Peer
from ..leader.context import LeaderContext
from ..protocol.orders import CopyShares
from ..protocol.summaries import Summary
from .budget import MEMORY_SHARE
from .coverage import Plan, Standing, Uncovered
from .demands import Commit, Demand, Demands
from .holdings import Holdings
from .latest import LatestCheckpoint
from .peer_copies import PeerCopies
from .schedule import Interval, Schedule
from .snapshot import Snapshot
from .snapshot_shares import SnapshotShares, Uncopied, plan_snapshot
from .writes import BackgroundWrites

_NOTICE_SECONDS = 0.05  # how far ahead a step is named, so that every rank learns of it in time
_NOTICE_SECONDS_PER_NODE = 0.0005
_NODES_ASKED = 8  # for their step, to name one ahead of it. The others' pulses say nearly the same
_RETRY_SECONDS = 0.02
_PATIENCE_SECONDS = 5.0


@dataclass(frozen=True)
class _Order:
    number: int
    call: int
    step: int
    side: int
    checkpoint: bool


@dataclass
class _Replies:
    ranks: set[int] = field(default_factory=set)
    missed: bool = False
    seconds: float = 0.0  # the longest


class Periodic:
    def __init__(
        self,
        context: LeaderContext,
        latest: LatestCheckpoint,
        holdings: Holdings,
        demands: Demands,
        save_now: Callable[[str], None],
    ) -> None:
        """`save_now` pauses training for a checkpoint, where there is no snapshot to write it from."""
        self.snapshots: list[Snapshot] = []  # whole ones, the newest last
        self._context, self._latest, self._holdings, self._save_now = context, latest, holdings, save_now
        self._demands, self._writes = demands, BackgroundWrites(context, latest, holdings, demands)
        self._clock, self._ranks, self._evidence = context.clock, holdings.ranks, holdings.evidence
        settings = context.settings
        self._schedule = Schedule(settings.snapshot_every, settings.checkpoint_every, self._clock.now())
        self.copies = PeerCopies(context, self._ranks, self._schedule)
        self._sides: int | None = None  # how many sets of buffers are in regular use
        self._most_sides = 0  # and how many fit in memory
        self._shares: SnapshotShares | None = None
        self._parted = False  # whether tensors that were taken for copies have turned out not to be
        self._owed = False  # a checkpoint whose snapshot failed for that reason
        self._torn = False  # whether a rank's state has changed under a copy that training did not wait for
        self._order: _Order | None = None
        self._orders = self._misses = 0
        self._answered = (0, 0)
        self._due = (0, 0)  # the furthest call and step at which a rank has waited for an order
        self._replies = _Replies()  # to the order
        self._news = False
        self._not_before = 0.0
        self._ranks.summed_up.subscribe(self._hear)

    def _hear(self, summary: Summary) -> None:
        replies = self._replies
        if summary.due and (due := (summary.due[0], summary.due[1])) > self._due:
            self._due, self._news = due, True
        for key in (copied.changed for copied in summary.copied if copied.changed):
            self._torn = True
            self._context.console.warn(
                f"a snapshot was dropped, since {key} changed between commit() and the next update; "
                "from now on training waits for each snapshot. To avoid that, commit after the last change of state",
                topic="snapshot torn",
            )
        for copied in (copied for copied in summary.copied if copied.number == self._orders):
            replies.ranks.update(*(stamped.ranks for stamped in copied.records.stamped))
            replies.missed, replies.seconds = replies.missed or copied.missed, max(replies.seconds, copied.seconds)
            self._news |= replies.missed or len(replies.ranks) == len(self._ranks)
        self._news |= summary.described is not None and bool(summary.described.listed)

    def has_news(self) -> bool:
        return self._news or self.copies.news or self._writes.has_news()

    def advance(self) -> float:
        """Do what is due, and return the seconds until the clock next makes something due."""
        self._news = self.copies.news = False
        self._holdings.tell_unshared()
        self._collect()
        self._writes.tend()
        if self._owed:
            self._owed = False
            self._save_now("periodic")
            self._schedule.note_checkpoint(self._clock.now())
            return 0.0
        due, known, order = self._due, self._evidence.knows(len(self._ranks)), self._order
        if (
            due > self._answered
            and self._evidence.joins()
            and (not known or (order and (order.call, order.step) < due))
        ):
            self._answered = due  # the rank that is behind may have joined, and then it waits for this one
            self._ranks.tell_all(m.Skip(*due))
            self._demands.note_step(*due)
            if self._schedule.checkpoints.falls_on(due[1]):
                self._context.console.warn(
                    "a periodic checkpoint was left out, since under DDP's Join a rank is steps behind"
                )
        if not known:
            return math.inf
        if due > self._answered:
            return self._answer(*due)
        now, schedule = self._clock.now(), self._schedule
        busy = self._writes.busy
        wake = max(self._not_before, min(schedule.next_snapshot(), math.inf if busy else schedule.next_checkpoint()))
        if self._order is not None or now < wake:
            return math.inf if self._order is not None else wake - now
        checkpoint = not busy and now >= schedule.next_checkpoint()
        if self.copies.busy_side is not None and self._free_side(checkpoint) is None:
            return math.inf if busy or checkpoint else schedule.next_checkpoint() - now
        return self._place_by_clock(checkpoint)

    def will_copy(self, demand: Demand) -> bool:
        """Whether the ranks are on their way to the snapshot of this milestone, so none has to be stopped for it."""
        return self._order is not None and demand.commit == Commit(self._order.call, self._order.step, 0)

    def copy_at_rest(self, census: Mapping[int, Standing]) -> bool:
        """While a census holds the ranks: take a snapshot for the unmet demands. False if they are still unmet."""
        clock, ranks = self._clock, self._ranks
        self._collect()
        self.write_demanded()
        if not self._demands.unmet():
            return True
        lasts = [s.records[-1] for s in census.values() if s.records and s.records[-1].serial in s.clean]
        if len(lasts) < len(ranks) or len({last.serial for last in lasts}) > 1 or self._evidence.joins():
            return False
        last = lasts[0]
        if not self._plan_shares(last.call) or not self._place(last.call, last.step, False, demanded=True):
            return False
        ranks.tell_all(CopyNow(last.serial))
        replies, seconds = self._replies, self._context.settings.rescue_timeout / 2
        clock.until(
            lambda: replies.missed or len(replies.ranks) == len(ranks) or ranks.failed or clock.hurried, seconds
        )
        self._collect()
        return not any(demand.is_met_by(Commit(last.call, last.step, last.serial)) for demand in self._demands.unmet())

    def write_demanded(self) -> None:
        """Begin the demanded checkpoints that can be made of the snapshots."""
        self._writes.begin_demanded(self.snapshots)

    def settle(self, wait: bool) -> None:
        """Before a save: take in the last copies. With `wait`, see the checkpoints in progress to their end."""
        self._collect()
        self.write_demanded()  # now, so that they come before that save in the order of the checkpoints
        self._owed = False
        self._writes.settle(wait)

    def await_writes(self) -> None:
        """Before a snapshot is rescued, which a checkpoint in progress may be of. A slow one is not waited for."""
        self._clock.until(lambda: self._clock.hurried or not self._writes.is_writing, _PATIENCE_SECONDS)
        self.settle(wait=not self._writes.is_writing)

    def finish_demanded(self) -> None:
        """The attempt is ending, and its snapshots with it."""
        self._writes.finish_demanded()

    def close(self) -> None:
        self._writes.close()
        self.copies.close()
        self.snapshots = []

    def _answer(self, call: int, step: int) -> float:
        """Ranks are waiting at a step that an interval falls on."""
        order = self._order
        if order is not None and (order.call, order.step) < (call, step):
            return math.inf  # a slower rank is still at the snapshot before, whose buffers we may need
        if seconds := self.copies.seconds_to_wait():
            return seconds
        if not self._plan_shares(call):
            return _RETRY_SECONDS
        self._answered, checkpoint = (call, step), self._schedule.checkpoints.falls_on(step)
        self._demands.note_step(call, step)
        demanded = any(demand.is_met_by(Commit(call, step, 0)) for demand in self._demands.unmet())
        if self._writes.has(call, step):  # it was saved on demand while the ranks waited here
            pass
        elif demanded and self._place(call, step, checkpoint, demanded=True):
            if not self._evidence.joins():
                return 0.0
        elif demanded or (checkpoint and self._sides == 0):
            self._save_now("periodic" if checkpoint else "milestone")
        elif not (checkpoint or self._schedule.snapshots) or not self._place(call, step, checkpoint):
            if checkpoint:
                self._context.console.warn(
                    "a periodic checkpoint was left out, since the ones before it were still being written"
                )
            elif self.copies.busy_side is not None:
                self._context.console.warn(
                    "snapshots are left out while the one before is still being copied to other nodes"
                )
        elif not self._evidence.joins():  # else a rank that is behind may get a later order before it comes here
            return 0.0
        self._ranks.tell_all(m.Skip(call, step))
        return 0.0

    def _place_by_clock(self, checkpoint: bool) -> float:
        call = max((found.call for found in self._ranks.progress()), default=0)
        self._not_before = self._clock.now() + 1.0
        if not all(state.running and state.connected for state in self._ranks) or not self._plan_shares(call):
            return 0.0
        if self._sides == 0:
            if checkpoint:
                self._save_now("periodic")
                self._schedule.note_checkpoint(self._clock.now())
        elif checkpoint or self._clock.now() >= self._schedule.next_snapshot():
            # The longest, since a framework also commits between steps, which takes no time. A miss only costs a retry.
            self._ranks.refresh_first(_NODES_ASKED)
            step = max((found.step for found in self._ranks.progress() if found.call == call), default=0)
            seconds = max(self._ranks[0].training.seconds, default=0.0)
            notice = _NOTICE_SECONDS + _NOTICE_SECONDS_PER_NODE * (len(self._ranks.roster) - 1)
            ahead = 1 + math.ceil(notice * 2**self._misses / max(seconds, 1e-4))
            if self._place(call, step + ahead, checkpoint):
                self._not_before = 0.0
        return 0.0

    def _plan_shares(self, call: int) -> bool:
        """Who copies what. False until every rank has committed in this call."""
        if self._shares is None or self._shares.call != call:
            self._holdings.read_records()
            records = {state.rank: self._holdings.records(state, call) for state in self._ranks}
            if not all(records.values()) or self._ranks.failed:
                return False
            self._shares = SnapshotShares(call, records, self._evidence, self._ranks)
            self._schedule.note_size(max(self._shares.sizes.values(), default=0))
            self._fit_in_memory(self._shares.sizes)
        return True

    def _fit_in_memory(self, sizes: dict[int, int]) -> None:
        by_node: Counter[Peer] = Counter()
        for rank, nbytes in sizes.items():
            by_node[self._ranks[rank].peer] += nbytes
        wanted = 2 if self._schedule.snapshots else 1
        fitting = [(int(MEMORY_SHARE * self._ranks.room[peer] // max(n, 1)), n) for peer, n in by_node.items()]
        self._sides, nbytes = min([(wanted, 0), *fitting])
        self._most_sides = min([(2, 0), *fitting])[0]
        if self._sides < wanted:
            self._schedule.snapshots = Interval()
            pause = "" if self._sides else ", and training pauses while each is written"
            self._context.console.warn(
                f"snapshots of {size(nbytes)} do not fit in the memory limit; going on with checkpoints alone{pause}",
                topic="snapshots do not fit",
            )
        self._latest.memory.announce(by_node, self._ranks.room)
        self.copies.fit(by_node, {peer: MEMORY_SHARE * room / 2 for peer, room in self._ranks.room.items()})

    def _free_side(self, checkpoint: bool, demanded: bool = False) -> int | None:
        """The buffers for the next snapshot. Only one for a checkpoint may cut a peer copy short."""
        safe, newest = self.copies.safe, self.snapshots[-1].side if self.snapshots else None
        kept = None if self._sides != 2 else safe[-1] if safe else newest
        if demanded:
            held = self._writes.sides(queued=False) | {kept if len(safe) == 1 else None}
            free = [side for side in range(self._most_sides) if side not in held]
            return min(free, key=lambda side: side == kept, default=None)
        held = self._writes.sides(queued=True) | {kept, None if checkpoint else self.copies.busy_side}
        return next((side for side in range(self._sides or 0) if side not in held), None)

    def _place(self, call: int, step: int, checkpoint: bool, demanded: bool = False) -> bool:
        assert self._shares is not None
        if (side := self._free_side(checkpoint, demanded)) is None:
            return False
        self.copies.vacate(side)
        self._writes.drop_queued(side)
        self.snapshots = [snapshot for snapshot in self.snapshots if snapshot.side != side]
        self._orders, self._replies = self._orders + 1, _Replies()
        self._order = _Order(self._orders, call, step, side, checkpoint)
        self._shares.tell_nodes(everything=self._parted)
        # A checkpoint of a step that the user has named could not be taken again.
        wait = self._torn or demanded or (checkpoint and self._schedule.checkpoints.falls_on(step))
        self._ranks.group.tell_roster(CopyShares(self._orders, call, step, side, wait))
        return True

    def _collect(self) -> None:
        if (order := self._order) is None:
            return
        replies = self._replies
        if not replies.missed and len(replies.ranks) < len(self._ranks):
            return
        self._order, snapshot = None, None if replies.missed else self._assemble(order)
        if snapshot is None:  # a rank was past the step, or the state is laid out otherwise than we planned for
            self._shares, self._misses = None, min(self._misses + 1, 6)
            return
        self._misses, now = 0, self._clock.now()
        self._schedule.note_snapshot(now, replies.seconds)
        if order.checkpoint:
            self._schedule.note_checkpoint(now)
        if isinstance(snapshot, Uncovered):
            self._context.console.warn(
                f"snapshots and checkpoints are left out: {snapshot.reason}", "snapshots left out"
            )
        else:
            self.snapshots.append(snapshot)
            self._latest.memory.note_snapshot()
            self.copies.note_whole(order.number, order.side, snapshot.plan.step)
            if order.checkpoint:
                self._writes.queue(snapshot)
            self.write_demanded()

    def _assemble(self, order: _Order) -> Snapshot | Uncovered | None:
        """The shares were planned from earlier commits, so coverage is checked again with this one's records."""
        assert self._shares is not None
        records, small = self._holdings.copied()
        if not isinstance(plan := plan_snapshot(records, self._evidence), Plan):
            return plan
        if isinstance(parts := self._shares.parts_of(plan), Uncopied):
            self._parted |= parts.parted
            self._owed = order.checkpoint and not self._evidence.joins()
            return None
        return Snapshot(plan, parts, small, order.side)
