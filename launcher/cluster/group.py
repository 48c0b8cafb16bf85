"""The nodes as their leader sees them. This base is all that a job of one node needs."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable
from typing import Any, Protocol

from safelaunch.errors import NodeError
from safelaunch.messages import Message

from ..history import Beginning
from ..loop import Loop
from .network import Link
from .peers import Peer
from .protocol import Ledger, Node, Reply
from .settings import Settings


class Duties(Protocol):
    """What a node does for whoever leads."""

    @property
    def running(self) -> int | None:
        """The attempt whose workers it has."""

    @property
    def busy(self) -> bool:
        """Whether leaving now would take something from that attempt."""

    def found(self, launch: str) -> Ledger:
        """The ledger of a new launch."""

    def adopt(self, ledger: Ledger) -> None:
        """Raises UsageError if this node cannot take part in that launch."""

    def warm_up(self) -> None: ...

    def attach(self, send: Callable[[Message], None]) -> None: ...

    def obey(self, message: Message) -> None: ...

    def note(self, event: str, text: str) -> None:
        """Tell this node's user."""


class Group:
    def __init__(self, loop: Loop, settings: Settings, me: Node, duties: Duties, ledger: Ledger) -> None:
        self.loop, self.settings, self.ledger = loop, settings, ledger
        self.on_message: Callable[[Peer, Message], None] = lambda peer, message: None
        self.on_lost: Callable[[Peer], None] = lambda peer: None
        self.me = Peer(me, Link(duties.obey), warm=True)
        self.others: dict[str, Peer] = {}
        self.roster = [self.me]
        self._duties = duties
        duties.attach(lambda message: self._hear(self.me, message))

    def _hear(self, peer: Peer, message: Message) -> None:
        if isinstance(message, Reply):
            peer.resolve(message)
        else:
            self.on_message(peer, message)

    def tell_others(self, message: Message) -> None:
        for peer in list(self.others.values()):
            peer.send(message)

    def tell_roster(self, message: Message) -> None:
        """Our own node last, since it obeys before this returns."""
        for peer in sorted(self.roster, key=lambda peer: peer is self.me):
            peer.send(message)

    def amend(self, **changes: Any) -> None:
        if (ledger := dataclasses.replace(self.ledger, **changes)) != self.ledger:
            self.ledger = ledger
            self.tell_others(ledger)

    def open_attempt(self) -> bool:
        """Settle the roster and the ledger's attempt number. False if this node must stop, or no longer leads."""
        self._duties.warm_up()
        if not self.loop.signals:
            self.amend(attempt=self.ledger.attempt + 1)
        return not self.loop.signals

    @property
    def deposed(self) -> bool:
        return False

    def supersede(self) -> None:
        """The run directory shows a later attempt than ours."""

    def record_attempt(self, beginning: Beginning) -> None:
        """Before any worker starts. One node has no rival to record it for."""

    def evict(self, peer: Peer, reason: str) -> None:
        raise NodeError(reason)

    def newcomers(self) -> list[Peer]:
        """Spares that the attempt should now be ended for."""
        return []

    def can_spare(self, peer: Peer) -> bool:
        return False
