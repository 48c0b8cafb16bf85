"""Checkpoint hooks and loaders of Lightning scripts that a resume must neither disturb nor get wrong."""

import shutil

import pytest
from support.launching import FIXTURES, SCRIPTS, fault, in_turn, launch, train


@pytest.mark.parametrize(
    "data", ["stream", *(pytest.param(data, marks=pytest.mark.slow) for data in ("stateful", "subclass", "tensor"))]
)
def test_reloaded_data_and_a_hook_with_side_effects_resume_exactly(tmp_path, undisturbed, data):
    config = {"script": "lit_data.py", "ranks": 2, "data": data}
    # An epoch has three steps: mid-epoch, an epoch's first step, and the second epoch of one loader.
    faults = in_turn(fault("exception", 1, 2, "step"), fault("kill", 0, 7, "step"), fault("exception", 0, 11, "step"))
    result = train(tmp_path, faults=faults, **config).succeeded()
    assert result.finals() == undisturbed(launcher="torchrun", **config)
    assert result.notes("saved") == [3, 6, 9, 12, 15]
    assert result.stderr.count("Model.on_save_checkpoint may have side effects") == 1
    assert [result.report(attempt)["recovery"]["check"] for attempt in range(3)] == ["matched"] * 3


@pytest.mark.slow
@pytest.mark.parametrize(("kind", "ranks", "argument"), [("sharded", 2, 6), ("lightning", 1, -1)])
def test_run_directories_of_format_version_1_still_open(tmp_path, kind, ranks, argument):
    shutil.copytree(FIXTURES / f"format-1-{kind}", tmp_path / "run")
    command = f"--nproc-per-node={ranks}", SCRIPTS / f"fixture_{kind}.py", argument
    resumed, fresh = launch(tmp_path, "--run-dir=run", *command).succeeded(), launch(tmp_path, *command).succeeded()
    assert "resumed at step 3" in resumed.stderr and "not exact" not in resumed.stderr
    assert resumed.stdout == fresh.stdout != ""
