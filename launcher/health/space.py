"""Whether a folder of this node is full."""

from __future__ import annotations

import os
import time
from collections.abc import Callable, Iterator

from safelaunch.text import size

from .symptoms import Symptom

LEAST_BYTES = 1 << 20  # no job is refused that might have had enough
_CLEANING_SECONDS = 1.0  # in which the helpers of dead workers remove their shared memory


def look_at(folder: str, run_dir: Callable[[], str | None]) -> Iterator[Symptom]:
    """The run's own storage is the same for a replacement, and training goes on from memory while that is full."""
    if not os.path.isdir(folder) or _shortage(folder) is None:
        return
    time.sleep(_CLEANING_SECONDS)
    if (shortage := _shortage(folder)) is not None:
        # One disk can have several device numbers: under a container's overlay, or with ZFS or btrfs.
        run = run_dir()
        has_run = run is not None and (os.stat(run).st_dev == os.stat(folder).st_dev or _shortage(run) is not None)
        yield Symptom(f"{folder} is full" + ("" if has_run else f": {shortage}"), is_sure=not has_run, is_of_space=True)


def _shortage(folder: str) -> str | None:
    found = os.statvfs(folder)
    if found.f_flag & os.ST_RDONLY:
        return None
    free = (found.f_bfree if os.geteuid() == 0 else found.f_bavail) * found.f_frsize
    total = found.f_blocks * found.f_frsize
    if free < min(LEAST_BYTES, total // 2):  # a file system that keeps no count says 0 of 0
        return f"{size(free)} of {size(total)} are free"
    return "it has no inode left" if found.f_files and not found.f_ffree else None
