"""Has the nodes check their health before each attempt, and sends the sick ones away without losing what they hold."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from concurrent.futures import Future

from safelaunch.errors import UsageError
from safelaunch.messages import Message

from ..cluster.peers import Peer
from ..protocol.health import Examine, Health
from ..protocol.orders import Say
from ..saving.held import spread
from ..saving.latest import LatestCheckpoint
from .context import LeaderContext

_LOOK_SECONDS = 0.5  # at a sick node that cannot go yet


class Triage:
    def __init__(self, context: LeaderContext, latest: LatestCheckpoint) -> None:
        self._context, self._group, self._clock = context, context.group, context.clock
        self._held, self._backlog = latest.held, latest.backlog
        self._asked: dict[Peer, Future[Message | None]] = {}  # since the last attempt
        self._lacking: dict[Peer, str] = {}  # those that cannot run the command, while no node is known that can
        self._sick: dict[Peer, str] = {}  # that are still here
        self._full: dict[Peer, str] = {}  # those that lack space, while a rescue is not written
        self._part_by: float | None = None  # the end of this round's wait for the storage
        self._command_exists = self._looking = self._closed = False
        self._listening = self._group.arrived.subscribe(self._ask)
        self._ask_spares()

    def close(self) -> None:
        self._closed = True
        self._listening.cancel()

    def begin_round(self) -> None:
        """An attempt is over, or none has begun. Spares are asked too, so that one that is needed is ready as soon."""
        self._asked, self._full, self._part_by = {}, {}, None
        self._ask_spares()
        self._examine(self._group.roster)

    def clear(self, roster: Sequence[Peer]) -> bool:
        """Whether all these nodes have passed since the last attempt. Raises NodeError if this one is sick."""
        if not self._examine(roster):
            return False
        if roster[0] in self._lacking:
            raise UsageError(self._lacking[roster[0]])
        return True

    def _examine(self, peers: Sequence[Peer]) -> bool:
        """False if one of them is sick or gone, or this leader is to stop."""
        group, clock, awaited = self._group, self._clock, list(peers)

        def must_stop() -> bool:
            return bool(clock.signals) or group.deposed

        def all_answered() -> bool:
            while awaited and (not awaited[-1].is_in_question or awaited[-1].leaving is not None):
                awaited.pop()
            return not awaited

        if must_stop():
            return False
        for peer in peers:
            self._ask(peer)
        clock.until(lambda: all_answered() or must_stop())  # each node keeps its own deadline, or is lost
        self._judge_lacking()
        if not must_stop() and any(peer in self._full for peer in (group.me, *peers)):
            self._judge_full()
        if not must_stop() and any(peer in self._sick for peer in (group.me, *peers)):
            self._part()
        return not must_stop() and all(p.lost is None and p.leaving is None and not p.is_sick for p in peers)

    # The answers.

    def _ask_spares(self) -> None:
        roster = set(self._group.roster)
        for peer in [peer for peer in self._group.others.values() if peer.warm and peer not in roster]:
            self._ask(peer)

    def _ask(self, peer: Peer) -> None:
        if self._context.settings.checks_health and peer not in self._asked and not peer.is_sick:
            self._group.note_health(peer, None)
            call = self._asked[peer] = peer.call(Examine())
            call.add_done_callback(functools.partial(self._hear, peer))

    def _hear(self, peer: Peer, call: Future[Message | None]) -> None:
        if self._closed or self._asked.get(peer) is not call:
            return
        self._lacking.pop(peer, None)
        health = call.result()
        self._group.note_health(peer, True)
        if isinstance(health, Health):
            self._command_exists |= not health.lacks_command
            if health.problem is not None and health.lacks_space and self._context.ledger.held:
                self._full[peer] = health.problem
            elif health.problem is not None:
                self._lacking[peer] = health.problem
                if not health.lacks_command:
                    self._note_sick(peer, self._lacking.pop(peer))
            self._judge_lacking()

    def _judge_lacking(self) -> None:
        """A command that one node lacks is that node's fault. If all lack it, it is the flag's."""
        if self._command_exists or self._context.ledger.begun:
            while self._lacking:
                self._note_sick(*self._lacking.popitem())

    def _judge_full(self) -> None:
        """A job may well train with a full folder. That is better than to wait for the storage, or lose a rescue."""
        self._backlog.flush()
        while self._full:
            peer, problem = self._full.popitem()
            if self._context.ledger.held:
                self._context.console.warn(f"{peer.node.host} stays, since a rescue is not saved yet, but {problem}")
            elif peer.lost is None:
                self._note_sick(peer, problem)

    def _note_sick(self, peer: Peer, problem: str) -> None:
        context, group, host = self._context, self._group, peer.node.host
        self._sick[peer] = problem
        group.note_health(peer, False)
        context.run.event("node_sick", context.ledger.attempt, problem, hosts=[host], begun=context.ledger.begun)
        store = f"\n  it serves the job's store, so a spare cannot take its place until {host} is back"
        for other in (group.me, *group.others.values()):
            if other is not peer:  # which says it as it exits
                other.send(Say(f"{host} is left out: {problem}{store if peer.node.serves_store else ''}"))
        self._look_later(0)

    # Parting.

    def _part(self) -> None:
        """A sick node may have the only copy of a rescue. One that can neither write it nor hand it over stays.

        The leader waits for the write in any case. Another roster needs the storage, and a leader that finds it out
        of order exits, with all that it has been handed.
        """
        group, clock, backlog = self._group, self._clock, self._backlog
        if not backlog.flush():
            self._hand_over()
            if self._is_handed_over():  # it may be only they that cannot write
                self._send_away()
        if self._context.ledger.held:
            self._part_by = self._part_by or clock.now() + group.settings.join_seconds
            seconds = max(0.0, self._part_by - clock.now())
            clock.until(lambda: not backlog.owes or clock.signals or group.deposed, seconds)
        if self._is_handed_over():
            self._send_away()
        if group.me in self._sick and not clock.signals:
            self._evict(group.me)

    def _fit(self) -> list[Peer]:
        group = self._group
        peers = dict.fromkeys((*group.roster, group.me, *group.others.values()))
        return [p for p in peers if p.lost is None and p.leaving is None and not p.is_sick and not p.is_in_question]

    def _hand_over(self) -> None:
        for name in self._context.ledger.held:
            if (fit := self._fit()) and (held := self._held.find(name)) is not None and not held.is_on(fit):
                spread(held, {peer: [fit[n % len(fit)]] for n, peer in enumerate(self._sick)}, self._clock)

    def _is_handed_over(self) -> bool:
        found, fit = map(self._held.find, self._context.ledger.held), self._fit()
        return all(held is not None and held.is_on(fit) for held in found)

    def _send_away(self) -> None:
        """A node with a later ledger than ours may hold what we have yet to hear of."""
        for peer in list(self._sick):
            is_ahead = peer.offer is not None and peer.offer.begun and peer.offer.age > self._context.ledger.age
            if peer.lost is not None:
                del self._sick[peer]
            elif peer is not self._group.me and not is_ahead:
                self._evict(peer)

    def _evict(self, peer: Peer) -> None:
        self._group.evict(peer, f"this node has failed a health check: {self._sick.pop(peer)}")

    def _look_later(self, seconds: float) -> None:
        if not self._looking:
            self._looking = True
            self._clock.later(seconds, self._look)

    def _look(self) -> None:
        self._looking = False
        if self._closed:
            return
        if not self._context.ledger.held:
            self._send_away()
        elif self._sick:
            self._backlog.go_on()  # a new leader's writes would otherwise wait for a roster
        if self._sick:
            self._look_later(_LOOK_SECONDS)
