"""`Storage` in a bucket."""

from __future__ import annotations

import collections
import contextlib
import contextvars
import copy
import errno
import os
import sys
import threading
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent import futures
from pathlib import Path
from typing import TypeVar

from safelaunch import checkpoint as ckpt
from safelaunch.locations import BucketPath, MisplacedError
from safelaunch.storage import PARTIAL, Storage

from .connection import BucketConnection
from .manifests import ManifestFence
from .objects import Experience, Objects, ObjectVersion
from .open_uploads import OpenUploads
from .patience import Patience
from .uploading import Upload

T = TypeVar("T")
R = TypeVar("R")

RANGE_BYTES = 8 << 20
LARGEST_COPY = 5 * 10**9  # S3 copies no more in one request
_AT_ONCE = 16  # small requests
_AHEAD = 8  # ranges of one reader

_RANGES = threading.Semaphore(2 * _AHEAD)  # that all readers of a process may hold, besides one each
_READERS = futures.ThreadPoolExecutor(2 * _AHEAD, "safelaunch-bucket")


class BucketStorage(Storage):
    """One bucket, whose objects are named by `BucketPath`s. Making it takes no request, and may raise UsageError.

    Some servers go on listing a folder for a while after its last object has gone.
    """

    def __init__(self, scheme: str, bucket: str) -> None:
        self.connection = BucketConnection(scheme, bucket)
        self.objects = Objects(self.connection, Experience())
        self.open_uploads = OpenUploads(self.connection)
        self._fence = ManifestFence()
        self._confirm_afresh: Callable[[], None] = lambda: None

    def guarded(self, confirm: Callable[[], None], confirm_afresh: Callable[[], None]) -> BucketStorage:
        """The same bucket. `confirm` precedes each try of a write, and the other a manifest's coming or going."""
        view = copy.copy(self)
        view.objects, view._confirm_afresh = Objects(self.connection, self.objects.experience, confirm), confirm_afresh
        return view

    def patient(self, seconds: float) -> BucketStorage:
        """The same bucket, whose requests outlast an outage of this length."""
        view, patience = copy.copy(self), Patience(seconds)
        confirm = patience.insisting(self.objects.confirm)
        view.objects = Objects(self.connection, self.objects.experience, confirm, patience)
        view._confirm_afresh = patience.insisting(self._confirm_afresh)
        return view

    def key(self, path: Path) -> str:
        if not isinstance(path, BucketPath) or f"{path.scheme}://{path.bucket}" != self.connection.url:
            raise MisplacedError(f"{path} is not in {self.connection.url}")
        return path.key

    def _version(self, path: Path) -> ObjectVersion:
        if (found := self.objects.look(self.key(path))) is None:
            raise _error(errno.ENOENT, path)
        return found

    def size(self, path: Path) -> int:
        return self._version(path).size

    def get(self, path: Path, start: int = 0, length: int | None = None) -> bytes:
        if length == 0:
            self._version(path)
            return b""
        return self.objects.read(self.key(path), start, None if length is None else start + length)[0]

    def view(self, path: Path, start: int, length: int) -> bytes | memoryview:
        found = self.objects.view(self.key(path), start, start + length) if 0 < length <= RANGE_BYTES else None
        return self.get(path, start, length) if found is None else found

    def blocks(self, path: Path) -> Iterator[bytes | memoryview]:
        starts = collections.deque(range(0, self.size(path), RANGE_BYTES))
        ahead: collections.deque[futures.Future[bytes | memoryview]] = collections.deque()
        try:
            while starts or ahead:
                own = None if ahead else starts.popleft()
                while starts and len(ahead) < _AHEAD and _RANGES.acquire(blocking=False):
                    ahead.append(_READERS.submit(self.view, path, starts.popleft(), RANGE_BYTES))
                if own is None:
                    block = ahead[0].result()
                    ahead.popleft()
                    _RANGES.release()
                else:
                    block = self.view(path, own, RANGE_BYTES)
                yield block
        finally:
            for read in ahead:
                read.cancel()
                read.add_done_callback(lambda _: _RANGES.release())

    def each(self, work: Callable[[T], R], items: Iterable[T]) -> Sequence[R]:
        pool = futures.ThreadPoolExecutor(_AT_ONCE, "safelaunch-bucket")
        begun = [pool.submit(contextvars.copy_context().run, work, item) for item in items]
        try:
            return [one.result() for one in begun]
        finally:  # Ctrl-C does not wait for a long read
            pool.shutdown(wait=sys.exc_info()[0] is not KeyboardInterrupt, cancel_futures=True)

    def list(self, folder: Path) -> Sequence[str]:
        if not (names := self.objects.list(self.key(folder))):
            raise _error(errno.ENOENT, folder)
        return list(names)

    def put(self, path: Path, data: bytes) -> None:
        self.objects.put(self.key(path), data)

    def fill(self, path: Path, data: bytes) -> None:
        while self.objects.replace(self.key(path), data, self._version(path)) is None:
            if self.get(path) == data:
                return

    def delete(self, path: Path) -> None:
        if (found := self.objects.look(key := self.key(path))) is not None:
            self.objects.delete(key, found)

    def _create(self, path: Path, data: bytes) -> ObjectVersion:
        if (created := self.objects.replace(self.key(path), data, None)) is None:
            raise _error(errno.EEXIST, path)
        return created

    @contextlib.contextmanager
    def _claimed(self, path: Path) -> Iterator[None]:
        """Makes a write that takes no condition exclusive, by creating the object empty first."""
        claim = self._create(path, b"")
        try:
            yield
        except BaseException as error:
            with contextlib.suppress(OSError):
                if getattr(error, "errno", None) != errno.ETIMEDOUT and self._version(path) == claim:
                    self.objects.delete(self.key(path), claim)
            raise

    def put_if_absent(self, path: Path, parts: Iterable[bytes] = ()) -> None:
        self._write(path, parts, self._claimed)

    def put_whole(self, path: Path, parts: Iterable[bytes]) -> None:
        self._write(path, parts, self._unless_there)

    @contextlib.contextmanager
    def _unless_there(self, path: Path) -> Iterator[None]:
        if self.exists(path):
            raise _error(errno.EEXIST, path)
        yield

    def _write(
        self, path: Path, parts: Iterable[bytes], alone: Callable[[Path], contextlib.AbstractContextManager[None]]
    ) -> None:
        upload = Upload(self.objects, self.open_uploads, self.key(path), parts)
        with upload.begun() as data:
            if data is not None:
                self._create(path, data)
            else:
                with alone(path):
                    upload.send_in_parts()
        self._check_folder(path)

    def clone(self, source: Path, target: Path) -> None:
        self._copy(source, target, self._unless_there)

    def link(self, source: Path, target: Path) -> None:
        if self._can_copy(self.size(source)):
            self._copy(source, target, self._claimed)
        else:
            super().link(source, target)

    def _can_copy(self, nbytes: int) -> bool:
        return nbytes <= LARGEST_COPY and self.connection.scheme != "az"  # Azure may answer before its copy is done

    def _copy(
        self, source: Path, target: Path, alone: Callable[[Path], contextlib.AbstractContextManager[None]]
    ) -> None:
        if not self._can_copy(nbytes := self.size(source)):
            raise OSError(errno.EOPNOTSUPP, "the server cannot copy it by itself", str(source))
        with alone(target):
            try:
                self.objects.copy(self.key(source), self.key(target), nbytes)
            except OSError as error:
                if error.errno == errno.EINVAL:  # how SeaweedFS says that the source has gone
                    self._version(source)
                raise
        self._check_folder(target)

    def _check_folder(self, path: Path) -> None:
        """A bucket lets a late writer bring back a checkpoint's folder. Without its mark that would pass for damage."""
        mark, manifest = path.with_name(ckpt.UNPUBLISHED), path.with_name(ckpt.MANIFEST)
        if path in (mark, manifest) or ckpt.Folder.at(path.parent) is None:
            return
        if not self.exists(mark) and not self.exists(manifest):  # in the order in which `publish` leaves no gap
            self.put(mark, b"")
            raise _error(errno.ENOENT, path.parent)

    def begin_again(self, manifest: Path) -> None:
        self._fence.reopen(manifest)
        super().begin_again(manifest)

    def publish(self, manifest: Path, data: bytes) -> None:
        self._confirm_afresh()
        mark = manifest.with_name(manifest.name + PARTIAL)
        if not self.exists(mark):
            raise _error(errno.EEXIST if self.exists(manifest) else errno.ENOENT, manifest)
        with self._fence.sending(manifest):
            self._create(manifest, data)
        try:
            begun = self.objects.look(self.key(mark))
        except OSError:  # it is published, as far as anyone can tell
            return
        if begun is None:  # another agent has removed the folder meanwhile
            super().retract(manifest)
            raise _error(errno.ENOENT, manifest.parent)
        with contextlib.suppress(OSError):  # it is published, and a mark beside a manifest means nothing
            self.objects.delete(self.key(mark), begun)

    def retract(self, manifest: Path) -> None:
        self._fence.close(manifest)
        self._confirm_afresh()
        super().retract(manifest)

    def remove_folder(self, manifest: Path) -> None:
        self.objects.confirm()
        self.open_uploads.abort(self.open_uploads.below(self.key(manifest.parent)))
        super().remove_folder(manifest)


def _error(number: int, path: Path) -> OSError:
    return OSError(number, os.strerror(number), str(path))
