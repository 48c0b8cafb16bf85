"""Pins: what the user has said about keeping checkpoints. They lie outside the checkpoints, which never change.

A pin and a removal exclude each other even where locks do not reach. Each side first puts its own object into
`pins/`, and then looks for the other's, so at least one of them sees the other.
"""

from __future__ import annotations

import contextlib
import errno
import json
import secrets
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from safelaunch.checkpoint import Folder
from safelaunch.errors import UsageError
from safelaunch.storage import Storage, names_in

FORMAT_VERSION = 1
_PINNED, _RELEASED, _GOING = ".pinned", ".released", ".going"


@dataclass(frozen=True)
class Pinned:
    """One reading of the pins, by the checkpoints' names."""

    pinned: frozenset[str]
    released: frozenset[str]  # to be pruned like any other, milestone or not, unless pinned again


class Pins:
    def __init__(self, run_dir: Path, storage: Storage) -> None:
        self.directory, self._storage = run_dir / "pins", storage

    def read(self) -> Pinned:
        names = names_in(self._storage, self.directory)
        pinned, released = (
            frozenset(name.removesuffix(suffix) for name in names if name.endswith(suffix))
            for suffix in (_PINNED, _RELEASED)
        )
        return Pinned(pinned, released)

    def pin(self, folder: Folder) -> None:
        """Once this has returned, the checkpoint is never pruned. Raises UsageError if the pruning came first."""
        with contextlib.suppress(FileNotFoundError), self._storage.reading(folder.path):
            self._put(folder.name + _PINNED)
            for name in self._storage.list(self.directory):
                if name.startswith(folder.name) and name.endswith(_GOING):
                    raise UsageError(
                        f"{folder.name} is being pruned, so the pin may have come too late; if the job that began "
                        f"that has ended, delete {self.directory / name} and pin it again"
                    )
            if not folder.unpublished(self._storage):
                return
        self._storage.delete(self.directory / (folder.name + _PINNED))
        raise UsageError(f"{folder.name} has just been pruned")

    def unpin(self, folder: Folder) -> None:
        """Releases a milestone too."""
        self._storage.delete(self.directory / (folder.name + _PINNED))
        self._put(folder.name + _RELEASED)

    def _put(self, name: str) -> None:
        """Only the name counts, so a crash cannot leave half a pin."""
        self._storage.make_folder(self.directory)
        with contextlib.suppress(FileExistsError):
            self._storage.put_if_absent(self.directory / name)
        self._storage.fill(self.directory / name, json.dumps({"format_version": FORMAT_VERSION}).encode() + b"\n")

    # The pruning's side.

    def prepare(self) -> None:
        """Before the first look. NFS would remember for a minute that there was no such folder."""
        with _even_if_full():
            self._storage.make_folder(self.directory)

    @contextlib.contextmanager
    def barred(self, folder: Folder) -> Iterator[bool]:
        """Yields whether the checkpoint has a pin. If it has none, no `pin` succeeds until the block has ended."""
        notice = self.directory / f"{folder.name}.{secrets.token_hex(4)}{_GOING}"
        try:
            with _even_if_full():
                self._storage.put_if_absent(notice)
            yield self._storage.exists(self.directory / (folder.name + _PINNED))
        finally:
            self._storage.delete(notice)

    def forget(self, folder: Folder) -> None:
        """A released checkpoint has been removed."""
        self._storage.delete(self.directory / (folder.name + _RELEASED))


@contextlib.contextmanager
def _even_if_full() -> Iterator[None]:
    """Pruning must be able to make room. Only the checkpoint's lock then keeps it apart from a pin."""
    try:
        yield
    except OSError as error:
        if error.errno not in (errno.ENOSPC, errno.EDQUOT, errno.ENOENT):  # the last: no room for the folder
            raise
