"""One term as the leader of several nodes: admit them, choose the roster, and open attempts."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import TypeVar

from safelaunch import errors
from safelaunch.errors import FatalError, NodeError, UsageError
from safelaunch.messages import Message
from safelaunch.text import count, some

from ..history import Beginning, History
from ..loop import Loop
from . import protocol as p
from . import rules
from .group import Duties, Group
from .network import Link
from .peers import Peer
from .seat import Seat, Wish
from .settings import Settings

T = TypeVar("T")

GATHER_SECONDS = 4.0  # for the survivors to find the heir
_SETTLE_SECONDS = 1.0  # after a node has come, for others that were started with it
_PARTING_SECONDS = 2.0
_FILE_SECONDS = 60.0
_NEWS_SECONDS = 2.0  # of waiting, after which the user is told for what


class TooFewError(FatalError):
    """No node can go on, though a new set of them could."""

    status = errors.REPLACE_NODE


@dataclass
class Place:
    """What this node is and knows, whoever leads."""

    loop: Loop
    settings: Settings
    me: p.Node
    terms: Mapping[str, str]
    seat: Seat
    store_name: str
    duties: Duties
    history: Callable[[], History]
    has_leases: bool = True  # or else a claim lapses only for a node that has been watching it
    ledger: p.Ledger | None = None
    lost: set[str] = field(default_factory=set)  # leaders that we have lost
    bereft_at: float | None = None  # when the last of them was last heard
    dead: set[str] = field(default_factory=set)  # those of them that are known to have ended

    def wish(self, established: bool, verdict: p.Verdict | None = None) -> Wish:
        """Under `static`, only the node that has rank 0 leads."""
        claim = None if self.me.node_rank else p.Claim(self.me, established, verdict)
        return Wish(claim, self.ledger.launch if self.ledger else None, frozenset(self.dead))

    def verdict(self) -> p.Verdict | None:
        """How our launch has ended, if the store says that it has."""
        verdict = self.seat.holder.verdict if self.seat.known and self.seat.holder else None
        return verdict if verdict and self.ledger and verdict.launch == self.ledger.launch else None


class Leadership(Group):
    def __init__(self, place: Place, inherited: Sequence[p.Node] | None) -> None:
        """`inherited` is the roster of the attempt that lost its leader."""
        assert place.ledger is not None
        super().__init__(place.loop, place.settings, place.me, place.duties, place.ledger)
        self._place, self._seat = place, place.seat
        self._began = self._arrived = self.loop.now()
        self._confirmed: list[Peer] = []  # the roster that we were last seen to hold the seat for
        self._established = inherited is not None
        self._superseded = False
        self._objection: str | None = None
        if inherited is not None:
            self.roster = [self.me if node.id == place.me.id else self._peer(node) for node in inherited]
            self._seat.want(place.wish(established=True))

    def _peer(self, node: p.Node) -> Peer:
        return Peer(node, on_lost=self._part)

    def _part(self, peer: Peer) -> None:
        if self.others.get(peer.node.id) is peer:
            del self.others[peer.node.id]
        self.on_lost(peer)

    def amend(self, **changes: object) -> None:
        super().amend(**changes)
        self._place.ledger = self.ledger

    # Admission.

    def admit(self, link: Link, join: p.Join) -> None:
        if (reason := rules.disagreement(self._place.terms, join.terms, self.me.node, join.node)) is not None:
            outranks = join.ledger is not None and join.ledger.begun and not self._has_begun()
            link.send(p.Elsewhere() if outranks else p.Refusal(reason))
            link.close()
            self._object(reason)
            return
        if self.ledger.begun and join.ledger and join.ledger.begun and join.ledger.run_dir != self.ledger.run_dir:
            text = f"error: another launch has this --rdzv-id now, with the run directory {self.ledger.run_dir}"
            link.send(p.Verdict(join.ledger.launch, errors.REPLACE_NODE, text))
            link.close()
            return
        if (earlier := self.others.get(join.node.id)) is not None:
            earlier.drop("its connection broke")
        expected = (peer for peer in self.roster if peer.node.id == join.node.id and not peer.link and not peer.lost)
        member = next(expected, None) if join.running == self._duties.running else None
        peer = self.others[join.node.id] = member or self._peer(join.node)
        peer.link, peer.offer, link.on_news = link, join.ledger, functools.partial(self._read, peer, link)
        peer.send(self.ledger)
        if member is None and join.running is not None:
            peer.send(p.Finish())
        if join.node.node_rank is not None:  # a replacement may come before its predecessor is missed
            self.loop.later(2 * self.settings.node_seconds, lambda: self._refuse_twin(peer))
            if join.node.node_rank == self.me.node.node_rank:
                self._refuse_twin(peer)
        self._read(peer, link)

    def _refuse_twin(self, peer: Peer) -> None:
        first = next((q for q in (self.me, *self.others.values()) if q.node.node_rank == peer.node.node_rank), peer)
        if first is not peer and peer.lost is None and first.leaving is None:
            reason = f"{first.node.host} and {peer.node.host} both have --node-rank {peer.node.node_rank}"
            peer.send(p.Refusal(reason))
            peer.drop("it was refused")
            self._object(reason)

    def _has_begun(self) -> bool:
        return self.ledger.begun or any(peer.offer and peer.offer.begun for peer in self.others.values())

    def _object(self, reason: str) -> None:
        """Before the first attempt nobody can say which node is the wrong one, and all stop."""
        if self._has_begun():
            self._duties.note("node_refused", f"warning: a node was turned away: {reason}")
        else:
            self._objection = reason

    def _read(self, peer: Peer, link: Link) -> None:
        while link.inbox and peer.lost is None:
            self._hear(peer, link.inbox.popleft())
        if link.lost is not None:
            peer.drop(link.lost, link.silent)

    def _hear(self, peer: Peer, message: Message) -> None:
        if isinstance(message, p.Warm):
            peer.warm, self._arrived = True, self.loop.now()
        elif isinstance(message, p.Leaving):
            peer.leaving = message.signal
        elif isinstance(message, p.Objection):
            self._object(message.reason)
        else:
            super()._hear(peer, message)

    def await_survivors(self) -> None:
        def absent() -> list[Peer]:
            return [peer for peer in self.roster if peer.link is None and peer.lost is None]

        for peer in absent():
            peer.missed_since = self._place.bereft_at
            if peer.node.id in self._place.lost:
                ended = peer.node.id in self._place.dead
                peer.drop("its agent has ended" if ended else "its agent cannot be reached", silent=not ended)
        self.loop.until(lambda: not absent() or self.loop.hurried, GATHER_SECONDS)
        for peer in absent():
            peer.drop("its agent cannot be reached", silent=True)

    # The roster.

    def _candidates(self) -> list[Peer]:
        """Nodes keep their order, and so mostly their ranks."""
        order = {name: number for number, name in enumerate(self.ledger.members)}
        able = [peer for peer in self.others.values() if peer.warm and peer.leaving is None]
        return [self.me, *sorted(able, key=lambda peer: order.get(peer.node.id, math.inf))]

    def _pick(self, without: Peer | None = None) -> list[Peer] | None:
        by_id = {peer.node.id: peer for peer in self._candidates() if peer is not without}
        nodes = rules.pick([peer.node for peer in by_id.values()], self.settings, self.ledger.world_size)
        return None if nodes is None else [by_id[node.id] for node in nodes]

    def newcomers(self) -> list[Peer]:
        if len(self.others) < len(self.roster) or len(self.roster) == self.settings.most:
            return []
        roster = self._pick() or []
        settled = len(roster) == self.settings.most or self.loop.now() - self._arrived >= _SETTLE_SECONDS
        return [peer for peer in roster if peer not in self.roster] if settled else []

    def can_spare(self, peer: Peer) -> bool:
        return not peer.node.serves_store and self._pick(without=peer) is not None

    @property
    def deposed(self) -> bool:
        seat = self._seat
        if self._superseded or self.me.node.node_rank:
            return True
        if not seat.known or seat.holder is None or seat.mine or seat.within_reach:
            return False
        # A leader that we have lost holds the seat until its lease ends. If it does not end, we were the ones cut off.
        waiting = self.loop.now() - self._began < 2 * self.settings.node_seconds
        return not (waiting and seat.holder.node.id in self._place.lost and seat.holder.verdict is None)

    def supersede(self) -> None:
        self._superseded = True

    def record_attempt(self, beginning: Beginning) -> None:
        self._on_storage(functools.partial(self._place.history().record, self.ledger.attempt, beginning), None)

    def evict(self, peer: Peer, reason: str) -> None:
        self.amend(members=tuple(name for name in self.ledger.members if name != peer.node.id))
        if peer is self.me:
            super().evict(peer, reason)
        peer.send(p.Verdict(self.ledger.launch, errors.REPLACE_NODE, f"error: {reason}"))
        peer.drop("it was sent away")

    def open_attempt(self) -> bool:
        """The number is read before the seat is confirmed and claimed after, so a leader that stalls between the two
        cannot take it from under its successor. The same roster needs no store: nobody else can have its nodes.
        """
        self._duties.warm_up()
        deadline = self.loop.now() + self.settings.join_seconds
        while not self._must_stop():
            self._adopt_best_offer()
            history = self._place.history()
            taken = self._on_storage(history.newest, self.ledger.attempt)
            if (roster := self._await_roster(taken, deadline)) is None:
                continue
            behind = taken > self.ledger.attempt
            if (roster != self._confirmed or behind) and not self._confirm(roster, deadline):
                continue
            if behind and self.ledger.begun:
                self._give_way(self._on_storage(functools.partial(history.launch_of, taken), None))
            number = max(taken, self.ledger.attempt) + 1
            if self._on_storage(functools.partial(history.claim, number), True):
                self.roster, self._place.lost = roster, set(self._place.dead)
                self.amend(attempt=number, settled=self.ledger.settled and not behind)
                return True
            self._confirmed = []
        return False

    def _give_way(self, launch: str | None) -> None:
        """Two jobs with stores of their own would take the run directory from each other for ever."""
        if launch not in (None, self.ledger.launch):
            raise NodeError(f"another launch has taken over the run directory {self.ledger.run_dir}")

    def _must_stop(self) -> bool:
        if self._objection is not None:
            raise UsageError(self._objection)
        return bool(self.loop.signals) or self.deposed

    def _on_storage(self, work: Callable[[], T], otherwise: T) -> T:
        try:
            return self.loop.call(work, _FILE_SECONDS)
        except OSError as error:
            if not self.ledger.protected:  # there is nothing to fence, and torchrun would need no storage
                return otherwise
            raise NodeError(f"cannot record the attempt in {self.ledger.run_dir}: {error}") from error

    def _best_offer(self) -> p.Ledger | None:
        offers = [peer.offer for peer in self.others.values() if peer.offer is not None and peer.offer.begun]
        offers = [offer for offer in offers if not self.ledger.begun or offer.run_dir == self.ledger.run_dir]
        best = max(offers, key=lambda offer: offer.age, default=None)
        return best if best is not None and best.age > self.ledger.age else None

    def _adopt_best_offer(self) -> None:
        if (best := self._best_offer()) is not None:
            self._duties.adopt(best)
            self.ledger = best
            self._place.ledger = best
            self.tell_others(best)
            self._duties.warm_up()

    def _await_roster(self, taken: int, deadline: float) -> list[Peer] | None:
        """None if something else has come up."""
        loop, ledger = self.loop, self.ledger
        known = set(ledger.members) - self._place.lost if ledger.begun and taken <= ledger.attempt else None
        enough_at, said_at = math.inf, loop.now() + _NEWS_SECONDS
        while not self._must_stop() and self._best_offer() is None:
            roster, now = self._pick(), loop.now()
            enough_at = math.inf if roster is None else min(enough_at, now)
            if roster is not None:
                here = {peer.node.id for peer in self._candidates()}
                gone = {peer.node.id for peer in self.roster if peer.lost or peer.leaving is not None} - here
                complete = len(roster) == self.settings.most or (known is not None and known - gone <= here)
                if complete or now >= enough_at + self.settings.last_call_seconds:
                    return roster
            elif self._established:  # if we are only cut off from the others, their heir can now take the seat
                self._established, self._confirmed = False, []
                self._seat.want(self._place.wish(established=False))
            elif now >= deadline:
                raise TooFewError(f"after {self.settings.join_seconds:g} s, {self._shortage()}")
            elif now >= said_at:
                said_at = math.inf
                self._duties.note("waiting", f"waiting for more nodes: {self._shortage()}")
            before = self._candidates()
            wake = enough_at + self.settings.last_call_seconds if roster is not None else min(deadline, said_at)
            loop.until(functools.partial(self._has_news, before), min(wake - now, 1.0))
        return None

    def _has_news(self, before: list[Peer]) -> bool:
        return self._must_stop() or self._best_offer() is not None or self._candidates() != before

    def _shortage(self) -> str:
        nodes = [peer.node for peer in self._candidates()]
        if self.me.node.node_rank is not None:
            missing = sorted(set(range(self.settings.most)) - {node.node_rank for node in nodes})
            return f"no node has come with --node-rank {some(list(map(str, missing)), 8)}"
        have = f"the job has {count(len(nodes), 'node')} ({some([node.host for node in nodes])})"
        if len(nodes) >= self.settings.least:
            return f"{have}, and its state loads only on {count(self.ledger.world_size or 0, 'rank')}"
        return f"{have} and needs {self.settings.least}"

    def _confirm(self, roster: list[Peer], deadline: float) -> bool:
        """Whether the store says, from now on, that we lead, and the roster still stands."""
        seat, loop = self._seat, self.loop
        self._established = True
        seat.want(self._place.wish(established=True))
        said_at = loop.now() + _NEWS_SECONDS
        while not loop.until(lambda: seat.mine or self._must_stop(), 1.0):
            if loop.now() >= deadline:
                raise TooFewError(f"the nodes have changed, and {self._place.store_name} does not answer: {seat.error}")
            if seat.error is not None and loop.now() >= said_at:
                said_at = math.inf
                self._duties.note("waiting", f"waiting for {self._place.store_name}: {seat.error}")
        if self._must_stop() or self._pick() != roster or self._best_offer() is not None:
            return False
        self._confirmed = roster
        return True

    # The end of the term.

    def close(self, verdict: p.Verdict | None, leaving: bool) -> None:
        """With a verdict all nodes exit. Otherwise they elect another leader."""
        seat, loop = self._seat, self.loop
        self.on_lost = lambda peer: None
        if verdict is not None and self.ledger.begun and verdict.status != errors.REPLACE_NODE and not self.deposed:
            seat.want(self._place.wish(True, verdict))  # first, for a node that our word does not reach
            rounds = seat.rounds
            loop.until(lambda: seat.rounds > rounds, _PARTING_SECONDS)
        seat.want(None)
        links = [peer.link for peer in self.others.values() if peer.link is not None]
        for peer in list(self.others.values()):
            peer.send(verdict or p.Elsewhere(gone=leaving))
            peer.drop("the term is over")
        if leaving:
            loop.until(lambda: loop.hurried or (seat.idle and all(link.lost for link in links)), _PARTING_SECONDS)
