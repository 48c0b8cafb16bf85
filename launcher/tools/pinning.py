"""`safelaunch checkpoints --pin` and `--unpin`."""

from __future__ import annotations

from pathlib import Path

from safelaunch.checkpoint import Folder, list_folders, read_manifest
from safelaunch.errors import DamagedError, StorageError, UsageError
from safelaunch.text import say

from ..storage.checkpoints import Checkpoints
from ..storage.opening import storage_for
from ..storage.pins import Pins
from ..storage.selection import at_step, is_published, steps_there


def change(run_dir: Path, which: str, pin: bool) -> None:
    """Pin or unpin the checkpoint that `which` names: a step, or a folder by its name or its path."""
    checkpoints = Checkpoints(run_dir / "checkpoints", say, storage_for(run_dir))
    pins = Pins(run_dir, checkpoints.storage)
    try:
        folder = _named(checkpoints, which)
        if pin:
            _pin(pins, folder)
        else:
            _unpin(checkpoints, pins, folder, any_of_its_step=which.isdecimal())
    except StorageError:
        raise
    except OSError as error:
        raise UsageError(f"cannot {'pin' if pin else 'unpin'} {which} in {run_dir}: {error.strerror}") from error


def _named(checkpoints: Checkpoints, which: str) -> Folder:
    if which.isdecimal():
        return at_step(checkpoints, int(which))
    folder = Folder.at(checkpoints.directory / Path(which).name)
    if folder is None or not is_published(checkpoints, folder):
        there = steps_there(checkpoints, folder.step if folder else 0)
        raise UsageError(f"{checkpoints.directory.parent} has no checkpoint {which}; {there}")
    return folder


def _pin(pins: Pins, folder: Folder) -> None:
    pins.pin(folder)
    say(f"pinned {folder.name}; it is kept until --unpin")


def _unpin(checkpoints: Checkpoints, pins: Pins, named: Folder, any_of_its_step: bool) -> None:
    """A step may have been saved again since it was pinned, so it means the newest that is kept for good."""
    found, folders = pins.read(), [named]
    if any_of_its_step:
        folders += [
            folder for folder in list_folders(checkpoints.directory, checkpoints.storage) if folder.step == named.step
        ]
    for folder in folders:
        milestone = folder.name not in found.released and _is_milestone(checkpoints, folder)
        if milestone or folder.name in found.pinned:
            pins.unpin(folder)
            left = (turn := checkpoints.history.read().turn_of(folder)) is not None and turn.cause == "flag"
            fate = "it stays, since --resume-from left it behind" if left else "it is pruned like any other now"
            say(f"{'released the milestone' if milestone else 'unpinned'} {folder.name}; {fate}")
            return
    say(f"{named.name} is neither pinned nor a milestone")


def _is_milestone(checkpoints: Checkpoints, folder: Folder) -> bool:
    try:
        return read_manifest(folder.path, checkpoints.storage).milestone
    except DamagedError:
        return False
