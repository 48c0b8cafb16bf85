"""One node's time as the leader of several nodes: admit them, choose the roster, and open attempts."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Sequence
from typing import TypeVar

from safelaunch import errors
from safelaunch.errors import FatalError, NodeError, UsageError
from safelaunch.messages import Message
from safelaunch.text import count, some

from ..protocol import membership as p
from ..storage.history import Beginning
from . import rules
from .context import ClusterContext
from .group import Clearance, Group
from .network import Link
from .peers import Peer

T = TypeVar("T")

GATHER_SECONDS = 4.0  # for the survivors to find the heir
_SETTLE_SECONDS = 1.0  # after a node has come, for others that were started with it
_PARTING_SECONDS = 2.0
_FILE_SECONDS = 60.0
_NEWS_SECONDS = 2.0  # of waiting, after which the user is told for what


class AllNodesError(FatalError):
    """No node can go on, though a new set of them could."""

    status = errors.REPLACE_NODE


class Leadership(Group):
    def __init__(self, context: ClusterContext, inherited: Sequence[p.Node] | None) -> None:
        """`inherited` is the roster of the attempt that lost its leader."""
        super().__init__(context.clock, context.settings, context.me, context.service)
        self._context, self._election = context, context.election
        self._began = self._arrived = self.clock.now()
        self._confirmed: list[Peer] = []  # the roster that the store last showed us to lead
        self._established = inherited is not None
        self._superseded = self.unrivalled = False
        self._objection: FatalError | None = None
        self._changes = 0  # of the nodes that could be chosen
        self._wanted: tuple[object, bool, list[Peer]] = (
            None,
            False,
            [],
        )  # what `newcomers` last worked out, and for what
        if inherited is not None:
            missed = context.lost.last_heard_at
            self.roster = [self.me if node.id == context.me.id else self._peer(node, missed) for node in inherited]
            self._election.want(context.bid(established=True))

    def _peer(self, node: p.Node, missed_since: float | None = None) -> Peer:
        return Peer(node, missed_since=missed_since, on_lost=self._part)

    def _part(self, peer: Peer) -> None:
        if self.others.get(peer.node.id) is peer:
            del self.others[peer.node.id]
        self._changes += 1
        self.lost.emit(peer)

    # Admission.

    def admit(self, link: Link, join: p.Join) -> None:
        if (reason := rules.disagreement(self._context.flags, join.flags, self.me.node, join.node)) is not None:
            outranks = join.ledger is not None and join.ledger.begun and not self._has_begun()
            # With the right flags, a node that comes late with another version has been given a newer image.
            is_version = all(join.flags.get(k) == v for k, v in self._context.flags.items() if k.startswith("--"))
            link.send(p.Elsewhere() if outranks else p.Refusal(reason, is_version and self._has_begun()))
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
        running = self._service.running
        member = next(expected, None) if join.running == (running and running.attempt) else None
        peer = self.others[join.node.id] = member or self._peer(join.node)
        peer.connect(link, join.ledger)
        self._changes += 1
        link.news.subscribe(functools.partial(self._read, peer, link))
        peer.send(self.ledger)
        if member is None and join.running is not None:
            peer.send(p.Finish())
        if join.node.node_rank is not None:  # a replacement may come before its predecessor is missed
            self.clock.later(2 * self.settings.node_seconds, lambda: self._refuse_twin(peer))
            if join.node.node_rank == self.me.node.node_rank:
                self._refuse_twin(peer)
        self._read(peer, link)

    def _refuse_twin(self, peer: Peer) -> None:
        first = next((q for q in (self.me, *self.others.values()) if q.node.node_rank == peer.node.node_rank), peer)
        if first is not peer and peer.lost is None and first.leaving is None:
            reason = f"{first.node.host} and {peer.node.host} both have --node-rank {peer.node.node_rank}"
            peer.send(p.Refusal(reason, self._has_begun()))  # its predecessor may be slow to go
            peer.drop("it was refused")
            self._object(reason)

    def _has_begun(self) -> bool:
        return self.ledger.begun or any(peer.offer and peer.offer.begun for peer in self.others.values())

    def _object(self, reason: str, of_machine: bool = False) -> None:
        """Act on a misconfigured node. Before the first attempt nobody can say which one is wrong, so all stop."""
        if self._has_begun():
            self._service.note("node_refused", f"warning: a node was turned away: {reason}")
        else:
            self._objection = AllNodesError(reason) if of_machine else UsageError(reason)

    def _read(self, peer: Peer, link: Link) -> None:
        while link.inbox and peer.lost is None:
            self._hear(peer, link.inbox.popleft())
        if link.lost is not None:
            peer.drop(link.lost, link.silent)

    def _hear(self, peer: Peer, message: Message) -> None:
        if isinstance(message, p.Warm | p.Leaving):
            peer.note(message)
            self._changes += 1
            if isinstance(message, p.Warm):
                self._arrived = self.clock.now()
                if peer not in self.roster:
                    self.arrived.emit(peer)
            else:
                self.leaving.append(peer)
        elif isinstance(message, p.Objection):
            self._object(message.reason, message.of_machine)
        else:
            super()._hear(peer, message)

    def await_survivors(self) -> None:
        def absent() -> list[Peer]:
            return [peer for peer in self.roster if peer.link is None and peer.lost is None]

        for peer in absent():
            if peer.node.id in self._context.lost:
                ended = peer.node.id in self._context.lost.dead
                peer.drop("its agent has ended" if ended else "its agent cannot be reached", silent=not ended)
        awaited = absent()

        def all_here() -> bool:
            while awaited and (awaited[-1].link is not None or awaited[-1].lost is not None):
                awaited.pop()
            return not awaited

        self.clock.until(lambda: all_here() or self.clock.hurried, GATHER_SECONDS)
        for peer in absent():
            peer.drop("its agent cannot be reached", silent=True)

    # The roster.

    def _candidates(self) -> list[Peer]:
        """The nodes that could train. They keep their order, and so mostly their ranks."""
        order = {name: number for number, name in enumerate(self.ledger.members)}
        able = [peer for peer in self.others.values() if peer.warm and peer.leaving is None and not peer.is_sick]
        return [self.me, *sorted(able, key=lambda peer: order.get(peer.node.id, math.inf))]

    def note_health(self, peer: Peer, is_fit: bool | None) -> None:
        super().note_health(peer, is_fit)
        self._changes += 1

    def _pick(self, without: Callable[[Peer], bool] = lambda _: False) -> list[Peer] | None:
        by_id = {peer.node.id: peer for peer in self._candidates() if not without(peer)}
        nodes = rules.pick([peer.node for peer in by_id.values()], self.settings, self.ledger.world_size)
        return None if nodes is None else [by_id[node.id] for node in nodes]

    def newcomers(self) -> list[Peer]:
        if len(self.others) < len(self.roster) or len(self.roster) == self.settings.most:
            return []
        state = self._changes, self.ledger.attempt, self.ledger.world_size
        if state != self._wanted[0]:  # this is asked after every event
            roster, present = self._pick(lambda peer: peer.is_in_question) or [], set(self.roster)
            self._wanted = state, len(roster) == self.settings.most, [peer for peer in roster if peer not in present]
        _, full, wanted = self._wanted
        return wanted if full or self.clock.now() - self._arrived >= _SETTLE_SECONDS else []

    def can_spare(self, peer: Peer) -> bool:
        return not peer.node.serves_store and self._pick(lambda other: other is peer) is not None

    @property
    def deposed(self) -> bool:
        election = self._election
        if self._superseded or self.me.node.node_rank:
            return True
        if not election.known or election.holder is None or election.mine or election.within_reach:
            return False
        # A leader that we have lost holds the key until its lease ends. If it does not end, we were the ones cut off.
        waiting = self.clock.now() - self._began < 2 * self.settings.node_seconds
        return not (waiting and election.holder.node.id in self._context.lost and election.holder.verdict is None)

    def supersede(self) -> None:
        self._superseded = True

    def record_attempt(self, beginning: Beginning) -> None:
        ledger = self.ledger
        if self.unrivalled:
            self.amend(
                unrecorded=(*ledger.unrecorded, p.Opening(ledger.attempt, beginning.checkpoint, self.me.node.id))
            )
        else:
            self._on_storage(functools.partial(self._service.history.record, ledger.attempt, beginning), None)

    def evict(self, peer: Peer, reason: str) -> None:
        self.amend(members=tuple(name for name in self.ledger.members if name != peer.node.id))
        if peer is self.me:
            super().evict(peer, reason)
        peer.send(p.Verdict(self.ledger.launch, errors.REPLACE_NODE, f"error: {reason}"))
        peer.drop("it was sent away")

    def open_attempt(self, from_memory: bool = False, clear: Clearance = lambda _: True) -> bool:
        """Choose the roster, and claim the next attempt's number on the storage.

        The highest number is read before the store confirms that we lead, and the next is claimed after. So a leader
        that stalls in between cannot take it from under its successor. The same roster as before needs no
        confirmation, since nobody else can have its nodes. If it goes on from memory, its claim is left for later
        too, and until then it publishes nothing.
        """
        self._service.warm_up()
        may_go_on = from_memory and self.roster == self._confirmed and clear(self.roster)
        self.unrivalled = may_go_on and not self._must_stop() and self.roster == self._pick()
        if self.unrivalled:
            self._open(self.roster, attempt=self.ledger.attempt + 1)
            return True
        deadline = self.clock.now() + self.settings.join_seconds
        while not self._must_stop():
            self._adopt_best_offer()
            history = self._service.history
            is_rivalled = not self._catch_up()
            taken = self._on_storage(history.newest, self.ledger.attempt)
            if (roster := self._await_roster(taken, deadline)) is None:
                continue
            began, is_clear = self.clock.now(), clear(roster)
            deadline += self.clock.now() - began  # the checks have deadlines of their own
            if not is_clear:
                continue
            behind = is_rivalled or taken > self.ledger.attempt
            if (roster != self._confirmed or behind) and not self._confirm(roster, deadline):
                continue
            if behind and self.ledger.begun:
                self._give_way(self._on_storage(functools.partial(history.launch_of, taken), None))
            number = max(taken, self.ledger.attempt) + 1
            if self._on_storage(functools.partial(history.claim, number), True):
                self._open(roster, attempt=number, settled=self.ledger.settled and not behind, unrecorded=())
                return True
            self._confirmed = []
        return False

    def _open(self, roster: list[Peer], **changes: object) -> None:
        self.roster, self.leaving = roster, [peer for peer in roster if peer.leaving is not None]
        self._context.lost.begin_attempt()
        self.amend(**changes)

    def _catch_up(self) -> bool:
        """Record the attempts that began without the storage. False unless their numbers are known to be ours."""
        ledger, history = self.ledger, self._service.history
        try:
            return not ledger.unrecorded or self.clock.call(
                lambda: history.catch_up(ledger.launch, ledger.unrecorded), _FILE_SECONDS
            )
        except OSError:  # a later claim overrules them all
            return False

    def _give_way(self, launch: str | None) -> None:
        """Two jobs with stores of their own would take the run directory from each other for ever.

        All nodes go. One that stayed would hand this launch's ledger to the replacements, and give way in its turn.
        """
        if launch not in (None, self.ledger.launch):
            raise AllNodesError(f"another launch has taken over the run directory {self.ledger.run_dir}")

    def _must_stop(self) -> bool:
        if self._objection is not None:
            raise self._objection
        return bool(self.clock.signals) or self.deposed

    def _on_storage(self, work: Callable[[], T], otherwise: T) -> T:
        try:
            return self.clock.call(work, _FILE_SECONDS)
        except OSError as error:
            # There is nothing to fence, and torchrun would need no storage. With --run-dir, `protect` may yet come.
            if not (self.ledger.protected or self._context.named_run_dir):
                return otherwise
            raise NodeError(f"cannot record the attempt in {self.ledger.run_dir}: {error}") from error

    def _best_offer(self) -> p.Ledger | None:
        offers = [peer.offer for peer in self.others.values() if peer.offer is not None and peer.offer.begun]
        offers = [offer for offer in offers if not self.ledger.begun or offer.run_dir == self.ledger.run_dir]
        best = max(offers, key=lambda offer: offer.age, default=None)
        return best if best is not None and best.age > self.ledger.age else None

    def _adopt_best_offer(self) -> None:
        if (best := self._best_offer()) is not None:
            self._service.adopt(best)
            self.tell_others(best)
            self._service.warm_up()

    def _await_roster(self, taken: int, deadline: float) -> list[Peer] | None:
        """Returns None if this node must stop leading, or if a node has come with a later ledger than ours."""
        clock, ledger = self.clock, self.ledger
        expected = {name for name in ledger.members if name not in self._context.lost}
        known = expected if ledger.begun and taken <= ledger.attempt else None
        enough_at, said_at = math.inf, clock.now() + _NEWS_SECONDS
        while not self._must_stop() and self._best_offer() is None:
            roster, now = self._pick(), clock.now()
            enough_at = math.inf if roster is None else min(enough_at, now)
            if roster is not None:
                here = {peer.node.id for peer in self._candidates()}
                gone = {peer.node.id for peer in self.roster if peer.lost or peer.leaving is not None} - here
                complete = len(roster) == self.settings.most or (known is not None and known - gone <= here)
                if complete or now >= enough_at + self.settings.last_call_seconds:
                    return roster
            elif self._established:  # if we are only cut off from the others, their heir can now take the key
                self._established, self._confirmed = False, []
                self._election.want(self._context.bid(established=False))
            elif now >= deadline:
                raise AllNodesError(f"after {self.settings.join_seconds:g} s, {self._shortage()}")
            elif now >= said_at:
                said_at = math.inf
                self._service.note("waiting", f"waiting for more nodes: {self._shortage()}")
            wake = enough_at + self.settings.last_call_seconds if roster is not None else min(deadline, said_at)
            clock.until(functools.partial(self._has_news, self._changes), min(wake - now, 1.0))
        return None

    def _has_news(self, changes: int) -> bool:
        return self._must_stop() or self._changes != changes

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
        """Wait until the store shows this node as the leader. Returns False if `roster` is out of date by then."""
        election, clock = self._election, self.clock
        self._established = True
        election.want(self._context.bid(established=True))
        said_at = clock.now() + _NEWS_SECONDS
        while not clock.until(lambda: election.mine or self._must_stop(), 1.0):
            if clock.now() >= deadline:
                raise AllNodesError(
                    f"the nodes have changed, and {self._context.store_name} does not answer: {election.error}"
                )
            if election.error is not None and clock.now() >= said_at:
                said_at = math.inf
                self._service.note("waiting", f"waiting for {self._context.store_name}: {election.error}")
        if self._must_stop() or self._pick() != roster or self._best_offer() is not None:
            return False
        self._confirmed = roster
        return True

    # The end of this leadership.

    def close(self, verdict: p.Verdict | None, leaving: bool) -> None:
        """Stop leading. With a verdict all nodes exit, and otherwise they elect another leader."""
        election, clock = self._election, self.clock
        self._listening.cancel()
        if verdict is not None and self.ledger.begun and verdict.status != errors.REPLACE_NODE and not self.deposed:
            election.want(self._context.bid(True, verdict))  # first, for a node that our word does not reach
            rounds = election.rounds
            clock.until(lambda: election.rounds > rounds, _PARTING_SECONDS)
        election.want(None)
        links = [peer.link for peer in self.others.values() if peer.link is not None]
        for peer in list(self.others.values()):
            peer.send(verdict or p.Elsewhere(gone=leaving))
            peer.drop("this node no longer leads")
        if leaving:
            clock.until(lambda: clock.hurried or (election.idle and all(link.lost for link in links)), _PARTING_SECONDS)
