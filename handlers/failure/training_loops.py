"""Tells an error in a script's training loop from one in the code before or after it."""

from __future__ import annotations

import traceback
from types import CodeType, FrameType

from ..resume import callers

Span = tuple[str, int, int]  # a file, and a loop's first and last line


class TrainingLoops:
    """The loops that are around a `commit`, and not around its `protect` too."""

    def __init__(self, protecting: FrameType) -> None:
        self.spans: set[Span] = set()
        self._outer = _around(protecting)
        # By id, since hashing a function's code takes time in proportion to its length. The value keeps the id taken.
        self._known: dict[tuple[int, int], CodeType] = {}

    def note_commit(self, caller: FrameType) -> None:
        if (place := (id(caller.f_code), caller.f_lasti)) not in self._known:
            self._known[place] = caller.f_code
            self.spans |= _around(caller) - self._outer

    def exclude(self, error: BaseException) -> bool:
        """Whether `error` is known to come from outside all of them."""
        places, seen = list[tuple[FrameType, int]](), set()
        cause: BaseException | None = error
        while cause is not None and cause.__traceback__ is not None and id(cause) not in seen:
            seen.add(id(cause))
            places += [*traceback.walk_tb(cause.__traceback__), *traceback.walk_stack(cause.__traceback__.tb_frame)]
            cause = cause.__cause__ or cause.__context__
        lines = {(frame.f_code.co_filename, line or 0) for frame, line in places}
        inside = any(file == own and first <= line <= last for file, line in lines for own, first, last in self.spans)
        return bool(self.spans and lines) and not inside


def _around(frame: FrameType) -> set[Span]:
    files = [(found.f_code.co_filename, found.f_lineno) for found in callers.script_frames(frame)]
    return {
        (file, loop.lineno, loop.end_lineno or 0) for file, line in files for loop in callers.loops_around(file, line)
    }
