"""All that the leader does with checkpoints works on storage that has no files, folders, renames or locks."""

import dataclasses
import errno
import itertools

import pytest
from support.in_process_job import InProcessJob
from support.memory_storage import MemoryStorage
from torch import nn

from safelaunch import checkpoint as ckpt
from safelaunch.errors import FatalError
from safelaunch.folder_storage import FILE_SYSTEM
from safelaunch.launcher.storage.checkpoints import Checkpoints
from safelaunch.launcher.storage.history import Beginning


@pytest.fixture(scope="module")
def written(tmp_path_factory):
    """What two ranks have to publish, and their data files by name, as agents would hold them for upload."""
    job = InProcessJob(scratch := tmp_path_factory.mktemp("ranks"), world_size=2)
    for guard in [job.protect(model=nn.Sequential(nn.Linear(300, 300), nn.BatchNorm1d(3))) for _ in range(2)]:
        guard.commit()
    contents = job.write(job.plan(), scratch)
    assert contents.shares
    return contents, {path.name: path.read_bytes() for path in scratch.iterdir()}


class StoredRun:
    def __init__(self, directory, written, storage):
        self.directory, self.storage, self.warnings = directory / "checkpoints", storage, []
        self.contents, self.data_files = written

    def leader(self):
        return Checkpoints(self.directory, self.warnings.append, self.storage)

    def begin(self, leader, step, attempt=0):
        folder = leader.new_folder(step, attempt, leader.last_sequence(attempt) + 1)
        leader.begin(folder)
        for name, data in self.data_files.items():
            self.storage.put_if_absent(folder / name, [data])
        return folder

    def save(self, leader, step, attempt=0):
        manifest = dataclasses.replace(self.contents.manifest, step=step)
        return leader.publish(self.begin(leader, step, attempt), self.contents._replace(manifest=manifest))

    def steps(self):
        return [folder.step for folder in ckpt.list_folders(self.directory, self.storage)]


@pytest.fixture
def run(tmp_path, written):
    yield StoredRun(tmp_path, written, MemoryStorage())
    assert not list(tmp_path.iterdir())


def test_a_checkpoint_has_the_same_bytes_as_in_a_folder(run, written, tmp_path_factory):
    in_memory = run.save(run.leader(), 1).path
    on_disk = StoredRun(tmp_path_factory.mktemp("disk"), written, FILE_SYSTEM)
    files = {path.name: path.read_bytes() for path in on_disk.save(on_disk.leader(), 1).path.iterdir()}
    assert {name: run.storage.get(in_memory / name) for name in run.storage.list(in_memory)} == files


def test_the_newest_whole_checkpoint_is_chosen(run):
    leader = run.leader()
    assert leader.newest() is None
    first, second = run.save(leader, 1), run.save(leader, 2)
    unfinished = run.begin(leader, 3)
    assert (leader.newest(), leader.newest(first.path.name, verify=False)) == (second, first)

    run.storage.put(second.path / ckpt.INDEX, run.storage.get(second.path / ckpt.INDEX)[::-1])
    assert leader.newest() == first
    assert run.warnings == [
        f"skipping the checkpoint {unfinished.name}: its save never finished",
        f"skipping the checkpoint {second.path.name}: index.json does not match its checksum",
    ]
    run.storage.delete(first.path / ckpt.MANIFEST)
    with pytest.raises(FatalError, match="will not start such a run from scratch"):
        leader.newest()


def test_a_short_data_file_is_not_published_and_is_discarded(run):
    folder = run.begin(leader := run.leader(), 1)
    run.storage.put(folder / min(run.data_files), b"short")
    with pytest.raises(OSError, match="has 5 bytes here"):
        leader.publish(folder, run.contents)
    assert leader.newest() is None
    leader.discard(folder)
    assert run.steps() == []


def test_a_leader_that_is_cut_off_is_neither_loaded_nor_prunes(run):
    stale, live = run.leader(), run.leader()
    assert stale.history.claim(0)
    start = run.save(stale, 5)
    assert live.history.claim(1) and not stale.history.claim(1)
    live.history.record(1, Beginning("launch", start.path.name))
    stale.prune(run.save(stale, 9), keep=1)
    assert run.steps() == [9, 5] and live.newest() == start
    live.prune(run.save(live, 6, attempt=1), keep=2)
    assert run.steps() == [6, 5]


def test_pruning_leaves_others_objects(run):
    leader = run.leader()
    annotated, *_, newest = [run.save(leader, step) for step in (1, 2, 3, 4)]
    run.storage.put(annotated.path / "notes.txt", b"mine")
    run.storage.put(stray := newest.path / "__7_7.distcp", b"from a writer that stalled")
    leader.prune(newest, keep=2)
    assert run.steps() == [4, 3, 1] and not run.storage.exists(stray)
    assert sorted(run.storage.list(annotated.path)) == ["manifest.json.partial", "notes.txt"]


class FailingStorage(MemoryStorage):
    """Takes `writes_left` more writes, and then none."""

    writes_left = float("inf")

    def _count(self):
        self.writes_left -= 1
        if self.writes_left < 0:
            raise OSError(errno.EIO, "planted")

    def put(self, *args):
        self._count()
        super().put(*args)

    def put_if_absent(self, *args):
        self._count()
        super().put_if_absent(*args)

    def delete(self, *args):
        self._count()
        super().delete(*args)


def test_a_leader_that_stops_at_each_write_leaves_a_whole_checkpoint_and_no_damaged_one(tmp_path, written):
    found = []
    for doomed in itertools.count():
        run = StoredRun(tmp_path, written, FailingStorage())
        run.save(leader := run.leader(), 1)
        run.storage.writes_left = doomed
        try:
            leader.prune(run.save(leader, 2), keep=1)
            break
        except OSError as error:
            assert error.strerror == "planted"
        found.append(ckpt.Folder.at(run.leader().newest().path).step)
        for folder in ckpt.list_folders(run.directory, run.storage):
            assert folder.unpublished(run.storage) or ckpt.verify(folder.path, run.storage)
    assert len(found) > 12 and found == sorted(found) and (found[0], found[-1]) == (1, 2)
