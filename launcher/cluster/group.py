"""The nodes as their leader sees them. This base is all that a job of one node needs."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

from safelaunch.errors import NodeError
from safelaunch.messages import Message

from ..clock import Clock
from ..protocol.membership import Ledger, Node, Reply
from ..storage.history import Beginning
from ..topic import Topic
from .network import Link
from .peers import Peer
from .service import NodeService
from .settings import Settings

Clearance = Callable[[Sequence[Peer]], bool]


class Group:
    def __init__(self, clock: Clock, settings: Settings, me: Node, service: NodeService) -> None:
        self.clock, self.settings, self._service = clock, settings, service
        self.heard: Topic[[Peer, Message]] = Topic()
        self.lost: Topic[[Peer]] = Topic()
        self.arrived: Topic[[Peer]] = Topic()  # a node outside the roster that can now start workers
        self.me = Peer(me, Link(lambda order: service.obey(order, self._hear_own_node)), warm=True)
        self.others: dict[str, Peer] = {}
        self.roster = [self.me]
        self.leaving: list[Peer] = []  # the other nodes that have had a signal
        self.unrivalled = True  # whether the last attempt had these very nodes, so no other leader has saved a step
        self._listening = service.to_leader.subscribe(self._hear_own_node)

    @property
    def ledger(self) -> Ledger:
        assert self._service.ledger is not None
        return self._service.ledger

    def _hear_own_node(self, message: Message) -> None:
        self._hear(self.me, message)

    def _hear(self, peer: Peer, message: Message) -> None:
        if isinstance(message, Reply):
            peer.resolve(message)
        else:
            self.heard.emit(peer, message)

    def tell_others(self, message: Message) -> None:
        for peer in list(self.others.values()):
            peer.send(message)

    def tell_roster(self, message: Message) -> None:
        """Our own node gets it last, since it obeys before this returns."""
        for peer in sorted(self.roster, key=lambda peer: peer is self.me):
            peer.send(message)

    def amend(self, **changes: Any) -> None:
        """Change the ledger, on this node and on all others."""
        if (ledger := dataclasses.replace(self.ledger, **changes)) != self.ledger:
            self._service.adopt(ledger)
            self.tell_others(ledger)

    def note_health(self, peer: Peer, is_fit: bool | None) -> None:
        """None says that it is being checked. A sick node is never chosen."""
        peer.note_health(is_fit)

    def open_attempt(self, from_memory: bool = False, clear: Clearance = lambda _: True) -> bool:
        """Settle the roster and the ledger's attempt number. False if this node must stop, or no longer leads.

        `from_memory` says that the last attempt's nodes could go on without the storage. `clear` waits for the health
        checks of a roster, and says whether it may train.
        """
        self._service.warm_up()
        if clear(self.roster) and not self.clock.signals:
            self.amend(attempt=self.ledger.attempt + 1)
        return not self.clock.signals

    @property
    def deposed(self) -> bool:
        return False

    def supersede(self) -> None:
        """Give up the lead: the run directory shows a later attempt than ours."""

    def record_attempt(self, beginning: Beginning) -> None:
        """Write down the attempt's checkpoint, before any worker starts. One node has no rival to record it for."""

    def evict(self, peer: Peer, reason: str) -> None:
        raise NodeError(reason)

    def newcomers(self) -> list[Peer]:
        """Spares that the attempt should now be ended for."""
        return []

    def can_spare(self, peer: Peer) -> bool:
        """Whether the job could go on without that node."""
        return False
