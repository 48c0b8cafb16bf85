"""Counts the file operations on checkpoints in this process, and makes one of them go wrong.

As a program, it is the agent, and plants the fault that FAULT names. It has no memory to hold a rescue in, and in
attempt N its Nth operation fails. With BEHIND it has, and each kind of operation fails once in the first write behind.
"""

import errno
import os
import pathlib
import re
import signal
import threading

OPERATIONS = ("open", "write", "fsync", "mkdir", "rename", "unlink", "rmdir")


def on_operation(callback):
    def patch(name, original):
        def operation(target, *args, **kwargs):
            path = os.readlink(f"/proc/self/fd/{target}") if isinstance(target, int) else os.fspath(target)
            reads = name == "open" and not args[0] & (os.O_WRONLY | os.O_RDWR)
            if "/checkpoints" in path and not reads:
                callback(path, name)
            return original(target, *args, **kwargs)

        setattr(os, name, operation)
        if name != "open" and hasattr(accessor := getattr(pathlib, "_NormalAccessor", None), name):  # Python 3.10
            setattr(accessor, name, staticmethod(operation))

    for name in OPERATIONS:
        patch(name, getattr(os, name))


def strike(kind):
    if kind == "kill":
        os.kill(os.getpid(), signal.SIGKILL)
    if kind == "stall":
        threading.Event().wait()
    number = errno.ENOSPC if kind == "full" else errno.EIO
    raise OSError(number, os.strerror(number))


def strike_aloud(what):
    os.write(1, f"struck {what}\n".encode())
    strike(os.environ["FAULT"])


def at_the_nth_operation():
    counts = {}

    def count(path, operation):
        if match := re.search(r"-a(\d+)n\d+x", path):
            attempt = int(match[1])
            counts[attempt] = counts.get(attempt, 0) + 1
            if counts[attempt] == attempt and threading.current_thread().name == "safelaunch-files":
                strike_aloud(attempt)

    return count


def once_at_each_kind_of_operation():
    seen = set()

    def note(path, operation):
        name = os.path.basename(path)
        kind = "folder" if "-a0n" in name else "manifest" if name.startswith("manifest") else "draft"
        is_writing = "-a0n" in path and (kind != "draft" or name.endswith(".partial"))
        if is_writing and operation in ("mkdir", "open", "write", "fsync", "rename") and (operation, kind) not in seen:
            seen.add((operation, kind))
            strike_aloud(f"{operation} {kind}")

    return note


if __name__ == "__main__":
    from safelaunch.launcher.cli import main
    from safelaunch.launcher.node import cgroup
    from safelaunch.launcher.saving import backlog

    if os.environ["FAULT"] == "stall":
        os.fsync = lambda _: None  # the timeout is short, and a busy disk must add no stalls to the planted ones
    if os.environ.get("BEHIND"):
        backlog._FIRST_PAUSE = backlog._LONGEST_PAUSE = 0.01
        on_operation(once_at_each_kind_of_operation())
    else:
        cgroup.free_memory = lambda: 1000
        on_operation(at_the_nth_operation())
    main()
