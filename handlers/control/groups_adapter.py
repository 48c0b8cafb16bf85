"""Process groups: their error states, the script's calls of them, and which of those a stack is in.

It has their private names and our patches of them, and does not import torch by itself.
"""

from __future__ import annotations

import contextlib
import functools
import os
import sys
from collections.abc import Callable, Iterable
from types import FrameType
from typing import Any

from ..startup.importhooks import when_imported
from ..torch_adapter import C10D, hide_from_compiler

_COLLECTIVES = ("all_", "barrier", "broadcast", "gather", "monitored_barrier", "recv", "reduce", "scatter", "send")
_OTHER_WAITS = ("init_process_group", "batch_isend_irecv")
_BLOCKING = ("torch.distributed", "torch.nn.parallel", "torch.autograd", "torch.futures", "torch._ops")
_WRITING = "torch.distributed.checkpoint"


def group_errors() -> dict[str, str]:
    """The error state of each group that keeps one, as only NCCL's do, by the group's name. Any thread may ask.

    The query takes no lock but the state's own, and makes no CUDA call. The watchdog sleeps with another lock held.
    """
    world = getattr(sys.modules.get(C10D), "_world", None)  # the module may be half imported
    states = {}
    for group in list(world.pg_map) if world else ():
        for device in getattr(group, "_device_types", ()):
            with contextlib.suppress(AttributeError, RuntimeError):  # another thread may be making or destroying it
                backend = group._get_backend(device)
                backend = getattr(backend, "wrapped_pg", backend)  # under TORCH_DISTRIBUTED_DEBUG=DETAIL
                if hasattr(backend, "get_error"):
                    states[str(group.group_name)] = backend.get_error().name
    return states


def may_have_aborted(state: str) -> bool:
    """Whether an abort may have released, onto garbage, the kernels of a group that is in this state.

    In mode 0 the watchdog aborts nothing. The script still can, and so does a wait that times out or meets an error.
    """
    if state == "SUCCESS":
        return False
    blocks = any(os.environ.get(f"{prefix}NCCL_BLOCKING_WAIT", "0") != "0" for prefix in ("TORCH_", ""))
    if blocks or os.environ.get("TORCH_NCCL_ASYNC_ERROR_HANDLING") != "0":
        return True
    return (state != "TIMEOUT" and _open_waits > 0) or _aborts > 0


def failed_group(only_aborted: bool = False) -> str | None:
    """The name of a process group that may have been aborted, or else one that cannot go on. A slow one can."""
    for name, state in group_errors().items():
        if may_have_aborted(state) or not (only_aborted or state in ("SUCCESS", "TIMEOUT")):
            return name
    return None


def is_leaving_group(frames: Iterable[FrameType]) -> bool:
    """Whether the stack is in a call that gives a process group up."""
    leaving = ("_abort_process_group", "destroy_process_group", "shrink_group")
    return any(frame.f_code.co_name in leaving and frame.f_globals.get("__name__") == C10D for frame in frames)


def waiting_in(frames: Iterable[FrameType]) -> str | None:
    """The collective in a stack, innermost frame first, or the call that holds DDP's, or else a wait for one."""
    wait = None
    for frame in frames:
        module, function = frame.f_globals.get("__name__"), frame.f_code.co_name
        if (module, function) == (__name__, "wait"):
            wait = frame.f_locals["place"]
        if module == C10D and (function.startswith(_COLLECTIVES) or function in _OTHER_WAITS):
            return function
        if (module, function) == ("safelaunch.handlers.store_barrier", "barrier"):
            return function
        if module == "torch.autograd" and function == "backward":
            return "backward"
        if module == "torch.nn.parallel.distributed" and function in ("_pre_forward", "__init__"):
            return "DistributedDataParallel"
    return wait


def may_block_on_peers(innermost: FrameType) -> bool:
    """Whether the native code that this frame has called is of a kind that waits for collectives."""
    module = str(innermost.f_globals.get("__name__"))
    return module == __name__ or (module.startswith(_BLOCKING) and not module.startswith(_WRITING))


def uses_gpu() -> bool:
    return bool(sys.modules["torch"].cuda.is_initialized())


_collectives = _waits = _open_waits = 0
_aborts = 0  # the script's, with the waits that have failed or are under a timeout now
_unawaited = False  # the last collective was asynchronous, and nothing has waited since
_transferred = _captured_transfer = False


def calls_entered() -> int:
    """How many collectives, and waits for one, the script has called."""
    return _collectives + _waits


def has_transferred() -> bool:
    """Whether the script has called a send or a receive."""
    return _transferred


def has_captured_transfer() -> bool:
    """Whether a send or a receive has gone into a CUDA graph."""
    return _captured_transfer


def has_unawaited_collective() -> bool:
    return _unawaited


def show_waits() -> None:
    """Give `Work.wait` and `Future.wait` a Python frame. Without one, a stack cannot tell them from any other call."""

    def patch(kind: Any, place: str, is_compiling: Callable[[], bool]) -> None:
        original = kind.wait

        # pybind11 knows by this name and first argument that the call is not a subclass's override.
        def wait(self: Any, *args: Any, **kwargs: Any) -> Any:
            global _waits, _unawaited, _open_waits, _aborts
            if not place or is_compiling():  # naming `place` here lets `waiting_in` read it from the frame
                return original(self, *args, **kwargs)
            _waits, _unawaited, is_timed = _waits + 1, False, bool(args or kwargs)
            _open_waits += 1
            _aborts += is_timed
            try:
                return original(self, *args, **kwargs)
            except BaseException:
                _aborts += 1
                raise
            finally:
                _aborts -= is_timed
                _open_waits -= 1

        hide_from_compiler(wait)
        kind.wait = wait

    def patch_both(torch: Any) -> None:
        if (c10d := getattr(torch._C, "_distributed_c10d", None)) is not None:
            patch(c10d.Work, "Work.wait", torch.compiler.is_compiling)
            patch(torch._C.Future, "Future.wait", torch.compiler.is_compiling)
            for name in ("ProcessGroup", "Backend", "ProcessGroupNCCL"):
                if "abort" in getattr(getattr(c10d, name, None), "__dict__", ()):
                    count_aborts(getattr(c10d, name))

    when_imported("torch", patch_both)


def count_aborts(kind: Any) -> None:
    original = kind.abort

    def abort(self: Any, *args: Any, **kwargs: Any) -> Any:
        global _aborts
        _aborts += 1
        return original(self, *args, **kwargs)

    kind.abort = abort


def collectives_entered() -> int:
    """Counted once `on_collective_entry` has been called."""
    return _collectives


def on_collective_entry(callback: Callable[[], None]) -> None:
    """Call `callback` at the start of each collective of `torch.distributed`.

    The public functions stay as they are, since `torch.compile` knows them by identity. All of them ask
    `_rank_not_in_group` first.
    """

    def patch(c10d: Any) -> None:
        from torch.compiler import is_compiling

        original = c10d._rank_not_in_group

        @functools.wraps(original)
        def rank_not_in_group(group: object) -> Any:
            global _collectives, _unawaited, _transferred, _captured_transfer
            if not is_compiling():
                caller = sys._getframe(1)
                if caller.f_code.co_name in ("isend", "irecv"):
                    _unawaited = _transferred = True
                    _captured_transfer |= uses_gpu() and sys.modules["torch"].cuda.is_current_stream_capturing()
                elif caller.f_code.co_name.startswith(_COLLECTIVES):
                    _collectives, _unawaited = _collectives + 1, uses_gpu() and bool(caller.f_locals.get("async_op"))
                    callback()
            return original(group)

        c10d._rank_not_in_group = rank_not_in_group

    when_imported("torch", lambda _: when_imported(C10D, patch))


def has_process_group() -> bool:
    return C10D in sys.modules and bool(sys.modules[C10D].is_initialized())


def default_store() -> Any:
    c10d = sys.modules[C10D]
    return c10d._get_default_store() if c10d.is_initialized() else None
