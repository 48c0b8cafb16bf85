"""The leader's handle on one node, its own included."""

from __future__ import annotations

from collections.abc import Callable
from concurrent.futures import Future
from dataclasses import dataclass, field

from safelaunch.messages import Message

from .network import Link
from .protocol import Call, Ledger, Node, Reply


@dataclass(eq=False)
class Peer:
    node: Node
    link: Link | None = None  # None: a member of an inherited attempt that has yet to call
    warm: bool = False
    leaving: int | None = None  # the signal
    lost: str | None = None
    silent: bool = False
    missed_since: float | None = None  # by an heir, before its term began
    offer: Ledger | None = None  # the one that it came with
    on_lost: Callable[[Peer], None] = lambda _: None
    _calls: dict[int, Future[Message | None]] = field(default_factory=dict)
    _last_call: int = 0

    def send(self, message: Message) -> None:
        if self.link is not None and self.lost is None:
            self.link.send(message)

    def call(self, request: Message) -> Future[Message | None]:
        """The result is None if the node is lost first."""
        future: Future[Message | None] = Future()
        if self.link is None or self.lost is not None:
            future.set_result(None)
        else:
            self._last_call += 1
            self._calls[self._last_call] = future
            self.link.send(Call(self._last_call, request))
        return future

    def resolve(self, reply: Reply) -> None:
        if (future := self._calls.pop(reply.number, None)) is not None:
            future.set_result(reply.result)

    def drop(self, how: str, silent: bool = False) -> None:
        if self.lost is None:
            self.lost, self.silent = how, silent
            if self.link is not None:
                self.link.close()
            while self._calls:
                self._calls.popitem()[1].set_result(None)
            self.on_lost(self)
