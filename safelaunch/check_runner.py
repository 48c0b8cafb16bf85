"""The process around a health check's command. It ends all that the command has started, even if the agent is killed.

Its standard input is a socket. The agent closes its side to end the command, and reads the command's status from it.
This runs before each restart, so it imports next to nothing.
"""

from __future__ import annotations

import _thread
import os
import signal
import sys

from . import processes

KILL_SECONDS = 5.0


def command_for(shell_command: str) -> list[str]:
    root = os.path.dirname(os.path.dirname(os.path.abspath(__file__)))
    start = "import sys; sys.path.append(sys.argv[1]); from safelaunch.check_runner import main; main()"
    return [sys.executable, "-I", "-S", "-c", start, root, shell_command]


def _sweep() -> None:
    processes.kill_all(lambda: processes.descendants(os.getpid()), KILL_SECONDS, last=True)


def _end_when_told() -> None:
    try:
        os.read(0, 1)
    finally:
        _sweep()
        os._exit(0)


def main() -> None:
    processes.adopt_orphans()
    shell = os.posix_spawn(
        "/bin/sh",
        ["sh", "-c", sys.argv[2]],
        os.environ,
        file_actions=[(os.POSIX_SPAWN_OPEN, 0, os.devnull, os.O_RDONLY, 0)],
        setpgroup=0,  # so that a `kill 0` in it spares this process
        setsigdef=(signal.SIGPIPE, signal.SIGXFSZ),
    )
    _thread.start_new_thread(_end_when_told, ())
    status = os.waitstatus_to_exitcode(os.waitpid(shell, 0)[1])
    _sweep()
    try:
        os.write(0, str(status).encode())
    finally:
        os._exit(0)
