"""Has each node's shares of a whole snapshot copied to other nodes, while training goes on.

A snapshot is *safe* once every holder has its copy: it then outlives any node. `Periodic` leaves the newest safe one
alone until a later one is safe.
"""

from __future__ import annotations

import functools
from collections import Counter
from collections.abc import Mapping
from concurrent.futures import Future
from dataclasses import dataclass

from safelaunch.messages import Message
from safelaunch.text import count, size

from ..bulk.placement import copy_holders
from ..cluster.peers import Peer
from ..leader.context import LeaderContext
from ..leader.ranks import Ranks
from ..protocol.peer_copies import DropCopies, FetchShares, OfferShares, SharesFetched, SharesOffered
from .schedule import Schedule

BRIEF_SECONDS = 1.0  # ranks that are due for a snapshot wait for a copy that takes no longer than this
_TRIES = 2


def holders_among(roster: list[Peer], copies: int) -> dict[Peer, list[Peer]]:
    """For each node, the others that keep a copy of its shares."""
    by_id = {peer.node.id: peer for peer in roster}
    holders = copy_holders([peer.node for peer in roster], copies)
    return {peer: [by_id[node.id] for node in holders[peer.node.id]] for peer in roster}


@dataclass(eq=False)
class _Round:
    """The copying of one snapshot."""

    number: int
    side: int
    step: int
    began: float = 0.0
    unanswered: int = 0
    problem: str | None = None
    superseded: bool = False


class PeerCopies:
    def __init__(self, context: LeaderContext, ranks: Ranks, schedule: Schedule) -> None:
        self.count = 0  # of each node's shares
        self.safe: list[int] = []  # the sides of the safe snapshots, the newest last
        self.news = False
        self._context, self._clock, self._ranks, self._schedule = context, context.clock, ranks, schedule
        self._holders: dict[Peer, list[Peer]] = {}
        self._running: _Round | None = None
        self._queued: _Round | None = None
        self._rounds, self._seconds, self._last_seconds = 0, 0.0, 0.0
        self._closed = False

    @property
    def busy_side(self) -> int | None:
        return self._running.side if self._running is not None and not self._running.superseded else None

    def fit(self, own_bytes: Mapping[Peer, int], room: Mapping[Peer, float]) -> None:
        """Make as many of the wanted copies as there is `room` for, beside each node's own shares of one snapshot."""
        roster = self._ranks.roster
        wanted = min(self._context.settings.peer_copies, len(roster) - 1) if self._schedule.snapshots else 0
        holders, fitting, held = holders_among(roster, wanted), 0, Counter[Peer]()
        while fitting < wanted:
            more = held.copy()
            for peer in roster:
                more[holders[peer][fitting]] += own_bytes.get(peer, 0)
            if (full := next((p for p in roster if own_bytes.get(p, 0) + more[p] > room[p]), None)) is not None:
                left = f"each share gets only {fitting}" if fitting else "a lost node takes the snapshots with it"
                self._context.console.warn(
                    f"peer copies of {size(more[full])} do not fit in the memory limit of {full.node.host}; {left}",
                    topic="peer copies do not fit",
                )
                break
            fitting, held = fitting + 1, more
        if fitting < self.count:
            for side in (0, 1):
                self.vacate(side)
            self._ranks.group.tell_roster(DropCopies())
        self.count = fitting
        self._holders = {peer: found[:fitting] for peer, found in holders.items()}

    def vacate(self, side: int) -> None:
        """A later snapshot takes this side."""
        self.safe = [found for found in self.safe if found != side]
        if self._queued is not None and self._queued.side == side:
            self._queued = None
        if self._running is not None and self._running.side == side:
            self._running.superseded = True

    def note_whole(self, number: int, side: int, step: int) -> None:
        if self.count and self._schedule.copy_is_due(self._clock.now()):
            self._queued = _Round(number, side, step)
            self._begin_queued()

    def seconds_to_wait(self) -> float:
        """How much longer ranks that are due for the next snapshot are held back for the copy that is being made."""
        if self._running is None or self._last_seconds > BRIEF_SECONDS:
            return 0.0
        return max(0.0, self._running.began + BRIEF_SECONDS - self._clock.now())

    def close(self) -> None:
        self._closed = True

    def _begin_queued(self) -> None:
        if self._running is not None or (begun := self._queued) is None or self._ranks.failed:
            return
        self._running, self._queued = begun, None
        begun.began, begun.unanswered = self._clock.now(), len(self._holders) * self.count
        order = OfferShares(begun.number, begun.side, self.count)
        for source, holders in self._holders.items():
            source.call(order).add_done_callback(functools.partial(self._note_offered, begun, source, holders))

    def _note_offered(self, copying: _Round, source: Peer, holders: list[Peer], call: Future[Message | None]) -> None:
        offered = call.result()
        for holder in holders:
            if isinstance(offered, SharesOffered) and offered.label_bytes is not None and not self._closed:
                order = FetchShares(copying.number, copying.side, source.node, offered.label_bytes)
                self._fetch(copying, source, holder, order, _TRIES)
            else:
                self._end_one(copying, f"{source.node.host} no longer has its shares")

    def _fetch(self, copying: _Round, source: Peer, holder: Peer, order: FetchShares, tries: int) -> None:
        def note(call: Future[Message | None]) -> None:
            fetched = call.result()
            problem = fetched.problem if isinstance(fetched, SharesFetched) else "it is gone"
            if problem is None:
                self._end_one(copying, None)
            elif tries > 1 and not (copying.superseded or self._closed or source.lost or holder.lost):
                self._fetch(copying, source, holder, order, tries - 1)
            else:
                self._end_one(copying, f"on {holder.node.host}, {problem}")

        holder.call(order).add_done_callback(note)

    def _end_one(self, copying: _Round, problem: str | None) -> None:
        copying.unanswered, copying.problem = copying.unanswered - 1, copying.problem or problem
        if copying.unanswered or self._closed:
            return
        self._running, self.news = None, True
        seconds = self._last_seconds = self._clock.now() - copying.began
        failed = copying.problem is not None and not copying.superseded
        self._schedule.note_copy(copying.began, seconds, failed)
        if failed:
            self._note_failure(copying)
        elif not copying.superseded:
            self._note_safe(copying, seconds)
        if self._queued is not None and not self._schedule.copy_is_due(self._clock.now()):
            self._queued = None
        self._begin_queued()

    def _note_failure(self, copying: _Round) -> None:
        """A copy also fails when its node is about to be missed, and that is no second trouble to warn of."""

        def warn() -> None:
            if not self._closed and not self._ranks.failed:
                text = f"the snapshot of step {copying.step} was not copied to other nodes: {copying.problem}"
                outcome = "the last one that was" if self.safe else "its last checkpoint"
                self._context.console.warn(f"{text}. A lost node takes the job back to {outcome}", "not copied")

        self._clock.later(self._ranks.group.settings.node_seconds, warn)

    def _note_safe(self, copying: _Round, seconds: float) -> None:
        self.safe.append(copying.side)
        self._rounds, self._seconds = self._rounds + 1, self._seconds + seconds
        if self._rounds.bit_count() == 1:  # so that the events do not grow with the length of the run
            context = self._context
            reason = f"each node's shares are on {count(self.count, 'other node')}"
            details = {"step": copying.step, "snapshots": self._rounds, "seconds": self._seconds}
            context.run.event("copied", context.ledger.attempt, reason, **details)
