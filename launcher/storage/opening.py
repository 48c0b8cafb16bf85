"""The storage that a location is on."""

from __future__ import annotations

from pathlib import Path

from safelaunch.errors import UsageError
from safelaunch.locations import BucketPath, parse_location
from safelaunch.storage import FILE_SYSTEM, Storage


def open_location(text: str) -> tuple[Path, Storage]:
    """A folder or a URL, as a user has typed it, and its storage. It makes no request. Raises UsageError."""
    path = parse_location(text)
    return path, storage_for(path)


def storage_for(path: Path) -> Storage:
    """It confirms no lock, so a job writes to its own run directory through `RunDirectory.storage`."""
    return _bucket(path.scheme, path.bucket) if isinstance(path, BucketPath) else FILE_SYSTEM


def _bucket(scheme: str, name: str) -> Storage:
    raise UsageError(f"{scheme}://{name} is a bucket, and only folders can be used")
