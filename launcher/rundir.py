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
from collections.abc import Callable, Sequence
from pathlib import Path

from safelaunch import codec
from safelaunch.checkpoint import list_folders
from safelaunch.errors import UsageError
from safelaunch.files import replace_text
from safelaunch.text import say

from .history import History
from .report import Report, report_text

_LOCK, _LOCK_SECONDS = ".safelaunch-lock", 1.0
DEFAULT_PARENT = "safelaunch-runs"
EVENTS_VERSION = 1


class RunDirectory:
    def __init__(self, path: Path, unprotectable: str | None = None, job: str | None = None) -> None:
        """`job` names a job of several nodes, whose agents all hold the directory."""
        self.path = path
        self.unprotectable = unprotectable
        self.checkpoints = path / "checkpoints"
        self.logs = path / "logs"
        self._events = path / "events" / f"{socket.gethostname()}.jsonl"
        self._events.parent.mkdir(parents=True, exist_ok=True)
        self._lock = self._take_lock(job)
        for directory in (self.checkpoints, History(path).directory) if job is not None else ():
            directory.mkdir(exist_ok=True)  # NFS would remember for a minute that another node had yet to make it
        for directory in (path, self.checkpoints):
            if directory.exists():
                tempfile.TemporaryFile(dir=directory).close()
        self._backlog: queue.SimpleQueue[Callable[[], object]] = queue.SimpleQueue()
        threading.Thread(target=self._work_off, name="safelaunch-records", daemon=True).start()

    @classmethod
    def open(cls, named: str | None, job: str | None = None) -> RunDirectory:
        if named is not None:
            try:
                return cls(Path(named).absolute(), job=job)
            except OSError as error:
                raise UsageError(f"the run directory {named} cannot be written: {error.strerror}") from error
        prefix = time.strftime("%Y%m%d-%H%M%S-")
        try:
            os.makedirs(DEFAULT_PARENT, exist_ok=True)
            path = Path(DEFAULT_PARENT, prefix + os.urandom(3).hex()).absolute()
            path.mkdir()
            return cls(path, job=job)
        except OSError as error:
            problem = f"./{DEFAULT_PARENT} cannot be written ({error.strerror})"
        try:
            fallback = Path(tempfile.mkdtemp(prefix=f"safelaunch-{prefix}"))
        except OSError as error:
            raise UsageError(f"{problem}, and neither can a temporary folder; name one with --run-dir") from error
        say(f"warning: {problem}; reports go to {fallback}")
        return cls(fallback, f"the script protects its state, but {problem}; name a folder with --run-dir", job)

    def _take_lock(self, job: str | None) -> int:
        """The kernel drops the lock when the agent ends, however it ends. The first to come writes who holds it."""
        descriptor = os.open(self.path / _LOCK, os.O_RDWR | os.O_CREAT, 0o666)
        name = (job or f"process {os.getpid()} on {socket.gethostname()}").encode()[:200].ljust(200)
        deadline = time.monotonic() + _LOCK_SECONDS
        try:
            # Another agent of our job holds it alone for a moment, and `safelaunch report` tries it.
            while not (held := _hold(descriptor, name, shared=job is not None)) and time.monotonic() < deadline:
                time.sleep(0.02)
        except OSError as error:
            if error.errno not in (errno.ENOSYS, errno.ENOLCK, errno.EOPNOTSUPP):
                raise
            say(f"warning: {self.path} does not support locks; make sure that no other job uses it")
            return descriptor
        if not held:
            holder = os.pread(descriptor, 200, 0).decode(errors="replace").strip() or "unknown"
            os.close(descriptor)
            raise UsageError(f"the run directory {self.path} is in use by another job ({holder})")
        return descriptor

    def mark(self, launch: str) -> None:
        """For the other nodes to look for. A copy of the directory would not have a file this new."""
        text = json.dumps({"format_version": EVENTS_VERSION, "host": socket.gethostname()})
        try:
            replace_text(_mark(self.path, launch), text + "\n")
        except OSError as error:
            raise UsageError(f"the run directory {self.path} cannot be written: {error.strerror}") from error

    @staticmethod
    def is_marked(path: Path, launch: str) -> bool:
        with contextlib.suppress(OSError):
            os.listdir(_mark(path, launch).parent)  # NFS may remember the folder as it was
        return os.path.exists(_mark(path, launch))

    def failures(self, attempt: int) -> Path:
        return self.path / "failures" / f"attempt-{attempt}"

    def error_file(self, attempt: int, rank: int) -> Path:
        return self.failures(attempt) / f"rank-{rank}.json"

    def last_attempt(self) -> tuple[int, bool]:
        """Its number, or -1, and whether its launch ended with status 0."""
        events = b"".join(log.read_bytes() for log in self._events.parent.glob("*.jsonl"))
        names = " ".join(path.name for path in self.path.glob("failures/attempt-*"))
        numbers = [*re.findall(r"attempt-(\d+)", names), *re.findall(rb'"attempt_started", "attempt": (\d+)', events)]
        saved = [folder.attempt for folder in list_folders(self.checkpoints)]
        last = max([History(self.path).newest(), *map(int, numbers), *saved])
        return last, re.search(rb'"job_ended", "attempt": %d,.*"status": 0}' % last, events) is not None

    def event(self, name: str, attempt: int, reason: str, **details: object) -> None:
        fields = {"format_version": EVENTS_VERSION, "time": time.time(), "event": name, "attempt": attempt}
        line = json.dumps({**fields, "reason": reason, **details}) + "\n"

        def append() -> None:
            with open(self._events, "a", encoding="utf-8") as log:
                log.write(line)

        self.later(append)

    def write_report(self, report: Report, lines: Sequence[str], disputed: bool = False) -> None:
        """Of the two sides of a broken link, the one that lost fewer ranks is likelier to be right."""
        folder = self.failures(report.attempt)

        def write() -> None:
            other = read_report(self.path, report.attempt) if disputed else None
            if other is None or other.lost_ranks > report.lost_ranks:
                replace_text(folder / "report.json", codec.dumps(report, indent=1) + "\n")
                replace_text(folder / "report.txt", report_text(report, lines))

        self.later(write)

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


def read_report(run_dir: Path, attempt: int) -> Report | None:
    try:
        return codec.decode(Report, json.loads((run_dir / f"failures/attempt-{attempt}/report.json").read_bytes()))
    except (OSError, ValueError):
        return None


def _mark(run_dir: Path, launch: str) -> Path:
    return run_dir / "attempts" / f"launch-{launch}.json"


def _try_lock(descriptor: int, kind: int) -> bool:
    try:
        fcntl.flock(descriptor, kind | fcntl.LOCK_NB)
    except BlockingIOError:
        return False
    return True


def _hold(descriptor: int, name: bytes, shared: bool) -> bool:
    if alone := _try_lock(descriptor, fcntl.LOCK_EX):
        with contextlib.suppress(OSError):
            os.pwrite(descriptor, name, 0)
    return _try_lock(descriptor, fcntl.LOCK_SH) and os.pread(descriptor, len(name), 0) == name if shared else alone


def is_held(run_dir: Path) -> bool:
    """Whether an agent is at work in it."""
    for mode, kind in (("r+b", fcntl.LOCK_EX), ("rb", fcntl.LOCK_SH)):  # over NFS, the first needs the right to write
        with contextlib.suppress(OSError), open(run_dir / _LOCK, mode) as lock:
            return not _try_lock(lock.fileno(), kind)
    return False
