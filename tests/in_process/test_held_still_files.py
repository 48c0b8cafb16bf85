"""A rescue through memory stores unchanged tensors no second time, and never asks the storage whether it must."""

import contextlib
import copy
import dataclasses
import functools
import os
import shutil
import threading
from types import SimpleNamespace

import pytest
from support.holding_job import rescue, write_behind

from safelaunch import checkpoint as ckpt
from safelaunch import held_share, still_files
from safelaunch import messages as m
from safelaunch.folder_storage import FILE_SYSTEM
from safelaunch.launcher.memory.recipe_book import RecipeBook
from safelaunch.launcher.protocol.orders import Flush

from .test_still_files import LAYER, SLY, Run, Snapshots, age, layers_written, still

pytestmark = pytest.mark.filterwarnings("ignore:torch.distributed is")


def learn(run, folder):
    run.job.held.book.learn(folder, {name: ckpt.read_manifest(folder).files[name] for name in still(folder)})
    return folder


@contextlib.contextmanager
def no_storage():
    def refuse(call, path, *arguments, **options):
        assert "checkpoints" not in str(path)
        return call(path, *arguments, **options)

    with pytest.MonkeyPatch.context() as patch:
        for name in ("open", "link", "stat"):
            patch.setattr(os, name, functools.partial(refuse, getattr(os, name)))
        yield


def hold(run, edit=lambda: None):
    run.step(edit)
    with no_storage():
        held = rescue(run.job, run.guards[0].step)
    assert set(held.manifest.files) <= set(run.job.held.list(held.path))
    run.states[held.path] = copy.deepcopy(run.model.state_dict())
    return held


def store(run, held):
    run.check(folder := write_behind(run.job, held))
    return folder


@pytest.mark.parametrize("ranks", [1, 2, 3])
def test_a_rescue_takes_over_what_any_number_of_ranks_wrote(tmp_path, ranks):
    first = Run(tmp_path, ranks=2).save()
    learn(run := Run(tmp_path, first, ranks), first)
    rescued = store(run, hold(run))
    assert still(rescued) == still(first) and layers_written(rescued) == 0
    assert layers_written(run.save()) == 0


def test_a_writer_leaves_no_file_to_another_that_may_not_have_its_recipe(tmp_path, monkeypatch):
    first = Run(tmp_path).save()
    run, entries = Run(tmp_path, first, ranks=3), ckpt.read_manifest(first).files
    used = tuple(
        m.StillFile(name, e.size, e.checksum, e.size, e.table) for name in still(first) for e in [entries[name]]
    )
    (book := RecipeBook()).learn_written(first, m.Written("", 0, "", (), used), FILE_SYSTEM)
    books = iter([RecipeBook(), book, book])  # the first piece is the first rank's
    monkeypatch.setattr(run.job.held.book, "recipes", lambda *arguments: next(books).recipes(*arguments))
    run.step()
    held = rescue(run.job, alone=False)
    assert set(held.manifest.files) <= set(run.job.held.list(held.path))


def test_a_rescue_takes_over_from_one_that_is_still_in_memory(tmp_path):
    run = Run(tmp_path)
    first, second = hold(run), hold(run)
    assert [layers_written(store(run, held)) for held in (first, second)] == [4, 0]


@pytest.mark.parametrize(("former", "written"), [("held", 1), ("stored", 1), ("damaged", 4), ("stalled", 4)])
def test_an_edit_that_nothing_shows_is_rescued_and_its_file_linked_if_the_former_bytes_can_be_had(
    tmp_path, monkeypatch, former, written
):
    run, gate = Run(tmp_path), threading.Event()
    first = store(run, hold(run))
    if former != "held":
        run.job.held.drop(first.name)
    if former == "damaged":
        with open(first / min(still(first)), "r+b") as file:
            file.seek(3 * LAYER // 2), file.write(b"wrong")
    run.step(lambda: SLY["data"](run.model[1].weight))
    with monkeypatch.context() as patch:
        patch.setattr(held_share, "PATIENCE_SECONDS", 0.01 if former == "stalled" else 60)
        if former in ("held", "stalled"):
            patch.setattr(still_files, "SOURCES", SimpleNamespace(get=lambda *_: gate.wait() and b""))
        held = rescue(run.job, 9)
        gate.set()
    run.states[held.path] = copy.deepcopy(run.model.state_dict())
    assert layers_written(store(run, held)) == written
    run.step()
    assert layers_written(write_behind(run.job, rescue(run.job, 10))) == 0


@pytest.mark.parametrize(
    "spoil",
    [shutil.rmtree, still_files.retire, lambda f: age(f, hours=2), lambda f: os.truncate(f / min(still(f)), 99)],
    ids=["gone", "damaged", "overdue", "short"],
)
def test_a_file_that_may_not_be_linked_by_then_is_written_from_memory(tmp_path, spoil):
    run = Run(tmp_path)
    first, held = learn(run, run.save()), hold(run)
    spoil(first)
    assert layers_written(store(run, held)) == 4


def test_rescues_use_two_copies_in_turn(tmp_path):
    run = Run(tmp_path)
    age(first := learn(run, run.save()))
    second = learn(run, run.save())
    later = [store(run, hold(run)) for _ in range(2)]
    assert list(map(still, later)) == [still(first), still(second)] and not any(map(layers_written, later))


def test_a_file_that_comes_out_otherwise_than_its_recipe_says_is_not_held(tmp_path, monkeypatch):
    run = Run(tmp_path)
    first, book = learn(run, run.save()), run.job.held.book
    (recipe,) = book.recipes(run.guards[0]._state.large.pieces, True)
    monkeypatch.setattr(book, "recipes", lambda *_: (dataclasses.replace(recipe, checksum="0" * 32),))
    with pytest.raises(AssertionError, match="changed while it was being written"):
        hold(run)
    assert still(first) and run.job.held.listing() == {}


def test_a_snapshot_makes_a_file_again_from_several_ranks_buffers(tmp_path):
    run = Run(tmp_path)
    first, snapshots, memory = learn(run, run.save()), Snapshots(run), run.job.held
    snapshots.take(0)
    whole = snapshots.taken[0][0]
    snapshots.buffers.put(0, 1, snapshots.buffers.pair(0, 0))
    halves = tuple(dataclasses.replace(whole, rank=n, pieces=whole.pieces[n::2]) for n in range(2))
    order = Flush(str(tmp_path / "held"), 0, halves, m.Basis(), True, memory.book.recipes(whole.pieces, True))
    with no_storage():
        written = snapshots.buffers.writing(order, memory)().written
    (name,) = still(first)
    assert [[file.file for file in share.still] for share in written] == [[name], [name]]
    assert memory.get(tmp_path / "held" / name) == (first / name).read_bytes()
