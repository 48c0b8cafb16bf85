"""One run of the user's --health-check."""

from __future__ import annotations

import argparse
import contextlib
import os
import selectors
import socket
import subprocess
import time
from collections.abc import Mapping

from safelaunch import check_runner
from safelaunch.text import printable

from ..protocol.health import Health

KEPT_BYTES = 800  # of the output's head, and as many of its tail
_CANNOT_RUN = (126, 127)  # as the shell says it
_LONGEST_SELECT = 3600.0


def shell_command(text: str) -> str | None:
    """The flag's type. An empty one turns off what the variable has set."""
    if not text.strip():
        return None
    parsed = subprocess.run(["/bin/sh", "-n", "-c", text], stdin=subprocess.DEVNULL, capture_output=True)
    if parsed.returncode:
        raise argparse.ArgumentTypeError(f"the shell cannot read it: {parsed.stderr.decode(errors='replace').strip()}")
    return text


class CheckCommand:
    def __init__(self, command: str, seconds: float, environment: Mapping[str, str]) -> None:
        self._command, self._seconds, self._environment = command, seconds, environment
        self._line, self._theirs = socket.socketpair()
        self._head, self._tail, self._cut = b"", b"", 0

    def stop(self) -> None:
        """From any thread."""
        with contextlib.suppress(OSError):
            self._line.shutdown(socket.SHUT_WR)

    def run(self) -> Health:
        """Returns once all of the command's processes have ended, or have had time to. Raises OSError."""
        with self._line:
            with self._theirs:
                runner = subprocess.Popen(
                    check_runner.command_for(self._command),
                    env=self._environment,
                    stdin=self._theirs.fileno(),
                    stdout=subprocess.PIPE,
                    stderr=subprocess.STDOUT,
                    start_new_session=True,
                )
            assert runner.stdout is not None
            with runner.stdout as output:
                if (said := self._follow(output.fileno(), self._seconds)) is None:
                    self.stop()
                    self._follow(output.fileno(), 2 * check_runner.KILL_SECONDS)
                    return self._failure(f"did not end within {self._seconds:g} s")
        if not said:
            return self._failure("was killed")
        if (status := int(said)) == 0:
            return Health()
        how = f"ended with status {status}" if status > 0 else f"was killed by signal {-status}"
        return self._failure(how, status in _CANNOT_RUN)

    def _follow(self, output: int, seconds: float) -> bytes | None:
        """Returns the runner's last word, or None if the time is up first."""
        deadline = time.monotonic() + seconds
        with selectors.DefaultSelector() as selector:
            for source in (output, self._line.fileno()):
                selector.register(source, selectors.EVENT_READ)
            while True:
                left = deadline - time.monotonic()
                ready = {key.fd for key, _ in selector.select(min(left, _LONGEST_SELECT))}
                if output in ready and not self._keep(os.read(output, 1 << 20)):  # which is all that a pipe holds
                    selector.unregister(output)
                if self._line.fileno() in ready:
                    return self._line.recv(16)
                if left <= 0:
                    return None

    def _keep(self, data: bytes) -> bool:
        room = KEPT_BYTES - len(self._head)
        self._head, rest = self._head + data[:room], self._tail + data[room:]
        self._tail, self._cut = rest[-KEPT_BYTES:], self._cut + max(0, len(rest) - KEPT_BYTES)
        return bool(data)

    def _failure(self, how: str, lacks_command: bool = False) -> Health:
        gap = f" [... {self._cut:,} bytes cut ...] ".encode() if self._cut else b""
        lines = (self._head + gap + self._tail).decode(errors="replace").strip().splitlines()
        output = f": {lines[0]}" if len(lines) == 1 else "".join(f"\n  {line}" for line in lines)
        return Health(printable(f"--health-check {how}{output}"), lacks_command)
