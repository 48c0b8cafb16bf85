"""Errors and wrong bytes in a real restore, and a signal in a real verification."""

import contextlib
import functools
import json
import shutil
import signal

import pytest
from support.launching import (
    FIXTURES,
    SCRIPTS,
    RunningLauncher,
    fault,
    free_port,
    in_turn,
    manifest,
    train,
    training_arguments,
    write_script,
)

ENDLESS = 1000
TENSORS = "/__"  # how the names of their files begin
SCRIPTS_TO_TRY = ["epochs.py", pytest.param("lit.py", marks=pytest.mark.slow)]


@pytest.fixture(scope="module")
def stopped_runs(tmp_path_factory):
    """For a script, a run directory with the checkpoints of steps 2 and 4, from attempts 0 and 1."""

    @functools.cache
    def run(script):
        faults = in_turn(fault("exception", 0, 3), fault("exception", 0, 5))
        return train(tmp_path_factory.mktemp("stopped"), script, flags=["--max-restarts=1"], faults=faults).run_dir

    return run


@pytest.fixture
def script():
    return "epochs.py"


@pytest.fixture
def run(stopped_runs, tmp_path, script):
    return shutil.copytree(stopped_runs(script), tmp_path / "run")


def relaunch(run, inner, restarts=0, **config):
    return train(
        run.parent, "unreadable.py", flags=[f"--max-restarts={restarts}"], inner=inner, files=TENSORS, **config
    )


@contextlib.contextmanager
def two_nodes(run, restarts=0, **config):
    """Gives a function that starts the node of a number."""
    common = ["--local-addr=127.0.0.1", "--nnodes=2", "--master-addr=127.0.0.1", f"--master-port={free_port()}"]
    common += ["--run-dir=run", f"--max-restarts={restarts}", SCRIPTS / "unreadable.py"]
    common.append(json.dumps({"out": str(run.parent), "inner": "epochs.py", **config}))
    with contextlib.ExitStack() as stack:
        yield lambda number: stack.enter_context(
            RunningLauncher(run.parent, [f"--node-rank={number}", *common], env={"OMP_NUM_THREADS": "1"})
        )


def new_failures(result):
    """The attempts of the relaunch that have a report. Its script must have caught nothing."""
    assert not result.notes("caught", 0) and not result.notes("caught", 1)
    return sorted(int(path.parent.name[8:]) for path in result.run_dir.glob("failures/*/report.json"))[2:]


@pytest.mark.parametrize("script", SCRIPTS_TO_TRY)
def test_a_restore_waits_out_errors(run, undisturbed, script):
    result = relaunch(run, script, errors=3).succeeded()
    assert result.notes("read_error", 1) == [2, 1, 0] and result.finals() == undisturbed(script)


@pytest.mark.parametrize("script", SCRIPTS_TO_TRY)
def test_a_restore_that_keeps_failing_ends_the_node_and_is_not_the_scripts_failure(run, undisturbed, script):
    result = relaunch(run, script, errors=ENDLESS)
    assert result.status == 75 and "error: the storage keeps failing to read" in result.stderr, result
    assert "Stale file handle" in result.stderr and "rank 1 (" not in result.stderr and not new_failures(result)
    again = relaunch(run, script).succeeded()
    assert "resumed at step 4" in again.stderr and again.finals() == undisturbed(script)


def test_of_two_nodes_the_one_that_cannot_read_is_replaced_and_no_restart_is_spent(run, undisturbed):
    with two_nodes(run, errors=ENDLESS, files="catalog") as start:
        leader, sent_away = start(0), start(1).wait()
        assert sent_away.status == 75 and "error: the storage keeps failing to read" in sent_away.stderr, sent_away
        start(1).wait().succeeded()
        result = leader.wait().succeeded()
    assert "cannot read the checkpoint; resumed at step 4" in result.stderr and result.finals() == undisturbed()
    assert not new_failures(result)


@pytest.mark.slow
@pytest.mark.parametrize("script", ["epochs.py", "lit.py"])
def test_damage_on_the_storage_and_then_in_memory_sends_all_ranks_back_at_no_cost(run, undisturbed, script):
    """Attempt 2 finds step 4 damaged, 3 fails in step 7, and its rescue has a wrong byte."""
    (older,), (newer,) = (run.glob(f"checkpoints/step-00000000{step}-*") for step in (2, 4))
    data = bytearray((path := max(newer.glob("__*"), key=lambda path: path.stat().st_size)).read_bytes())
    data[len(data) // 2] ^= 1
    path.write_bytes(data)
    faults = [fault("exception", 0, 7, attempt=1), fault("flip", None, where="holding", attempt=1)]
    result = relaunch(run, script, restarts=1, faults=faults).succeeded()
    assert f"skipping the checkpoint {newer.name}: {path.name} does not match its checksum" in result.stderr
    assert f"resumed at step 2, from {older}" in result.stderr
    assert "step 6 was lost before it was saved" in result.stderr and "saved step 6" not in result.stderr
    assert "restart 1 of 1; resumed at step 2" in result.stderr
    assert new_failures(result) == [3] and result.finals() == undisturbed(script)
    assert [found["reason"] for found in map(manifest, result.checkpoints()) if found["attempt"] > 1] == ["finished"]


@pytest.mark.slow
def test_a_node_that_misreads_the_storage_is_replaced_and_one_that_misreads_its_memory_asks_its_peer(run, undisturbed):
    faults = [fault("flip", 1, where="storage", attempt=attempt) for attempt in (0, 1)]
    faults += [fault("exception", 0, 7, attempt=2), fault("flip", 1, where="memory", attempt=3)]
    with two_nodes(run, restarts=1, files=TENSORS, faults=faults) as start:
        leader, sent_away = start(0), start(1).wait()
        assert sent_away.status == 75 and "keeps failing to read step-000000004" in sent_away.stderr, sent_away
        start(1).wait().succeeded()
        result = leader.wait().succeeded()
    assert "has wrong bytes in its agent's memory, so they were read from the memory of" in result.stderr, result
    assert "skipping the checkpoint" not in result.stderr and "resumed at step 4" in result.stderr
    assert "restart 1 of 1; resumed at step 6" in result.stderr and result.finals() == undisturbed()


@pytest.mark.parametrize(
    ("stalled", "ending"), [("verifying", "signal"), ("verifying", "timeout"), ("opening", "signal")]
)
def test_a_launch_whose_reads_stand_still_obeys_a_signal_or_gives_up(tmp_path, stalled, ending):
    shutil.copytree(min(path.parents[2] for path in FIXTURES.rglob("checkpoints/*/manifest.json")), tmp_path / "run")
    agent = write_script(
        tmp_path,
        f"""
        import os, threading
        from safelaunch.launcher.cli import main
        from safelaunch.launcher.storage.rundir import RunDirectory
        stall = lambda *_: (os.write(1, b"stalled\\n"), threading.Event().wait())
        {"os.preadv" if stalled == "verifying" else "RunDirectory.last_attempt"} = stall
        main()
        """,
    )
    arguments = training_arguments(tmp_path, "epochs.py", flags=["--rescue-timeout=1"] * (ending == "timeout"))
    with RunningLauncher(tmp_path, [agent, *arguments], "python") as job:
        job.await_output("stalled")
        if ending == "signal":
            job.process.send_signal(signal.SIGTERM)
        result = job.wait()
    assert result.status == (143 if ending == "signal" else 75) and "skipping" not in result.stderr, result
    assert ending == "signal" or "the storage gave nothing of" in result.stderr


def test_a_launch_gives_up_on_a_first_manifest_that_never_comes(tmp_path):
    shutil.copytree(FIXTURES / "format-1", tmp_path / "run")
    agent = write_script(
        tmp_path,
        """
        import threading
        from safelaunch import checkpoint
        from safelaunch.launcher.cli import main
        from safelaunch.launcher.node import run_access
        checkpoint.read_manifest, run_access.OPENING_SECONDS = lambda *_: threading.Event().wait(), 0.5
        main()
        """,
    )
    with RunningLauncher(tmp_path, [agent, *training_arguments(tmp_path, "epochs.py")], "python") as job:
        result = job.wait()
    assert result.status == 75 and "has not answered for 0.5 s" in result.stderr, result
