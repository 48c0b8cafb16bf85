"""What has not changed is linked and not copied, and only on proof."""

import copy
import ctypes
import dataclasses
import errno
import os
import shutil
import time

import pytest
import torch
import torch.distributed.checkpoint as dcp
from support.in_process_job import InProcessJob
from torch import nn

from safelaunch import checkpoint as ckpt
from safelaunch import messages as m
from safelaunch import still_files
from safelaunch.handlers.state.devices import Devices
from safelaunch.handlers.state.large import LargeState
from safelaunch.launcher.node.buffers import SnapshotBuffers
from safelaunch.launcher.protocol.orders import Flush, Portion
from safelaunch.reader import Reader
from safelaunch.tensorfile import aligned

pytestmark = pytest.mark.filterwarnings("ignore:torch.distributed is")

LAYER = 4 * 256 * 256

SLY = {
    "data": lambda weight: weight.data[7].add_(1),
    "numpy": lambda weight: weight.detach().numpy().__setitem__((200, 3), 9.0),
    "foreign kernel": lambda weight: ctypes.memset(weight.data_ptr() + LAYER - 4, 1, 1),
}


class Run:
    """Four frozen layers and a head, on ranks that are alike."""

    def __init__(self, directory, checkpoint=None, ranks=1):
        torch.manual_seed(0)
        model = nn.Sequential(*(nn.Linear(256, 256).requires_grad_(False) for _ in range(4)), nn.Linear(256, 1))
        self.models = [copy.deepcopy(model) for _ in range(ranks)]
        self.model, self.job = self.models[0], InProcessJob(directory, checkpoint, ranks)
        self.optimizers = [torch.optim.SGD(model.parameters(), lr=0.001) for model in self.models]
        self.guards = [self.job.protect(model=model) for model in self.models]
        self.states = {}

    def step(self, edit=lambda: None):
        edit()
        for model, optimizer, guard in zip(self.models, self.optimizers, self.guards, strict=True):
            model(torch.ones(256)).sum().backward()
            optimizer.step()
            optimizer.zero_grad()
            guard.commit()

    def save(self, edit=lambda: None):
        self.step(edit)
        folder = self.job.save(self.guards[0].step)
        self.states[folder] = copy.deepcopy(self.model.state_dict())
        self.check(folder)
        return folder

    def check(self, folder):
        ckpt.verify(folder)
        state = {key: torch.empty_like(tensor) for key, tensor in self.states[folder].items()}
        dcp.load({"model": state}, checkpoint_id=folder)
        with Reader(folder, 0) as reader:
            for found in (state, {key: reader.read(f"model.{key}") for key in state}):
                torch.testing.assert_close(found, self.states[folder], rtol=0, atol=0)


def still(folder):
    return {path.name for path in folder.glob("still-*")}


def layers_written(folder):
    """Just after the save."""
    return sum(path.stat().st_size for path in folder.iterdir() if path.stat().st_nlink == 1) // LAYER


def age(folder, hours=1):
    for name in still(folder):
        os.utime(folder / name, (then := time.time() - hours * still_files.SECOND_COPY_SECONDS - 1, then))


@pytest.fixture
def run(tmp_path):
    return Run(tmp_path)


@pytest.mark.parametrize("how", SLY)
def test_a_write_that_no_counter_or_sample_shows_is_saved(run, how):
    run.save(), run.save()
    marks = run.guards[0]._state.large.marks()
    assert layers_written(run.save(lambda: SLY[how](run.model[1].weight))) == 1
    assert run.guards[0]._state.large.marks()["model.1.weight"] == marks["model.1.weight"]
    assert [layers_written(run.save()) for _ in range(2)] == [0, 0]


def test_a_wrong_place_in_an_earlier_catalog_is_not_handed_on(run):
    run.save()
    with Reader(folder := run.save(), 0) as reader:
        (chunk,) = reader.catalog.chunks("model.1.weight", (0, 0), (256, 256))
    text, place = (folder / ckpt.CATALOG).read_text(), f"{chunk.start},{chunk.data},"
    assert still_files.STILL_FILE.fullmatch(chunk.file) and text.count(place) == 1
    (folder / ckpt.CATALOG).write_text(text.replace(place, f"{chunk.start},{chunk.data ^ 1},"))
    assert layers_written(run.save()) == 1


def test_digests_that_come_late_are_not_taken_for_those_of_the_next_commit(run):
    run.save(), run.save()
    guard = run.guards[0]

    def overtaken():
        del guard.why_dirty
        run.step(lambda: SLY["data"](run.model[1].weight))

    guard.why_dirty = overtaken
    guard.write(m.Digest("", "digests", guard.step, ("model.1.weight",)))
    run.states[folder := run.job.save(9)] = run.model.state_dict()
    run.check(folder)


def test_a_nan_that_slips_into_a_frozen_layer_is_not_saved(run):
    run.save(), run.save()
    run.model[1].weight.data[7, 7] = torch.nan
    run.guards[0].commit()
    with pytest.raises(AssertionError, match=r"model\.1\.weight is not finite"):
        run.job.save(9)


def test_layers_thaw_and_freeze_again_and_a_file_that_is_mostly_unused_is_let_go(run):
    first = run.save()
    assert layers_written(run.save(lambda: run.model[3].requires_grad_())) == 1
    mostly_unused = run.save(lambda: run.model[1:].requires_grad_())
    assert still(mostly_unused) == still(first)
    assert not still(run.save()) & still(first)
    run.save(lambda: run.model[:4].requires_grad_(False))
    assert [layers_written(run.save()) for _ in range(4)][-1] == 0


def test_each_folder_stands_alone(run):
    folders = [run.save() for _ in range(3)]
    shutil.rmtree(folders[0]), shutil.rmtree(folders[2])
    run.check(folders[1])
    assert layers_written(run.save()) == 4  # what it would have built on is gone


@pytest.mark.parametrize("ranks", [1, 3])
def test_a_restart_links_what_other_ranks_wrote(tmp_path, ranks):
    first = Run(tmp_path, ranks=2).save()
    assert len(still(first)) == 2 and layers_written(Run(tmp_path, first, ranks).save()) == 0


@pytest.mark.parametrize("number", [errno.EPERM, errno.EMLINK, errno.ENOENT])
def test_without_links_the_save_is_written_in_full(run, monkeypatch, number):
    def refuse(*_):
        raise OSError(number, os.strerror(number))

    run.save()
    monkeypatch.setattr(os, "link", refuse)
    assert layers_written(run.save()) == 4


@pytest.mark.parametrize("name", ["still-*", ckpt.CATALOG, ckpt.MANIFEST])
@pytest.mark.parametrize("spoil", [os.unlink, lambda path: os.truncate(path, 99)], ids=["gone", "short"])
def test_a_source_that_is_spoilt_costs_only_time(run, name, spoil):
    spoil(next(run.save().glob(name)))
    assert layers_written(run.save()) == 4


def test_after_an_hour_there_are_two_copies_and_no_two_checkpoints_in_a_row_share_one(run):
    age(first := run.save())
    second = run.save()
    assert layers_written(second) == 4
    age(second)
    later = [run.save() for _ in range(4)]
    assert list(map(still, later)) == [still(first), still(second)] * 2

    still_files.retire(later[2])
    renewed = run.save()
    assert not still(renewed) & (still(first) | still(second))
    assert list(map(still, (run.save(), run.save()))) == [still(second), still(renewed)]


def test_a_rescue_writes_the_second_copy_only_when_it_is_long_overdue(run):
    age(run.save())
    run.job.reason = "failure"
    rescue = run.save()
    assert layers_written(rescue) == 0
    age(rescue, hours=2)
    assert layers_written(run.save()) == 4


def test_a_rescue_digests_a_piece_once_for_both_proofs(tmp_path, monkeypatch):
    run = Run(tmp_path, ranks=2)
    run.save(), run.save(), run.step()
    read, memories, digest = [], Devices.memories, Devices.digest
    monkeypatch.setattr(Devices, "memories", lambda self, t: read.append(t) or memories(self, t))
    monkeypatch.setattr(Devices, "digest", lambda self, t, **how: read.append(t) or digest(self, t, **how))
    run.job.save(9)
    assert sum(tensor is model[3].weight for tensor in read for model in run.models) == 2


class Snapshots:
    """A node's buffers, for the one rank of a run."""

    def __init__(self, run):
        self.run, self.rank, self.buffers, self.taken = run, run.job.ranks[0], SnapshotBuffers(), {}
        self.pieces = run.guards[0]._state.large.pieces

    def take(self, side, edit=lambda: None):
        step, keys = self.run.guards[0].step + 1, tuple(piece.key for piece in self.pieces)
        order = m.Assign(step, 0, step, side, 0, sum(aligned(piece.nbytes) for piece in self.pieces), keys)
        own, common = self.buffers.provide(0, order, 1 << 16)
        order = dataclasses.replace(order, nbytes=own.nbytes)
        self.rank.copier.assign(order, os.dup(own.descriptor), os.dup(common.descriptor))
        self.run.step(edit)
        stored = next(said for said in reversed(self.rank.said) if isinstance(said, m.Copied)).stored
        self.taken[side] = Portion(0, self.pieces, stored), copy.deepcopy(self.run.model.state_dict())
        for kept in self.taken:
            self._check(kept)

    def _check(self, side):
        (folder := self.run.job.directory / "flushed").mkdir()
        portion, state = self.taken[side]
        (written,) = self.buffers.writing(Flush(str(folder), side, (portion,), m.Basis()))().written
        files = [(folder / found.file).read_bytes() for found in (written, *written.still)]
        assert len(written.stored) == len(portion.pieces)
        for at in written.stored:
            expected = state[at.key.removeprefix("model.")].numpy().tobytes()
            assert files[at.file][at.data : at.data + len(expected)] == expected, at.key
        shutil.rmtree(folder)

    def layers_held(self):
        return sum(buffer.taken() for buffer in self.buffers._all()) // LAYER


def test_both_snapshots_hold_one_copy_of_the_base_which_is_made_once(run, monkeypatch):
    copied, real = [], LargeState.copy
    monkeypatch.setattr(LargeState, "copy", lambda self, key, target: copied.append(key) or real(self, key, target))
    snapshots = Snapshots(run)
    for side in (0, 1, 0, 1):
        snapshots.take(side)
    assert (copied.count("model.2.weight"), copied.count("model.4.weight"), snapshots.layers_held()) == (1, 4, 4)


@pytest.mark.parametrize("sides", [1, 2])
def test_no_edit_is_missed_by_the_next_snapshot_or_reaches_the_one_before(run, sides):
    snapshots, nothing = Snapshots(run), lambda: None
    edits = [lambda how=how, n=n: SLY[how](run.model[n].weight) for n, how in enumerate(SLY)]
    thaw, freeze = (lambda on=on: run.model[:4].requires_grad_(on) for on in (True, False))
    for number, edit in enumerate([nothing, *edits, *[edits[0]] * 4, thaw, nothing, nothing, freeze, *[nothing] * 10]):
        snapshots.take(number % sides, edit)
        assert snapshots.layers_held() <= 4 * sides
    assert snapshots.layers_held() == 4


def test_a_new_share_leaves_the_other_sides_snapshot_whole(run):
    snapshots = Snapshots(run)
    snapshots.take(0), snapshots.take(1)
    snapshots.pieces = snapshots.pieces[::-1]
    snapshots.take(0), snapshots.take(1)
    assert snapshots.layers_held() == 4


@pytest.mark.parametrize(
    "dtype", ["float64", "float32", "float16", "bfloat16", "int64", "int32", "int8", "bool", "complex64", "float8_e5m2"]
)
def test_torch_reads_the_header_of_each_type(tmp_path, dtype):
    values = {"scalar": torch.tensor(3), "long": torch.arange(300) % 7, "turned": torch.arange(6).view(2, 3).t()}
    model = nn.Module()
    for name, value in values.items():
        model.register_parameter(name, nn.Parameter(value.to(getattr(torch, dtype)), requires_grad=False))
    (job := InProcessJob(tmp_path)).protect(model=model).commit()
    state = {key: torch.zeros_like(tensor) for key, tensor in model.state_dict().items()}
    dcp.load({"model": state}, checkpoint_id=job.save())
    assert all(state[key].tolist() == tensor.tolist() for key, tensor in model.state_dict().items())
