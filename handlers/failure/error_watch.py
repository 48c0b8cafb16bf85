"""Finds the errors of NCCL and CUDA that a blocked main thread never gets to see, and makes them the rank's failure."""

from __future__ import annotations

import dataclasses
import os
from collections.abc import Callable
from dataclasses import dataclass

from safelaunch.messages import Fault

from ..control import groups_adapter
from ..control.ending import AttemptEnd
from . import native_adapter

# How long a rank stands at one instruction with an error before it has failed. A script that waits with a timeout
# spends some of this in NCCL's abort, before it gets the exception.
STILL_SECONDS = 2.0
# How long a script that seems to deal with the error itself may make no progress. Under
# TORCH_NCCL_ASYNC_ERROR_HANDLING=2 the watchdog releases it only after 60 s.
HANDLING_SECONDS = 120.0
_RUN_AHEAD_SECONDS = 5.0  # progress that comes later after an error is not just the host's lead over its GPU
_ANSWER_SECONDS, _LAST_ANSWER_SECONDS = 0.1, 1.0  # for the driver: in a pulse, and once the rank is going down
_STATES = {
    "COMM_ERROR": "a peer or the network failed",
    "REMOTE_ERROR": "another rank of the group had an error",
    "TIMEOUT": "Timed out in a collective",  # as gloo has it, by which the agent knows to look for who never came
}


@dataclass(frozen=True)
class MainThread:
    position: tuple[int, int]
    progress: int
    stack: str  # innermost first
    may_be_handling: Callable[[], bool]


class ErrorWatch:
    """The pulse has it look. `script_handles` says that the user has told torch to leave errors to the script."""

    def __init__(self, end: AttemptEnd, script_handles: bool) -> None:
        self._end, self._script_handles = end, script_handles
        self._device = native_adapter.DeviceProbe()
        self._main: MainThread | None = None
        self._moved_at = self._progress_at = 0.0
        self._found_at: float | None = None
        self._is_handled = self._reported = False
        self._undo: Callable[[], None] | None = None

    def look(self, main: MainThread, now: float) -> bool:
        """Fail the rank if it is stuck with an error. Returns whether it has an NCCL group."""
        before, self._main = self._main, main
        if before is None or main.progress != before.progress:
            self._moved_at = self._progress_at = now
            self._reported = False
        elif main.position != before.position:
            self._moved_at = now
        if not (states := groups_adapter.group_errors()):
            self._found_at = None
            return False
        if self._undo is None and os.environ.get("TORCH_NCCL_RETHROW_CUDA_ERRORS") != "0":
            self._undo = native_adapter.before_terminate(self._report_abort)
        # A rank that makes progress calls CUDA, and meets its errors by itself.
        device_error = self._device.error(_ANSWER_SECONDS) if now > self._progress_at else None
        if self.ignores_timeouts():
            states = {name: state for name, state in states.items() if state != "TIMEOUT"}
        if (error := _describe(states, device_error)) is None:
            self._found_at = None
        elif self._is_stuck(main, now):
            self._report(error, device_error)
        return True

    def ignores_timeouts(self) -> bool:
        """Whether the user has turned NCCL's off. The state TIMEOUT then only tells of a slow collective, for good."""
        return self._script_handles and not groups_adapter.may_have_aborted("TIMEOUT")

    def _is_stuck(self, main: MainThread, now: float) -> bool:
        if self._found_at is None:
            self._found_at = now
            self._is_handled = self._script_handles or os.environ.get("TORCH_NCCL_ASYNC_ERROR_HANDLING") == "2"
        self._is_handled |= main.may_be_handling() or self._progress_at > self._found_at + _RUN_AHEAD_SECONDS
        if not self._is_handled and now - max(self._found_at, self._moved_at) >= STILL_SECONDS:
            return True
        return now - max(self._found_at, self._progress_at) >= HANDLING_SECONDS

    def _report(self, error: str, device_error: str | None) -> None:
        if self._reported:
            return
        if device_error is not None:
            self._end.note_device_error(device_error)
        frames = reversed(self._main.stack.splitlines()) if self._main is not None else ()
        stack = "".join(f"  {frame}\n" for frame in frames)
        text = f"The main thread was last seen here (most recent call last):\n{stack}{error}\n"
        fault = Fault("exception", error, text, from_peer=device_error is None, aside=True)
        self._reported = self._end.fail_aside(fault)

    def _report_abort(self) -> None:
        """NCCL's watchdog may be about to abort the process, and the agent would see only the signal."""
        device_error = self._device.error(_LAST_ANSWER_SECONDS)
        if (error := _describe(groups_adapter.group_errors(), device_error)) is not None:
            self._report(error, device_error)

    def explain(self, fault: Fault) -> Fault:
        """The script's own fault, with the error behind it: a library's call that fails next seldom names that."""
        if (device_error := self._device.error(_LAST_ANSWER_SECONDS)) is not None:
            self._end.note_device_error(device_error)
            fault = dataclasses.replace(fault, from_peer=False)
        error = _describe(groups_adapter.group_errors() if fault.from_peer else {}, device_error)
        if error is None or (device_error or error) in fault.message:
            return fault
        return dataclasses.replace(fault, message=f"{fault.message}\n{error}", traceback=f"{fault.traceback}{error}\n")

    def stop(self) -> None:
        """Before the interpreter shuts down, after which the C++ runtime must not call it."""
        if self._undo is not None:
            self._undo()


def _describe(states: dict[str, str], device_error: str | None) -> str | None:
    if device_error is not None:
        return f"CUDA error: {device_error}; the GPU is unusable in this process"
    for group, state in states.items():
        if state != "SUCCESS":
            warning = native_adapter.last_nccl_warning() if state == "COMM_ERROR" else ""
            said = f"; NCCL's last warning: {warning}" if warning else ""
            return f"NCCL error in process group {group}: {_STATES.get(state, state)}{said}"
    return None
