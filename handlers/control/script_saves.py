"""Counts the script's own saves in progress, so that the end of an attempt cuts none of them short."""

from __future__ import annotations

import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager


class ScriptSaves:
    def __init__(self, is_protected: Callable[[], bool]) -> None:
        self._is_protected = is_protected
        self._running = 0
        self._refusing = False
        self._changed = threading.Condition()

    @contextmanager
    def saving(self) -> Iterator[None]:
        with self._changed:
            # SIGKILL is on its way, and would leave the file that this save replaces cut short.
            while self._refusing and self._is_protected():
                self._changed.wait()
            self._running += 1
        try:
            yield
        finally:
            with self._changed:
                self._running -= 1
                self._changed.notify_all()

    def wait(self, then_refuse: Callable[[], bool]) -> None:
        """Wait until no save is in progress. If `then_refuse()` holds by then, a protected script begins no other."""
        with self._changed:
            self._changed.wait_for(lambda: not self._running)
            self._refusing = then_refuse()
