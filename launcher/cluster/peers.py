"""The leader's handle on one node, its own included."""

from __future__ import annotations

from collections.abc import Callable
from concurrent.futures import Future

from safelaunch.messages import Message

from ..protocol.membership import Call, Leaving, Ledger, Node, Reply, Warm
from .network import Link


class Peer:
    def __init__(
        self,
        node: Node,
        link: Link | None = None,
        warm: bool = False,
        missed_since: float | None = None,
        on_lost: Callable[[Peer], None] = lambda _: None,
    ) -> None:
        """A node of an inherited attempt has no link until it calls, and has been missed since the old leader was."""
        self.node, self.link, self.warm, self.missed_since = node, link, warm, missed_since
        self.offer: Ledger | None = None  # the ledger that it came with
        self.leaving: int | None = None  # the signal that it has had
        self.lost: str | None = None  # how
        self.silent = False  # it is lost, but may live beyond our reach
        self._is_fit: bool | None = True  # None while its health is being checked
        self._on_lost = on_lost
        self._calls: dict[int, Future[Message | None]] = {}
        self._last_call = 0

    def connect(self, link: Link, offer: Ledger | None) -> None:
        self.link, self.offer, self.missed_since = link, offer, None

    def note(self, news: Warm | Leaving) -> None:
        if isinstance(news, Warm):
            self.warm = True
        else:
            self.leaving = news.signal

    def note_health(self, is_fit: bool | None) -> None:
        self._is_fit = is_fit

    @property
    def is_sick(self) -> bool:
        return self._is_fit is False

    @property
    def is_in_question(self) -> bool:
        return self._is_fit is None

    def send(self, message: Message) -> None:
        if self.link is not None and self.lost is None:
            self.link.send(message)

    def call(self, request: Message) -> Future[Message | None]:
        """Ask the node. The result is None if it is lost first, or has no workers."""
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
            self._on_lost(self)
