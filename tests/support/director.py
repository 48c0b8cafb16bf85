"""Stops a job's processes at points that the test chooses as it goes along, and tells them what to do there.

The job's side is scripts/directed/sitecustomize.py, and the fault `ask` in scripts/planted.py.
"""

import contextlib
import json
import os
import socket
import threading

from support.launching import SCRIPTS
from support.network import DEADLINE

DIRECTED = {"PYTHONPATH": str(SCRIPTS / "directed")}


class Trap:
    """Holds the first process that comes to a point, or with `every` all that come until it is opened."""

    def __init__(self, matches, every, describe):
        self._matches, self._every, self._describe = matches, every, describe
        self._lock, self._sprung = threading.Lock(), threading.Event()
        self._held, self._point, self._open = [], None, False

    def catches(self, point, line):
        with self._lock:
            if self._open or (self._point and not self._every) or not self._matches(point):
                return False
            self._held.append(line)
            self._point = self._point or point
        self._sprung.set()
        return True

    def wait(self):
        """What the first process that was caught has said of itself."""
        assert self._sprung.wait(DEADLINE), f"no process has come to the trap:\n{self._describe()}"
        return self._point

    def open(self, fault=None):
        with self._lock:
            self._open = True
            while self._held:
                _answer(self._held.pop(), fault)


def _answer(line, fault):
    with line, contextlib.suppress(OSError):  # it may have been killed
        line.sendall(json.dumps(fault).encode() + b"\n")


class Director(contextlib.ExitStack):
    def __init__(self, directory, describe):
        """`directory` is where the job runs. `describe` returns its output."""
        super().__init__()
        self._describe, self._traps = describe, []
        self._listener = self.enter_context(socket.socket(socket.AF_UNIX))
        folder = os.open(directory, os.O_PATH)  # its own path may be too long for a socket's
        self.callback(os.close, folder)
        self._listener.bind(f"/proc/self/fd/{folder}/director")
        self._listener.listen(128)
        (thread := threading.Thread(target=self._serve, daemon=True)).start()
        self.callback(thread.join)
        self.callback(self._listener.shutdown, socket.SHUT_RDWR)

    def trap(self, where, when=lambda point: True, every=False, **details):
        wanted = {"where": where, **details}.items()
        self._traps.append(trap := Trap(lambda point: wanted <= point.items() and when(point), every, self._describe))
        self.callback(trap.open)
        return trap

    def _serve(self):
        with contextlib.suppress(OSError):
            while True:
                line = self._listener.accept()[0]
                with line.makefile("rb") as questions:
                    question = questions.readline()
                if not (question and any(trap.catches(json.loads(question), line) for trap in self._traps)):
                    _answer(line, None)
