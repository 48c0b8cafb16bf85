"""The interface to durable storage."""

from __future__ import annotations

import contextlib
import errno
import functools
import os
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Protocol, TypeVar

from .range_cache import CachedFile, RangeCache
from .sinks import IteratorSink, Sink

T = TypeVar("T")
R = TypeVar("R")

MANIFEST_NAME = "manifest.json"
PARTIAL = ".partial"
DRAFT_ENDING = r"\.[0-9a-f]{8}\.partial"  # of a file that `put_whole` has yet to name, as a pattern

_RANGE_BYTES = 1 << 23


class OpenFile(Protocol):
    """An object that never changes, for reads straight into the caller's memory."""

    def read_into(self, memory: memoryview, position: int) -> int:
        """Returns how many bytes were read, which is 0 at the object's end."""

    def close(self) -> None:
        """Let go of what it holds. It may still be read afterwards."""


@dataclass(frozen=True)
class SizedParts:
    """An object's parts, and about how many bytes they have. Without that, a bucket takes no more than 156 GiB."""

    parts: Iterable[bytes]
    nbytes: int

    def __iter__(self) -> Iterator[bytes]:
        return iter(self.parts)


class Storage(ABC):
    """The objects of a run, each named by the path that it has in the run directory.

    The abstract methods are what a bucket offers. The others are built from them, and a folder overrides those for
    which it needs a sync, a rename or a lock. Every method may block, and may be called from any thread. Every
    failure is an OSError, and reading what is not there is a FileNotFoundError. A read never answers from a cache of
    this machine's, and raises StorageError only once it has been retried.
    """

    @abstractmethod
    def put(self, path: Path, data: bytes) -> None:
        """Create or replace an object. A reader sees the old one or the new one. A power cut may lose it."""

    @abstractmethod
    def put_if_absent(self, path: Path, parts: Iterable[bytes] = ()) -> None:
        """Create an object from `parts`, after `make_folder` or `begin`. All callers but one get FileExistsError.

        A crash may leave the object short. It is sure to outlive a power cut only after `fill` or `publish`.
        """

    @abstractmethod
    def get(self, path: Path, start: int = 0, length: int | None = None) -> bytes:
        """The object's bytes from `start` on: `length` of them, or fewer if it ends first."""

    @abstractmethod
    def size(self, path: Path) -> int: ...

    @abstractmethod
    def list(self, folder: Path) -> Sequence[str]:
        """The names directly in `folder`, in no order. Those of folders end with a slash."""

    @abstractmethod
    def delete(self, path: Path) -> None:
        """Remove an object, if it is there."""

    def exists(self, path: Path) -> bool:
        try:
            self.size(path)
        except FileNotFoundError:
            return False
        return True

    def blocks(self, path: Path) -> Iterator[bytes | memoryview]:
        """A whole object in bounded memory. Each block is valid only until the next is asked for."""
        for start in range(0, self.size(path), _RANGE_BYTES):
            yield self.get(path, start, _RANGE_BYTES)

    def view(self, path: Path, start: int, length: int) -> bytes | memoryview:
        """As `get`, for a caller to whom any buffer will do, which can save a copy."""
        return self.get(path, start, length)

    def file(self, path: Path) -> OpenFile:
        return CachedFile(self._read_ahead, path)

    @functools.cached_property
    def _read_ahead(self) -> RangeCache:
        return RangeCache(self.view, self.size)

    def writer(self, path: Path, nbytes: int = 0) -> Sink:
        """As `put_if_absent`, of about `nbytes`. Its errors may come with any of the sink's calls."""
        return IteratorSink(lambda parts: self.put_if_absent(path, SizedParts(parts, nbytes)))

    def each(self, work: Callable[[T], R], items: Iterable[T]) -> Sequence[R]:
        """Do `work`, which uses this storage, for all items: at once, where that is quicker. Raises the first error."""
        return [work(item) for item in items]

    def clone(self, source: Path, target: Path) -> None:
        """As `link`, but it raises OSError if the bytes would have to pass through this machine."""
        raise OSError(errno.EOPNOTSUPP, os.strerror(errno.EOPNOTSUPP), str(source))

    def shared_for(self, path: Path) -> float:
        """The age in seconds of the stored bytes that a `clone` would share. 0 where a clone is a copy of its own."""
        return 0.0

    def is_same(self, path: Path, other: Path) -> bool:
        """Whether two names are known to stand for the same stored bytes, as they may after `link`."""
        return path == other

    def link(self, source: Path, target: Path) -> None:
        """Create `target` with the bytes of `source`, as `put_if_absent` would. Deleting one leaves the other."""
        nbytes = self.size(source)
        self.put_if_absent(target, SizedParts(map(bytes, self.blocks(source)), nbytes))

    def put_whole(self, path: Path, parts: Iterable[bytes]) -> None:
        """As `put_if_absent`, but the object appears only once `parts` has ended, and a crash never leaves it short.

        Those who put one object at the same time must have the same bytes, and more than one of them may succeed.
        """
        self.put_if_absent(path, parts)

    def make_folder(self, folder: Path) -> None:  # noqa: B027
        """Make sure that objects can be created in `folder`."""

    def fill(self, path: Path, data: bytes) -> None:
        """Give its bytes to an object that the caller created empty, durably. A reader may see only the first ones."""
        self.size(path)
        self.put(path, data)

    def begin(self, manifest: Path) -> None:
        """Start a new folder, with the mark that `manifest` has yet to appear in it. Raises FileExistsError."""
        if self.exists(manifest):
            raise exists_error(manifest)
        self.put_if_absent(mark_of(manifest))

    def begin_again(self, manifest: Path) -> None:
        """As `begin`, for a folder that others may have begun, or be beginning. It disturbs none of their writes."""
        if not self.exists(mark_of(manifest)):
            with contextlib.suppress(FileExistsError):
                self.begin(manifest)

    def publish(self, manifest: Path, data: bytes) -> None:
        """Create `manifest` if it is absent, whole or not at all. It and all that is in its folder are then durable.

        Only the caller of `begin` may do this. Raises FileExistsError, or FileNotFoundError after `remove_folder`.
        """
        if not self.exists(manifest):
            self.size(mark_of(manifest))
        self.put_if_absent(manifest, [data])
        self.delete(mark_of(manifest))

    def retract(self, manifest: Path) -> None:
        """Put the mark of `begin` in the place of `manifest`, if that is there. A crash never leaves neither.

        Raises BlockingIOError if the manifest may yet appear, and then the folder's files must stay.
        """
        if self.exists(manifest):
            self.put(mark_of(manifest), b"")
            self.delete(manifest)

    def remove_folder(self, manifest: Path) -> None:
        """Undo `begin`. If anything else is left in the folder, the mark stays with it."""
        mark = mark_of(manifest)
        with contextlib.suppress(FileNotFoundError):
            if set(self.list(mark.parent)) <= {mark.name}:
                self.delete(mark)
                if self.list(mark.parent):  # a writer that had stalled has put its object after all
                    self.put(mark, b"")

    def reading(self, folder: Path) -> contextlib.AbstractContextManager[None]:
        """Keeps `removing` out of a published folder, where the storage has locks. Needs no right to write."""
        return contextlib.nullcontext()

    def removing(self, folder: Path) -> contextlib.AbstractContextManager[None]:
        """Keeps `reading` waiting, where the storage has locks. Raises BlockingIOError if the folder is being read."""
        return contextlib.nullcontext()


def names_in(storage: Storage, folder: Path) -> Sequence[str]:
    """As `Storage.list`, but empty if there is no such folder."""
    try:
        return storage.list(folder)
    except (FileNotFoundError, NotADirectoryError):
        return ()


def mark_of(manifest: Path) -> Path:
    return manifest.with_name(manifest.name + PARTIAL)


def exists_error(path: Path) -> FileExistsError:
    return FileExistsError(errno.EEXIST, os.strerror(errno.EEXIST), str(path))
