"""Keeps a protected worker alive through a signal that was sent to the whole job, so that the agent can save it."""

from __future__ import annotations

import os
import signal
import threading
from collections.abc import Callable, Iterable
from types import FrameType
from typing import Any

from ..torch_adapter import ignore_loader_deaths

# Slurm and systemd signal every process, in no fixed order. If the agent has said nothing by then, it was meant for us.
AGENT_SECONDS = 2.0


class Deferral:
    def __init__(self, numbers: Iterable[int], stopping: threading.Event) -> None:
        self._stopping, self._pid = stopping, os.getpid()
        self._ours: set[int] = set()
        self._previous: dict[int, Any] = {}
        if threading.current_thread() is threading.main_thread():
            handled = [number for number in numbers if signal.getsignal(number) not in (signal.SIG_IGN, None)]
            self._previous = {number: signal.signal(number, self._handle) for number in handled}

    def undo(self) -> None:
        if threading.current_thread() is threading.main_thread():
            for number, previous in self._previous.items():
                if signal.getsignal(number) == self._handle:
                    signal.signal(number, previous)

    def _handle(self, number: int, frame: FrameType | None) -> None:
        if number in self._ours or os.getpid() != self._pid:
            self._ours.discard(number)
            self._pass_on(number, frame)
        else:
            # The loader's workers have the signal too, and their deaths would raise in the middle of an update.
            heed_again = ignore_loader_deaths()
            threading.Thread(target=self._await_agent, args=(number, heed_again), daemon=True).start()

    def _await_agent(self, number: int, heed_again: Callable[[], None]) -> None:
        if not self._stopping.wait(AGENT_SECONDS):
            heed_again()
            self._ours.add(number)
            signal.pthread_kill(threading.main_thread().ident or 0, number)

    def _pass_on(self, number: int, frame: FrameType | None) -> None:
        if callable(previous := self._previous[number]):
            previous(number, frame)
        else:
            signal.signal(number, signal.SIG_DFL)
            signal.raise_signal(number)
