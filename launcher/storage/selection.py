"""Finds the checkpoint that a user means, and those that a job can go back to."""

from __future__ import annotations

import itertools
import os
import shlex
from collections.abc import Sequence
from pathlib import Path

from safelaunch.checkpoint import MANIFEST, UNPUBLISHED, Folder, list_folders, read_manifest
from safelaunch.errors import DamagedError, UsageError
from safelaunch.locations import BucketPath, location
from safelaunch.storage import Storage, names_in

from .checkpoints import Checkpoint, Checkpoints
from .opening import check_readable, storage_for

_LISTED = 40  # steps in a message


def at_step(checkpoints: Checkpoints, step: int) -> Folder:
    """The newest published checkpoint of this step, and an abandoned one only if there is no other."""
    folders, past = list_folders(checkpoints.directory, checkpoints.storage), checkpoints.history.read()
    if found := [folder for folder in folders if folder.step == step and is_published(checkpoints, folder)]:
        return min(found, key=lambda folder: past.passed_over_by(folder) is not None)
    run = checkpoints.directory.parent
    raise UsageError(f"{run} has no checkpoint of step {step}; {steps_there(checkpoints, step)}")


def named(checkpoints: Checkpoints, wanted: int | str) -> Path:
    """The folder that --resume-from means: by a step of this run, by its path, or as the newest of a run."""
    if isinstance(wanted, int):
        return at_step(checkpoints, wanted).path
    path = location(wanted)
    storage = storage_of(checkpoints, path)
    check_readable(path, storage)
    names = names_in(storage, path)
    if MANIFEST in names:
        return path
    if "checkpoints/" in names:
        if (newest := head(_of_run(checkpoints, path))) is None:
            raise UsageError(f"--resume-from: the run {path} has no checkpoint")
        return newest.path
    exists = names or (not isinstance(path, BucketPath) and os.path.lexists(path))
    what = "is not a whole checkpoint of safelaunch's" if exists else "does not exist"
    raise UsageError(f"--resume-from: {path} {what}; {steps_beside(checkpoints, path)}")


def _of_run(checkpoints: Checkpoints, run: Path) -> Checkpoints:
    return Checkpoints(run / checkpoints.directory.name, lambda text: None, storage_of(checkpoints, run))


def storage_of(checkpoints: Checkpoints, path: Path) -> Storage:
    """The run's own if `path` is on the same one: both are folders, or both are in one bucket."""
    ours, theirs = (found.parts[:2] if isinstance(found, BucketPath) else () for found in (checkpoints.directory, path))
    return checkpoints.storage if ours == theirs else storage_for(path)


def is_own(checkpoints: Checkpoints, folder: Path) -> bool:
    return Folder.at(folder) is not None and folder.parent.resolve() == checkpoints.directory.resolve()


def head(checkpoints: Checkpoints) -> Folder | None:
    """The newest published checkpoint that is not abandoned. It may be damaged."""
    folders, past = list_folders(checkpoints.directory, checkpoints.storage), checkpoints.history.read()
    return next((f for f in folders if past.passed_over_by(f) is None and is_published(checkpoints, f)), None)


def line_to(checkpoints: Checkpoints, newest: Checkpoint, call: int, allowed: int) -> list[Checkpoint]:
    """This call's checkpoints on the way to `newest`, from that one back to a few at step `allowed` or before."""
    line, found, old = checkpoints.history.read().line_to(newest.path.name), [], 0
    for folder in list_folders(checkpoints.directory, checkpoints.storage):
        if folder in line and is_published(checkpoints, folder):
            try:
                manifest = read_manifest(folder.path, checkpoints.storage)
            except DamagedError:
                continue
            if manifest.call < call or (old := old + (manifest.step <= allowed)) > _LISTED:
                break
            found.append(Checkpoint(folder.path, manifest))
    return found


def is_published(checkpoints: Checkpoints, folder: Folder) -> bool:
    try:
        return not folder.unpublished(checkpoints.storage)
    except FileNotFoundError:  # pruned since it was listed
        return False


def is_pruned(folder: Path, storage: Storage) -> bool:
    """Whether a checkpoint that was published is no longer. Where no lock keeps a reader safe, that looks like damage.

    Pruning first takes the manifest back, so this is true as soon as any file is gone.
    """
    names = names_in(storage, folder)
    return MANIFEST not in names and (UNPUBLISHED in names or not names)


def pruned_text(folder: Path) -> str:
    return (
        f"{folder} was pruned while it was being read; to keep a checkpoint of a live run, first pin it with "
        f"`safelaunch checkpoints {shlex.quote(str(folder.parent.parent))} --pin STEP`"
    )


def steps_there(checkpoints: Checkpoints, near: int = 0) -> str:
    """The run's checkpoints, for a message. Of very many, those nearest to a step."""
    folders, past = list_folders(checkpoints.directory, checkpoints.storage), checkpoints.history.read()
    nearest = sorted(folders, key=lambda folder: abs(folder.step - near))[:_LISTED]
    published = checkpoints.storage.each(lambda folder: is_published(checkpoints, folder), nearest)
    shown = list(itertools.compress(nearest, published))
    live = {folder.step for folder in shown if past.passed_over_by(folder) is None}
    abandoned = {folder.step for folder in shown} - live
    parts = [_steps("it has", sorted(live))] if live else ["it has none" + " but abandoned ones" * bool(abandoned)]
    parts += [_steps("abandoned are", sorted(abandoned))] if abandoned else []
    if len(folders) > len(nearest):
        parts.append(f"`safelaunch checkpoints` lists {len(folders) - len(nearest)} more")
    return "; ".join(parts)


def steps_beside(checkpoints: Checkpoints, folder: Path) -> str:
    """As `steps_there`, for the run that `folder` would be in, or else for this one."""
    if folder.parent.name == checkpoints.directory.name:
        checkpoints = _of_run(checkpoints, folder.parent.parent)
    near = found.step if (found := Folder.at(folder)) is not None else 0
    return f"as for {checkpoints.directory.parent}, {steps_there(checkpoints, near)}"


def _steps(lead: str, steps: Sequence[int]) -> str:
    return f"{lead} step{'s' * (len(steps) > 1)} {', '.join(map(str, steps))}"
