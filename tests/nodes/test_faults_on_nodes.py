"""Failures on three hosts with a three-member etcd."""

import json
import os
import signal
from pathlib import Path

import pytest
from support.launching import SCRIPTS, await_exit, fault, hold_until_saved
from support.multi_node_job import MultiNodeJob
from support.network import follow

pytestmark = pytest.mark.nodes

RAISES = fault("exception", 1, 6, "forward")
# What holds all ranks at the moment, and the attempt that it is in.
MOMENTS = {
    "step": ([fault("wait", None, 6, "forward")], 0),
    "rescue": ([RAISES, fault("wait", None, None, "write")], 0),
    "rendezvous": ([RAISES, fault("wait", None, None, "before_init", attempt=1)], 1),
}


@pytest.mark.parametrize("moment", MOMENTS)
@pytest.mark.parametrize("victim", ["worker", "agent", "node", "first node", "etcd's leader"])
def test_anything_can_die_at_any_moment(tmp_path, victim, moment):
    faults, attempt = MOMENTS[moment]
    with MultiNodeJob(tmp_path, "2:3", flags=["--rdzv-conf=last_call_timeout=60"], faults=faults) as job:
        job.start("a", "b", "c")
        waiting = [job.await_note(attempt=attempt, rank=rank, waiting=True) for rank in range(3)]
        if victim == "worker":
            os.kill(waiting[2]["pid"], signal.SIGKILL)
        elif victim == "agent":
            (agent := job.agents.pop(waiting[2]["host"])).process.kill()
            await_exit([agent.process.pid, *agent.processes()])  # or its worker could yet pass the gate
        elif victim == "etcd's leader":
            job.etcd.kill(job.etcd.leader())
        else:
            job.kill(waiting[0 if victim == "first node" else 2]["host"], silently=victim == "node")
        results = job.finish()
        job.check_training()

    left = 3 if victim in ("worker", "etcd's leader") else 2
    assert len(results) == left and {note["ranks"] for note in job.notes() if "done" in note} == {3, left}
    if moment != "step":
        assert job.report(0)["root_cause"]["message"] == "ValueError: planted at forward"
        assert all(result.stderr.count("ValueError: planted at forward") == 1 for result in results.values())
    if moment != "rescue" and victim != "etcd's leader":
        root = job.report(attempt)["root_cause"]
        rank = 0 if victim == "first node" else 2
        kind = "signal" if victim == "worker" else "node_lost"
        step = 6 if moment == "step" else None  # before the ranks have met, none is training
        assert (root["kind"], root["rank"], root["host"], root["step"]) == (kind, rank, waiting[rank]["host"], step)


def test_the_root_cause_is_right_when_clocks_differ_by_minutes(tmp_path):
    """The victims' hosts are behind, so by their clocks they failed first."""
    with MultiNodeJob(
        tmp_path, 3, "static", ["--rdzv-endpoint=head:29500"], faults=[fault("kill", 1, 6, "forward")]
    ) as job:
        job.network.publish("head", "a")
        for rank, (name, shift) in enumerate({"a": -420, "b": 300, "c": -180}.items()):
            env = {"PYTHONPATH": str(SCRIPTS / "shifted_clock"), "SHIFT": str(shift)}
            job.start(name, flags=[f"--node-rank={rank}"], env=env)
        results = job.finish()
        job.check_training()
    times = {note["host"]: note["time"] for note in job.notes() if "weights" in note}
    assert times["b"] - times["a"] > 600
    assert all("rank 1 (b) failed in step 6\n  killed by SIGKILL" in result.stderr for result in results.values())


def test_a_hang_on_another_node_is_named_with_its_stack(tmp_path):
    faults = [fault("is_stopped", 2, 6, "forward")]
    with MultiNodeJob(tmp_path, 3, flags=["--hang-timeout=5"], faults=faults) as job:
        job.start("a", "b", "c")
        results = job.finish()
        job.check_training()
    root = job.report(0)["root_cause"]
    assert (root["kind"], root["rank"]) == ("hang", 2) and "in is_stopped" in root["traceback"]
    assert all("rank 2 is stopped by a signal" in result.stderr for result in results.values())


def test_a_node_that_must_import_again_is_not_taken_for_hung(tmp_path):
    """Its template has died, and the imports take longer than the hang timeout."""
    faults = [fault("wait", 1, 6, "forward")]
    with MultiNodeJob(tmp_path, 2, flags=["--hang-timeout=5", "--preload=slow_import"], faults=faults) as job:
        (tmp_path / "site").mkdir()
        (tmp_path / "site/slow_import.py").write_text("import os, time; os.path.exists('again') and time.sleep(7)")
        job.start("a", "b", env={"PYTHONPATH": str(tmp_path / "site")})
        worker = job.await_note(waiting=True)["pid"]
        (tmp_path / "again").touch()
        os.kill(int(Path(f"/proc/{worker}/stat").read_text().split()[3]), signal.SIGKILL)
        os.kill(worker, signal.SIGKILL)
        job.finish()
    assert {note["attempt"] for note in job.notes()} == {0, 1}


@pytest.mark.parametrize("how", ["worker", "node"])
def test_without_peer_copies_a_shard_comes_from_the_snapshot_unless_that_went_with_the_node(tmp_path, how):
    flags = ["--snapshot-every=2steps", "--checkpoint-every=5steps", "--peer-copies=0"]
    with MultiNodeJob(
        tmp_path,
        "2:3",
        flags=[*flags, "--rdzv-conf=last_call_timeout=60"],
        sharded=True,
        faults=[hold_until_saved(5, 7, "forward"), fault("wait", None, 10, "forward")],
    ) as job:
        job.start("a", "b", "c")
        waiting = [job.await_note(rank=rank, waiting=True) for rank in range(3)]
        os.kill(waiting[2]["pid"], signal.SIGKILL) if how == "worker" else job.kill(waiting[2]["host"])
        job.await_training(1, 3 if how == "worker" else 2)
        job.finish()
        job.check_training(lost=1 if how == "worker" else 4)


def is_start_of_second_attempt(line):
    return {"event": "attempt_started", "attempt": 1}.items() <= json.loads(line).items()


@pytest.mark.parametrize("rank", [0, 1])
def test_a_node_that_is_cut_off_leaves_no_trace_and_comes_back(tmp_path, rank):
    """It still reaches the storage. Rank 0's node is the leader, and rank 1's is its heir, so both save."""
    flags = ["--keep-checkpoints=1", "--rdzv-conf=last_call_timeout=60"]
    faults = [fault("wait", None, 6, "forward"), fault("wait", None, 3, "early", attempt=1)]
    with MultiNodeJob(tmp_path, "1:3", flags=flags, faults=faults) as job:
        job.start("a", "b", "c")
        stale = [job.await_note(rank=rank, waiting=True) for rank in range(3)][rank]["host"]
        job.network.cut(stale)
        job.await_note(attempt=1, waiting=True)
        job.await_said(stale, "saved step 5 from 1 rank")
        job.await_said(job.host_of(0, attempt=1), "saved step 5 from 2 ranks")
        loaded = job.checkpoints()[job.starts()[1]]
        assert loaded["inexact_because"][0].startswith(f"the state of rank {rank} went with the node")
        heir = job.host_of(0, attempt=1)  # which records the start of the attempt after the report of the last
        assert follow(job.run / f"events/{heir}.jsonl", is_start_of_second_attempt)
        assert job.report(0)["root_cause"]["host"] == stale
        job.open_gate()
        job.network.heal(stale)
        job.await_training(2, 3)
        job.kill(job.host_of(0, attempt=2))  # the node that came back must know that the others can be reached
        job.await_training(3, 2)
        assert "from 2 ranks" in job.agents[stale].stderr().rpartition("its node is lost")[2]
        assert len(job.finish()) == 2
        job.check_training()


def test_training_goes_on_without_etcd(tmp_path):
    """For a minute's worth of steps, in which a worker fails too."""
    steps = 300
    with MultiNodeJob(
        tmp_path, "2:3", step_seconds=60 / steps, faults=[fault("exception", 1, steps, "forward")]
    ) as job:
        job.start("a", "b")
        job.await_training(0, 2)
        job.etcd.kill()
        job.await_training(1, 2, steps=5)
        job.etcd.start()
        job.start("c")
        job.await_training(2, 3)
        job.finish()
        job.check_training()


@pytest.mark.parametrize("backend", ["c10d", "static"])
def test_the_others_save_when_the_stores_host_dies(tmp_path, backend):
    """It comes back under its name at another address, as a pod does. The second time it does not come back."""
    faults = [fault("wait", None, 6, "forward"), fault("wait", None, 4, "early", attempt=1)]
    with MultiNodeJob(
        tmp_path, 3, backend, ["--rdzv-endpoint=head:29400", "--rdzv-conf=join_timeout=25"], faults=faults
    ) as job:
        job.start("b", flags=["--node-rank=1"])
        job.start("c", flags=["--node-rank=2"])
        job.await_said("b", "has no address that this node has a route to")
        for attempt, (name, step) in enumerate([("a", 5), ("d", 8)]):
            job.network.publish("head", name)
            job.start(name)
            for rank in range(3):
                job.await_note(attempt=attempt, rank=rank, waiting=True)
            job.kill(name, silently=name == "a")
            job.await_said("b", f"saved step {step} from 2 ranks")
        results = job.finish(75)
    assert job.steps_lost() == 0
    assert all("to resume from step 8" in result.stderr for result in results.values())
