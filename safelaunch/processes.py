"""Linux process control: adopting orphans, and ending a whole tree."""

from __future__ import annotations

import contextlib
import ctypes
import os
import select
import signal
import time
from collections import defaultdict
from collections.abc import Callable, Iterable

_PR_SET_PDEATHSIG = 1
_PR_SET_CHILD_SUBREAPER = 36

# These remove a dead worker's shared memory and then end by themselves.
_CLEANERS = (b"multiprocessing.resource_tracker", b"torch_shm_manager")
_CLEANERS_SECONDS = 1.0


def adopt_orphans() -> None:
    """Keep every descendant in this process's tree, even one that daemonizes."""
    _prctl(_PR_SET_CHILD_SUBREAPER, 1)


def die_with_parent(enabled: bool = True, number: int = signal.SIGKILL) -> None:
    _prctl(_PR_SET_PDEATHSIG, number if enabled else 0)


def _prctl(option: int, value: int) -> None:
    ctypes.CDLL(None).prctl(option, *map(ctypes.c_ulong, (value, 0, 0, 0)))


def descendants(root: int, skip: Iterable[int] = ()) -> list[int]:
    """The living processes below `root`, parents first, less the trees of `skip`."""
    children, dead, skipped = defaultdict(list), set(), set(skip)
    for pid in map(int, filter(str.isdigit, os.listdir("/proc"))):
        if fields := _read(pid, "stat").rpartition(b")")[2].split():
            children[int(fields[1])].append(pid)
            # A zombie with threads left still holds its memory and its device.
            if fields[0] in b"ZX" and int(fields[17]) <= 1:
                dead.add(pid)
    found = [root]
    for pid in found:
        found += [child for child in children[pid] if child not in skipped]
    return [pid for pid in found[1:] if pid not in dead]


def kill_all(find: Callable[[], list[int]], timeout: float, *, last: bool) -> list[int]:
    """SIGKILL what `find` lists until it lists nothing, and return what outlived the timeout.

    The cleaners are left to do their work, unless this is the `last` sweep: then they get a moment.
    """
    deadline = time.monotonic() + timeout
    while doomed := [pid for pid in find() if not any(name in _read(pid, "cmdline") for name in _CLEANERS)]:
        if time.monotonic() >= deadline:
            return doomed
        _kill(doomed, deadline)
    if last and (cleaners := find()):
        _await_exit(cleaners, time.monotonic() + _CLEANERS_SECONDS)
        _kill(find(), deadline)
    return []


def is_stopped(pid: int) -> bool:
    """By a signal. A debugger's stop is another state."""
    return _read(pid, "stat").rpartition(b")")[2].split()[:1] == [b"T"]


def catches(pid: int, number: int) -> bool:
    mask = _read(pid, "status").partition(b"SigCgt:")[2].split()[:1]
    return bool(mask) and bool(int(mask[0], 16) >> (number - 1) & 1)


def send(pid: int, number: int) -> None:
    with contextlib.suppress(ProcessLookupError, PermissionError):
        os.kill(pid, number)


def signal_group(pid: int, number: int) -> None:
    with contextlib.suppress(ProcessLookupError, PermissionError):
        os.killpg(pid, number)


def _kill(pids: list[int], deadline: float) -> None:
    for pid in pids:
        send(pid, signal.SIGKILL)
    _await_exit(pids, deadline)


def _await_exit(pids: list[int], deadline: float) -> None:
    for pid in pids:
        try:
            descriptor = os.pidfd_open(pid)
        except ProcessLookupError:
            continue
        except (OSError, AttributeError):  # before Linux 5.3 there is nothing to wait on; the caller looks again
            time.sleep(0.01)
            return
        poller = select.poll()
        poller.register(descriptor, select.POLLIN)
        poller.poll(max(0.0, deadline - time.monotonic()) * 1000)
        os.close(descriptor)


def _read(pid: int, name: str) -> bytes:
    try:
        descriptor = os.open(f"/proc/{pid}/{name}", os.O_RDONLY)
        try:
            return os.read(descriptor, 4096)
        finally:
            os.close(descriptor)
    except OSError:
        return b""
