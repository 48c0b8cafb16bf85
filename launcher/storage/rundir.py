"""The run directory: its layout and its lock."""

from __future__ import annotations

import contextlib
import errno
import json
import os
import socket
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

from safelaunch.errors import MachineError, NodeError, StorageError
from safelaunch.files import sync_directory, text_bytes
from safelaunch.folder_storage import FILE_SYSTEM
from safelaunch.locations import BucketPath, parse_location
from safelaunch.storage import Storage
from safelaunch.text import say

from ..bucket.check import check_bucket
from ..bucket.lease import RunLease
from ..bucket.storage import BucketStorage
from .checkpoints import Checkpoints
from .local_folder import DEFAULT_PARENT, local_folder
from .lock import LockedFolder, RunLock
from .opening import storage_for
from .recorder import Recorder

_PASSING = (errno.EIO, errno.ESTALE, errno.ETIMEDOUT, errno.ENOTCONN)  # no flag is to blame for these
MARK_VERSION = 1

_leases: list[RunLease] = []  # that this process holds


class RunDirectory(Recorder):
    """A run's directory, in a folder or a bucket. `local` is a folder of this node's: the same, or one beside it."""

    def __init__(
        self,
        path: Path,
        warn: Callable[[str], None],
        unprotectable: str | None = None,
        job: str | None = None,
        patience: float = 0,
    ) -> None:
        """`job` names a job of several nodes, whose agents all hold the directory. `patience` is a bucket's."""
        self.unprotectable = unprotectable
        self._job, self._launch = job, ""
        self.lock: RunLock | RunLease
        self.storage: Storage
        if isinstance(path, BucketPath):
            bucket = storage_for(path)
            assert isinstance(bucket, BucketStorage)
            check_bucket(bucket, path)
            self.local = local_folder(path)
            self.lock = RunLease(bucket, path, job, self._mend)
            self.storage = self.lock.storage.patient(patience)
            _leases.append(self.lock)
        else:
            (path / "events").mkdir(parents=True, exist_ok=True)
            self.local, self.lock = path, RunLock(path, job, self._mend)
            self.storage = LockedFolder(self.lock)
        self.logs = self.local / "logs"
        super().__init__(path, Checkpoints(path / "checkpoints", warn, self.storage), self.lock.confirm, self.local)
        self._lay_out()
        for directory in (self.local, self.local / "checkpoints"):
            if directory.exists():
                tempfile.TemporaryFile(dir=directory).close()

    @classmethod
    def open(cls, named: str | None, job: str | None, warn: Callable[[str], None], patience: float = 0) -> RunDirectory:
        if named is not None:
            try:
                return cls(parse_location(named).absolute(), warn, job=job, patience=patience)
            except OSError as error:
                if error.errno in _PASSING:
                    raise NodeError(f"cannot open the run directory {named}: {error.strerror}") from error
                problem = f"the run directory {named} cannot be written: {error.strerror}"
                raise MachineError(problem, error.errno, named) from error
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
            problem += ", and neither can a temporary folder; name one with --run-dir"
            raise MachineError(problem, error.errno) from error
        say(f"warning: {problem}; reports go to {fallback}")
        return cls(fallback, warn, f"the script protects its state, but {problem}; name a folder with --run-dir", job)

    def _lay_out(self) -> None:
        _sync_way_to(self.local)
        for directory in (self.checkpoints.directory, self.checkpoints.history.directory) if self._job else ():
            self.storage.make_folder(directory)  # NFS would remember for a minute that another node had yet to make it

    def _mend(self, was_missing: bool) -> None:
        """The lock has been taken anew, and all else may have been deleted with it."""
        if was_missing:
            say(f"warning: {self.path}, or its lock, was deleted while this job uses it; the job has taken it again")
        self.notes.forget_own()
        self._lay_out()
        if self._launch:
            with contextlib.suppress(NodeError):  # only a node that joins later needs it, and will say so
                self.mark(self._launch)

    def note_launch(self, launch: str) -> None:
        """Its mark is to be put back if the directory is deleted."""
        self._launch = launch

    def mark(self, launch: str) -> None:
        """Leave a mark of the launch for the other nodes to look for. A copy of the directory would not have it."""
        text = json.dumps({"format_version": MARK_VERSION, "host": socket.gethostname()})
        try:
            self.storage.put(_mark(self.path, launch), text_bytes(text + "\n"))
        except OSError as error:
            # It could be written a moment ago, so no flag is to blame.
            raise NodeError(f"the run directory {self.path} cannot be written: {error.strerror}") from error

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


def release_leases() -> None:
    """The agent ends. The kernel drops a folder's lock, but the next launch would have to wait a bucket's out."""
    while _leases:
        _leases.pop().release()


def _mark(run_dir: Path, launch: str) -> Path:
    return run_dir / "attempts" / f"launch-{launch}.json"


def _sync_way_to(path: Path) -> None:
    """A power cut must not take the run directory away. Whoever made the folders above it may have just done so."""
    path = path.resolve()
    for parent in path.parents:
        with contextlib.suppress(OSError):  # such as one that we may not read, and so have not made
            if parent.stat().st_dev == path.stat().st_dev:
                sync_directory(parent)
