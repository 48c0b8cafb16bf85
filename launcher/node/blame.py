"""Whether the command line or this machine is to blame for a start that fails.

Status 2 has a scheduler end the whole job, and 75 has it replace one node. So a trouble that may be this machine's
alone is bad usage only if nothing suggests that the same flags work elsewhere, or have worked before.
"""

from __future__ import annotations

import argparse
import contextlib
import errno
import os
from collections.abc import Iterator
from concurrent import futures
from pathlib import Path

from safelaunch.errors import FatalError, MachineError, NodeError

from ..loop import in_thread

_NEVER_A_FLAG = (errno.EIO, errno.ESTALE, errno.ETIMEDOUT, errno.ENOTCONN, errno.ENOSPC, errno.EDQUOT, errno.EMFILE)
_OF_A_MOUNT = (errno.ENOENT, errno.EACCES, errno.EPERM, errno.EROFS)
_LOOK_SECONDS = 10.0
_HEAD_BYTES = 1 << 16


@contextlib.contextmanager
def judging(flags: argparse.Namespace) -> Iterator[None]:
    """Turn a MachineError into a NodeError, if another machine is likely to do better."""
    try:
        yield
    except MachineError as error:
        if (verdict := judged(error, flags)) is error:
            raise
        raise verdict from error


def judged(error: MachineError, flags: argparse.Namespace) -> FatalError:
    has_others = flags.rdzv_backend == "etcd3" or str(flags.nnodes).rpartition(":")[2].strip().lstrip("0") != "1"
    looking = in_thread(_is_the_nodes, error, has_others, flags.run_dir)  # the storage may be what is wrong
    is_the_nodes = not futures.wait([looking], _LOOK_SECONDS).done or looking.result()
    return NodeError(str(error)) if is_the_nodes else error


def _is_the_nodes(error: MachineError, has_others: bool, run_dir: str | None) -> bool:
    if error.code in _NEVER_A_FLAG:
        return True
    is_used = run_dir is not None and _has_had_attempts(Path(run_dir))
    if error.path is None:
        return error.code == errno.EADDRINUSE and (has_others or is_used)
    if error.code not in _OF_A_MOUNT:
        return False
    if is_used and error.path == run_dir:
        return True
    return (has_others or is_used) and _is_mount_amiss(Path(error.path).absolute(), error.code)


def _has_had_attempts(run_dir: Path) -> bool:
    with contextlib.suppress(OSError):
        for log in run_dir.glob("events/*.jsonl"):
            with open(log, "rb") as file:
                if b'"attempt_started"' in file.read(_HEAD_BYTES):
                    return True
    return False


def _is_mount_amiss(path: Path, code: int | None) -> bool:
    """A mistyped path ends in a folder with other things in it. A volume that is not mounted leaves an empty one."""
    nearest = next(folder for folder in (path, *path.parents) if os.path.isdir(folder))
    if code == errno.EROFS:
        return not _is_on_root(nearest)  # a container's root is read-only on every node
    if os.path.ismount(nearest) or nearest == Path().absolute():  # it is there, and merely has nothing in it yet
        return False
    try:
        with os.scandir(nearest) as entries:
            return next(entries, None) is None
    except OSError as error:
        return error.errno in _NEVER_A_FLAG


def _is_on_root(folder: Path) -> bool:
    return os.stat(folder).st_dev == os.stat("/").st_dev


def missing(text: str, path: str) -> MachineError:
    """The error for a file that a flag names, and that this node cannot use."""
    try:
        os.stat(path)
    except OSError as error:
        return MachineError(text, error.errno, path)
    return MachineError(text)
