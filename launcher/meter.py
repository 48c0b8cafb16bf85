"""A line on the terminal that shows how far a long save or restore has come."""

from __future__ import annotations

import contextlib
import sys
import threading
import time
from collections.abc import Callable, Iterator

from safelaunch.text import show_status, size

QUIET_SECONDS = 1.0  # what is over by then is not shown
_REDRAW_SECONDS = 0.25


class Meter:
    def __init__(self, doing: str, total: int | None, done: Callable[[], int]) -> None:
        """`done` gives the bytes so far. It is called on another thread, and may touch the storage."""
        self._doing, self._total, self._done = doing, total, done
        self._over, self._drawing = threading.Event(), threading.Lock()
        with contextlib.suppress(OSError, ValueError, AttributeError):
            if sys.stderr.isatty():
                threading.Thread(target=self._draw, name="safelaunch-meter", daemon=True).start()

    def _draw(self) -> None:
        began, pause = time.monotonic(), QUIET_SECONDS
        while not self._over.wait(pause):
            done, pause = self._done(), _REDRAW_SECONDS
            amount = f"{size(min(done, self._total))} of {size(self._total)}" if self._total else size(done)
            with self._drawing:
                if not self._over.is_set():
                    show_status(f"{self._doing}: {amount}, {time.monotonic() - began:.0f} s")

    def close(self) -> None:
        with self._drawing:
            self._over.set()
            show_status("")


@contextlib.contextmanager
def metered(doing: str, total: int | None, done: Callable[[], int]) -> Iterator[None]:
    meter = Meter(doing, total, done)
    try:
        yield
    finally:
        meter.close()
