"""The calls into a loader that no commit has used yet. A script that reads ahead makes them again after a resume."""

from __future__ import annotations

import threading
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import nullcontext
from dataclasses import dataclass
from typing import Any, TypeVar

from .passes import Pass, Passes, leave_out

T = TypeVar("T")


@dataclass(eq=False)
class LoaderCall:
    """One `iter` or `next`."""

    source: Pass
    random: Any = None  # the state that it began with, if it drew numbers
    after: Pass | None = None  # the place that it led to, if it gave a batch
    note: Any = None  # what the caller wants to remember of that batch


class Trail:
    def __init__(self, passes: Passes) -> None:
        self.batches: list[LoaderCall] = []  # those of the calls that gave one
        self.lock = threading.RLock()  # a wrapper may fetch on a thread of its own
        self._passes = passes
        self._calls: list[LoaderCall] = []
        self._used: Pass | None = None  # the place after the last batch that was used
        self._owed: deque[Any] = deque()

    def resume(self, at: Pass) -> None:
        """Go on from `at`. The calls that follow get the random numbers that they got before the failure."""
        self.keep(lambda call: False)
        self._used, self._owed = self._passes.freeze(at), deque(at.ahead)

    def run(self, source: Pass, action: Callable[[], T], record: bool, note: Callable[[T], Any] | None = None) -> T:
        owed, random = self._owed.popleft() if self._owed else None, self._passes.random
        if owed is None and not record:
            return action()
        # On another thread, the training thread's draws would pass for the loader's.
        before = owed or (random.get() if threading.current_thread() is threading.main_thread() else None)
        call, taken = LoaderCall(source), source.taken
        try:
            with random.lent(owed) if owed is not None else nullcontext():
                result = action()
            call.note = note(result) if note is not None else None
            return result
        finally:
            call.random = before if owed is not None or (before is not None and before != random.get()) else None
            call.after = self._passes.freeze(source) if source.taken != taken else None
            with self.lock:
                self._calls.append(call)
                self.batches += [call] if call.after is not None else []

    def leave_out(self, source: Pass, inner: Iterator[Any], batches: int) -> int:
        """Pass over batches, and with them the numbers that they were to draw. Returns how many there were."""
        gone = 0
        while self._owed and gone < batches:
            with self._passes.random.lent(owed) if (owed := self._owed.popleft()) is not None else nullcontext():
                if not leave_out(source, inner, 1):
                    return gone
            gone += 1
        return gone + leave_out(source, inner, batches - gone)

    def keep(self, wanted: Callable[[LoaderCall], bool]) -> None:
        with self.lock:
            self._hold(list(filter(wanted, self._calls)))

    def _hold(self, calls: list[LoaderCall]) -> None:
        self._calls, self.batches = calls, [call for call in calls if call.after is not None]

    def cut(self, unused: int, forget: bool = True) -> Pass | None:
        """The place before the last `unused` batches, or None if no batch has been used."""
        last = self.batches[-unused - 1] if len(self.batches) > unused else None
        used, rest = (last.after, self._calls[self._calls.index(last) + 1 :]) if last else (self._used, self._calls)
        if forget:
            self._used = used
            self._hold(rest)
        if used is None:
            return None
        place = used.again()
        place.ahead = (*(call.random for call in rest), *self._owed)
        return place
