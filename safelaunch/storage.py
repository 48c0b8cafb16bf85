"""The interface to durable storage, and its implementation in a folder."""

from __future__ import annotations

import contextlib
import errno
import fcntl
import functools
import os
import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Protocol, TypeVar

from .files import SteadyWriter, batches, replace_bytes, sync_directory, write_all
from .locations import require_local
from .range_cache import CachedFile, RangeCache
from .reading import SteadyFile, is_folder, open_fresh, retried
from .sinks import FileSink, IteratorSink, Sink

T = TypeVar("T")
R = TypeVar("R")

MANIFEST_NAME = "manifest.json"
PARTIAL = ".partial"
DRAFT_ENDING = r"\.[0-9a-f]{8}\.partial"  # of a file that `put_whole` has yet to name, as a pattern

_RANGE_BYTES = 1 << 23
_BUFFER_BYTES = 1 << 18
_NO_LINK = (errno.EXDEV, errno.EPERM, errno.EMLINK, errno.ENOSYS, errno.EOPNOTSUPP)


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
            raise _exists_error(manifest)
        self.put_if_absent(_mark(manifest))

    def begin_again(self, manifest: Path) -> None:
        """As `begin`, for a folder that others may have begun, or be beginning. It disturbs none of their writes."""
        if not self.exists(_mark(manifest)):
            with contextlib.suppress(FileExistsError):
                self.begin(manifest)

    def publish(self, manifest: Path, data: bytes) -> None:
        """Create `manifest` if it is absent, whole or not at all. It and all that is in its folder are then durable.

        Only the caller of `begin` may do this. Raises FileExistsError, or FileNotFoundError after `remove_folder`.
        """
        if not self.exists(manifest):
            self.size(_mark(manifest))
        self.put_if_absent(manifest, [data])
        self.delete(_mark(manifest))

    def retract(self, manifest: Path) -> None:
        """Put the mark of `begin` in the place of `manifest`, if that is there. A crash never leaves neither.

        Raises BlockingIOError if the manifest may yet appear, and then the folder's files must stay.
        """
        if self.exists(manifest):
            self.put(_mark(manifest), b"")
            self.delete(manifest)

    def remove_folder(self, manifest: Path) -> None:
        """Undo `begin`. If anything else is left in the folder, the mark stays with it."""
        mark = _mark(manifest)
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


class FolderStorage(Storage):
    """A POSIX file system, local or shared, where an object is the file at its path."""

    def put(self, path: Path, data: bytes) -> None:
        replace_bytes(path, data)

    def put_if_absent(self, path: Path, parts: Iterable[bytes] = ()) -> None:
        # No folder is made here: a late writer would bring back one that was removed, without its mark.
        with _opened(path, os.O_WRONLY | os.O_CREAT | os.O_EXCL) as descriptor:
            output = SteadyWriter(descriptor)
            for batch in batches(parts):
                output.write(batch)
            if os.fstat(descriptor).st_size:
                os.fsync(descriptor)

    def put_whole(self, path: Path, parts: Iterable[bytes]) -> None:
        draft = path.with_name(f"{path.name}.{os.urandom(4).hex()}{PARTIAL}")
        try:
            self.put_if_absent(draft, parts)
            if self.exists(path):
                raise _exists_error(path)
            os.rename(draft, path)
        except BaseException:
            with contextlib.suppress(OSError):
                draft.unlink()
            raise

    def get(self, path: Path, start: int = 0, length: int | None = None) -> bytes:
        def read(descriptor: int) -> bytes:
            with open(descriptor, "rb", closefd=False) as file:
                file.seek(start)
                return file.read(length)

        return self._read(path, read)

    def size(self, path: Path) -> int:
        return self._read(path, os.fstat).st_size

    def list(self, folder: Path) -> Sequence[str]:
        def read(descriptor: int) -> Sequence[str]:
            with os.scandir(descriptor) as entries:
                return [entry.name + "/" * is_folder(entry, folder) for entry in entries]

        return self._read(folder, read, os.O_RDONLY | os.O_DIRECTORY)

    def delete(self, path: Path) -> None:
        require_local(path).unlink(missing_ok=True)

    def blocks(self, path: Path) -> Iterator[bytes | memoryview]:
        buffer, position = memoryview(bytearray(_BUFFER_BYTES)), 0
        with contextlib.closing(self.file(path)) as file:
            while length := file.read_into(buffer, position):
                position += length
                yield buffer[:length]

    def file(self, path: Path) -> SteadyFile:
        return SteadyFile(path, self._open, self._retried)

    def writer(self, path: Path, nbytes: int = 0) -> Sink:
        return FileSink(os.open(require_local(path), os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o666))

    def clone(self, source: Path, target: Path) -> None:
        os.link(source, target)

    def shared_for(self, path: Path) -> float:
        return time.time() - path.stat().st_mtime

    def is_same(self, path: Path, other: Path) -> bool:
        try:
            found = self._read(path, os.fstat)
            # Some FUSE file systems give many files one inode number, but those have no links either.
            return path == other or (found.st_nlink > 1 and os.path.samestat(found, self._read(other, os.fstat)))
        except FileNotFoundError:
            return False

    def link(self, source: Path, target: Path) -> None:
        try:
            os.link(source, target)
        except OSError as error:
            if error.errno not in _NO_LINK:
                raise
            super().link(source, target)

    def make_folder(self, folder: Path) -> None:
        require_local(folder).mkdir(exist_ok=True)
        sync_directory(folder.parent)

    def fill(self, path: Path, data: bytes) -> None:
        with _opened(path, os.O_WRONLY) as descriptor:
            write_all(descriptor, data)
            os.fsync(descriptor)
        sync_directory(path.parent)

    def begin(self, manifest: Path) -> None:
        require_local(manifest).parent.mkdir(parents=True)
        self.put_if_absent(_mark(manifest))
        # After a power cut, data files must not turn up without the mark that they were never published.
        sync_directory(manifest.parent)

    def begin_again(self, manifest: Path) -> None:
        with contextlib.suppress(FileNotFoundError):
            if not set(self.list(manifest.parent)) <= {_mark(manifest).name}:  # a write in progress shows as a draft
                return
            self.remove_folder(manifest)  # nothing shows that its mark was synced
        self.begin(manifest)

    def publish(self, manifest: Path, data: bytes) -> None:
        # A rename would replace it. None can appear after this look, since the only way to one is through our mark.
        if self.exists(manifest):
            raise _exists_error(manifest)
        self.fill(_mark(manifest), data)
        os.rename(_mark(manifest), manifest)
        folder = manifest.parent
        sync_directory(folder)
        sync_directory(folder.parent)
        sync_directory(folder.parent.parent)  # `begin` may have made the folder's parent too

    def retract(self, manifest: Path) -> None:
        with contextlib.suppress(FileNotFoundError):
            os.rename(manifest, _mark(manifest))
            sync_directory(manifest.parent)  # or a power cut could leave the manifest without the files

    def remove_folder(self, manifest: Path) -> None:
        mark = _mark(manifest)
        if set(self.list(mark.parent)) <= {mark.name}:
            sync_directory(mark.parent)  # or a power cut could leave files without the mark
            self.delete(mark)
            try:
                mark.parent.rmdir()
            except OSError:  # a writer that had stalled has begun its file after all
                mark.touch()

    def reading(self, folder: Path) -> contextlib.AbstractContextManager[None]:
        return self._locked(folder, fcntl.LOCK_SH, (os.O_RDONLY,))

    def removing(self, folder: Path) -> contextlib.AbstractContextManager[None]:
        return self._locked(folder, fcntl.LOCK_EX | fcntl.LOCK_NB, (os.O_RDWR, os.O_RDONLY))

    @contextlib.contextmanager
    def _locked(self, folder: Path, operation: int, modes: Sequence[int]) -> Iterator[None]:
        """Locks the folder's manifest, which is opened in the first of `modes` that is permitted.

        NFS passes a file's lock on to the server, and keeps a directory's to itself. It grants an exclusive one only on
        a file that is open for writing.
        """
        manifest = folder / MANIFEST_NAME

        def open_manifest() -> int | None:
            for mode in modes:
                with contextlib.suppress(PermissionError):
                    return self._open(manifest, mode)
            return None

        try:
            descriptor = self._retried(manifest, open_manifest)
        except FileNotFoundError:
            self._read(folder, os.fstat)
            descriptor = None
        with contextlib.ExitStack() as held:
            if descriptor is not None:
                held.callback(os.close, descriptor)
                try:
                    fcntl.flock(descriptor, operation)
                except BlockingIOError:
                    raise
                except OSError:  # this file system has no locks
                    pass
            yield

    def _read(self, path: Path, read: Callable[[int], T], flags: int = os.O_RDONLY) -> T:
        """Call `read` with a descriptor, and with a new one after each error."""

        def once() -> T:
            descriptor = self._open(path, flags)
            try:
                return read(descriptor)
            finally:
                os.close(descriptor)

        return self._retried(path, once)

    def _retried(self, path: Path, read: Callable[[], T]) -> T:
        return retried(path, read, self._pause)

    def _open(self, path: Path, flags: int = os.O_RDONLY) -> int:
        return open_fresh(path, flags)

    def _pause(self, seconds: float) -> None:
        time.sleep(seconds)


FILE_SYSTEM = FolderStorage()


def names_in(storage: Storage, folder: Path) -> Sequence[str]:
    """As `Storage.list`, but empty if there is no such folder."""
    try:
        return storage.list(folder)
    except (FileNotFoundError, NotADirectoryError):
        return ()


def _mark(manifest: Path) -> Path:
    return manifest.with_name(manifest.name + PARTIAL)


def _exists_error(path: Path) -> FileExistsError:
    return FileExistsError(errno.EEXIST, os.strerror(errno.EEXIST), str(path))


@contextlib.contextmanager
def _opened(path: Path, flags: int) -> Iterator[int]:
    descriptor = os.open(require_local(path), flags, 0o666)
    try:
        yield descriptor
    finally:
        os.close(descriptor)
