"""A growing log in a bucket, which cannot append: a folder of small objects, of which each writer rewrites its last."""

from __future__ import annotations

import itertools
import secrets
from pathlib import Path

from .storage import Storage, names_in

SEGMENT_BYTES = 1 << 16
_MOST_OPEN = 8


class Segments:
    """One writer's last object in each folder. No other writer has its names, whatever its host is called."""

    def __init__(self) -> None:
        self._token, self._numbers = secrets.token_hex(4), itertools.count()
        self._open: dict[Path, tuple[Path, bytes]] = {}  # by log; the last used is last

    def add(self, log: Path, data: bytes) -> tuple[Path, bytes]:
        """Returns the object to put, and all its bytes. Its name is that of `log`, with two more parts."""
        path, earlier = self._open.pop(log, (None, b""))
        if path is None or len(earlier) + len(data) > SEGMENT_BYTES:
            path, earlier = log.with_suffix(f".{self._token}.{next(self._numbers):08d}{log.suffix}"), b""
        if len(self._open) >= _MOST_OPEN:
            del self._open[next(iter(self._open))]
        self._open[log] = path, earlier + data
        return self._open[log]


def log_name(segment: str) -> str:
    """The name of the log that a segment belongs to, without its suffix."""
    return segment.rsplit(".", 3)[0]


def in_own_folder(file: Path) -> Path:
    """The log that stands for a file which would be appended to."""
    return file.with_suffix("") / f"part{file.suffix}"


def read_appended(storage: Storage, file: Path) -> bytes:
    """All that any writer has added to `in_own_folder(file)`. Each writer's part is in order."""
    folder = in_own_folder(file).parent
    names = sorted(name for name in names_in(storage, folder) if name.endswith(file.suffix))
    return b"".join(storage.each(storage.get, (folder / name for name in names)))
