"""A `Trainer` resumes exactly from every one of its commits, and does nothing twice."""

import os
import shutil

import pytest

from safelaunch import messages as m
from safelaunch.handlers.control import remarks
from safelaunch.reader import Reader

pytestmark = pytest.mark.hf

BY_STEP = {"logging_steps": 2, "eval_strategy": "steps", "eval_steps": 2, "save_steps": 4}
BY_EPOCH = {"logging_strategy": "epoch", "eval_strategy": "epoch", "save_strategy": "epoch"}
BEST = {"load_best_model_at_end": True, "metric_for_best_model": "loss"}
PLATEAU = {"lr_scheduler_type": "reduce_lr_on_plateau", "lr_scheduler_kwargs": {"patience": 0, "threshold": 0.5}}
PLAIN = {"logging_steps": 4, "save_strategy": "no"}
SETTINGS = {
    "by step": {**BY_STEP, **BEST, "eval_on_start": True},
    "by epoch": {**BY_EPOCH, **BEST, **PLATEAU, "ignore_data_skip": True, "stop_epoch": 2},
    "one step in an epoch": {**BY_EPOCH, "size": 3, "num_train_epochs": 3},
    "ends in mid-epoch": {**BY_EPOCH, "max_steps": 4},
    "stops early": {**BY_STEP, **BEST, "save_strategy": "best", "patience": 1},
    "a stream that ends inside a window": {**PLAIN, "data": "Stream", "max_steps": 6},
    "a plain loader": {**PLAIN, "kind": "PlainLoading"},
    "a subclass that loads and fetches for itself": {**PLAIN, "kind": "Peeking"},
    "a collator with a generator": {**BY_STEP, "collator": "NoisyCollator", "remove_unused_columns": False},
    "a wrapped collator that makes its generator late": {**PLAIN, "collator": "SeededCollator"},
    "a callback that changes the settings": {**PLAIN, "logging_strategy": "no", "callback": "Retuning"},
    "a callback that edits the modules": {**PLAIN, "callback": "Editing"},
}


@pytest.fixture
def running(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(os, "environ", {**os.environ, m.RUN_DIR_VARIABLE: str(tmp_path)})  # Accelerate sets many
    monkeypatch.setattr(remarks, "_remarks", set())
    from . import trainer_in_process

    assert trainer_in_process.transformers.__version__.startswith(os.environ.get("SAFELAUNCH_TEST_TRANSFORMERS", ""))
    return trainer_in_process


def resolved(running, settings):
    classes = ("data", "kind", "collator", "callback", "evaluated")
    return {key: getattr(running, value) if key in classes else value for key, value in settings.items()}


def assert_resumes_from_every_commit(tmp_path, running, settings, commits=6):
    reference = running.TrainerRun(**settings)
    whole = running.TrainerRun(tmp_path / "whole", **settings)
    assert (whole.outcome, whole.done) == (reference.outcome, reference.done) and len(whole.commits) >= commits

    for number, commit in enumerate(whole.commits):
        once = running.TrainerRun(tmp_path / f"once-{number}", commit, saves=1, **settings)
        assert (once.outcome, once.done) == (reference.outcome, reference.done[commit.done :]), commit
        for again in once.commits[: number % 2]:  # what a resumed training commits must serve as well
            twice = running.TrainerRun(tmp_path / f"twice-{number}", again, saves=0, **settings)
            assert (twice.outcome, twice.done) == (reference.outcome, once.done[again.done :]), commit


@pytest.mark.parametrize("name", SETTINGS)
def test_any_version_resumes_from_every_commit(tmp_path, running, name, capfd):
    assert_resumes_from_every_commit(tmp_path, running, resolved(running, SETTINGS[name]))
    said = capfd.readouterr().err
    assert "safelaunch:" not in said and "single sample" not in said


@pytest.mark.parametrize(
    ("step", "more"),
    [
        (4, {"eval_on_start": True}),
        (3, {}),  # an epoch's last step
        (6, {"eval_on_start": True}),  # the training's last, so no epoch is entered
        (4, {"ignore_data_skip": True}),
        (2, {"data": "Stream", "max_steps": 5}),
    ],
    ids=str,
)
def test_any_version_goes_on_from_a_checkpoint_that_the_script_names(tmp_path, running, step, more):
    settings = resolved(running, {**BY_STEP, **BEST, "eval_steps": 1, "save_steps": 1, **more})
    running.TrainerRun(**settings)
    earlier = shutil.move("out", tmp_path / "earlier")
    assert_resumes_from_every_commit(tmp_path, running, {**settings, "resume": earlier / f"checkpoint-{step}"}, 3)


@pytest.mark.parametrize(
    ("more", "said", "commits"),
    [
        ({"kind": "Looping"}, "Looping has a training loop of its own", False),
        ({"callback": "Protecting"}, "the script calls protect() itself", False),
        ({"kind": "Skipping"}, "cannot be protected (ValueError: a loader from skip_first_batches()", False),
        ({"kind": "Intercepting"}, "cannot be protected (something stands between its loader and its loop", False),
        ({"callback": "LateAveraging"}, "a callback made LateAveraging.mean during training", True),
        ({"callback": "Hooking"}, "a callback changed `model.layers._forward_hooks`", True),
        ({"callback": "Masking"}, "a callback changed the hooks of a parameter", True),
        ({"callback": "Remasking"}, "a callback changed the hooks of a parameter", True),
        ({"callback": "Tallying"}, "a callback changed `model.counts`", True),
        ({"callback": "Swapping"}, "a callback changed `model._modules`", True),
        ({"callback": "Lending"}, "a callback changed `model.layers.shape`", True),
    ],
)
def test_what_cannot_be_protected_gets_one_warning_and_runs_as_it_is(tmp_path, running, capfd, more, said, commits):
    settings = resolved(running, {**PLAIN, **more})
    reference, ours = running.TrainerRun(**settings), running.TrainerRun(tmp_path / "ours", **settings)
    assert (ours.outcome, ours.done, bool(ours.commits)) == (reference.outcome, reference.done, commits)
    (warning,) = [line for line in capfd.readouterr().err.splitlines() if "safelaunch:" in line]
    assert said in warning
    for commit in ours.commits:
        with Reader(commit.checkpoint, 0) as reader:
            assert not reader.manifest.exact


@pytest.mark.parametrize(
    ("more", "said"),
    [
        ({"evaluated": "Constants"}, None),
        ({"evaluated": "Samples"}, "the persistent workers of the evaluation draw random numbers"),
        ({"evaluated": "Constants", "kind": "EvaluatingFirst"}, "the evaluation began before train()"),
    ],
)
def test_any_version_is_not_exact_if_persistent_evaluation_workers_may_draw(tmp_path, running, capfd, more, said):
    workers = {"dataloader_num_workers": 1, "dataloader_persistent_workers": True}
    settings = resolved(running, {**BY_STEP, **workers, "data": "Constants", **more})
    reference, ours = running.TrainerRun(**settings), running.TrainerRun(tmp_path / "ours", **settings)
    assert ours.outcome == reference.outcome
    warnings = [line for line in capfd.readouterr().err.splitlines() if "safelaunch:" in line]
    assert [said in line for line in warnings] == ([True] if said else [])
    with Reader(ours.commits[-1].checkpoint, 0) as reader:
        assert reader.manifest.exact == (said is None)


def test_any_version_commits_no_more_for_a_long_history(tmp_path, running):
    settings = {"logging_steps": 1, "save_strategy": "no", "size": 40, "gradient_accumulation_steps": 1}
    whole = running.TrainerRun(tmp_path / "whole", max_steps=70, **settings)
    sizes = []
    for commit in whole.commits[50:-3]:
        with Reader(commit.checkpoint, 0) as reader:
            sizes.append(len(reader.record(0).shared) - len(reader.record(0).appendix()))
    assert max(sizes[len(sizes) // 2 :]) < 1.02 * max(sizes[: len(sizes) // 2])

    once = running.TrainerRun(tmp_path / "once", whole.commits[80], saves=30, max_steps=70, **settings)
    twice = running.TrainerRun(tmp_path / "twice", once.commits[-1], saves=0, max_steps=70, **settings)
    assert once.outcome == twice.outcome == whole.outcome
