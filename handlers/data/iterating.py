"""The iterator that a script gets from a `ResumableLoader`."""

from __future__ import annotations

import itertools
import sys
import weakref
from collections.abc import Callable, Iterator
from types import FrameType
from typing import Any

from .position import Tracker
from .visit import Visit


class Batches(itertools.chain[Any]):
    """The iterator that the script's loop holds. Its finalizer is the only sign of a `break`.

    It inherits a native `__next__`. With one in Python, a thread that looks at the stack could keep it alive through
    that method's frame, and the `break` would be noticed late.
    """

    steps: Iterating

    def __len__(self) -> int:
        return self.steps.length()

    def __del__(self, finalizing: Callable[[], bool] = sys.is_finalizing) -> None:
        if not finalizing():
            self.steps.dropped(sys._getframe().f_back)


class Iterating:
    """Fetches through the tracker, from one iteration over the loader or, after a restore, from the next."""

    def __init__(self, tracker: Tracker, caller: FrameType) -> None:
        self._tracker = tracker
        self._holder: Callable[[], object] = lambda: None
        self._use(*tracker.open(caller, next_epoch=False))

    def batches(self) -> Batches:
        batches = Batches(self)
        batches.steps, self._holder = self, weakref.ref(batches)
        self._visit.hand_over(self._holder)
        return batches

    def _use(self, visit: Visit, inner: Iterator[Any]) -> None:
        self._restores = self._tracker.restores
        self._visit, self._inner = visit, inner
        self._visit.hand_over(self._holder)

    def __iter__(self) -> Iterating:
        return self

    def length(self) -> int:
        return len(self._tracker.passes.loader)

    def __next__(self) -> Any:
        if self._restores != self._tracker.restores:  # it was made before `protect`
            self._use(*self._tracker.open_again(self._visit))
        if self._tracker.read_ahead.watching:
            self._tracker.read_ahead.note_asker(sys._getframe().f_back)
        while True:
            visit = self._visit
            rolls_over = visit.use_roll_over()
            try:
                return self._tracker.fetch(visit, self._inner, rolls_over)
            except StopIteration:
                if not (visit.in_handler if visit.emptied else rolls_over):
                    raise
            self._use(*self._tracker.roll_over(visit))

    def dropped(self, frame: FrameType | None) -> None:
        if not self._visit.at.over:
            self._tracker.dropped(self._visit, frame)
