"""Durable storage in a folder."""

from __future__ import annotations

import contextlib
import errno
import fcntl
import os
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path
from typing import TypeVar

from .files import SteadyWriter, batches, replace_bytes, sync_directory, write_all
from .locations import require_local
from .reading import SteadyFile, is_folder, open_fresh, retried
from .sinks import FileSink, Sink
from .storage import MANIFEST_NAME, PARTIAL, Storage, exists_error, mark_of

T = TypeVar("T")

_BUFFER_BYTES = 1 << 18
_NO_LINK = (errno.EXDEV, errno.EPERM, errno.EMLINK, errno.ENOSYS, errno.EOPNOTSUPP)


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
                raise exists_error(path)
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
        self.put_if_absent(mark_of(manifest))
        # After a power cut, data files must not turn up without the mark that they were never published.
        sync_directory(manifest.parent)

    def begin_again(self, manifest: Path) -> None:
        with contextlib.suppress(FileNotFoundError):
            if not set(self.list(manifest.parent)) <= {mark_of(manifest).name}:  # a write in progress shows as a draft
                return
            self.remove_folder(manifest)  # nothing shows that its mark was synced
        self.begin(manifest)

    def publish(self, manifest: Path, data: bytes) -> None:
        # A rename would replace it. None can appear after this look, since the only way to one is through our mark.
        if self.exists(manifest):
            raise exists_error(manifest)
        self.fill(mark_of(manifest), data)
        os.rename(mark_of(manifest), manifest)
        folder = manifest.parent
        sync_directory(folder)
        sync_directory(folder.parent)
        sync_directory(folder.parent.parent)  # `begin` may have made the folder's parent too

    def retract(self, manifest: Path) -> None:
        with contextlib.suppress(FileNotFoundError):
            os.rename(manifest, mark_of(manifest))
            sync_directory(manifest.parent)  # or a power cut could leave the manifest without the files

    def remove_folder(self, manifest: Path) -> None:
        mark = mark_of(manifest)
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


@contextlib.contextmanager
def _opened(path: Path, flags: int) -> Iterator[int]:
    descriptor = os.open(require_local(path), flags, 0o666)
    try:
        yield descriptor
    finally:
        os.close(descriptor)
