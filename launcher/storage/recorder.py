"""What an agent records in the run directory: events, reports and traceback files."""

from __future__ import annotations

import json
import queue
import re
import socket
import threading
import time
from collections.abc import Callable, Sequence
from pathlib import Path

from safelaunch import codec
from safelaunch.checkpoint import list_folders
from safelaunch.errorfile import Traceback, write_error_file, write_if_missing
from safelaunch.files import text_bytes
from safelaunch.messages import Fault
from safelaunch.storage import FILE_SYSTEM, Storage, names_in
from safelaunch.text import say

from ..diagnosis.report import Report, report_text
from .checkpoints import Checkpoints
from .lock import DisplacedError
from .run_notes import RunNotes

EVENTS_VERSION = 1


class Recorder:
    """Writes on a thread of its own. Training matters more than the record of it, and storage can hang."""

    def __init__(self, path: Path, checkpoints: Checkpoints, confirm: Callable[[], None]) -> None:
        """`confirm` raises DisplacedError if the run directory is no longer this job's."""
        self.path, self.checkpoints, self._confirm = path, checkpoints, confirm
        self._storage = checkpoints.storage
        self._events = path / "events" / f"{socket.gethostname()}.jsonl"
        self.notes = RunNotes(self._later_if_ours)
        self._backlog: queue.SimpleQueue[Callable[[], object]] = queue.SimpleQueue()
        threading.Thread(target=self._work_off, name="safelaunch-records", daemon=True).start()

    def failures(self, attempt: int) -> Path:
        return self.path / "failures" / f"attempt-{attempt}"

    def error_file(self, attempt: int, rank: int) -> Path:
        return self.failures(attempt) / f"rank-{rank}.json"

    def last_attempt(self) -> tuple[int, bool]:
        """The number of the run's last attempt, or -1, and whether its launch ended with status 0."""
        logs = [self._events.with_name(n) for n in names_in(FILE_SYSTEM, self._events.parent) if n.endswith(".jsonl")]
        events = b"".join(map(FILE_SYSTEM.get, logs))
        names = " ".join(
            name for name in names_in(self._storage, self.path / "failures") if name.startswith("attempt-")
        )
        numbers = [*re.findall(r"attempt-(\d+)", names), *re.findall(rb'"attempt_started", "attempt": (\d+)', events)]
        saved = [folder.attempt for folder in list_folders(self.checkpoints.directory, self._storage)]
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
            other = read_report(self.path, report.attempt, self._storage) if disputed else None
            if other is None or other.lost_ranks > report.lost_ranks:
                self._storage.put(folder / "report.json", text_bytes(codec.dumps(report, indent=1) + "\n"))
                self._storage.put(folder / "report.txt", text_bytes(report_text(report, lines)))

        self.later(write)

    def write_traceback(self, attempt: int, rank: int, fault: Fault) -> None:
        """Write the traceback file of a rank that has sent none, later."""
        self._later_if_ours(lambda: write_if_missing(self.error_file(attempt, rank), fault))

    def write_sent(self, traceback: Traceback) -> None:
        """Write a traceback file that a worker has sent, later."""
        self._later_if_ours(lambda: write_error_file(Path(traceback.path), traceback.fault))

    def _later_if_ours(self, work: Callable[[], object]) -> None:
        def confirmed() -> None:
            self._confirm()
            work()

        self.later(confirmed)

    def later(self, work: Callable[[], object]) -> None:
        """Do `work` in turn on another thread."""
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
