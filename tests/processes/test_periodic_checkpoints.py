"""Periodic checkpoints, and an agent that lives through faults of its storage."""

import fcntl
import re

import pytest
from support.launching import SCRIPTS, RunningLauncher, fault, launch, manifest, train, training_arguments, write_script

from safelaunch.checkpoint import verify


def steps_of(result):
    return [(manifest(folder)["step"], manifest(folder)["reason"]) for folder in result.checkpoints()]


@pytest.mark.parametrize("kind", ["full", "io", "stall"])
@pytest.mark.slow
def test_the_agent_lives_through_a_fault_at_each_of_its_operations(tmp_path, undisturbed, kind):
    faults = [fault("exception", 1, attempt + 2, "forward", attempt) for attempt in range(23)]
    flags = ["--max-restarts=99", "--keep-checkpoints=1", *(["--rescue-timeout=1s"] if kind == "stall" else [])]
    arguments = training_arguments(tmp_path, "steps.py", flags=flags, steps=25, faults=faults)
    with RunningLauncher(tmp_path, [SCRIPTS / "faulty_disk.py", *arguments], "python", env={"FAULT": kind}) as job:
        result = job.wait().succeeded()
    assert result.finals() == undisturbed("steps.py", steps=25)
    # Attempt 22 has no 22nd operation, so every one before has had its turn.
    assert 15 < result.stdout.count("struck") < 22
    assert result.report(1)["recovery"]["steps_lost"] == 1


@pytest.mark.parametrize("kind", ["io", "stall"])
@pytest.mark.slow
def test_a_write_behind_outlasts_a_fault_at_each_kind_of_its_operations(tmp_path, undisturbed, kind):
    faults = [fault("exception", 1, 4, "forward"), fault("wait", None, 6, "forward", attempt=1)]
    flags = ["--hang-timeout=off", *(["--rescue-timeout=2s"] if kind == "stall" else [])]
    arguments = [SCRIPTS / "faulty_disk.py", *training_arguments(tmp_path, "steps.py", flags=flags, faults=faults)]
    with open(tmp_path / "gate", "w") as gate:
        fcntl.flock(gate, fcntl.LOCK_EX)
        with RunningLauncher(tmp_path, arguments, "python", env={"FAULT": kind, "BEHIND": "1"}) as job:
            job.await_output("struck")
            job.await_event("checkpoint")
            fcntl.flock(gate, fcntl.LOCK_UN)
            result = job.wait().succeeded()
    assert result.finals() == undisturbed("steps.py")
    on_files = {f"{how} {file}" for how in ("open", "write", "fsync", "rename") for file in ("draft", "manifest")}
    assert set(re.findall("struck (.*)", result.stdout)) == {"mkdir folder", "fsync folder", *on_files}
    assert steps_of(result) == [(3, "failure"), (12, "finished")] and result.report()["recovery"]["steps_lost"] == 0
    verify(result.checkpoints()[0])


def test_periodic_checkpoints_outlive_the_agent(tmp_path, undisturbed):
    flags = ["--checkpoint-every=4steps", "--keep-checkpoints=1"]
    with RunningLauncher(
        tmp_path, training_arguments(tmp_path, "epochs.py", flags=flags, faults=[fault("hang", 1, 6)])
    ) as job:
        job.await_output("hanging")
        job.await_event("checkpoint")
        job.process.kill()
        assert steps_of(job.wait()) == [(4, "periodic")]
    assert train(tmp_path, flags=flags).succeeded().finals() == undisturbed()


UNTIL_SAVED = """
    import glob, os, signal, torch
    from safelaunch.handlers import protect
    from safelaunch.handlers.control import link
    state = {"own": torch.zeros(SIZE)}
    guard = protect(state=state)
    print("at", guard.step, state["own"].max().item())
    while not guard.resumed and not (CONDITION):
        state["own"] += 1
        guard.commit()
    if not guard.resumed:
        os.kill(os.getpid(), signal.SIGKILL)
"""


@pytest.mark.parametrize(
    ("flags", "condition", "source"),
    [
        (["--snapshot-every=auto"], "len(link.current().protection.copier._maps) == 2", "from a snapshot"),
        (["--checkpoint-every=0.2s"], "glob.glob('run/checkpoints/*/manifest.json')", "step"),
    ],
    ids=["auto", "seconds"],
)
def test_intervals_by_the_clock(tmp_path, flags, condition, source):
    script = write_script(tmp_path, UNTIL_SAVED.replace("SIZE", "100_000").replace("CONDITION", condition))
    result = launch(tmp_path, "--run-dir=run", *flags, script).succeeded()
    _, step, value = result.stdout.splitlines()[-1].split()
    assert int(step) == float(value) > 0 and source in result.stderr


@pytest.mark.slow
def test_without_memory_for_snapshots_it_says_so_once_and_goes_on_with_checkpoints(tmp_path, undisturbed):
    agent = "from safelaunch.launcher import cli, node; import safelaunch.launcher.node.cgroup; "
    agent += "node.cgroup.free_memory = lambda: 1000; cli.main()"
    flags = ["--snapshot-every=1steps", "--checkpoint-every=4steps"]
    arguments = training_arguments(
        tmp_path, "epochs.py", flags=flags, faults=[fault("exception", None, 7, "optimizer")]
    )
    with RunningLauncher(tmp_path, ["-c", agent, *arguments], "python") as job:
        result = job.wait().succeeded()
    assert result.finals() == undisturbed()
    assert result.stderr.count("do not fit in the memory limit; going on with checkpoints alone") == 1
    assert steps_of(result) == [(4, "periodic"), (8, "periodic"), (12, "periodic")]
