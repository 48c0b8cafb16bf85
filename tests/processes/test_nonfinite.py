"""Weights that stop being finite, under each --on-nonfinite."""

import json
import socket

import pytest
from support.launching import SCRIPTS, fault, free_port, manifest, train

from .test_two_agents import together

EVERY, REWIND = "--keep-every=4steps", "--on-nonfinite=rewind"
GLITCH = [fault("nan", 1, 7, "loss")]


def test_it_is_reported_once_at_its_step_and_the_finite_checkpoints_stay(tmp_path):
    result = train(tmp_path, "spiky.py", flags=[EVERY], bad=[7]).succeeded()
    assert result.stderr.count("is not finite after step") == 1 and "is not finite after step 7" in result.stderr
    assert [manifest(folder)["step"] for folder in result.checkpoints()] == [4]


def test_stop_ends_the_job_with_the_last_finite_state_saved(tmp_path):
    result = train(tmp_path, "spiky.py", flags=[EVERY, "--snapshot-every=2steps", "--on-nonfinite=stop"], bad=[8])
    assert result.status == 1 and result.notes("at") == [0] and result.report()["root_cause"]["step"] == 8
    assert manifest(result.checkpoints()[-1])["step"] == 6


@pytest.mark.parametrize(
    ("script", "config"),
    [("spiky.py", {}), ("spiky_lit.py", {}), pytest.param("spiky.py", {"sharded": True}, marks=pytest.mark.slow)],
)
def test_a_passing_fault_is_replayed_and_its_rank_is_named(tmp_path, undisturbed, script, config):
    result = train(tmp_path, script, flags=[EVERY, REWIND], faults=GLITCH, **config).succeeded()
    assert result.finals() == undisturbed(script, **config)
    assert f"transient, and not the data's; it began on rank 1 ({socket.gethostname()})" in result.stderr


@pytest.mark.parametrize(
    ("script", "config", "left_out"),
    [
        ("spiky.py", {"accumulate": 2}, [7, 8]),
        pytest.param("spiky_lit.py", {"accumulate": 2}, [7, 8], marks=pytest.mark.slow),
        pytest.param("spiky.py", {"sharded": True}, [7], marks=pytest.mark.slow),
    ],
)
def test_bad_data_fails_again_and_its_step_is_passed_over(tmp_path, undisturbed, script, config, left_out):
    result = train(tmp_path, script, flags=[EVERY, REWIND], bad=[7], **config).succeeded()
    assert result.finals() == undisturbed(script, leave_out=left_out, **config)
    assert "failed again, so its data or the optimisation is the cause" in result.stderr


def test_what_no_sample_shows_is_found_at_the_next_snapshot(tmp_path, undisturbed):
    result = train(tmp_path, "spiky.py", flags=[EVERY, REWIND], faults=[fault("inf", 1, 6, "unsampled")]).succeeded()
    assert "model.unused is not finite after step 8" in result.stderr and "it began on rank 1" in result.stderr
    assert result.finals() == undisturbed("spiky.py")


@pytest.mark.slow
def test_a_job_that_diverges_whatever_it_skips_gives_up(tmp_path):
    result = train(tmp_path, "spiky.py", flags=[EVERY, REWIND], faults=[fault("nan", 1, 6, "loss", attempt=None)])
    assert result.status == 1 and "has gone back 10 times, and has not got past step 6" in result.stderr


@pytest.mark.slow
def test_without_a_loader_nothing_can_be_passed_over(tmp_path):
    result = train(tmp_path, "spiky.py", flags=[REWIND], bad=[3], no_loader=True)
    assert result.status == 1 and "only a protected ResumableLoader could pass over" in result.stderr


@pytest.mark.slow
def test_on_two_nodes(tmp_path, undisturbed):
    nodes = ["--nnodes=2", "--rdzv-backend=c10d", f"--rdzv-endpoint=127.0.0.1:{free_port()}", "--run-dir=run"]
    config = json.dumps({"out": str(tmp_path), "faults": GLITCH, "bad": [11]})
    command = [*nodes, EVERY, REWIND, SCRIPTS / "spiky.py", config]
    for result in together(tmp_path, command, command):
        assert result.succeeded().finals() == undisturbed("spiky.py", leave_out=[11])
        assert result.stderr.count("it began on rank 1") == result.stderr.count("step 11 failed again") == 1
