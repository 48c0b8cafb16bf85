"""The storage that a location is on."""

from __future__ import annotations

import functools
from pathlib import Path

from safelaunch.folder_storage import FILE_SYSTEM
from safelaunch.locations import BucketPath, parse_location
from safelaunch.storage import Storage

from ..bucket.check import check_bucket
from ..bucket.storage import BucketStorage


def open_location(text: str) -> tuple[Path, Storage]:
    """A folder or a URL, as a user has typed it, and its storage. It makes no request. Raises UsageError."""
    path = parse_location(text)
    return path, storage_for(path)


def storage_for(path: Path) -> Storage:
    """It confirms no lock, so a job writes to its own run directory through `RunDirectory.storage`."""
    return _bucket(path.scheme, path.bucket) if isinstance(path, BucketPath) else FILE_SYSTEM


def check_readable(path: Path, storage: Storage) -> None:
    """For a run that is only read. A missing bucket or wrong keys raise UsageError, and pass for no empty run."""
    if isinstance(storage, BucketStorage):
        check_bucket(storage, path, writing=False)


@functools.cache
def _bucket(scheme: str, name: str) -> BucketStorage:
    return BucketStorage(scheme, name)


def forget_buckets() -> None:
    """The next use of each reads the environment again."""
    _bucket.cache_clear()
