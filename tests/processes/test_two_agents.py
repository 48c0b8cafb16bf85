"""Two agents on loopback, which needs neither etcd nor a namespace."""

import contextlib
import json

import pytest
from support.launching import SCRIPTS, RunningLauncher, fault, free_port, in_turn, write_script

ONE_THREAD = {"OMP_NUM_THREADS": "1"}  # as with two ranks on one node


def together(directory, *commands, launcher="safelaunch"):
    with contextlib.ExitStack() as stack:
        jobs = [
            stack.enter_context(RunningLauncher(directory, ["--local-addr=127.0.0.1", *command], launcher, ONE_THREAD))
            for command in commands
        ]
        return [job.wait() for job in jobs]


def static(nnodes=2):
    port = free_port()
    return [
        [f"--nnodes={nnodes}", f"--node-rank={n}", "--master-addr=127.0.0.1", f"--master-port={port}"] for n in (0, 1)
    ]


def test_faults_on_either_node_end_in_the_undisturbed_state(tmp_path, undisturbed):
    """With no --run-dir, the leader names one for both. The third fault leaves every rank dirty."""
    faults = in_turn(fault("exception", 1, 3), fault("kill", 0, 6), fault("exception", None, 10, "optimizer"))
    flags = ["--nnodes=2", "--rdzv-backend=c10d", f"--rdzv-endpoint=127.0.0.1:{free_port()}", "--snapshot-every=2steps"]
    command = [*flags, SCRIPTS / "epochs.py", json.dumps({"out": str(tmp_path), "faults": faults})]
    results = together(tmp_path, command, command)
    for result in results:
        assert result.succeeded().finals() == undisturbed()
        assert result.stderr.count("ValueError: planted at last_batch") == 1
        assert "rescued step 8 from a snapshot" in result.stderr and "restart 3 of 3" in result.stderr
    assert len(list(tmp_path.glob("safelaunch-runs/*"))) == 1


@pytest.mark.slow
def test_workers_get_the_variables_that_torchrun_gives(tmp_path):
    """The nodes have different roles and numbers of ranks."""
    script = write_script(
        tmp_path,
        """
        import os
        wanted = ("RANK", "WORLD_SIZE", "ROLE_NAME", "MASTER_ADDR", "MASTER_PORT", "AGENT_STORE", "RUN_ID", "RESTARTS")
        os.write(1, b"%r\\n" % sorted(item for item in os.environ.items() if item[0].endswith(wanted)))
        """,
    )
    first, second = static()
    commands = [*first, "--nproc-per-node=2", script], [*second, "--role=reader", script]
    theirs, ours = (
        [sorted(result.succeeded().stdout.splitlines()) for result in together(tmp_path, *commands, launcher=launcher)]
        for launcher in ("torchrun", "safelaunch")
    )
    assert ours == theirs and list(map(len, ours)) == [2, 1]


OTHER_VERSION = "import safelaunch; safelaunch.__version__ = '0.0.1'; from safelaunch.launcher import cli; cli.main()"


@pytest.mark.parametrize(
    ("flags", "said"),
    [
        (["--nnodes=3"], "the nodes disagree on --nnodes"),
        pytest.param(["--run-dir=other"], "the nodes disagree on --run-dir", marks=pytest.mark.slow),
        pytest.param([], "the nodes disagree on safelaunch's version", marks=pytest.mark.slow),
    ],
)
def test_nodes_that_disagree_all_stop(tmp_path, flags, said):
    first, second = ([*node, "--local-addr=127.0.0.1", "--run-dir=run"] for node in static())
    script, head = write_script(tmp_path, "print('ran')"), [] if flags else ["-c", OTHER_VERSION]
    with (
        RunningLauncher(tmp_path, [*first, script]) as leader,
        RunningLauncher(tmp_path, [*head, *second, *flags, script], "python" if head else "safelaunch") as other,
    ):
        for result in (leader.wait(), other.wait()):
            assert (result.status, result.stdout) == (2, "") and said in result.stderr


@pytest.mark.slow
def test_a_node_that_never_comes_is_named(tmp_path):
    flags = ["--rdzv-conf=timeout=15", write_script(tmp_path, "")]
    for result in together(tmp_path, *([*node, *flags] for node in static(3))):
        assert result.status == 75 and "after 15 s, no node has come with --node-rank 2" in result.stderr


@pytest.mark.slow
@pytest.mark.parametrize("stopped", [0, 1])
def test_an_unprotected_job_is_not_started_again_whichever_node_is_stopped(tmp_path, stopped):
    script = write_script(tmp_path, "import signal; print('up', flush=True); signal.pause()")
    with contextlib.ExitStack() as stack:
        jobs = [
            stack.enter_context(RunningLauncher(tmp_path, [*node, "--local-addr=127.0.0.1", script]))
            for node in static()
        ]
        for job in jobs:
            job.await_output("up")
        jobs[stopped].process.terminate()
        assert [job.wait().status for job in (jobs[stopped], jobs[1 - stopped])] == [143, 1]
        assert "so it restarts only with --max-restarts" in jobs[1 - stopped].stderr()
