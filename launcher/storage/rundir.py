"""The run directory: its layout, its lock, its reports and its event log."""

from __future__ import annotations

import contextlib
import errno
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
from safelaunch.errorfile import Traceback, write_error_file, write_if_missing
from safelaunch.errors import NodeError, StorageError, UsageError
from safelaunch.files import sync_directory, text_bytes
from safelaunch.messages import Fault
from safelaunch.storage import FILE_SYSTEM, Storage, names_in
from safelaunch.text import say

from ..diagnosis.report import Report, report_text
from .checkpoints import Checkpoints
from .lock import DisplacedError, LockedFolder, RunLock
from .run_notes import RunNotes

_PASSING = (errno.EIO, errno.ESTALE, errno.ETIMEDOUT, errno.ENOTCONN)  # no flag is to blame for these
DEFAULT_PARENT = "safelaunch-runs"
EVENTS_VERSION = 1


class RunDirectory:
    """A run's directory. The lock, events, logs and tracebacks are always files; the rest goes to `storage`."""

    def __init__(
        self, path: Path, warn: Callable[[str], None], unprotectable: str | None = None, job: str | None = None
    ) -> None:
        """`job` names a job of several nodes, whose agents all hold the directory."""
        self.path = path
        self.unprotectable = unprotectable
        self.logs = path / "logs"
        self._job, self._launch = job, ""
        self._events = path / "events" / f"{socket.gethostname()}.jsonl"
        self._events.parent.mkdir(parents=True, exist_ok=True)
        self.notes = RunNotes(self._later_if_ours)
        self.lock = RunLock(path, job, self._mend)
        self.storage = LockedFolder(self.lock)
        self.checkpoints = Checkpoints(path / "checkpoints", warn, self.storage)
        self._lay_out()
        for directory in (path, self.checkpoints.directory):
            if directory.exists():
                tempfile.TemporaryFile(dir=directory).close()
        self._backlog: queue.SimpleQueue[Callable[[], object]] = queue.SimpleQueue()
        threading.Thread(target=self._work_off, name="safelaunch-records", daemon=True).start()

    @classmethod
    def open(cls, named: str | None, job: str | None, warn: Callable[[str], None]) -> RunDirectory:
        if named is not None:
            try:
                return cls(Path(named).absolute(), warn, job=job)
            except OSError as error:
                if error.errno in _PASSING:
                    raise NodeError(f"cannot open the run directory {named}: {error.strerror}") from error
                raise UsageError(f"the run directory {named} cannot be written: {error.strerror}") from error
        prefix = time.strftime("%Y%m%d-%H%M%S-")
        try:
            os.makedirs(DEFAULT_PARENT, exist_ok=True)
            path = Path(DEFAULT_PARENT, prefix + os.urandom(3).hex()).absolute()
            path.mkdir()
            return cls(path, warn, job=job)
        except OSError as error:
            problem = f"./{DEFAULT_PARENT} cannot be written ({error.strerror})"
        try:
            fallback = Path(tempfile.mkdtemp(prefix=f"safelaunch-{prefix}"))
        except OSError as error:
            raise UsageError(f"{problem}, and neither can a temporary folder; name one with --run-dir") from error
        say(f"warning: {problem}; reports go to {fallback}")
        return cls(fallback, warn, f"the script protects its state, but {problem}; name a folder with --run-dir", job)

    def _lay_out(self) -> None:
        _sync_way_to(self.path)
        for directory in (self.checkpoints.directory, self.checkpoints.history.directory) if self._job else ():
            self.storage.make_folder(directory)  # NFS would remember for a minute that another node had yet to make it

    def _mend(self, was_missing: bool) -> None:
        """The lock has been taken anew, and all else may have been deleted with it."""
        if was_missing:
            say(f"warning: {self.path}, or its lock, was deleted while this job uses it; the job has taken it again")
        self.notes.forget_own()
        self._lay_out()
        if self._launch:
            with contextlib.suppress(UsageError, NodeError):  # only a node that joins later needs it, and will say so
                self.mark(self._launch)

    def note_launch(self, launch: str) -> None:
        """Its mark is to be put back if the directory is deleted."""
        self._launch = launch

    def mark(self, launch: str) -> None:
        """Leave a mark of the launch for the other nodes to look for. A copy of the directory would not have it."""
        text = json.dumps({"format_version": EVENTS_VERSION, "host": socket.gethostname()})
        try:
            self.storage.put(_mark(self.path, launch), text_bytes(text + "\n"))
        except OSError as error:
            kind = NodeError if error.errno in _PASSING else UsageError
            raise kind(f"the run directory {self.path} cannot be written: {error.strerror}") from error

    @staticmethod
    def is_marked(path: Path, launch: str, storage: Storage = FILE_SYSTEM) -> bool:
        """Raises StorageError if the storage cannot say."""
        try:
            return storage.exists(_mark(path, launch))
        except NotADirectoryError:
            return False
        except StorageError as error:
            if error.errno != errno.EACCES:  # else that path is someone else's on this machine
                raise
            return False

    def failures(self, attempt: int) -> Path:
        return self.path / "failures" / f"attempt-{attempt}"

    def error_file(self, attempt: int, rank: int) -> Path:
        return self.failures(attempt) / f"rank-{rank}.json"

    def last_attempt(self) -> tuple[int, bool]:
        """The number of the run's last attempt, or -1, and whether its launch ended with status 0."""
        logs = [self._events.with_name(n) for n in names_in(FILE_SYSTEM, self._events.parent) if n.endswith(".jsonl")]
        events = b"".join(map(FILE_SYSTEM.get, logs))
        names = " ".join(name for name in names_in(self.storage, self.path / "failures") if name.startswith("attempt-"))
        numbers = [*re.findall(r"attempt-(\d+)", names), *re.findall(rb'"attempt_started", "attempt": (\d+)', events)]
        saved = [folder.attempt for folder in list_folders(self.checkpoints.directory, self.storage)]
        last = max([self.checkpoints.history.newest(), *map(int, numbers), *saved])
        return last, re.search(rb'"job_ended", "attempt": %d,.*"status": 0}' % last, events) is not None

    def event(self, name: str, attempt: int, reason: str, **details: object) -> None:
        fields = {"format_version": EVENTS_VERSION, "time": time.time(), "event": name, "attempt": attempt}
        line = json.dumps({**fields, "reason": reason, **details}) + "\n"

        def append() -> None:
            self._events.parent.mkdir(exist_ok=True)
            with open(self._events, "a", encoding="utf-8") as log:
                log.write(line)

        self._later_if_ours(append)

    def write_report(self, report: Report, lines: Sequence[str], disputed: bool = False) -> None:
        """Write an attempt's report, later.

        If it is `disputed`, the other side of a broken link writes one too. The side that lost fewer ranks is likelier
        to be right, so its report stays.
        """
        folder = self.failures(report.attempt)

        def write() -> None:
            other = read_report(self.path, report.attempt, self.storage) if disputed else None
            if other is None or other.lost_ranks > report.lost_ranks:
                self.storage.put(folder / "report.json", text_bytes(codec.dumps(report, indent=1) + "\n"))
                self.storage.put(folder / "report.txt", text_bytes(report_text(report, lines)))

        self.later(write)

    def write_traceback(self, attempt: int, rank: int, fault: Fault) -> None:
        """Write the traceback file of a rank that has sent none, later."""
        self._later_if_ours(lambda: write_if_missing(self.error_file(attempt, rank), fault))

    def write_sent(self, traceback: Traceback) -> None:
        """Write a traceback file that a worker has sent, later."""
        self._later_if_ours(lambda: write_error_file(Path(traceback.path), traceback.fault))

    def _later_if_ours(self, work: Callable[[], object]) -> None:
        def confirmed() -> None:
            self.lock.confirm()
            work()

        self.later(confirmed)

    def later(self, work: Callable[[], object]) -> None:
        """Do `work` in turn on another thread. Training matters more than the record of it, and storage can hang."""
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
            except DisplacedError:  # `RunWatch` says so
                pass
            except OSError as error:
                if not warned:
                    warned = True
                    say(f"warning: cannot write to {self.path}: {error.strerror or error}")


def read_report(run_dir: Path, attempt: int, storage: Storage = FILE_SYSTEM) -> Report | None:
    try:
        return codec.decode(Report, json.loads(storage.get(run_dir / f"failures/attempt-{attempt}/report.json")))
    except (OSError, ValueError):
        return None


def _mark(run_dir: Path, launch: str) -> Path:
    return run_dir / "attempts" / f"launch-{launch}.json"


def _sync_way_to(path: Path) -> None:
    """A power cut must not take the run directory away. Whoever made the folders above it may have just done so."""
    path = path.resolve()
    for parent in path.parents:
        with contextlib.suppress(OSError):  # such as one that we may not read, and so have not made
            if parent.stat().st_dev == path.stat().st_dev:
                sync_directory(parent)
