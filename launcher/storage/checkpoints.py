"""The run's checkpoints: making them, and which one to resume from."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Generator, Iterator
from dataclasses import dataclass
from pathlib import Path

from safelaunch import checkpoint as ckpt
from safelaunch.checkpoint import Folder, Manifest
from safelaunch.errors import DamagedError, FatalError
from safelaunch.folder_storage import FILE_SYSTEM
from safelaunch.still_files import retire
from safelaunch.storage import Storage

from ..meter import metered
from . import publish
from .history import History
from .pruning import Pruner, discard
from .publish import Contents


@dataclass(frozen=True)
class Checkpoint:
    """A checkpoint that has its manifest: on the storage or, if it is held, in memory."""

    path: Path
    manifest: Manifest

    @property
    def position(self) -> tuple[int, int]:
        return self.manifest.call, self.manifest.serial

    @property
    def order(self) -> tuple[int, int]:
        """Its place in the order of saving."""
        folder = Folder.at(self.path)
        assert folder is not None
        return folder.attempt, folder.sequence

    @property
    def lineage(self) -> tuple[str | None, ...]:
        """The name of the checkpoint for each call of `protect`, up to this one's."""
        return (*self.manifest.earlier, self.path.name)


class Checkpoints:
    """The checkpoints in `directory`, which is in the run directory. All but `new_folder` wait for the storage."""

    def __init__(self, directory: Path, warn: Callable[[str], None], storage: Storage = FILE_SYSTEM) -> None:
        self.directory = directory
        self.history = History(directory.parent, storage)
        self.storage = storage
        self.pruner = Pruner(directory, self.history, storage)
        self._gone: set[str] = set()
        self._warn = warn
        self._skipped: set[str] = set()

    def new_folder(self, step: int, attempt: int, sequence: int) -> Path:
        """A name for a new checkpoint's folder, which `begin` makes."""
        return Folder.new(self.directory, step, attempt, sequence).path

    def note_gone(self, name: str) -> None:
        """Someone else has deleted a checkpoint. This does not wait for the storage, and neither does `holds`."""
        self._gone.add(name)

    def holds(self, checkpoint: Checkpoint) -> bool:
        """False if it is known to be gone, or is in a run directory that the job has had to leave."""
        return checkpoint.path.parent == self.directory and checkpoint.path.name not in self._gone

    def last_sequence(self, attempt: int) -> int:
        """The highest sequence number among the attempt's folders, published or not, or 0."""
        folders = ckpt.list_folders(self.directory, self.storage)
        return max((folder.sequence for folder in folders if folder.attempt == attempt), default=0)

    def begin(self, folder: Path) -> None:
        publish.begin(folder, self.storage)

    def publish(self, folder: Path, contents: Contents) -> Checkpoint:
        return Checkpoint(folder, publish.finish(folder, contents, self.storage))

    def begin_again(self, folder: Path) -> None:
        """As `begin`, for a held checkpoint, whose folder an earlier try or an earlier leader may have begun."""
        self.storage.begin_again(folder / ckpt.MANIFEST)

    def publish_held(self, checkpoint: Checkpoint, manifest: bytes) -> None:
        """Complete a held checkpoint whose files have been copied. Someone else may have, or may be about to."""
        storage, folder = self.storage, checkpoint.path
        files = checkpoint.manifest.files
        sizes = storage.each(storage.size, (folder / name for name in files))
        for (name, entry), size in zip(files.items(), sizes, strict=True):
            if size != entry.size:
                raise OSError(f"{name} has {size} bytes here, and {entry.size} in memory")
        try:
            storage.publish(folder / ckpt.MANIFEST, manifest)
        except (FileExistsError, FileNotFoundError):  # and that try may have ended before its syncs
            storage.fill(folder / ckpt.MANIFEST, manifest)
            storage.make_folder(folder)

    def overlook(self, name: str) -> None:
        """A search is not to remark on this folder, which is being written."""
        self._skipped.add(name)

    def discard(self, folder: Path) -> None:
        """Remove a checkpoint, published or not. Others' files stay."""
        discard(folder, self.storage)

    def newest(self, up_to: str | None = None, verify: bool = True, busy: bool = False) -> Checkpoint | None:
        """The checkpoint to resume from, or None if the run has none. Raises FatalError if all are damaged.

        `up_to` names one that this group of nodes published. Whatever comes after it is from nodes that were cut off.
        With `busy` the job may be running, so a save that has not finished is no news.
        """
        with contextlib.closing(self.candidates(up_to, busy)) as candidates:
            return self._first_whole(candidates) if verify else next(candidates)

    @contextlib.contextmanager
    def newest_held(self) -> Iterator[Checkpoint | None]:
        """The newest checkpoint whose every byte verifies, safe from pruning. None if the run never published one."""
        with contextlib.closing(self.candidates()) as candidates:
            yield self._first_whole(candidates)

    def candidates(self, up_to: str | None = None, busy: bool = False) -> Generator[Checkpoint | None, None, None]:
        """Yields the newest checkpoint, unverified, and keeps it from being pruned. `newest` has the rules.

        Whoever finds it damaged throws the DamagedError in, and gets the one before.
        """
        limit = Folder.at(self.directory / up_to) if up_to else None
        damaged, past = [], self.history.read()
        for folder in ckpt.list_folders(self.directory, self.storage):
            if limit is not None and folder > limit:
                continue
            if past.turn_of(folder) is not None:  # it was left on purpose
                continue
            try:
                with self.storage.reading(folder.path):
                    if folder.unpublished(self.storage):
                        if not busy:
                            self._skip(folder, "its save never finished")
                    elif (attempt := past.passed_over_by(folder)) is not None:
                        self._skip(folder, f"attempt {attempt} went on from an earlier one")
                    else:
                        yield Checkpoint(folder.path, ckpt.read_manifest(folder.path, self.storage))
            except DamagedError as error:
                self._skip(folder, str(error))
                self.pruner.note_damage(folder.name)
                retire(folder.path, self.storage)
                damaged.append(folder)
            except FileNotFoundError:  # pruned since it was listed
                continue
        if damaged:
            raise FatalError(
                f"no checkpoint in {self.directory} is usable, and safelaunch will not start such a run from scratch; "
                "restore one from a backup, or name another --run-dir"
            )
        yield None

    def _first_whole(self, candidates: Generator[Checkpoint | None, None, None]) -> Checkpoint | None:
        found = next(candidates)
        while found is not None:
            try:
                self._verify(found)
                break
            except DamagedError as error:
                found = candidates.throw(error)
        return found

    def _verify(self, checkpoint: Checkpoint) -> None:
        manifest, read = checkpoint.manifest, list[int]()
        with metered(f"checking step {manifest.step}", manifest.nbytes, lambda: sum(read)):
            ckpt.verify(checkpoint.path, self.storage, read.append)
        for name in filter(None, manifest.earlier):
            try:
                ckpt.verify(self.directory / name, self.storage)
            except DamagedError as error:
                raise DamagedError(f"it builds on {name}, whose {error}") from error

    def _skip(self, folder: Folder, reason: str) -> None:
        if folder.name not in self._skipped:
            self._skipped.add(folder.name)
            self._warn(f"skipping the checkpoint {folder.name}: {reason}")

    def prune(self, newest: Checkpoint, keep: int) -> None:
        self.pruner.prune(newest.path, newest.manifest, keep)
