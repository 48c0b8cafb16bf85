"""What the leader and the nodes say to each other as they verify a checkpoint."""

from __future__ import annotations

from dataclasses import dataclass

from safelaunch.checkpoint import FileEntry
from safelaunch.messages import Message


@dataclass(frozen=True)
class CheckFiles(Message):
    """Read these files. The node answers with `FilesChecked`, as often as it has news."""

    number: int
    files: dict[str, FileEntry]  # by path, in the order in which to read them
    report_seconds: float


@dataclass(frozen=True)
class StopChecking(Message):
    pass


@dataclass(frozen=True)
class FilesChecked(Message):
    """What has been read since the last of these. A node whose reads stand still sends none."""

    number: int
    nbytes: int
    flaws: dict[str, str | None]  # by path, for each file that is finished: what is wrong with it
    error: str | None = None  # of the storage, after retries. The node reads no further
