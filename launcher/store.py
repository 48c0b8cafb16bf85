"""The run's checkpoints: which one to resume from, and which to remove."""

from __future__ import annotations

import contextlib
import fcntl
import os
import re
from collections.abc import Callable, Collection, Iterator
from dataclasses import dataclass
from pathlib import Path

from safelaunch import checkpoint as ckpt
from safelaunch.checkpoint import Folder, Manifest
from safelaunch.errors import DamagedError, FatalError

from .history import History
from .meter import metered

_OUR_FILES = re.compile(
    rf"(__\d+_\d+|small){re.escape(ckpt.DATA_SUFFIX)}|{re.escape(ckpt.INDEX)}|{re.escape(ckpt.DCP_METADATA)}"
)


@dataclass(frozen=True)
class Checkpoint:
    path: Path
    manifest: Manifest

    @property
    def position(self) -> tuple[int, int]:
        return self.manifest.call, self.manifest.serial

    @property
    def lineage(self) -> tuple[str | None, ...]:
        """The name of the checkpoint for each call of `protect`, up to this one's."""
        return (*self.manifest.earlier, self.path.name)


class Store:
    def __init__(self, directory: Path, warn: Callable[[str], None]) -> None:
        self.directory = directory
        self.history = History(directory.parent)
        self._warn = warn
        self._skipped: set[str] = set()
        self._damaged: set[str] = set()

    def newest(self, up_to: str | None = None, verify: bool = True) -> Checkpoint | None:
        """`up_to` is a commit of our own. Whatever comes after it is from nodes that were cut off."""
        with contextlib.ExitStack() as held:
            return self._newest(held, Folder.at(self.directory / up_to) if up_to else None, verify)

    @contextlib.contextmanager
    def newest_held(self) -> Iterator[Checkpoint | None]:
        """The newest checkpoint whose every byte verifies, safe from pruning. None if the run never committed one."""
        with contextlib.ExitStack() as held:
            yield self._newest(held, None, True)

    def _newest(self, held: contextlib.ExitStack, limit: Folder | None, verify: bool) -> Checkpoint | None:
        damaged = []
        for folder in ckpt.list_folders(self.directory):
            if limit is not None and folder > limit:
                continue
            try:
                held.enter_context(reading(folder.path))
                if folder.never_committed():
                    self._skip(folder, "its save never finished")
                elif (attempt := self.history.passed_over_by(folder)) is not None:
                    self._skip(folder, f"attempt {attempt} went on from an earlier one")
                else:
                    return (
                        self._verified(folder) if verify else Checkpoint(folder.path, ckpt.read_manifest(folder.path))
                    )
            except DamagedError as error:
                self._skip(folder, str(error))
                self._damaged.add(folder.name)
                damaged.append(folder)
            except FileNotFoundError:  # pruned since it was listed
                continue
        if damaged:
            raise FatalError(
                f"no checkpoint in {self.directory} is usable, and safelaunch will not start such a run from scratch; "
                "restore one from a backup, or name another --run-dir"
            )
        return None

    def _verified(self, folder: Folder) -> Checkpoint:
        read: list[int] = []
        with metered(f"checking step {folder.step}", ckpt.read_manifest(folder.path).nbytes, lambda: sum(read)):
            manifest = ckpt.verify(folder.path, read.append)
        for name in filter(None, manifest.earlier):
            try:
                ckpt.verify(self.directory / name)
            except DamagedError as error:
                raise DamagedError(f"it builds on {name}, whose {error}") from error
        return Checkpoint(folder.path, manifest)

    def _skip(self, folder: Folder, reason: str) -> None:
        if folder.name not in self._skipped:
            self._skipped.add(folder.name)
            self._warn(f"skipping the checkpoint {folder.name}: {reason}")

    def prune(self, newest: Checkpoint, keep: int) -> None:
        """Remove what precedes our own commit `newest`, but for `keep` checkpoints in all and what they build on.

        A damaged checkpoint neither counts nor goes: someone may want to look at it. Once another leader has claimed
        an attempt, nothing goes.
        """
        folders = ckpt.list_folders(self.directory)
        if not (newest.path / ckpt.MANIFEST).exists() or self.history.superseded():
            return
        needed, kept = set(newest.lineage), 1
        for folder in folders[[folder.path for folder in folders].index(newest.path) + 1 :]:
            if not folder.never_committed():
                try:
                    manifest = ckpt.read_manifest(folder.path)
                except DamagedError:
                    continue
                if folder.name in self._damaged:
                    continue
                if kept < keep and self.history.passed_over_by(folder) is None:
                    kept += 1
                    needed.update((folder.name, *manifest.earlier))
            if folder.name not in needed:
                with contextlib.suppress(BlockingIOError), _locked(folder.path, fcntl.LOCK_EX | fcntl.LOCK_NB):
                    remove(folder.path)
        remove_strays(newest.path, newest.manifest.files)


@contextlib.contextmanager
def _locked(folder: Path, operation: int) -> Iterator[None]:
    descriptor = os.open(folder, os.O_RDONLY | os.O_DIRECTORY)
    try:
        try:
            fcntl.flock(descriptor, operation)
        except BlockingIOError:
            raise
        except OSError:  # this file system has no locks on folders
            pass
        yield
    finally:
        os.close(descriptor)


def reading(folder: Path) -> contextlib.AbstractContextManager[None]:
    """While this is held, no agent prunes the folder."""
    return _locked(folder, fcntl.LOCK_SH)


def remove(folder: Path) -> None:
    """Take the commit back first, so that a crash halfway leaves no damaged checkpoint. Others' files stay."""
    with contextlib.suppress(FileNotFoundError):
        (folder / ckpt.MANIFEST).rename(folder / ckpt.UNCOMMITTED)
    remove_strays(folder, ())
    if [path.name for path in folder.iterdir()] in ([], [ckpt.UNCOMMITTED]):
        (folder / ckpt.UNCOMMITTED).unlink(missing_ok=True)
        try:
            folder.rmdir()
        except OSError:  # a writer that had stalled has begun its file after all
            (folder / ckpt.UNCOMMITTED).touch()


def remove_strays(folder: Path, listed: Collection[str]) -> None:
    for path in folder.iterdir():
        if path.name not in listed and _OUR_FILES.fullmatch(path.name):
            path.unlink(missing_ok=True)
