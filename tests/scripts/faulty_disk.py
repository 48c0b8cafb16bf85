"""Counts the file operations on checkpoints in this process, and makes one of them go wrong.

As a program, it is the agent: in attempt N its Nth operation gets the fault that FAULT names.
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
                callback(path)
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


if __name__ == "__main__":
    from safelaunch.launcher.cli import main

    counts = {}

    def count(path):
        if match := re.search(r"-a(\d+)n\d+x", path):
            attempt = int(match[1])
            counts[attempt] = counts.get(attempt, 0) + 1
            if counts[attempt] == attempt and threading.current_thread().name == "safelaunch-files":
                os.write(1, b"struck\n")
                strike(os.environ["FAULT"])

    on_operation(count)
    main()
