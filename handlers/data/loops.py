"""What Python does not tell an iterator: why it was dropped, and whether it was made in the middle of a step."""

from __future__ import annotations

import dis
import gc
import inspect
import itertools
import sys
import traceback
from types import CodeType, FrameType, TracebackType

from ..resume.callers import LIBRARIES

_SPECIAL = ("__init__", "__iter__", "__next__")
_PROGRESS_BARS = ("tqdm", "rich")


def _is_generator(frame: FrameType) -> bool:
    return bool(frame.f_code.co_flags & inspect.CO_GENERATOR)


Site = tuple[CodeType, int]  # a point in a function


def consumer(frame: FrameType | None) -> FrameType | None:
    """The frame whose loop `frame` serves: the first that is no generator's and no special method's."""
    while frame is not None and (_is_generator(frame) or frame.f_code.co_name in _SPECIAL):
        frame = frame.f_back
    return frame


def is_unwinding(frame: FrameType) -> bool:
    """Whether an exception is passing through `frame`.

    Until a handler takes it the exception is nowhere to be seen, but the frame's entry in its traceback exists.
    """
    entries = (found for found in gc.get_referrers(frame) if isinstance(found, TracebackType))
    return any(entry.tb_lasti == frame.f_lasti for entry in entries)


def passed_through(error: BaseException | None, site: Site | None) -> bool:
    """Whether the error, or one behind it, was on its way at that point."""
    seen = set()
    while error is not None and id(error) not in seen:
        seen.add(id(error))
        entry = error.__traceback__
        while entry is not None:
            if (entry.tb_frame.f_code, entry.tb_lasti) == site:
                return True
            entry = entry.tb_next
        error = error.__cause__ or error.__context__
    return False


def asker(frame: FrameType | None) -> CodeType | None:
    """The function that asks for a batch, past any progress bar."""
    while frame is not None and str(frame.f_globals.get("__name__")).partition(".")[0] in _PROGRESS_BARS:
        frame = frame.f_back
    return frame.f_code if frame is not None else None


def is_peek(frame: FrameType) -> bool:
    """Whether the iterator that `frame` is making goes straight to `next`, as in `next(iter(loader))`."""
    instructions = list(dis.get_instructions(frame.f_code))
    done = [found for found in instructions if found.offset <= frame.f_lasti]
    # Python 3.11 makes a call in two instructions, and may be in either.
    calls = itertools.takewhile(lambda found: "CALL" in found.opname, instructions[len(done) - 1 :])
    if sum(found.opname != "PRECALL" for found in calls) < 2:
        return False
    names = [found.argval for found in reversed(done) if found.opname in ("LOAD_GLOBAL", "LOAD_NAME")]
    return "iter" in names and names[names.index("iter") + 1 :][:1] == ["next"]


def zip_site(frame: FrameType | None) -> tuple[int, int] | None:
    """A value that is the same for the iterators that one call of `zip` makes."""
    return (id(frame), frame.f_lasti) if frame is not None and "zip" in frame.f_code.co_names else None


def is_running(code: CodeType | None) -> bool:
    return any(frame.f_code is code for frame, _ in traceback.walk_stack(sys._getframe()))


def is_on_demand(caller: FrameType, counts_epochs: bool) -> bool:
    """Whether `caller` makes its iterator because a step has asked for a batch, and not at the head of a loop.

    A handler of StopIteration does, and so does an iterator of the script's own, which is there to cycle. It only
    passes batches on if it is a library's, as a progress bar is, or if the script loops over `loader.epoch`.
    """
    if isinstance(sys.exc_info()[1], StopIteration):
        return True
    in_next = _is_generator(caller) or caller.f_code.co_name == "__next__"
    return in_next and not counts_epochs and not caller.f_code.co_filename.startswith(LIBRARIES)
