"""The agent's handle on a lesson: first its tutor, and then the template that has learned it."""

from __future__ import annotations

import socket
from collections.abc import Callable

from safelaunch import messages as m
from safelaunch.channel import Channel
from safelaunch.lessons import Learn, Learned

from ..loop import Loop


class Pupil:
    def __init__(
        self, loop: Loop, template: Channel, lesson: Learn, hear: Callable[[Pupil, m.Message | None], None]
    ) -> None:
        """`hear` gets each message, and None at the end."""
        self.pid: int | None = None  # of the learned template
        self._loop, self._hear = loop, hear
        self._unanswered: dict[int, m.Spawn] = {}
        self._used = False
        ours, theirs = socket.socketpair()
        with theirs:
            template.send(lesson, [theirs.fileno()])
        self._channel = Channel(ours)
        loop.watch(ours, self._receive)

    @property
    def unanswered(self) -> list[m.Spawn]:
        return list(self._unanswered.values())

    def send(self, order: m.Message) -> None:
        if isinstance(order, m.Spawn):
            self._unanswered[order.rank], self._used = order, True
        self._channel.send(order)

    def retire(self) -> None:
        """End it now, unless it may have workers, which it would take with it. Then the next sweep ends it."""
        if not self._used:
            self._close()

    def _close(self) -> None:
        self._loop.unwatch(self._channel.socket)
        self._channel.close()

    def _receive(self) -> None:
        for message in self._channel.receive_ready():
            if isinstance(message, Learned):
                self.pid = message.pid or None
            elif isinstance(message, m.Spawned):
                self._unanswered.pop(message.rank, None)
            self._hear(self, message)
        if self._channel.ended:
            self._close()
            self._hear(self, None)
