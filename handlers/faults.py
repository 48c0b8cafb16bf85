"""Turns an exception into the `Fault` that the agent reports."""

from __future__ import annotations

import os
import re
import sys
import traceback
from collections.abc import Iterator, Sequence
from types import FrameType, TracebackType

from safelaunch.messages import Fault

# What gloo, NCCL and the store say on a rank whose peer has gone away.
_PEER_ERROR = re.compile(
    r"gloo.*(Connection (closed|reset|refused)|Read error|Broken pipe|Timed out|Socket (unexpectedly )?closed)"
    r"|connectFullMesh|Application timeout caused pair closure"
    r"|ncclRemoteError|remote process exited|NCCL communicator was aborted",
    re.IGNORECASE | re.DOTALL,
)
_PEER_ERROR_TYPES = ("DistNetworkError", "DistStoreError")
_BOOTSTRAP_FILES = {
    os.path.join(os.path.dirname(__file__), name) for name in ("bootstrap.py", "capture.py", "template.py")
}
_WRAPPER_FILES = os.path.join(os.path.dirname(__file__), "lightning_")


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
            said = "" if isinstance(error.code, int) else f": {error.code}"
            return Fault("exit", f"exited with status {code}{said}", _format(error), code)
        error = behind
    # A collective in an `except` block can fail in turn. The rank's own error came first.
    while _is_peer_error(error) and (earlier := error.__context__) is not None and is_failure(earlier):
        error = earlier
    # Only the peer's error itself, or a wrapper raised for it, makes this rank a victim.
    from_peer = _is_peer_error(list(_chain(error))[-1])
    return Fault("exception", f"{type(error).__name__}: {_text(error)}", _format(error), code, from_peer)


def describe_exit(code: int, frame: FrameType) -> Fault:
    entries = [entry for entry in traceback.extract_stack(frame) if not _is_bootstrap(entry.filename)]
    stack = "Stack (most recent call last):\n" + "".join(traceback.format_list(entries))
    return Fault("exit", f"exited with status {code} through os._exit", stack, code)


def handled_in(thread: int) -> Fault | None:
    """The exception that another thread is handling."""
    found: object = sys._current_exceptions().get(thread)
    error = found[1] if isinstance(found, tuple) else found  # a triple before Python 3.12
    return describe(error) if isinstance(error, BaseException) and is_failure(error) else None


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
        return str(error)
    except Exception:
        return "<the exception's __str__ failed>"


def _is_bootstrap(file: str) -> bool:
    return file in _BOOTSTRAP_FILES or file == "<string>" or file.endswith(("<frozen runpy>", "/runpy.py"))


def _format(error: BaseException) -> str:
    start: TracebackType | None = error.__traceback__
    while start is not None and _is_bootstrap(start.tb_frame.f_code.co_filename):
        start = start.tb_next
    described = traceback.TracebackException(type(error), error, start)
    # Our wrappers around Lightning's loops would double its traceback. A last frame of ours is the fault's own.
    described.stack[:-1] = [entry for entry in described.stack[:-1] if not entry.filename.startswith(_WRAPPER_FILES)]
    return "".join(described.format())
