"""The lock that keeps a second job out of a run directory, and what becomes of it when its file is deleted."""

from __future__ import annotations

import contextlib
import errno
import fcntl
import os
import re
import socket
import threading
import time
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Protocol

from safelaunch.errors import NodeError, UsageError
from safelaunch.folder_storage import FolderStorage
from safelaunch.reading import open_fresh, retried
from safelaunch.text import say

_LOCK, _LOCK_SECONDS, _NAME_BYTES = ".safelaunch-lock", 1.0, 200


class DisplacedError(OSError):
    """Another job has the run directory now."""

    def __init__(self, holder: str) -> None:
        super().__init__(errno.EBUSY, f"another job has taken the run directory ({holder})")
        self.holder = holder


class DirectoryLock(Protocol):
    """A folder's `RunLock`, or a bucket's `RunLease`."""

    run_dir: Path

    def confirm(self) -> None:
        """Raises DisplacedError if another job has the directory, and another OSError if that cannot be known."""

    def release(self) -> None:
        """The agent is about to exit, and writes no more."""


class RunLock:
    """The kernel drops the lock when the agent ends, however it ends. The file says who holds it."""

    def __init__(self, run_dir: Path, job: str | None, on_retaken: Callable[[bool], None]) -> None:
        """`job` names a job of several nodes, whose agents all hold the lock. Raises UsageError if another has it.

        Raises NodeError if that job is not on this machine: a file server keeps the locks of a dead host for a while.
        `on_retaken` is told whether the file was missing, and not just replaced by another agent of the job.
        """
        self.run_dir, self._shared, self._on_retaken = run_dir, job is not None, on_retaken
        name = job or f"process {os.getpid()} on {socket.gethostname()}"
        self._name = name.encode()[:_NAME_BYTES].ljust(_NAME_BYTES)
        self._retaking = threading.RLock()
        self._successor: str | None = None
        self._descriptor: int | None = None
        self._file: os.stat_result | None = None
        self._found = b""  # what the file said once we held it: on a full disk, not our name
        try:
            if not self._take():
                say(f"warning: {run_dir} does not support locks; make sure that no other job uses it")
        except DisplacedError as error:
            problem = f"the run directory {run_dir} is in use by another job ({error.holder})"
            if _is_held_here(run_dir / _LOCK, error.holder):
                raise UsageError(problem) from None
            raise NodeError(f"{problem} on another machine; if that machine is dead, its lock will lapse") from None

    def _take(self) -> bool:
        """False if the file system has no locks."""
        descriptor, began = os.open(self.run_dir / _LOCK, os.O_RDWR | os.O_CREAT, 0o666), time.monotonic()
        with contextlib.ExitStack() as failing:
            failing.callback(os.close, descriptor)
            try:
                # Another agent of our job holds it alone for a moment, and `safelaunch report` tries it.
                while not (held := self._hold(descriptor)) and time.monotonic() < began + _LOCK_SECONDS:
                    time.sleep(0.02)
                if not held:
                    raise DisplacedError(_holder(self._read()[0]))
            except OSError as error:
                if error.errno not in (errno.ENOSYS, errno.ENOLCK, errno.EOPNOTSUPP):
                    raise
                held = False
                self._sign(descriptor)  # a job that is still there sees this, and gives way
            self._found, self._file = self._read()[0], os.fstat(descriptor)
            self._descriptor = descriptor
            failing.pop_all()
        return held

    def _hold(self, descriptor: int) -> bool:
        if alone := _try_lock(descriptor, fcntl.LOCK_EX):
            self._sign(descriptor)
        if not self._shared:
            return alone
        return _try_lock(descriptor, fcntl.LOCK_SH) and self._read()[0] == self._name

    def _sign(self, descriptor: int) -> None:
        with contextlib.suppress(OSError):
            os.pwrite(descriptor, self._name, 0)

    def confirm(self) -> None:
        """Make sure that the directory is still ours, from any thread. Raises DisplacedError, then and ever after.

        A lock on a deleted file keeps nobody out. It is taken again, unless another job has been quicker.
        """
        if self._successor is None and self._look()[0]:
            return
        with self._retaking:
            if self._successor is not None:
                raise DisplacedError(self._successor)
            try:
                self._retake()
            except DisplacedError as error:
                self._successor = error.holder
                raise

    def release(self) -> None:
        """The kernel does it."""

    def _look(self) -> tuple[bool, bytes]:
        """Whether the file is as we left it, and the name in it."""
        (name, found), ours = self._read(), self._file
        is_ours = found is not None and ours is not None and os.path.samestat(found, ours)
        return is_ours and name in (b"", self._name, self._found), name

    def _read(self) -> tuple[bytes, os.stat_result | None]:
        """Through a new descriptor: an open one may go on showing the file as it was before another node signed."""
        path = self.run_dir / _LOCK

        def read() -> tuple[bytes, os.stat_result]:
            with open(open_fresh(path), "rb", buffering=0) as file:
                return file.read(_NAME_BYTES), os.fstat(file.fileno())

        try:
            return retried(path, read, time.sleep)
        except FileNotFoundError:
            return b"", None

    def _retake(self) -> None:
        intact, name = self._look()
        if intact:  # another thread has done it
            return
        if name not in (b"", self._name, self._found):
            raise DisplacedError(_holder(name))
        if (stale := self._descriptor) is not None:
            self._descriptor = self._file = None
            with contextlib.suppress(OSError):
                os.close(stale)
        self.run_dir.mkdir(parents=True, exist_ok=True)
        self._take()
        self._on_retaken(not name)


class LockedFolder(FolderStorage):
    """A folder that changes nothing in the run directory without first confirming its lock."""

    def __init__(self, lock: RunLock) -> None:
        self._lock = lock

    def _own(self, path: Path) -> Path:
        if path.is_relative_to(self._lock.run_dir):
            self._lock.confirm()
        return path

    def put(self, path: Path, data: bytes) -> None:
        super().put(self._own(path), data)

    def put_if_absent(self, path: Path, parts: Iterable[bytes] = ()) -> None:
        super().put_if_absent(self._own(path), parts)

    def delete(self, path: Path) -> None:
        super().delete(self._own(path))

    def link(self, source: Path, target: Path) -> None:
        super().link(source, self._own(target))

    def make_folder(self, folder: Path) -> None:
        super().make_folder(self._own(folder))

    def fill(self, path: Path, data: bytes) -> None:
        super().fill(self._own(path), data)
        self._own(path)  # the sync can take long, and `publish` renames next

    def begin(self, manifest: Path) -> None:
        super().begin(self._own(manifest))

    def retract(self, manifest: Path) -> None:
        super().retract(self._own(manifest))

    def remove_folder(self, manifest: Path) -> None:
        super().remove_folder(self._own(manifest))


def _holder(name: bytes) -> str:
    return name.decode(errors="replace").strip() or "unknown"


def _is_held_here(path: Path, holder: str) -> bool:
    """The name alone cannot tell, since a pod that replaces another has the same host name."""
    if holder.startswith("process ") and not holder.endswith(f" on {socket.gethostname()}"):
        return False
    try:
        inode, locks = path.stat().st_ino, Path("/proc/locks").read_text()
    except OSError:
        return False
    return re.search(rf"FLOCK +\w+ +\w+ +[1-9]\d* +\w+:\w+:{inode} ", locks) is not None


def _try_lock(descriptor: int, kind: int) -> bool:
    try:
        fcntl.flock(descriptor, kind | fcntl.LOCK_NB)
    except BlockingIOError:
        return False
    return True


def is_held(run_dir: Path) -> bool:
    """Whether an agent is at work in the run directory."""
    for mode, kind in (("r+b", fcntl.LOCK_EX), ("rb", fcntl.LOCK_SH)):  # over NFS, the first needs the right to write
        with contextlib.suppress(OSError), open(run_dir / _LOCK, mode) as lock:
            return not _try_lock(lock.fileno(), kind)
    return False
