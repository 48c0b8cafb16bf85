"""The checkpoints of a run directory survive any fault at any file operation."""

import itertools
import json
import os
import shutil

import faulty_disk
import pytest
import torch
from support.in_process_job import InProcessJob
from support.launching import write_script
from torch import nn

from safelaunch import checkpoint
from safelaunch.errors import FatalError, UsageError
from safelaunch.folder_storage import FILE_SYSTEM
from safelaunch.launcher import cli
from safelaunch.launcher.node import cgroup
from safelaunch.launcher.saving.schedule import Interval, Schedule
from safelaunch.launcher.storage.checkpoints import Checkpoint, Checkpoints


class Run:
    """Two replicas whose every weight equals the step, so that a checkpoint mixed from two steps shows."""

    def __init__(self, directory):
        self.directory, self.job = directory, InProcessJob(directory, world_size=2)
        self.models = [nn.Sequential(nn.Linear(300, 300), nn.Linear(300, 300)) for _ in range(2)]
        self.guards = [self.job.protect(model=model) for model in self.models]
        self.warnings = []

    def step(self):
        for model, guard in zip(self.models, self.guards, strict=True):
            for parameter in model.parameters():
                nn.init.constant_(parameter, guard.step + 1)
            guard.commit()

    def save(self, keep):
        folder = self.job.save(self.guards[0].step)
        self.checkpoints().prune(Checkpoint(folder, checkpoint.read_manifest(folder)), keep)
        return folder

    def checkpoints(self):
        return Checkpoints(self.directory / "checkpoints", self.warnings.append)

    def next_launch(self):
        newest, model = self.checkpoints().newest(), nn.Sequential(nn.Linear(300, 300), nn.Linear(300, 300))
        step = InProcessJob(self.directory, newest.path, 2).protect(model=model).step
        assert all(parameter.eq(step).all() for parameter in model.parameters())
        return step


@pytest.mark.filterwarnings("ignore:This process .* is multi-threaded")
@pytest.mark.parametrize("kind", ["kill", "full", "io"])
def test_a_fault_at_each_operation_of_the_writers_the_publishing_and_the_pruning(tmp_path, kind):
    run = Run(tmp_path / "run")
    run.step()
    run.save(keep=1)
    run.step()
    shutil.copytree(run.directory, tmp_path / "before")
    found = []
    for doomed in itertools.count():
        if (child := os.fork()) == 0:
            try:
                torch.set_num_threads(1)
                counter = itertools.count()
                faulty_disk.on_operation(lambda *_: next(counter) == doomed and faulty_disk.strike(kind))  # noqa: B023
                run.save(keep=1)
                os._exit(next(counter) > doomed)
            finally:
                os._exit(1)
        struck = os.waitpid(child, 0)[1] != 0
        found.append(run.next_launch())
        assert all("never finished" in warning for warning in run.warnings)
        shutil.rmtree(run.directory)
        shutil.copytree(tmp_path / "before", run.directory)
        if not struck:
            break
    assert len(found) > 30 and found == sorted(found) and (found[0], found[-1]) == (1, 2)


def flip(path):
    data = bytearray(path.read_bytes())
    data[len(data) // 2] ^= 1
    path.write_bytes(data)


@pytest.mark.parametrize("damage", [flip, lambda path: os.truncate(path, path.stat().st_size - 9), os.unlink])
def test_damage_to_any_file_is_named_and_the_checkpoint_before_is_used(tmp_path, damage):
    run = Run(tmp_path)
    folders = [(run.step(), run.save(keep=3))[1] for _ in range(2)]
    for path in sorted(folders[1].iterdir()):
        whole = path.read_bytes()
        damage(path)
        assert run.next_launch() == 1
        assert run.warnings.pop().startswith(f"skipping the checkpoint {folders[1].name}: {path.name} ")
        path.write_bytes(whole)
    assert run.next_launch() == 2

    for folder in folders:
        damage(folder / "small.distcp")
    with pytest.raises(FatalError, match="will not start such a run from scratch"):
        run.next_launch()


def test_a_newer_format_is_refused_by_name(tmp_path):
    run = Run(tmp_path)
    path = (run.step(), run.save(keep=1))[1] / "manifest.json"
    path.write_text(json.dumps({**json.loads(path.read_text()), "format_version": 2}))
    with pytest.raises(UsageError, match="has checkpoint format version 2"):
        run.next_launch()


def test_pruning_spares_what_is_being_read_and_what_is_not_ours(tmp_path):
    run = Run(tmp_path)
    read, annotated = [(run.step(), run.save(keep=3))[1] for _ in range(2)]
    (annotated / "notes.txt").write_text("mine")
    (tmp_path / "checkpoints/step-best").mkdir()
    with FILE_SYSTEM.reading(read):
        newest = (run.step(), run.save(keep=1))[1]
    assert checkpoint.verify(read).step == 1
    assert sorted(os.listdir(annotated)) == ["manifest.json.partial", "notes.txt"]
    last = (run.step(), run.save(keep=1))[1]
    assert set((tmp_path / "checkpoints").iterdir()) == {annotated, last, tmp_path / "checkpoints/step-best"}
    assert not newest.exists()


def test_the_listing(tmp_path, capsys):
    run = Run(tmp_path)
    older, newer = [(run.step(), run.save(keep=3))[1] for _ in range(2)]
    flip(older / "index.json")
    assert cli.run(["checkpoints", str(tmp_path)]) == 0
    assert [line.split()[-1] for line in capsys.readouterr().out.splitlines()] == ["state", "committed", "committed"]
    assert cli.run(["checkpoints", str(tmp_path), "--verify", "--json"]) == 1
    rows = json.loads(capsys.readouterr().out)["checkpoints"]
    assert [(row["name"], row["step"], row["state"]) for row in rows] == [
        (newer.name, 2, "verified"),
        (older.name, 1, "damaged"),
    ]
    assert rows[1]["problem"] == "index.json does not match its checksum"


def test_free_memory_is_the_least_under_any_limit(tmp_path):
    for name, text in {
        "proc/self/cgroup": "0::/pod/box",
        "proc/meminfo": "MemAvailable: 1000 kB",
        "sys/fs/cgroup/pod/box/memory.max": "max",
        "sys/fs/cgroup/pod/memory.max": "9000",
        "sys/fs/cgroup/pod/memory.current": "7000",
        "sys/fs/cgroup/pod/memory.stat": "anon 6000\nactive_file 300\ninactive_file 200",
    }.items():
        write_script(tmp_path, text, name)
    assert cgroup.free_memory(tmp_path) == 2500


def test_auto_spends_a_hundredth_of_the_time():
    schedule = Schedule(Interval(auto=True), Interval(seconds=600), now=0)
    schedule.note_snapshot(now=50, stall_seconds=0.3)
    assert (schedule.next_snapshot(), schedule.next_checkpoint()) == (80, 600)
