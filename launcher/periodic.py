"""Snapshots and periodic checkpoints, taken while training goes on.

There are two sets of buffers. The one with the newest whole snapshot is never written to, and neither is one that a
checkpoint is being made from.
"""

from __future__ import annotations

import math
import time
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass

from safelaunch import messages as m
from safelaunch.tensorfile import aligned
from safelaunch.text import size

from .cluster.peers import Peer
from .coverage import Plan, Standing, plan_commit, share_out
from .crew import Crew
from .evidence import Copies
from .saver import Pending
from .schedule import Interval, Schedule
from .snapshot import Part, Snapshot
from .term import Term

MEMORY_SHARE = 0.8  # of what is free, so that training keeps some room to grow
_NOTICE_SECONDS = 0.05  # how far ahead a step is named, so that every rank learns of it in time
_RETRY_SECONDS = 0.02


@dataclass(frozen=True)
class _Order:
    number: int
    call: int
    step: int
    side: int
    checkpoint: bool


class Periodic:
    def __init__(self, term: Term, crew: Crew, attempt: int, save_now: Callable[[], None]) -> None:
        self.snapshots: list[Snapshot] = []  # whole ones, the newest last
        job = term.job
        self._term, self._job, self._crew, self._attempt, self._save_now = term, job, crew, attempt, save_now
        self._schedule = Schedule(job.options.snapshot_every, job.options.checkpoint_every, time.monotonic())
        self._sides: int | None = None  # how many sets of buffers fit in memory
        self._shares: tuple[int, dict[int, list[m.Piece]]] | None = None  # for a call of `protect`
        self._order: _Order | None = None
        self._orders = self._misses = 0
        self._answered = (0, 0)
        self._writing: tuple[Snapshot, Pending] | None = None
        self._queued: Snapshot | None = None
        self._not_before = 0.0

    def has_news(self) -> bool:
        return self._crew.news or (self._writing is not None and self._writing[1].future.done())

    def advance(self) -> float:
        """Do what is due, and return the seconds until the clock next makes something due."""
        self._crew.news = False
        self._collect()
        self._tend_writing()
        if not self._crew.evidence.knows(self._crew.members):
            return math.inf
        due = max((member.due for member in self._crew if member.due is not None), default=self._answered)
        if due > self._answered:
            return self._answer(*due)
        now, schedule = time.monotonic(), self._schedule
        busy = self._writing is not None
        wake = max(self._not_before, min(schedule.next_snapshot(), math.inf if busy else schedule.next_checkpoint()))
        if self._order is not None or now < wake:
            return math.inf if self._order is not None else wake - now
        return self._place_by_clock(checkpoint=not busy and now >= schedule.next_checkpoint())

    def settle(self, wait: bool) -> None:
        """Before a save: take in the last copies. With `wait`, see the checkpoint in progress to its end."""
        self._collect()
        self._queued = None
        if self._writing is not None and wait:
            self._tend_writing(wait=True)

    def close(self) -> None:
        if self._writing is not None:
            self._writing[1].abandoned.set()
        self.snapshots, self._writing, self._queued = [], None, None

    def _answer(self, call: int, step: int) -> float:
        """Ranks are waiting at a step that an interval falls on."""
        order = self._order
        if order is not None and (order.call, order.step) < (call, step):
            return math.inf  # a slower rank is still at the snapshot before, whose buffers we may need
        if not self._plan_shares(call):
            return _RETRY_SECONDS
        self._answered, checkpoint = (call, step), self._schedule.checkpoints.falls_on(step)
        if checkpoint and self._sides == 0:
            self._save_now()
        elif not (checkpoint or self._schedule.snapshots) or not self._place(call, step, checkpoint):
            if checkpoint:
                self._job.warn("a periodic checkpoint was left out, since the ones before it were still being written")
        else:
            return 0.0
        self._crew.tell_all(m.Skip(call, step))
        return 0.0

    def _place_by_clock(self, checkpoint: bool) -> float:
        call = max((found.call for found in self._crew.progress()), default=0)
        self._not_before = time.monotonic() + 1.0
        if not all(member.running and member.connected for member in self._crew) or not self._plan_shares(call):
            return 0.0
        if self._sides == 0:
            if checkpoint:
                self._save_now()
                self._schedule.note_checkpoint(time.monotonic())
        elif checkpoint or time.monotonic() >= self._schedule.next_snapshot():
            # The longest, since a framework also commits between steps, which takes no time. A miss only costs a retry.
            self._crew.refresh()
            step = max((found.step for found in self._crew.progress() if found.call == call), default=0)
            seconds = max(next(iter(self._crew)).seconds, default=0.0)
            ahead = 1 + math.ceil(_NOTICE_SECONDS * 2**self._misses / max(seconds, 1e-4))
            if self._place(call, step + ahead, checkpoint):
                self._not_before = 0.0
        return 0.0

    def _plan_shares(self, call: int) -> bool:
        """Who copies what. False until every rank has committed in this call."""
        if self._shares is None or self._shares[0] != call:
            self._crew.refresh(records=True)
            records = {rank: self._crew.records(member, call) for rank, member in self._crew.members.items()}
            if not all(records.values()) or self._crew.failed:
                return False
            copies = [found for found in self._crew.evidence.group(records) if found.piece.nbytes]
            shares = {rank: [found.piece for found in share] for rank, share in share_out(copies, records).items()}
            self._shares = call, shares
            sizes = {rank: sum(piece.nbytes for piece in share) for rank, share in shares.items()}
            self._schedule.note_size(max(sizes.values(), default=0))
            self._fit_in_memory(sizes)
        return True

    def _fit_in_memory(self, sizes: dict[int, int]) -> None:
        by_node: Counter[Peer] = Counter()
        for rank, nbytes in sizes.items():
            by_node[self._crew.members[rank].peer] += nbytes
        wanted = 2 if self._schedule.snapshots else 1
        fitting = [(int(MEMORY_SHARE * self._crew.room[peer] // max(n, 1)), n) for peer, n in by_node.items()]
        self._sides, nbytes = min([(wanted, 0), *fitting])
        if self._sides < wanted:
            self._schedule.snapshots = Interval()
            pause = "" if self._sides else ", and training pauses while each is written"
            self._job.warn(
                f"snapshots of {size(nbytes)} do not fit in the memory limit; going on with checkpoints alone{pause}",
                topic="snapshots do not fit",
            )

    def _place(self, call: int, step: int, checkpoint: bool) -> bool:
        assert self._shares is not None
        held = [self._queued, self._writing and self._writing[0], *(self.snapshots[-1:] if self._sides == 2 else ())]
        side = next((side for side in range(self._sides or 0) if all(not s or s.side != side for s in held)), None)
        if side is None:
            return False
        self.snapshots = [snapshot for snapshot in self.snapshots if snapshot.side != side]
        self._orders += 1
        for rank, member in self._crew.members.items():
            pieces = self._shares[1].get(rank, [])
            record_at, keys = sum(aligned(piece.nbytes) for piece in pieces), tuple(piece.key for piece in pieces)
            self._crew.send(member, m.Assign(self._orders, call, step, side, 0, record_at, keys))
        self._order = _Order(self._orders, call, step, side, checkpoint)
        return True

    def _collect(self) -> None:
        if (order := self._order) is None:
            return
        replies = {rank: member.copied for rank, member in self._crew.members.items() if member.copied}
        replies = {rank: reply for rank, reply in replies.items() if reply.number == order.number}
        missed = any(reply.stored is None for reply in replies.values())
        if not missed and len(replies) < len(self._crew.members):
            return
        self._order, snapshot = None, None if missed else self._assemble(order, replies)
        if snapshot is None:  # a rank was past the step, or the state is laid out otherwise than we planned for
            self._shares, self._misses = None, min(self._misses + 1, 6)
            return
        self._misses, now = 0, time.monotonic()
        self.snapshots.append(snapshot)
        self._schedule.note_snapshot(now, max(reply.seconds for reply in replies.values()))
        if order.checkpoint:
            self._queued = snapshot
            self._schedule.note_checkpoint(now)

    def _assemble(self, order: _Order, replies: dict[int, m.Copied]) -> Snapshot | None:
        """The shares were planned from earlier commits, so coverage is checked again with this one's records."""
        members = self._crew.members
        records = {rank: record for rank in replies if (record := members[rank].copied_record) is not None}
        first = next(iter(records.values()))
        census = {
            rank: Standing((record,), range(record.serial, record.serial + 1)) for rank, record in records.items()
        }
        if any(
            record.serial != first.serial or not self._crew.evidence.describes(rank, record)
            for rank, record in records.items()
        ):
            return None
        plan = plan_commit(census, self._crew.evidence, first.serial, first.step)
        if not isinstance(plan, Plan):
            return None
        stored = {rank: {found.key: found for found in reply.stored or ()} for rank, reply in replies.items()}
        parts: dict[int, list[tuple[Copies, m.Stored]]] = {}
        for copies in (found for found in plan.copies if found.piece.nbytes):
            if (rank := next((r for r in copies.ranks if copies.piece.key in stored[r]), None)) is None:
                return None
            parts.setdefault(rank, []).append((copies, stored[rank][copies.piece.key]))
        whole = (Part(rank, members[rank].peer, *zip(*found, strict=True)) for rank, found in parts.items())
        return Snapshot(plan, tuple(whole), order.side)

    def _tend_writing(self, wait: bool = False) -> None:
        saver = self._term.saver
        if self._writing is not None and (wait or self._writing[1].future.done()):
            (snapshot, pending), self._writing = self._writing, None
            if (problem := saver.conclude(self._crew.loop, pending)) is not None:
                self._job.warn(f"the periodic checkpoint of step {snapshot.plan.step} is not saved: {problem}", problem)
                self._job.run.event("not_saved", self._attempt, problem, step=snapshot.plan.step)
            else:
                self._term.note_checkpoint(self._attempt, "periodic")
        if self._writing is None and (queued := self._queued) is not None:
            self._queued = None
            if not saver.has(queued.plan.call, queued.plan.serial):
                self._writing = queued, saver.start_writing(self._crew.loop, queued, self._attempt, "periodic")
