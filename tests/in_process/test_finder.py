"""The leader's search for a whole checkpoint, on one node with real threads: lineages, links and other runs."""

import dataclasses
import os
from collections import Counter
from types import SimpleNamespace

import pytest

from safelaunch import checkpoint as ckpt
from safelaunch.errors import DamagedError
from safelaunch.folder_storage import FolderStorage
from safelaunch.launcher.cluster.group import Group
from safelaunch.launcher.cluster.settings import Settings
from safelaunch.launcher.console import Console
from safelaunch.launcher.leader.context import LeaderContext, LeaderSettings
from safelaunch.launcher.loop import Loop
from safelaunch.launcher.metrics import Metrics
from safelaunch.launcher.node.local_node import LocalNode
from safelaunch.launcher.protocol.membership import Node
from safelaunch.launcher.saving.finder import CheckpointFinder
from safelaunch.launcher.storage.checkpoints import Checkpoints

BASE = b"frozen" * 1000
BLANK = ckpt.Manifest(0, 0, 0, 1, "periodic", True, (), 0, 0, (), "", {})


class CountingStorage(FolderStorage):
    def __init__(self):
        self.reads = []

    def blocks(self, path):
        self.reads.append(path.name)
        return super().blocks(path)


@pytest.fixture
def leader(tmp_path):
    loop, me, said, storage = Loop(None), Node("id", "host"), [], CountingStorage()
    access = SimpleNamespace(
        run=SimpleNamespace(checkpoints=Checkpoints(tmp_path / "checkpoints", said.append, storage))
    )
    node = LocalNode(loop, me, None, access, Console(said.append), Metrics())
    finder = CheckpointFinder(LeaderContext(LeaderSettings(), Group(loop, Settings(), me, node), node))
    return SimpleNamespace(finder=finder, said=said, reads=storage.reads)


def save(run, step, base=None, earlier=()):
    """A checkpoint of two files, of which `base` may be a link to another's."""
    (folder := ckpt.Folder.new(run / "checkpoints", step, 0, step).path).mkdir(parents=True)
    contents = {"base": BASE, f"own-{step}": b"%d" % step * 100}
    for name, data in contents.items():
        os.link(base / name, folder / name) if base and name == "base" else (folder / name).write_bytes(data)
    files = {name: ckpt.FileEntry(len(data), ckpt.checksum([data])) for name, data in contents.items()}
    manifest = dataclasses.replace(BLANK, step=step, files=files, earlier=tuple(path.name for path in earlier))
    (folder / ckpt.MANIFEST).write_text(ckpt.manifest_text(manifest))
    return folder


def spoil(path):
    path.write_bytes(b"x" * path.stat().st_size)


def test_a_whole_file_that_checkpoints_share_is_read_once(tmp_path, leader):
    first = save(tmp_path, 1)
    for step in (2, 3):
        (save(tmp_path, step, base=first) / f"own-{step}").unlink()
    assert leader.finder.newest().path == first and leader.reads.count("base") == 1 and len(leader.said) == 2


def test_a_damaged_file_is_read_once_and_condemns_its_links_but_not_its_copies(tmp_path, leader):
    copy, linked = save(tmp_path, 1), save(tmp_path, 2)
    for step in range(3, 9):
        save(tmp_path, step, base=linked)
    spoil(linked / "base")
    assert leader.finder.newest().path == copy and leader.reads.count("base") == 2
    assert Counter(line.partition(": ")[2] for line in leader.said) == {"base does not match its checksum": 7}


def test_a_whole_file_vouches_for_no_copy_of_it(tmp_path, leader):
    oldest, copy, newest = (save(tmp_path, step) for step in (1, 2, 3))
    spoil(copy / "base")
    spoil(newest / "own-3")
    assert leader.finder.newest().path == oldest


def test_what_a_checkpoint_builds_on_is_verified_with_it_in_any_run(tmp_path, leader):
    earlier = save(other := tmp_path / "another run", 1)
    folder = save(other, 2, base=earlier, earlier=[earlier]).rename(other / "checkpoints/best")
    assert leader.finder.verify(folder).path == folder and sorted(leader.reads) == ["base", "own-1", "own-2"]
    spoil(earlier / "own-1")
    with pytest.raises(DamagedError, match=f"it builds on {earlier.name}, whose own-1 does not match"):
        leader.finder.verify(folder)
    (earlier / ckpt.MANIFEST).unlink()
    with pytest.raises(DamagedError, match=f"it builds on {earlier.name}, whose manifest.json is missing"):
        leader.finder.verify(folder)
