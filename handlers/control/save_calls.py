"""A script's calls of `save`. Each holds its rank at the commit until the agent has taken that from all ranks."""

from __future__ import annotations

import threading
from collections.abc import Callable

from safelaunch import messages as m
from safelaunch.asking import SaveTaken, SaveWanted


class SaveCalls:
    def __init__(self, send: Callable[[m.Message], None]) -> None:
        self._send = send
        self._changed = threading.Condition()
        self._asked = self._taken = 0
        self._allowed = 0  # the commit that a census wants every rank to reach
        self._over = self._failed = False

    def ask(self, call: int, step: int, serial: int, keep: bool) -> None:
        """The wait ends with the agent's word or its death, and at once if other ranks are already further on."""
        with self._changed:
            self._asked = number = self._asked + 1
            over = self._over
        if not over:
            self._send(SaveWanted(number, call, step, serial, keep))
        with self._changed:
            self._changed.wait_for(
                lambda: self._taken >= number or self._allowed > serial or self._failed or self._over
            )

    def hear(self, message: m.Message) -> None:
        """For the control thread, with each of the agent's messages."""
        with self._changed:
            match message:
                case SaveTaken():
                    self._taken = max(self._taken, message.number)
                case m.Allow():
                    self._allowed = message.serial
                case m.Notice():
                    self._failed |= message.failure
                case m.Reopen():
                    self._allowed, self._failed = 0, False
                case m.Release():
                    self._over = True
            self._changed.notify_all()
