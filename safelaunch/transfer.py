"""Counts the bytes that a piece of work moves, so that it is given up when it stops moving and never for being long."""

from __future__ import annotations

import errno
import threading
from collections.abc import Callable
from contextvars import ContextVar
from dataclasses import dataclass
from typing import TypeVar

from .messages import Message

T = TypeVar("T")

REPORT_SECONDS = 0.25
MOST_STALLED = 16  # in one process. A thread that waits for the storage cannot be ended

_current: ContextVar[Transfer | None] = ContextVar("transfer", default=None)
_stalled: set[Transfer] = set()
_lock = threading.Lock()


@dataclass(frozen=True)
class Moving(Message):
    """From a worker: it has written this many more bytes for a `Write`."""

    directory: str
    file: str
    nbytes: int


class Transfer:
    """Work on any number of threads. All that they pass to `note_moved` counts, as every write of a checkpoint does."""

    def __init__(self, on_move: Callable[[Transfer], None] = lambda _: None) -> None:
        """`on_move` is called on the thread that has moved some bytes."""
        self._on_move = on_move
        self._moved = self._running = 0
        self._given_up = False

    def run(self, work: Callable[[], T]) -> T:
        """Do `work` on this thread. Raises OSError if the transfer is given up before that has ended."""
        token = _current.set(self)
        self._count(1)
        try:
            self._check()
            result = work()
            self._check()  # its source may have been reused, so what it has written is worthless
            return result
        finally:
            self._count(-1)
            _current.reset(token)

    def take_moved(self) -> int:
        """The bytes that have moved since the last call."""
        with _lock:
            moved, self._moved = self._moved, 0
        return moved

    def give_up(self) -> None:
        """Make the work fail as soon as it moves again."""
        self._given_up = True
        self._count(0)

    def note(self, nbytes: int) -> None:
        self._check()
        with _lock:
            self._moved += nbytes
        self._on_move(self)

    def _count(self, more: int) -> None:
        with _lock:
            self._running += more
            (_stalled.add if self._given_up and self._running else _stalled.discard)(self)

    def _check(self) -> None:
        if self._given_up:
            raise OSError(errno.ECANCELED, "it was given up")


def note_moved(nbytes: int) -> None:
    """Count these bytes for this thread's transfer, if it has one. Raises OSError if that has been given up."""
    if (transfer := _current.get()) is not None:
        transfer.note(nbytes)


def why_congested() -> str | None:
    """Why this process should begin no write that can be done without, if it should not."""
    return f"{len(_stalled)} earlier writes are still stalled" if len(_stalled) >= MOST_STALLED else None
