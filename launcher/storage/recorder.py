"""What an agent records in the run directory: events, reports and traceback files."""

from __future__ import annotations

import functools
import json
import queue
import socket
import threading
import time
from collections.abc import Callable, Sequence
from pathlib import Path

from safelaunch import codec
from safelaunch.checkpoint import list_folders
from safelaunch.errorfile import Traceback, error_file_text, write_error_file, write_if_missing
from safelaunch.errors import FINISHED
from safelaunch.files import text_bytes
from safelaunch.folder_storage import FILE_SYSTEM
from safelaunch.locations import BucketPath
from safelaunch.messages import Fault
from safelaunch.segments import Segments, in_own_folder
from safelaunch.storage import Storage, names_in
from safelaunch.text import say

from ..diagnosis.report import Report, report_text
from . import event_logs
from .checkpoints import Checkpoints
from .lock import DisplacedError
from .outbox import Outbox
from .run_notes import RunNotes

EVENTS_VERSION = 1


class Recorder:
    """Writes on a thread of its own. Training matters more than the record of it, and storage can hang."""

    def __init__(
        self, path: Path, checkpoints: Checkpoints, confirm: Callable[[], None], local: Path | None = None
    ) -> None:
        """`confirm` raises DisplacedError if the run directory is no longer this job's. A bucket needs `local`."""
        self.path, self.checkpoints, self._confirm = path, checkpoints, confirm
        self._storage, self._local, self._host = checkpoints.storage, local or path, socket.gethostname()
        self._outbox = Outbox(path) if isinstance(path, BucketPath) else None
        self._segments, self._appending = Segments(), threading.Lock()
        self.notes = RunNotes(self._append_to_note)
        self._backlog: queue.SimpleQueue[Callable[[], object]] = queue.SimpleQueue()
        threading.Thread(target=self._work_off, name="safelaunch-records", daemon=True).start()

    def failures(self, attempt: int) -> Path:
        return self.path / "failures" / f"attempt-{attempt}"

    def error_file(self, attempt: int, rank: int) -> Path:
        """It is on this node, since torch elastic reads it. A bucket gets a copy."""
        return self._local / self.failures(attempt).relative_to(self.path) / f"rank-{rank}.json"

    def last_attempt(self) -> tuple[int, bool]:
        """The number of the run's last attempt, or -1, and whether its launch ended with status 0."""
        failed = event_logs.attempts_among(names_in(self._storage, self.path / "failures"))
        saved = [folder.attempt for folder in list_folders(self.checkpoints.directory, self._storage)]
        known = max([self.checkpoints.history.newest(), *failed, *saved])
        return event_logs.last_attempt(self.path, self._storage, known)

    def event(self, name: str, attempt: int, reason: str, **details: object) -> None:
        fields = {"format_version": EVENTS_VERSION, "time": time.time(), "event": name, "attempt": attempt}
        line = json.dumps({**fields, "reason": reason, **details}).encode() + b"\n"
        if self._outbox is None:
            self._append(event_logs.of_host(self.path, self._host), line)
            return
        self._append(event_logs.of_attempt(self.path, attempt, self._host), line)
        if name == "job_ended" and details.get("status") == FINISHED:
            self._put(event_logs.success_mark(self.path, attempt), line)

    def write_report(self, report: Report, lines: Sequence[str], disputed: bool = False) -> None:
        """Write an attempt's report, later.

        If it is `disputed`, the other side of a broken link writes one too. The side that lost fewer ranks is likelier
        to be right, so its report stays.
        """
        path = self.failures(report.attempt) / "report.json"

        @functools.cache
        def texts() -> tuple[bytes, bytes]:
            return text_bytes(codec.dumps(report, indent=1) + "\n"), text_bytes(report_text(report, lines))

        def write() -> None:
            other = read_report(self.path, report.attempt, self._storage) if disputed else None
            if other is None or other.lost_ranks > report.lost_ranks or other == report:  # the last: on a second try
                self._storage.put(path, texts()[0])
                self._storage.put(path.with_suffix(".txt"), texts()[1])

        self.later(write if self._outbox is None else lambda: self._send(path, sum(map(len, texts())), write))

    def write_traceback(self, attempt: int, rank: int, fault: Fault) -> None:
        """Write the traceback file of a rank that has sent none, later."""
        self._write_traceback(self.error_file(attempt, rank), fault, write_if_missing)

    def write_sent(self, traceback: Traceback) -> None:
        """Write a traceback file that a worker has sent, later."""
        self._write_traceback(Path(traceback.path), traceback.fault, write_error_file)

    def _write_traceback(self, file: Path, fault: Fault, write: Callable[[Path, Fault], None]) -> None:
        def write_and_copy() -> None:
            data = error_file_text(fault)  # for a full disk
            try:
                write(file, fault)
                data = file.read_bytes()
            finally:
                self._put(self.path / file.relative_to(self._local), data)

        if self._outbox is None:
            self._later_if_ours(lambda: write(file, fault))
        else:
            self.later(write_and_copy if file.is_relative_to(self._local / "failures") else lambda: write(file, fault))

    def _append_to_note(self, file: Path, data: bytes) -> None:
        self._append(file if self._outbox is None else in_own_folder(file), data)

    def _append(self, log: Path, data: bytes) -> None:
        def append() -> None:
            log.parent.mkdir(exist_ok=True)
            with open(log, "ab") as file:
                file.write(data)

        if self._outbox is None:
            self._later_if_ours(append)
        else:
            with self._appending:  # or a shorter segment could take the place of a longer one
                self._put(*self._segments.add(log, data))

    def _put(self, path: Path, data: bytes) -> None:
        self._send(path, len(data), lambda: self._storage.put(path, data))

    def _send(self, path: Path, nbytes: int, work: Callable[[], object]) -> None:
        assert self._outbox is not None
        self._outbox.add(path, nbytes, functools.partial(self._if_ours, work))

    def _if_ours(self, work: Callable[[], object]) -> None:
        self._confirm()
        work()

    def _later_if_ours(self, work: Callable[[], object]) -> None:
        self.later(functools.partial(self._if_ours, work))

    def later(self, work: Callable[[], object]) -> None:
        """Do `work` in turn on another thread."""
        self._backlog.put(work)

    def flush(self, seconds: float) -> bool:
        done, deadline = threading.Event(), time.monotonic() + seconds
        self.later(done.set)
        is_done = done.wait(seconds)
        return (self._outbox is None or self._outbox.flush(max(0.0, deadline - time.monotonic()))) and is_done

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
