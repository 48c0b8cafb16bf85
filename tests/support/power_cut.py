"""What a power cut could leave of a folder.

The real code runs on the real file system, and the tree is compared before and after each of its file operations. That
gives a trace of changes and syncs. A cut keeps what was synced, and any selection of the rest. A file's sync covers
its bytes and not its name; a directory's covers its own entries and nothing above or below them.
"""

import builtins
import contextlib
import errno
import io
import os
import pathlib
import random
import stat
import sys
from typing import NamedTuple

import pytest

from safelaunch import files

from .memory_storage import MemoryStorage

_OPERATIONS = (
    *("open", "write", "pwrite", "close", "ftruncate"),
    *("mkdir", "rmdir", "rename", "replace", "link", "unlink", "remove"),
)
_RANDOM_CUTS = 3  # at each operation, besides the systematic ones


class Entries(NamedTuple):
    """One change of a directory, which is kept or lost as a whole. A rename has two names in it."""

    inode: int
    names: tuple  # of (name, inode or None)


class Bytes(NamedTuple):
    inode: int
    data: bytes


class Sync(NamedTuple):
    inode: int
    site: tuple  # the source file and the line that asked for it


class Promise(NamedTuple):
    """What the code has reported by now, in a form that the test chooses."""

    value: object


class Recorder:
    def __init__(self, root, ignored=()):
        self.root, self.trace, self._ignored = root, [], ignored
        self._directories, self._files = {}, {}
        self._handles = []  # so that no inode's number is used again
        self._looking = False

    @contextlib.contextmanager
    def recording(self):
        with pytest.MonkeyPatch.context() as patch:
            for name in _OPERATIONS:
                patch.setattr(os, name, operation := self._watched(getattr(os, name)))
                if name != "open" and hasattr(accessor := getattr(pathlib, "_NormalAccessor", None), name):  # 3.10
                    patch.setattr(accessor, name, staticmethod(operation))
            for module in (io, builtins):
                patch.setattr(module, "open", self._watched(module.open))
            for name in ("fsync", "fdatasync"):
                patch.setattr(os, name, self._sync)
            try:
                yield self
                self._look()
            finally:
                patch.undo()
                for handle in self._handles:
                    os.close(handle)

    def promise(self, value):
        self._look()
        self.trace.append(Promise(value))

    def _watched(self, original):
        def operation(*args, **kwargs):
            try:
                return original(*args, **kwargs)
            finally:
                self._look()

        return operation

    def _sync(self, descriptor):
        self._look()
        frame = sys._getframe(1)
        while frame.f_code.co_filename == files.__file__:
            frame = frame.f_back
        self.trace.append(Sync(os.fstat(descriptor).st_ino, (frame.f_code.co_filename, frame.f_lineno)))

    def _look(self):
        if not self._looking:
            self._looking = True
            try:
                self._compare(str(self.root), self.root.stat().st_ino)
            finally:
                self._looking = False

    def _compare(self, path, inode):
        with os.scandir(path) as listing:
            found = {entry.name: entry.stat() for entry in listing if entry.name not in self._ignored}
        before, now = self._directories.get(inode, {}), {name: status.st_ino for name, status in found.items()}
        self._directories[inode], changes = now, {}
        for name in sorted(before.keys() | now.keys()):
            if before.get(name) != now.get(name):
                changes.setdefault(now.get(name) or before[name], []).append((name, now.get(name)))
        self.trace += (Entries(inode, tuple(names)) for names in changes.values())
        for name, status in found.items():
            if status.st_ino not in self._directories and status.st_ino not in self._files:
                self._handles.append(os.open(f"{path}/{name}", os.O_RDONLY))
            if stat.S_ISDIR(status.st_mode):
                self._compare(f"{path}/{name}", status.st_ino)
                continue
            with open(f"{path}/{name}", "rb", buffering=0) as file:
                if (data := file.read()) != self._files.get(status.st_ino, b""):
                    self.trace.append(Bytes(status.st_ino, data))
            self._files[status.st_ino] = data

    def cuts(self, skipping=None):
        """Each different pair of a tree and a promise that a cut can leave, if the syncs of one site do nothing.

        A tree is a frozenset of paths with their bytes, or with None for a directory.
        """
        durable, pending, promise, seen = {}, [], None, set()
        choice = random.Random(0)
        for event in self.trace:
            if isinstance(event, Promise):
                promise = event.value
            elif not isinstance(event, Sync):
                pending.append(event)
            elif event.site != skipping:
                durable = _applied(durable, [change for change in pending if change.inode == event.inode])
                pending = [change for change in pending if change.inode != event.inode]
            # What lies in a directory that is gone for certain can no longer show.
            named = {inode for entries in durable.values() if isinstance(entries, dict) for inode in entries.values()}
            named.update(inode for change in pending if isinstance(change, Entries) for _, inode in change.names)
            visible = [change for change in pending if change.inode in named or change.inode == self._root_inode]
            for kept in _selections(visible, choice):
                tree = frozenset(self._walk(_applied(durable, kept), str(self.root), self._root_inode))
                if (tree, promise) not in seen:
                    seen.add((tree, promise))
                    yield tree, promise

    @property
    def _root_inode(self):
        return next(iter(self._directories))

    def _walk(self, disk, path, inode):
        if inode not in self._directories:
            yield path, disk.get(inode, b"")
            return
        yield path, None
        for name, child in disk.get(inode, {}).items():
            if child is not None:
                yield from self._walk(disk, f"{path}/{name}", child)


def _applied(disk, changes):
    disk = dict(disk)
    for change in changes:
        is_data = isinstance(change, Bytes)
        disk[change.inode] = change.data if is_data else {**disk.get(change.inode, {}), **dict(change.names)}
    return disk


def _selections(pending, choice):
    """None and all; each change alone, and all but each; each write torn in both ways; and a few at random."""
    yield from ([], pending)
    for index, change in enumerate(pending):
        before, after = pending[:index], pending[index + 1 :]
        yield from ([change], before + after)
        if isinstance(change, Bytes):
            half = len(change.data) // 2
            for torn in (change.data[:half], bytes(half) + change.data[half:]):
                yield [*before, Bytes(change.inode, torn), *after]
    for _ in range(_RANDOM_CUTS):
        yield [change for change in pending if choice.random() < 0.5]


class Remains(MemoryStorage):
    """A tree of `Recorder.cuts`, as the next launch's storage."""

    def __init__(self, tree):
        super().__init__()
        self._objects = {path: data for path, data in tree if data is not None}
        self._names = {path: [] for path, data in tree if data is None}
        for path, data in tree:
            parent, _, name = path.rpartition("/")
            self._names.get(parent, []).append(name + "/" * (data is None))

    def list(self, folder):
        if (names := self._names.get(str(folder))) is None:
            raise FileNotFoundError(errno.ENOENT, os.strerror(errno.ENOENT), str(folder))
        return names
