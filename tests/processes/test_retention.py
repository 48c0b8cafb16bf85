"""What real jobs keep, and what they do when their run directory is deleted under them."""

import contextlib
import fcntl
import shutil

import pytest
from support.launching import (
    SCRIPTS,
    RunningLauncher,
    fault,
    free_port,
    in_turn,
    launch,
    manifest,
    stopped,
    train,
    training_arguments,
)

from safelaunch.launcher import cli
from safelaunch.launcher.storage.rundir import RunDirectory

ONE_THREAD = {"OMP_NUM_THREADS": "1"}  # as with two ranks on one node


def steps_of(run_dir):
    return sorted(manifest(path.parent)["step"] for path in run_dir.glob("checkpoints/*/manifest.json"))


@pytest.mark.parametrize("script", ["epochs.py", pytest.param("lit.py", marks=pytest.mark.slow)])
def test_a_failure_loop_leaves_the_periodic_checkpoints(tmp_path, script):
    faults = in_turn(*(fault("exception", 1, step) for step in range(5, 13)))
    flags = ["--checkpoint-every=4steps", "--keep-checkpoints=2", "--max-restarts=7"]
    assert train(tmp_path, script, flags=flags, faults=faults).status == 1
    assert sorted(set(steps_of(tmp_path / "run"))) in ([4, 8, 10, 11], [4, 8, 11])  # a step may have two commits


@contextlib.contextmanager
def held(directory, nodes, *faults):
    """A job of two ranks that has saved step 4, and waits in step 5 until the function that is yielded is called."""
    flags = ["--checkpoint-every=4steps", "--keep-checkpoints=1"]
    if nodes == 2:
        flags += ["--nnodes=2", "--rdzv-backend=c10d", f"--rdzv-endpoint=127.0.0.1:{free_port()}"]
    faults = [fault("wait", None, 5), *faults]
    arguments = training_arguments(directory, "epochs.py", 2 // nodes, flags, faults=faults)
    with open(directory / "gate", "w") as gate, contextlib.ExitStack() as stack:
        fcntl.flock(gate, fcntl.LOCK_EX)
        jobs = [stack.enter_context(RunningLauncher(directory, arguments, env=ONE_THREAD)) for _ in range(nodes)]
        jobs[0].await_event("checkpoint")
        yield jobs, gate.close


def test_a_pin_on_a_live_run(tmp_path):
    with held(tmp_path, 1) as ((job,), go_on):
        assert cli.run(["checkpoints", str(tmp_path / "run"), "--pin", "4"]) == 0
        go_on()
        steps = steps_of(job.wait().succeeded().run_dir)
    assert (steps[0], steps[-1]) == (4, 12)


@pytest.mark.parametrize("nodes", [1, pytest.param(2, marks=pytest.mark.slow)])
def test_a_job_whose_directory_is_deleted_takes_it_again_and_saves(tmp_path, undisturbed, nodes):
    """The fault leaves every rank dirty, so only the new checkpoint can carry the job through it."""
    with held(tmp_path, nodes, fault("exception", None, 6, "optimizer")) as (jobs, go_on):
        (tmp_path / "run").rename(tmp_path / "deleted")
        shutil.rmtree(tmp_path / "deleted")
        jobs[0].await_event("checkpoint")
        second = launch(tmp_path, "--run-dir=run", SCRIPTS / "epochs.py")
        go_on()
        results = [job.wait().succeeded() for job in jobs]
    assert second.status == 2 and "is in use by another job" in second.stderr
    assert results[0].finals() == undisturbed()
    said = "".join(result.stderr for result in results)
    assert "was deleted while this job uses it" in said and "has been deleted; saving another" in said


@pytest.mark.parametrize("nodes", [1, pytest.param(2, marks=pytest.mark.slow)])
def test_a_job_that_finds_another_in_its_directory_saves_beside_it_and_stops(tmp_path, undisturbed, nodes):
    with held(tmp_path, nodes) as (jobs, _):
        with stopped(*(job.process for job in jobs)):
            shutil.rmtree(run_dir := tmp_path / "run")
            RunDirectory(run_dir, pytest.fail, job="the second")
            before = set(run_dir.rglob("*"))
        results = [job.wait() for job in jobs]
    (aside,) = tmp_path.glob("run.displaced-*")
    assert set(run_dir.rglob("*")) == before and steps_of(aside) == [4]
    for result in results:
        assert result.status == 143 and "another job (the second) has taken" in result.stderr
        assert f"to resume from step 4, launch again with --run-dir {aside}" in result.stderr
    resumed = train(tmp_path, flags=[f"--run-dir={aside}"]).succeeded()
    assert "resumed at step 4" in resumed.stderr and resumed.finals() == undisturbed()
