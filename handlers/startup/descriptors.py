"""Keeps a worker's own descriptors from a script that closes all that it inherited.

Under torchrun these descriptors would not exist, so `os.close` and `os.closerange` pass over them. They also get high
numbers, which a script neither names in `os.dup2` nor is given again if native code closes them after all.
"""

from __future__ import annotations

import contextlib
import fcntl
import functools
import operator
import os
import resource
import sys

_CEILING, _ROOM = 1024, 32
_kept: dict[int, tuple[int, int]] = {}  # the device and inode behind each number


def keep(descriptor: int) -> int:
    """Takes `descriptor` over, and returns its new number."""
    lowest = min(resource.getrlimit(resource.RLIMIT_NOFILE)[0], _CEILING) - _ROOM
    with contextlib.suppress(OSError):  # with no high number free, it stays where it is
        low, descriptor = descriptor, fcntl.fcntl(descriptor, fcntl.F_DUPFD_CLOEXEC, lowest)
        os.close(low)
    found = os.fstat(descriptor)
    _kept[descriptor] = found.st_dev, found.st_ino
    return descriptor


def is_intact(descriptor: int) -> bool:
    """Whether the number still stands for what `keep` was given."""
    try:
        found = os.fstat(descriptor)
    except OSError:
        return False
    return _kept.get(descriptor) == (found.st_dev, found.st_ino)


def _is_ours(descriptor: int) -> bool:
    if descriptor in _kept:
        return is_intact(descriptor)
    try:  # each `mmap` of the agent's memory holds a duplicate, and will close that number whoever has it by then
        return os.readlink(f"/proc/self/fd/{descriptor}").startswith("/memfd:safelaunch-")
    except OSError:
        return False


def _open_numbers() -> list[int]:
    try:
        return sorted(map(int, os.listdir("/proc/self/fd")))
    except OSError:
        return sorted(_kept)


def spare_from_closing() -> None:
    """Patch `os` for this process. In a forked child the patches do nothing."""
    real_close, real_closerange, getpid, pid = os.close, os.closerange, os.getpid, os.getpid()

    @functools.wraps(real_close)
    def close(fd: int) -> None:
        spared = getpid() == pid and _is_ours(operator.index(fd))
        if not spared or sys._getframe(1).f_globals.get("__name__", "").startswith("safelaunch."):
            real_close(fd)

    @functools.wraps(real_closerange)
    def closerange(low: int, high: int, /) -> None:
        for number in _open_numbers() if getpid() == pid else ():
            if low <= number < high and _is_ours(number):
                real_closerange(low, number)
                low = number + 1
        if low < high:
            real_closerange(low, high)

    close.__module__ = closerange.__module__ = "os"  # where pickle must find them
    os.close, os.closerange = close, closerange
