"""A group that is cut off still reaches the storage, while another has begun a later attempt."""

import pytest

from safelaunch import checkpoint as ckpt
from safelaunch.launcher.history import Beginning
from safelaunch.launcher.store import Checkpoint, Store


def commit(store, step):
    folder = ckpt.Folder.new(store.directory, step, 0, step).path
    folder.mkdir(parents=True)
    manifest = ckpt.Manifest(step, step, 0, 1, "periodic", True, (), 0, 0, (), "", {})
    (folder / ckpt.MANIFEST).write_text(ckpt.manifest_text(manifest))
    return Checkpoint(folder, manifest)


@pytest.fixture
def split(tmp_path):
    stale, live = (Store(tmp_path / "checkpoints", lambda text: None) for _ in range(2))
    assert stale.history.claim(0)
    start = commit(stale, 5)
    assert live.history.claim(1) and not stale.history.claim(1)
    live.history.record(1, Beginning("launch", start.path.name))
    return stale, live, start


def test_its_later_commit_is_never_loaded(split):
    stale, live, start = split
    commit(stale, 9)
    assert live.newest() == start


def test_it_prunes_nothing(split):
    stale, _, start = split
    stale.prune(commit(stale, 9), keep=1)
    assert (start.path / ckpt.MANIFEST).exists()
