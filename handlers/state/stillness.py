"""Which pieces seem not to be changing. This is a guess from samples and counters, and nothing is saved on its word."""

from __future__ import annotations

import threading
from collections.abc import Mapping, Sequence


class Stillness:
    """Compares each save or snapshot with the last. A piece that was still and moves must wait longer next time."""

    def __init__(self, marks: Mapping[str, object], step: int) -> None:
        """`marks` has, for each piece, something that most changes to it would change."""
        self.keys: frozenset[str] = frozenset()  # as of the last look
        self._marks, self._step = marks, step
        self._looks = 0
        self._still_from: dict[str, int] = {}  # the look from which each piece counts as still, if it moves no more
        self._relapses: dict[str, int] = {}
        self._lock = threading.RLock()  # a rank may have two writers

    def look(self, marks: Mapping[str, object], step: int) -> frozenset[str]:
        """The keys of the still pieces. Within one step all would seem so, and the first answer stands."""
        with self._lock:
            if step != self._step:
                before, self._marks, self._step = self._marks, marks, step
                self._looks += 1
                self.note_moved([key for key, mark in marks.items() if before.get(key) != mark])
                self.keys = frozenset(key for key in marks if self._still_from.get(key, 0) <= self._looks)
            return self.keys

    def guess(self, marks: Mapping[str, object], step: int) -> frozenset[str]:
        """Nearly what `look` would say, with no effect on later answers."""
        before = self._marks
        return self.keys if step == self._step else frozenset(key for key in marks if before.get(key) == marks[key])

    def note_moved(self, keys: Sequence[str]) -> None:
        with self._lock:
            for key in keys:
                if key in self.keys:
                    self._relapses[key] = self._relapses.get(key, 0) + 1
                self._still_from[key] = self._looks + 2 ** self._relapses.get(key, 0)
            self.keys = self.keys.difference(keys)
