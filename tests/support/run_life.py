"""The life of a run on either kind of storage, what it has promised so far, and whether a new launch finds that."""

import dataclasses
import functools
import io
from pathlib import Path

import pytest
import torch
from torch import nn

from safelaunch import checkpoint as ckpt
from safelaunch import export
from safelaunch.errors import DamagedError, FatalError
from safelaunch.handlers.integrations.transformers.whole_checkpoints import OutputFolder
from safelaunch.launcher.protocol.turns import Turn
from safelaunch.launcher.storage.checkpoints import Checkpoints
from safelaunch.launcher.storage.fork import fork
from safelaunch.launcher.storage.history import Beginning
from safelaunch.launcher.storage.pins import Pins
from safelaunch.launcher.storage.rundir import RunDirectory
from safelaunch.locations import BucketPath
from safelaunch.storage import names_in

from .holding_job import rescue, write_behind
from .in_process_job import InProcessJob

ANY_FORK = "a fork whose name is not known yet"


@dataclasses.dataclass(frozen=True)
class Reported:
    """What the user has been told, and has not been overruled since by the rules of retention."""

    run_dir: Path
    saved: frozenset = frozenset()
    resumes: frozenset = frozenset([None])  # the next launch must begin from one of these
    pinned: frozenset = frozenset()
    unpinned: frozenset = frozenset()
    exported: frozenset = frozenset()


class Life:
    """A run on one node, driven through the real storage code. It tells the recorder what each call has promised."""

    def __init__(self, recorder, path):
        self.recorder, self.reported, self.attempt, self.sequence = recorder, Reported(path), 0, 0
        self.job = InProcessJob(path)
        self.model = nn.Linear(3, 2)
        self.guard = self.job.protect(model=self.model, frozen=nn.Linear(256, 256).requires_grad_(False))
        self.report()
        self.run = RunDirectory(path, pytest.fail)
        self.checkpoints = self.run.checkpoints
        self.pins = Pins(path, self.checkpoints.storage)

    def report(self, **changes):
        self.reported = dataclasses.replace(self.reported, **{key: frozenset(new) for key, new in changes.items()})
        self.recorder.promise(self.reported)

    def write(self, **fields):
        nn.init.constant_(self.model.weight, self.guard.step + 1)
        self.guard.commit()
        self.sequence += 1
        self.checkpoints.begin(folder := self.checkpoints.new_folder(self.guard.step, self.attempt, self.sequence))
        contents = self.job.write(self.job.plan(), folder)
        manifest = dataclasses.replace(contents.manifest, attempt=self.attempt, **fields)
        return folder, contents._replace(manifest=manifest)

    def save(self, **fields):
        folder, contents = self.write(**fields)
        self.report(resumes={*self.reported.resumes, folder.name})
        published, self.job.latest = self.checkpoints.publish(folder, contents), folder.name
        self.report(saved={*self.reported.saved, folder.name}, resumes={folder.name})
        return published

    def save_behind(self):
        """A rescue into memory, and its copy to the storage. It must be of attempt 0."""
        nn.init.constant_(self.model.weight, self.guard.step + 1)
        self.guard.commit()
        self.sequence += 1
        held = rescue(self.job, self.sequence)
        self.report(resumes={*self.reported.resumes, held.path.name})
        write_behind(self.job, held, self.checkpoints.storage)
        self.report(saved={*self.reported.saved, held.path.name}, resumes={held.path.name})
        return held

    def prune(self, newest, *doomed):
        self.report(saved=self.reported.saved - {found.path.name for found in doomed})
        self.checkpoints.prune(newest, keep=1)
        assert {folder.name for folder in folders_in(self.checkpoints)} == self.reported.saved

    def pin(self, found):
        self.pins.pin(ckpt.Folder.at(found.path))
        self.report(pinned={*self.reported.pinned, found.path.name})

    def unpin(self, found):
        self.report(pinned=self.reported.pinned - {found.path.name})
        self.pins.unpin(ckpt.Folder.at(found.path))
        self.report(unpinned={*self.reported.unpinned, found.path.name})

    def claim(self):
        self.attempt += 1
        assert self.checkpoints.history.claim(self.attempt)

    def go_back(self, target, **fields):
        name = target.path.name
        turn = Turn("flag", self.attempt, name, target.manifest.step, self.guard.step, 0, **fields)
        self.report(resumes={*self.reported.resumes, name})
        self.checkpoints.history.record(self.attempt, Beginning("launch", name, turn=turn))
        self.report(resumes={name})

    def fork(self, source):
        """Until its turn is recorded, the copy may count or not."""
        self.claim()
        self.report(resumes={*self.reported.resumes, ANY_FORK})
        copy = fork(self.checkpoints, source, self.attempt, lambda: True)
        self.report(saved={*self.reported.saved, *copy.lineage})
        self.go_back(copy, forked=True)

    def train(self):
        """All that a run does to its checkpoints. Returns the last."""
        first = self.save()
        self.prune(second := self.save(), first)
        self.pin(second)
        self.checkpoints.discard(self.write()[0])  # a save that has failed
        self.prune(milestone := self.save(milestone=True))
        still = [milestone.path / name for name in milestone.manifest.files if name.startswith("still-")]
        assert any(isinstance(path, BucketPath) or path.stat().st_nlink > 1 for path in still)
        self.save_behind()
        self.claim()
        self.go_back(second)
        self.unpin(second)
        self.prune(last := self.save(), second)
        self.unpin(milestone)
        return last

    def export(self, path):
        export.save_file({"weight": self.model.weight}, path)
        self.report(exported={*self.reported.exported, path})

    def export_folder(self, path, source):
        with export.whole_folder(path) as folder:
            (folder / source.name).write_bytes(source.read_bytes())
        self.report(exported={*self.reported.exported, path / source.name})

    def save_as_trainer(self, path, source):
        output = OutputFolder(path.parent, "run")
        output.draft(path.name).mkdir()
        (output.draft(path.name) / source.name).write_bytes(source.read_bytes())
        output.publish(path.name)
        self.report(exported={*self.reported.exported, path / source.name})


def folders_in(checkpoints):
    """Without those that a bucket's server lists though they have become empty."""
    storage, is_bucket = checkpoints.storage, isinstance(checkpoints.directory, BucketPath)
    folders = ckpt.list_folders(checkpoints.directory, storage)
    return [folder for folder in folders if not is_bucket or names_in(storage, folder.path)]


def next_launch_flaw(storage, reported):
    whole = set()
    checkpoints = Checkpoints(reported.run_dir / "checkpoints", lambda text: None, storage)
    try:
        for folder in folders_in(checkpoints):
            if not folder.unpublished(storage):
                ckpt.verify(folder.path, storage)
                whole.add(folder.name)
        newest = checkpoints.newest()
    except (DamagedError, FatalError) as error:
        return f"a checkpoint is damaged: {error}"
    if lost := reported.saved - whole:
        return f"{set(lost)} were reported as saved, and are lost"
    is_fork = ANY_FORK in reported.resumes and newest is not None and newest.manifest.forked_from
    if (name := newest and newest.path.name) not in reported.resumes and not is_fork:
        return f"the launch begins from {name}, and not from one of {set(reported.resumes)}"
    pins = Pins(reported.run_dir, storage).read()
    if reported.pinned - pins.pinned or reported.unpinned & pins.pinned or reported.unpinned & whole - pins.released:
        return "a pin or its release is lost"
    for path in reported.exported:
        if not storage.exists(path) or not _loads(storage.get(path)):
            return f"{path.name} was reported as written, and is not whole"
    return None


@functools.cache
def _loads(data):
    try:
        return "weight" in torch.load(io.BytesIO(data))
    except Exception:
        return False
