"""Only bytes that were read and are wrong are damage. An error is retried, and then ends the node with status 75."""

import errno
import itertools
import os
import shutil

import pytest
import torch
from support.in_process_job import InProcessJob
from support.launching import FIXTURES
from torch import nn

from safelaunch import checkpoint as ckpt
from safelaunch.errors import REPLACE_NODE, StorageError
from safelaunch.folder_storage import FILE_SYSTEM, FolderStorage
from safelaunch.launcher import cli
from safelaunch.launcher.storage.checkpoints import Checkpoints
from safelaunch.launcher.storage.history import Beginning, History
from safelaunch.reader import Reader


class Outage:
    """From the `first` system call that reads under `directory`, `length` of them fail."""

    def __init__(self, patch, directory):
        self.directory, self.first, self.length, self.calls = str(directory), 0, 0, 0
        self.pauses = []
        patch.setattr(FolderStorage, "_pause", lambda _, seconds: self.pauses.append(seconds))
        for name in ("open", "preadv", "scandir", "fstat"):
            patch.setattr(os, name, self._failing(getattr(os, name)))

    def plant(self, first, length):
        self.first, self.length, self.calls = first, length, 0
        self.pauses.clear()

    def _failing(self, original):
        def call(target, *args, **kwargs):
            path = os.readlink(f"/proc/self/fd/{target}") if isinstance(target, int) else os.fspath(target)
            if path.startswith(self.directory):
                self.calls += 1
                if 0 < self.calls - self.first <= self.length:
                    number = (errno.ESTALE, errno.EIO)[self.calls % 2]
                    raise OSError(number, os.strerror(number))
            return original(target, *args, **kwargs)

        return call


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    """Steps 1 and 2, of which the second has the weights 0, 1, 2 and so on."""
    job, model = InProcessJob(directory := tmp_path_factory.mktemp("run")), nn.Linear(400, 400, bias=False)
    guard, folders = job.protect(model=model), []
    for step in (1, 2):
        with torch.no_grad():
            model.weight.copy_(torch.arange(160_000).view(400, 400) * (step - 1))
        guard.commit()
        folders.append(job.save(step))
    history = History(directory)
    history.claim(0)
    history.record(0, Beginning("launch", None))
    return directory, folders[1]


def launch(directory, warnings):
    newest = Checkpoints(directory / "checkpoints", warnings.append).newest()
    with Reader(newest.path, 0) as reader:
        assert reader.record(0).step == newest.manifest.step
        return newest.manifest.step, reader.read("model.weight").flatten().tolist()


def test_an_outage_at_each_read_is_waited_out_or_ends_the_node_and_is_never_damage(saved, monkeypatch):
    outage, warnings = Outage(monkeypatch, saved[0]), []
    whole, calls = launch(saved[0], warnings), outage.calls
    assert whole == (2, list(range(160_000))) and calls > 40
    for first in range(calls):
        outage.plant(first, 3)
        assert launch(saved[0], warnings) == whole and len(outage.pauses) == 3
        outage.plant(first, float("inf"))
        with pytest.raises(StorageError, match=f"the storage keeps failing to read {saved[0]}") as caught:
            launch(saved[0], warnings)
        assert caught.value.status == REPLACE_NODE and 20 <= sum(outage.pauses) < 25
    assert not warnings


@pytest.mark.parametrize("command", [["checkpoints"], ["checkpoints", "--verify"], ["export"], ["report"]])
def test_a_subcommand_calls_nothing_damaged_for_an_error(saved, monkeypatch, capsys, tmp_path, command):
    outage = Outage(monkeypatch, saved[0])

    def run(first, length):
        outage.plant(first, length)
        out = [str(tmp_path / f"{first}-{length}.pt")] * (command == ["export"])
        return cli.run([command[0], str(saved[0]), *out, *command[1:]]), capsys.readouterr()

    status, undisturbed = run(0, 0)
    assert status == 0 and outage.calls
    for first in range(0, outage.calls, 3):
        status, output = run(first, 2)
        assert (status, output.out) == (0, undisturbed.out) and "skipping" not in output.err
        status, output = run(first, float("inf"))
        assert status == REPLACE_NODE and "keeps failing" in output.err and "damaged" not in output.out


def test_a_name_that_a_cache_says_is_missing_is_looked_for_again(saved, monkeypatch):
    directory, newest = saved
    original, stale, warnings = os.open, {}, []

    def cached_open(path, *args, **kwargs):
        if stale["lookups"] and str(path).startswith(str(stale["path"])):
            stale["lookups"] -= 1
            raise FileNotFoundError(errno.ENOENT, os.strerror(errno.ENOENT), str(path))
        return original(path, *args, **kwargs)

    monkeypatch.setattr(FolderStorage, "_pause", lambda *_: None)
    monkeypatch.setattr(os, "open", cached_open)
    for path in (newest.parent, newest, *newest.iterdir(), directory / "attempts"):
        stale.update(path=path, lookups=7)
        assert launch(directory, warnings)[0] == 2 and not warnings and not stale["lookups"]
        stale.update(lookups=float("inf"))
        with pytest.raises(StorageError, match="its folder lists it"):
            launch(directory, warnings)


def test_a_link_to_nothing_is_a_missing_file(saved, tmp_path):
    shutil.copytree(saved[0], tmp_path, dirs_exist_ok=True)
    (path := tmp_path / "checkpoints" / saved[1].name / ckpt.INDEX).unlink()
    path.symlink_to(tmp_path / "nowhere")
    warnings = []
    assert launch(tmp_path, warnings)[0] == 1
    assert warnings == [f"skipping the checkpoint {saved[1].name}: index.json is missing"]


def test_a_released_run_opens_through_an_outage(monkeypatch, tmp_path):
    runs = sorted({path.parents[2] for path in FIXTURES.rglob("checkpoints/*/manifest.json")})
    assert runs
    outage = Outage(monkeypatch, tmp_path)
    for number, fixture in enumerate(runs):
        outage.plant(0, 0)
        directory = shutil.copytree(fixture, tmp_path / str(number)) / "checkpoints"
        newest = Checkpoints(directory, pytest.fail).newest()
        for first in itertools.islice(range(outage.calls), 0, 40, 5):
            outage.plant(first, 2)
            assert Checkpoints(directory, pytest.fail).newest() == newest


def test_only_links_are_the_same_file(tmp_path):
    (first := tmp_path / "first").write_bytes(b"same")
    FILE_SYSTEM.link(first, tmp_path / "link")
    shutil.copy(first, tmp_path / "copy")
    assert [FILE_SYSTEM.is_same(first, tmp_path / name) for name in ("link", "copy", "none")] == [True, False, False]
