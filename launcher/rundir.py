"""The run directory: its layout, its lock and its event log."""

from __future__ import annotations

import contextlib
import errno
import fcntl
import json
import os
import queue
import re
import socket
import tempfile
import threading
import time
from collections.abc import Callable
from pathlib import Path

from safelaunch.checkpoint import list_folders
from safelaunch.errors import UsageError
from safelaunch.files import replace_text
from safelaunch.text import say

DEFAULT_PARENT = "safelaunch-runs"
EVENTS_VERSION = 1


class RunDirectory:
    def __init__(self, path: Path, unprotectable: str | None = None) -> None:
        self.path = path
        self.unprotectable = unprotectable
        self.checkpoints = path / "checkpoints"
        self.logs = path / "logs"
        self._events = path / "events" / f"{socket.gethostname()}.jsonl"
        self._events.parent.mkdir(parents=True, exist_ok=True)
        self._lock = self._take_lock()
        for directory in (path, self.checkpoints):
            if directory.exists():
                tempfile.TemporaryFile(dir=directory).close()
        self._backlog: queue.SimpleQueue[Callable[[], object]] = queue.SimpleQueue()
        threading.Thread(target=self._work_off, name="safelaunch-records", daemon=True).start()

    @classmethod
    def open(cls, named: str | None) -> RunDirectory:
        if named is not None:
            try:
                return cls(Path(named).absolute())
            except OSError as error:
                raise UsageError(f"the run directory {named} cannot be written: {error.strerror}") from error
        prefix = time.strftime("%Y%m%d-%H%M%S-")
        try:
            os.makedirs(DEFAULT_PARENT, exist_ok=True)
            path = Path(DEFAULT_PARENT, prefix + os.urandom(3).hex()).absolute()
            path.mkdir()
            return cls(path)
        except OSError as error:
            problem = f"./{DEFAULT_PARENT} cannot be written ({error.strerror})"
        try:
            fallback = Path(tempfile.mkdtemp(prefix=f"safelaunch-{prefix}"))
        except OSError as error:
            raise UsageError(f"{problem}, and neither can a temporary folder; name one with --run-dir") from error
        say(f"warning: {problem}; reports go to {fallback}")
        return cls(fallback, f"the script protects its state, but {problem}; name a folder with --run-dir")

    def _take_lock(self) -> int:
        """The kernel drops the lock when the agent ends, however it ends."""
        descriptor = os.open(self.path / ".safelaunch-lock", os.O_RDWR | os.O_CREAT, 0o666)
        try:
            fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            holder = os.read(descriptor, 200).decode(errors="replace").strip() or "unknown"
            os.close(descriptor)
            raise UsageError(f"the run directory {self.path} is in use by another job ({holder})") from None
        except OSError as error:
            if error.errno not in (errno.ENOSYS, errno.ENOLCK, errno.EOPNOTSUPP):
                raise
            say(f"warning: {self.path} does not support locks; make sure that no other job uses it")
        with contextlib.suppress(OSError):
            os.pwrite(descriptor, f"process {os.getpid()} on {socket.gethostname()}".ljust(200).encode(), 0)
        return descriptor

    def failures(self, attempt: int) -> Path:
        return self.path / "failures" / f"attempt-{attempt}"

    def error_file(self, attempt: int, rank: int) -> Path:
        return self.failures(attempt) / f"rank-{rank}.json"

    def next_attempt(self) -> int:
        numbers = [folder.attempt for folder in list_folders(self.checkpoints)]
        names = (path.name for path in self.path.glob("failures/attempt-*"))
        numbers += [int(match[1]) for name in names if (match := re.fullmatch(r"attempt-(\d+)", name))]
        numbers += self._attempts_in_events(rb'"attempt_started", "attempt": (\d+)')
        return max(numbers, default=-1) + 1

    def had_succeeded(self) -> bool:
        """Whether the last launch ended with status 0."""
        return self.next_attempt() - 1 in self._attempts_in_events(rb'"job_ended", "attempt": (\d+).*"status": 0}')

    def _attempts_in_events(self, pattern: bytes) -> list[int]:
        logs = self._events.parent.glob("*.jsonl")
        return [int(number) for log in logs for number in re.findall(pattern, log.read_bytes())]

    def event(self, name: str, attempt: int, reason: str, **details: object) -> None:
        fields = {"format_version": EVENTS_VERSION, "time": time.time(), "event": name, "attempt": attempt}
        line = json.dumps({**fields, "reason": reason, **details}) + "\n"

        def append() -> None:
            with open(self._events, "a", encoding="utf-8") as log:
                log.write(line)

        self.later(append)

    def write(self, path: Path, text: str) -> None:
        self.later(lambda: replace_text(path, text))

    def later(self, work: Callable[[], object]) -> None:
        """Do it in turn on another thread. Training matters more than the record of it, and storage can hang."""
        self._backlog.put(work)

    def flush(self, seconds: float) -> bool:
        done = threading.Event()
        self.later(done.set)
        return done.wait(seconds)

    def _work_off(self) -> None:
        warned = False
        while True:
            try:
                self._backlog.get()()
            except OSError as error:
                if not warned:
                    warned = True
                    say(f"warning: cannot write to {self.path}: {error.strerror or error}")
