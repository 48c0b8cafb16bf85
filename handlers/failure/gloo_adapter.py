"""Keeps a script that has ended well from being aborted by gloo's threads.

Such a thread lets go of a collective's tensors after the script has seen the result, and needs the GIL for that. If it
is still waiting for the GIL when Python begins to finalize, Python ends the thread, and that aborts the process.
`destroy_process_group` joins the threads only if nothing else, such as DDP, holds the group.
"""

from __future__ import annotations

import contextlib
import time
from pathlib import Path

_THREAD_NAME = "pt_gloo_runloop"
_MOST_SECONDS = 5.0


def await_idle_threads() -> None:
    """Leave the GIL to them, until two looks find that all have slept from one to the other."""
    deadline, before = time.monotonic() + _MOST_SECONDS, None
    with contextlib.suppress(OSError):  # the script has left no descriptor free
        while (now := _look()) and time.monotonic() < deadline:
            if now == before and all(state.startswith("S") for state, _ in now):
                return
            before = now
            time.sleep(0.001)


def _look() -> list[tuple[str, str]]:
    """Each thread's state, and how often it has gone to sleep."""
    found = []
    for thread in Path("/proc/self/task").iterdir():
        with contextlib.suppress(OSError, KeyError):  # it has ended, or this kernel does not say
            lines = (thread / "status").read_text(errors="replace").splitlines()
            fields = dict(line.partition(":\t")[::2] for line in lines)
            if fields["Name"] == _THREAD_NAME:
                found.append((fields["State"], fields["voluntary_ctxt_switches"]))
    return found
