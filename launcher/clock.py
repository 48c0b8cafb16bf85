"""The agent's view of time: waiting, timers, and work that is done off its one thread."""

from __future__ import annotations

import math
import signal
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from typing import TypeVar

T = TypeVar("T")


class Clock(ABC):
    """Every wait of the leader's goes through this, so a simulation can run it. `Loop` is the real one."""

    @abstractmethod
    def now(self) -> float:
        """Monotonic seconds."""

    @abstractmethod
    def until(self, done: Callable[[], object], seconds: float = math.inf) -> bool:
        """Handle events until `done()` holds, and return False if the time ran out first.

        `done` is asked after every event, so it must not go through all ranks.
        """

    @abstractmethod
    def post(self, callback: Callable[[], object]) -> None:
        """From any thread: have the agent's thread call `callback`, which must not wait."""

    @abstractmethod
    def later(self, seconds: float, callback: Callable[[], object]) -> None:
        """Call `callback`, which must not wait, after that time."""

    @abstractmethod
    def start(self, work: Callable[[], T]) -> Future[T]:
        """Do `work` off the agent's thread, since a stalled disk cannot be interrupted. It must not use the clock."""

    @property
    @abstractmethod
    def signals(self) -> Sequence[signal.Signals]:
        """The requests to stop, in order."""

    @property
    @abstractmethod
    def hurried(self) -> bool:
        """Nothing more is to be saved: the user has pressed Ctrl-C again, or the time to stop in is up."""

    def result(self, future: Future[T], seconds: float) -> T:
        """Raises TimeoutError, which is an OSError like the other faults of a disk."""
        self.until(lambda: future.done() or self.hurried, seconds)
        if not future.done():
            raise TimeoutError("the storage did not answer in time")
        return future.result()

    def call(self, work: Callable[[], T], seconds: float) -> T:
        return self.result(self.start(work), seconds)

    def then(self, work: Callable[[], T], callback: Callable[[Future[T]], object]) -> None:
        """Start `work`, and when it has ended call `callback` on the agent's thread."""
        self.start(work).add_done_callback(lambda future: self.post(lambda: callback(future)))
