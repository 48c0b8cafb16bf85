"""Turns an exception into the `Fault` that the agent reports."""

from __future__ import annotations

import os
import re
import sys
import traceback
from collections.abc import Iterator, Sequence
from types import FrameType, TracebackType

from safelaunch.messages import Fault
from safelaunch.text import shorten

from ..gc_pause import without_gc
from .rewind import SetbackError

# What gloo, NCCL and the store say on a rank whose peer has gone away.
_PEER_ERROR = re.compile(
    r"gloo.*(Connection (closed|reset|refused)|Read error|Broken pipe|Timed out|Socket (unexpectedly )?closed)"
    r"|connectFullMesh|Application timeout caused pair closure"
    r"|ncclRemoteError|ncclSystemError|remote process exited|NCCL communicator was aborted",
    re.IGNORECASE | re.DOTALL,
)
_PEER_ERROR_TYPES = ("DistNetworkError", "DistStoreError")
_HANDLERS = os.path.dirname(os.path.dirname(__file__))
_BOOTSTRAP_FILES = {
    os.path.join(_HANDLERS, name) for name in ("startup/bootstrap.py", "failure/capture.py", "startup/template.py")
}
# What the script's own calls pass through.
_WRAPPERS = (
    "integrations/",
    "startup/origins.",
    "startup/descriptors.",
    "data/iterating.",
    "data/position.",
    "data/read_ahead.",
    "data/trail.",
    "data/passes.",
    "data/loader_adapter.",
)
_WRAPPER_FILES = tuple(os.path.join(_HANDLERS, start) for start in _WRAPPERS)
_MOST_MESSAGE, _MOST_TRACEBACK = 10_000, 100_000  # characters


def exit_code(error: BaseException) -> int:
    """The status that Python would exit with."""
    if not isinstance(error, SystemExit):
        return 1
    if error.code is None:
        return 0
    return error.code & 0xFF if isinstance(error.code, int) else 1


def is_failure(error: BaseException | None) -> bool:
    """False for the exceptions that are only control flow."""
    return error is not None and exit_code(error) != 0 and not isinstance(error, GeneratorExit | StopIteration)


def describe(error: BaseException) -> Fault:
    code = exit_code(error)
    if isinstance(error, SystemExit):
        # Hydra, click and many scripts catch the real error and exit from the handler.
        behind = next((cause for cause in _chain(error) if not isinstance(cause, SystemExit)), None)
        if behind is None or not is_failure(behind):
            said = "" if isinstance(error.code, int) else f": {shorten(str(error.code), _MOST_MESSAGE)}"
            return Fault("exit", f"exited with status {code}{said}", _format(error), code)
        error = behind
    # A collective in an `except` block can fail in turn. The rank's own error came first.
    while _is_peer_error(error) and (earlier := error.__context__) is not None and is_failure(earlier):
        error = earlier
    # Only the peer's error itself, or a wrapper raised for it, makes this rank a victim.
    from_peer = _is_peer_error(list(_chain(error))[-1])
    setback = error.setback if isinstance(error, SetbackError) else None
    message = f"{type(error).__name__}: {_text(error)}"
    return Fault("exception", message, _format(error), code, from_peer, setback=setback)


def describe_exit(code: int, frame: FrameType) -> Fault:
    entries = [entry for entry in traceback.extract_stack(frame) if not _is_bootstrap(entry.filename)]
    stack = "Stack (most recent call last):\n" + "".join(traceback.format_list(entries))
    return Fault("exit", f"exited with status {code} through os._exit", stack, code)


def handled_in(thread: int) -> Fault | None:
    """The exception that another thread is handling."""
    return describe(error) if (error := _exception_in(thread)) is not None else None


def is_handling(thread: int) -> bool:
    return _exception_in(thread) is not None


def _exception_in(thread: int) -> BaseException | None:
    found: object = without_gc(sys._current_exceptions).get(thread)
    error = found[1] if isinstance(found, tuple) else found  # a triple before Python 3.12
    return error if isinstance(error, BaseException) and is_failure(error) else None


def stack_text(frames: Sequence[FrameType]) -> str:
    """Innermost first, as faulthandler has it."""
    own = [
        f
        for f in frames
        if not _is_bootstrap(f.f_code.co_filename) and not f.f_code.co_filename.startswith(_WRAPPER_FILES)
    ]
    return "".join(f'File "{f.f_code.co_filename}", line {f.f_lineno} in {f.f_code.co_name}\n' for f in own)


def _chain(error: BaseException | None) -> Iterator[BaseException]:
    seen = set()
    while error is not None and id(error) not in seen:
        seen.add(id(error))
        yield error
        error = error.__cause__ or error.__context__


def _is_peer_error(error: BaseException) -> bool:
    return isinstance(error, RuntimeError) and (
        type(error).__name__ in _PEER_ERROR_TYPES or _PEER_ERROR.search(_text(error)) is not None
    )


def _text(error: BaseException) -> str:
    try:
        return shorten(str(error), _MOST_MESSAGE)
    except Exception:
        return "<the exception's __str__ failed>"


def _is_bootstrap(file: str) -> bool:
    return file in _BOOTSTRAP_FILES or file == "<string>" or file.endswith(("<frozen runpy>", "/runpy.py"))


def _shorten_part(part: str) -> str:
    """One frame of a traceback, or one exception's name and message. A message that `_text` leaves whole stays so."""
    return part if len(part) < 2 * _MOST_MESSAGE else shorten(part, _MOST_MESSAGE)


def _format(error: BaseException) -> str:
    start: TracebackType | None = error.__traceback__
    while start is not None and _is_bootstrap(start.tb_frame.f_code.co_filename):
        start = start.tb_next
    described = traceback.TracebackException(type(error), error, start)
    # Our wrappers around a framework's loops would double its traceback. A last frame of ours is the fault's own.
    described.stack[:-1] = [entry for entry in described.stack[:-1] if not entry.filename.startswith(_WRAPPER_FILES)]
    if described.stack and described.stack[-1].filename.endswith("origins.py") and isinstance(error, ImportError):
        del described.stack[-1]  # it only passed the script's import on
    return shorten("".join(_shorten_part(part) for part in described.format()), _MOST_TRACEBACK)
