"""Tries at `protect` whether the script's own objects will take their state back, in a child that is thrown away.

The script's `load_state_dict` and `__setstate__` may do anything, and a run with no failure must not feel it.
"""

from __future__ import annotations

import contextlib
import json
import os
import select
import signal
import sys
import warnings
from collections.abc import Sequence
from typing import Any, NoReturn

import torch

from ..control.remarks import remark
from ..slots.base import Slot
from ..torch_adapter import is_dtensor

TRIAL_SECONDS = 3.0
TRIAL_BYTES = 1 << 26  # of an object's large tensors, which its `load_state_dict` may copy, on all ranks at once
_WRITES = os.O_WRONLY | os.O_RDWR | os.O_CREAT | os.O_TRUNC
_EFFECTS = ("socket.", "subprocess.", "shutil.", "tempfile.", "sqlite3.", "os.")
_HARMLESS = ("os.listdir", "os.scandir", "os.walk", "os.putenv", "os.unsetenv")


def try_restoring(slots: Sequence[Slot]) -> None:
    """Raises TypeError for state that does not unpickle. Warns of an object that refuses its own state."""
    if not (doubtful := [slot for slot in slots if _suits_a_child(slot) and slot.runs_script_code()]):
        return
    for name, unpickled, error in _in_child(doubtful):
        if not unpickled:
            raise TypeError(
                f"the state of `{name}` can be pickled but not unpickled, so it cannot be restored: {error}"
            )
        # Only a warning: an object may refuse the blank state that it starts with, and accept every later one.
        remark(f"`{name}` refuses its own state_dict() in load_state_dict() ({error}); a resume would fail on that")


def _suits_a_child(slot: Slot) -> bool:
    """Whether a forked child can try the slot's restore. It has no device, and must not write to shared memory."""
    tensors = [*(item.tensor for item in slot.large), *(tensor for _, tensor in slot.buffers)]
    private = all(tensor.is_cpu and not is_dtensor(tensor) and not tensor.is_shared() for tensor in tensors)
    return private and sum(tensor.nbytes for tensor in tensors) <= TRIAL_BYTES


def _in_child(slots: Sequence[Slot]) -> list[Any]:
    """What the child found. A child that could not be started, or did not finish, has found nothing."""
    reading, writing = os.pipe()
    with open(reading, "rb", buffering=0) as pipe:
        try:
            with warnings.catch_warnings():
                warnings.simplefilter("ignore", DeprecationWarning)  # of forking with threads, hence the deadline
                if not (child := os.fork()):
                    _report(slots, writing)
        except OSError:
            return []
        finally:
            os.close(writing)
        poll = select.poll()
        poll.register(pipe, select.POLLIN)
        ended = poll.poll(TRIAL_SECONDS * 1000)
        answer = pipe.read(select.PIPE_BUF) if ended else b""
    with contextlib.suppress(ProcessLookupError, ChildProcessError):
        if not ended:  # or else a handler of the script's may have reaped it, and its number be another's
            os.kill(child, signal.SIGKILL)
        os.waitpid(child, 0)
    return list(json.loads(answer or b"[]"))


def _report(slots: Sequence[Slot], descriptor: int) -> NoReturn:
    problems: list[tuple[str, bool, str]] = []

    def finish() -> None:
        shown = problems
        while len(data := json.dumps(shown).encode()) > select.PIPE_BUF:
            shown = shown[:-1]
        os.write(descriptor, data)
        os._exit(0)

    def stop_at_effects(event: str, arguments: tuple[Any, ...]) -> None:
        if (event == "open" and arguments[2] & _WRITES) or (event.startswith(_EFFECTS) and event not in _HARMLESS):
            finish()

    try:
        null = os.open(os.devnull, os.O_RDWR)
        for inherited in map(int, os.listdir("/proc/self/fd")):
            if inherited not in (descriptor, null):
                os.dup2(null, inherited)
        torch.set_num_threads(1)  # the parent's threads are not here
        sys.dont_write_bytecode = True
        sys.addaudithook(stop_at_effects)
        for slot in slots:
            unpickled = False
            try:
                state = slot.round_trip()
                unpickled = True
                slot.take_back(state)
            except Exception as error:
                # A device, a file or a process group does not work in this child, which is no fault of the script's.
                text = f"{type(error).__name__}: {error}"
                if not isinstance(error, OSError | EOFError) and not any(
                    w in text.lower() for w in ("cuda", "fork", "xpu")
                ):
                    problems.append((slot.name, unpickled, " ".join(text.split())[:300]))
        finish()
    finally:
        os._exit(0)
