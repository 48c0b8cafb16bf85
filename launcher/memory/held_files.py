"""A node's held files: sealed memfds that outlive workers, attempts and leaders."""

from __future__ import annotations

import errno
import os
import threading
from collections import OrderedDict
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from pathlib import Path

from safelaunch.files import batches, write_all
from safelaunch.free_memory import check_room
from safelaunch.memfiles import MemoryFile
from safelaunch.storage import Storage

from .recipe_book import RecipeBook

_BLOCK_BYTES = 1 << 20
_REMEMBERED_DROPS = 1024


class HeldFiles(Storage):
    """The real `NodeMemory`. It has only whole files, and they never change."""

    def __init__(self, free_memory: Callable[[], int]) -> None:
        self.book = RecipeBook()
        self._free_memory = free_memory
        self._lock = threading.Lock()
        self._folders: dict[str, dict[str, MemoryFile]] = {}
        self._dropped: OrderedDict[str, frozenset[str]] = OrderedDict()  # with the files that may stay

    @property
    def storage(self) -> Storage:
        return self

    def listing(self) -> dict[str, tuple[str, ...]]:
        with self._lock:
            return {folder: tuple(files) for folder, files in self._folders.items()}

    def nbytes(self) -> int:
        with self._lock:
            distinct = {file for files in self._folders.values() for file in files.values()}
        return sum(file.nbytes for file in distinct)

    def check_room(self, nbytes: int) -> None:
        """Raises OSError unless this much more can be held. The kernel would not refuse it, but kill a process."""
        check_room(nbytes, self._free_memory())

    def find(self, folder: str, name: str) -> MemoryFile | None:
        """It stays open for the caller, even after a `drop`."""
        with self._lock:
            return self._folders.get(folder, {}).get(name)

    def take(self, folder: str, name: str, file: MemoryFile) -> None:
        """Seal a whole file and hold it. Raises FileExistsError, or FileNotFoundError if it has been dropped."""
        file.seal()
        with self._lock:
            if folder in self._dropped and name not in self._dropped[folder]:
                raise FileNotFoundError(errno.ENOENT, "it was given up", f"{folder}/{name}")
            if self._folders.setdefault(folder, {}).setdefault(name, file) is not file:
                raise FileExistsError(errno.EEXIST, os.strerror(errno.EEXIST), f"{folder}/{name}")

    def drop(self, folder: str, keep: Collection[str] = ()) -> None:
        with self._lock:
            self._dropped[folder] = kept = frozenset(keep)
            if len(self._dropped) > _REMEMBERED_DROPS:
                self._dropped.popitem(last=False)
            unwanted = [file for file in self._folders.get(folder, ()) if file not in kept]
        for file in unwanted:
            self.delete(Path(folder, file))

    # As a `Storage`.

    def put(self, path: Path, data: bytes) -> None:
        self.delete(path)
        self.put_if_absent(path, [data])

    def put_if_absent(self, path: Path, parts: Iterable[bytes] = ()) -> None:
        file = MemoryFile.create(path.parent.name, path.name)
        for batch in batches(parts):
            write_all(file.descriptor, batch)
        self.take(path.parent.name, path.name, file)

    def get(self, path: Path, start: int = 0, length: int | None = None) -> bytes:
        file = self._at(path)
        left = max(0, file.nbytes - start)
        return os.pread(file.descriptor, left if length is None else min(left, length), start)

    def size(self, path: Path) -> int:
        return self._at(path).nbytes

    def blocks(self, path: Path) -> Iterator[bytes]:
        file = self._at(path)
        for position in range(0, file.nbytes, _BLOCK_BYTES):
            yield os.pread(file.descriptor, _BLOCK_BYTES, position)

    def list(self, folder: Path) -> Sequence[str]:
        if (files := self.listing().get(folder.name)) is None:
            raise _not_held(folder)
        return files

    def delete(self, path: Path) -> None:
        with self._lock:
            files = self._folders.get(path.parent.name, {})
            file = files.pop(path.name, None)
            if not files:
                self._folders.pop(path.parent.name, None)
        del file  # outside the lock, since freeing its pages takes a while

    def link(self, source: Path, target: Path) -> None:
        self.take(target.parent.name, target.name, self._at(source))

    def begin(self, manifest: Path) -> None:
        """Memory needs no mark: nothing in it is found again after a crash."""

    def publish(self, manifest: Path, data: bytes) -> None:
        self.put_if_absent(manifest, [data])

    def _at(self, path: Path) -> MemoryFile:
        if (file := self.find(path.parent.name, path.name)) is None:
            raise _not_held(path)
        return file


def _not_held(path: Path) -> FileNotFoundError:
    return FileNotFoundError(errno.ENOENT, "it is not in this node's memory", str(path))
