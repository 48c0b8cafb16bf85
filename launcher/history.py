"""The attempts of a job on several nodes, as the run directory records them.

A node that is cut off may still reach the storage. These records are what keeps its commits from being loaded, and
keeps it from pruning.
"""

from __future__ import annotations

import json
import os
import re
import threading
from dataclasses import dataclass
from pathlib import Path

from safelaunch import codec
from safelaunch.checkpoint import Folder
from safelaunch.files import sync_directory, write_all

FORMAT_VERSION = 1


@dataclass(frozen=True)
class Beginning:
    launch: str
    checkpoint: str | None
    format_version: int = FORMAT_VERSION


class History:
    def __init__(self, run_dir: Path) -> None:
        self.directory = run_dir / "attempts"
        self.ours: int | None = None  # the last attempt that this agent has led
        self._lock = threading.Lock()
        self._read: dict[int, Beginning] = {}

    def _path(self, attempt: int) -> Path:
        return self.directory / f"attempt-{attempt}.json"

    def _numbers(self) -> list[int]:
        names = os.listdir(self.directory) if self.directory.is_dir() else ()
        return [int(match[1]) for name in names if (match := re.fullmatch(r"attempt-(\d+)\.json", name))]

    def newest(self) -> int:
        return max(self._numbers(), default=-1)

    def claim(self, attempt: int) -> bool:
        """Only one leader gets a number. It comes before the choice of a checkpoint, which pruning must not undo."""
        with self._lock:
            self.directory.mkdir(exist_ok=True)
            try:
                self._path(attempt).touch(exist_ok=False)
            except FileExistsError:
                return False
            self.ours = attempt
            return True

    def record(self, attempt: int, beginning: Beginning) -> None:
        descriptor = os.open(self._path(attempt), os.O_WRONLY)
        try:
            write_all(descriptor, codec.dumps(beginning).encode() + b"\n")
            os.fsync(descriptor)
        finally:
            os.close(descriptor)
        sync_directory(self.directory)

    def beginning(self, attempt: int) -> Beginning | None:
        """None if its leader did not get as far as starting it."""
        if attempt not in self._read:
            try:
                self._read[attempt] = codec.decode(Beginning, json.loads(self._path(attempt).read_bytes()))
            except (ValueError, FileNotFoundError):
                return None
        return self._read[attempt]

    def launch_of(self, attempt: int) -> str | None:
        return found.launch if (found := self.beginning(attempt)) is not None else None

    def superseded(self) -> bool:
        with self._lock:
            return self.ours is not None and self.newest() > self.ours

    def passed_over_by(self, folder: Folder) -> int | None:
        """A later attempt that began from an earlier checkpoint, and so left this one behind."""
        for attempt in sorted(number for number in self._numbers() if number > folder.attempt):
            if (found := self.beginning(attempt)) is not None:
                start = Folder.at(folder.path.with_name(found.checkpoint)) if found.checkpoint else None
                if start is None or start < folder:
                    return attempt
        return None
