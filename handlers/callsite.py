"""What the script's loop is doing with a loader, read from its frame.

Python tells an iterator neither that its loop was left by `break` nor what kind of loop it serves.
"""

from __future__ import annotations

import dis
import inspect
import linecache
import sys
import sysconfig
from types import FrameType

_LIBRARIES = tuple(sysconfig.get_path(name) for name in ("purelib", "platlib", "stdlib"))


def _in_generator(frame: FrameType) -> bool:
    return bool(frame.f_code.co_flags & inspect.CO_GENERATOR)


def _consumer(frame: FrameType | None) -> FrameType | None:
    while frame is not None and _in_generator(frame):
        frame = frame.f_back
    return frame


def place(frame: FrameType | None) -> str:
    """Names a line of the script in a way that survives edits elsewhere in its file."""
    if (frame := _consumer(frame)) is None:
        return ""
    line = linecache.getline(frame.f_code.co_filename, frame.f_lineno).strip()
    return f"{frame.f_code.co_name}: {line or frame.f_lineno}"


def _instruction(frame: FrameType | None) -> str:
    frame = _consumer(frame)
    return dis.opname[frame.f_code.co_code[frame.f_lasti]] if frame is not None else ""


def is_break(frame: FrameType | None) -> bool:
    """Whether `frame` is dropping an iterator because its loop is left, and not because an exception unwinds it."""
    return _instruction(frame) in ("POP_TOP", "POP_ITER")


def opens_epoch_loop(frame: FrameType, epoch_was_read: bool) -> bool:
    """Whether the `iter(loader)` in `frame` comes before all of a step's code.

    It does not where the iterator is made on demand, by a generator that cycles for ever or by a handler of
    StopIteration: that is inside the first step, which may already have set its learning rate. A generator that only
    passes batches on, as a progress bar does, is a library's, or sits in a loop over `loader.epoch`.
    """
    if _in_generator(frame):
        return _instruction(frame) == "FOR_ITER" and (epoch_was_read or frame.f_code.co_filename.startswith(_LIBRARIES))
    if _instruction(frame) == "GET_ITER" or place(frame).partition(": ")[2].startswith("for "):
        return True
    return epoch_was_read and frame.f_code.co_name != "__next__" and sys.exc_info()[1] is None
