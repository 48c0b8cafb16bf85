"""Removes the checkpoints that `retention.py` does not keep, on a thread of its own."""

from __future__ import annotations

import contextlib
import dataclasses
import re
import threading
from collections.abc import Callable, Collection
from concurrent.futures import Future
from dataclasses import dataclass, field
from pathlib import Path

from safelaunch import checkpoint as ckpt
from safelaunch.checkpoint import Folder, Manifest
from safelaunch.errors import DamagedError, UsageError
from safelaunch.still_files import STILL_FILE
from safelaunch.storage import DRAFT_ENDING, Storage

from ..clock import Clock
from .history import History, Past
from .pins import Pinned, Pins
from .retention import CUT_OFF, Candidate, retained

_INDEXES = "|".join(map(re.escape, (ckpt.INDEX, ckpt.CATALOG, ckpt.DCP_METADATA)))
_NAMES = rf"(__\d+_\d+|small(-\d+)?){re.escape(ckpt.DATA_SUFFIX)}|{STILL_FILE.pattern}|{_INDEXES}"
_OUR_FILES = re.compile(f"({_NAMES})({DRAFT_ENDING})?")
# For each checkpoint, between two sweeps during training: the agent's thread shares the interpreter with them.
_REST_SECONDS = 0.001


@dataclass(frozen=True)
class Sweep:
    """One pass over what precedes `newest`, which this agent has published."""

    newest: Path
    manifest: Manifest
    keep: int
    saving: bool = False  # whether other saves of its attempt may be under way
    stop: threading.Event = field(default_factory=threading.Event)


class Pruner:
    """`start` and `stop` are for the agent's thread. One sweep runs at a time."""

    def __init__(self, directory: Path, history: History, storage: Storage) -> None:
        self._directory, self._history, self._storage = directory, history, storage
        self._pins = Pins(directory.parent, storage)
        self._known: dict[str, Candidate] = {}  # what the manifests say, which never change
        self._damaged: set[str] = set()
        self._publishing: set[str] = set()
        self._running: Sweep | None = None
        self._next: Sweep | None = None
        self._resting = 0

    def note_damage(self, name: str) -> None:
        """A damaged checkpoint neither counts nor goes."""
        self._damaged.add(name)

    def spare(self, name: str) -> Callable[[], None]:
        """This folder's manifest is on its way, and may come after its attempt's end. Call the result when it has."""
        self._publishing.add(name)
        return lambda: self._publishing.discard(name)

    @property
    def busy(self) -> bool:
        return self._running is not None or bool(self._publishing)

    def start(self, sweep: Sweep, clock: Clock, on_error: Callable[[OSError], None]) -> None:
        """Of the sweeps that are asked for while one runs, or in the rest after it, only the last is made."""
        self._next = sweep
        self._go_on(clock, on_error)

    def _go_on(self, clock: Clock, on_error: Callable[[OSError], None]) -> None:
        if (sweep := self._next) is None or self._running is not None or (sweep.saving and self._resting):
            return

        def rested() -> None:
            self._resting -= 1
            self._go_on(clock, on_error)

        def ended(done: Future[None]) -> None:
            self._running, self._resting = None, self._resting + 1
            clock.later(_REST_SECONDS * len(self._known), rested)
            try:
                done.result()
            except OSError as error:
                on_error(error)
            self._go_on(clock, on_error)

        self._running, self._next = sweep, None
        clock.then(lambda: self.sweep(sweep), ended)

    def stop(self) -> None:
        """From now on, nothing goes that `Storage.reading` has found published. The next sweep makes up for it."""
        self._next = None
        if self._running is not None:
            self._running.stop.set()

    def prune(self, newest: Path, published: Manifest, keep: int) -> None:
        """Sweep on the caller's thread."""
        self.sweep(Sweep(newest, published, keep))

    def sweep(self, sweep: Sweep) -> None:
        """Once another leader has claimed an attempt, nothing goes. Raises the storage's first error at the end."""
        storage, newest, errors = self._storage, Folder.at(sweep.newest), list[OSError]()
        assert newest is not None
        folders = [folder for folder in ckpt.list_folders(self._directory, storage) if folder <= newest]
        self._known = {folder.name: found for folder in folders if (found := self._known.get(folder.name))}
        self._known[newest.name] = _candidate(newest.name, sweep.manifest)
        self._pins.prepare()
        past, pins, candidates = self._history.read(), self._pins.read(), []
        for folder in folders:
            if sweep.stop.is_set():
                return
            candidates.append(self._place(self._read(folder, errors), folder, past, pins))
        if not storage.exists(newest.path / ckpt.MANIFEST) or self._history.superseded():
            return
        needed = {newest.name, *sweep.manifest.earlier, *retained(candidates, sweep.keep)}
        for folder, found in zip(folders, candidates, strict=True):  # newest first, so before what it builds on
            if sweep.stop.is_set():
                return
            in_progress = sweep.saving and found.state == "unpublished" and folder.attempt == newest.attempt
            if folder.name not in needed and not in_progress and not self._remove(folder, sweep, pins, errors):
                needed.update(found.earlier)
        _remove_unlisted(newest.path, sweep.manifest.files, storage)
        if errors:
            raise errors[0]

    def _read(self, folder: Folder, errors: list[OSError]) -> Candidate:
        name = folder.name
        try:
            if name not in self._known:
                with contextlib.suppress(DamagedError):  # nearly all are whole, and need no listing
                    self._known[name] = _candidate(name, ckpt.read_manifest(folder.path, self._storage))
            if name not in self._known:
                if folder.unpublished(self._storage):
                    return Candidate(name, "unpublished")
                self._known[name] = _candidate(name, ckpt.read_manifest(folder.path, self._storage))
        except UsageError:  # a later safelaunch wrote it
            self._known[name] = Candidate(name, "unknown")
        except FileNotFoundError:  # gone since it was listed
            return Candidate(name, "unpublished")
        except OSError as error:
            errors.append(error)
            return Candidate(name, "unknown")
        except DamagedError:
            self._known[name] = Candidate(name, "damaged")
        return self._known[name]

    def _place(self, found: Candidate, folder: Folder, past: Past, pins: Pinned) -> Candidate:
        """Adds what can change to what the manifest says."""
        abandoned = None
        if past.passed_over_by(folder) is not None:
            abandoned = turn.cause if (turn := past.turn_of(folder)) is not None else CUT_OFF
        return dataclasses.replace(
            found,
            state="damaged" if found.name in self._damaged else found.state,
            milestone=found.milestone and found.name not in pins.released,
            pinned=found.name in pins.pinned,
            abandoned=abandoned,
        )

    def _remove(self, folder: Folder, sweep: Sweep, pins: Pinned, errors: list[OSError]) -> bool:
        """False if it may still be there: it is being read or published, is pinned now, or the storage has failed."""
        storage = self._storage
        try:
            # The lock is an open file, and NFS would leave a stand-in for it in the folder if it were deleted.
            with storage.removing(folder.path), self._pins.barred(folder) as pinned:
                if pinned or sweep.stop.is_set() or folder.name in self._publishing:
                    return False
                if folder.name not in self._known and storage.exists(folder.path / ckpt.MANIFEST):
                    return False  # published since we looked
                storage.retract(folder.path / ckpt.MANIFEST)
            self._known.pop(folder.name, None)
            _clear(folder.path, storage)
            if folder.name in pins.released:
                self._pins.forget(folder)
        except (BlockingIOError, FileNotFoundError):  # the second: its own writer has discarded it
            return False
        except OSError as error:
            errors.append(error)
            return False
        return True


def _candidate(name: str, manifest: Manifest) -> Candidate:
    facts = manifest.reason, manifest.due, manifest.earlier, manifest.milestone
    return Candidate(name, "published", *facts, place=(manifest.call, manifest.step))


def discard(folder: Path, storage: Storage) -> None:
    """Remove a checkpoint, published or not. Others' files stay."""
    storage.retract(folder / ckpt.MANIFEST)  # first, so that a crash halfway leaves no damaged checkpoint
    _clear(folder, storage)


def _clear(folder: Path, storage: Storage) -> None:
    _remove_unlisted(folder, (), storage)
    storage.remove_folder(folder / ckpt.MANIFEST)


def _remove_unlisted(folder: Path, listed: Collection[str], storage: Storage) -> None:
    names = (name for name in storage.list(folder) if name not in listed and _OUR_FILES.fullmatch(name))
    storage.each(storage.delete, (folder / name for name in names))
