"""Nodes that come and go, on hosts in network namespaces."""

import signal

import pytest
from support.launching import fault
from support.multi_node_job import MultiNodeJob

pytestmark = pytest.mark.nodes


def test_two_nodes_grow_to_three_shrink_to_one_and_grow_again(tmp_path):
    with MultiNodeJob(tmp_path, "1:3", flags=["--max-restarts=0"]) as job:

        def grow_to(nodes, *names):
            """Nodes that are started together may be taken in one by one."""
            mark = len(job.notes())
            job.start(*names)
            job.await_note(ranks=nodes, done=3, after=mark)

        grow_to(2, "a", "b")
        grow_to(3, "c")
        for left in (2, 1):
            leader = next(note["host"] for note in reversed(job.notes()) if note["rank"] == 0)
            mark = len(job.notes())
            job.agents[leader].process.send_signal(signal.SIGTERM)
            assert "no finished step lost" in job.leave(leader, 143).stderr
            job.await_note(ranks=left, done=3, after=mark)
        grow_to(3, "d", "e")
        assert len(job.finish()) == 3
        job.check_training()
    assert all(found["exact"] for found in job.checkpoints().values())
    assert len({tuple(note["words"]) for note in job.notes() if "words" in note}) == 1


def test_a_spare_takes_over_from_a_node_that_keeps_failing(tmp_path):
    faults = [{**fault("exception", None, 3, "early", attempt=None), "host": "b"}]
    with MultiNodeJob(tmp_path, 2, faults=[fault("wait", None, 2, "forward"), *faults]) as job:
        job.start("a", "b")
        job.await_note(waiting=True)
        job.start("c")
        job.await_said("c", "waits as a spare")
        job.open_gate()
        assert "b was the root cause 3 times in a row, and leaves the job" in job.leave("b", 75).stderr
        job.await_training(3, 2, steps=5)
        assert job.finish().keys() == {"a", "c"}
        job.check_training()


def test_below_the_minimum_the_job_waits_and_its_leader_may_die_meanwhile(tmp_path):
    with MultiNodeJob(tmp_path, "3:4", ipv6=True, flags=["--rdzv-conf=last_call_timeout=0"]) as job:
        job.start("a", "b", "c")
        job.await_training(0, 3)
        leader, other = job.host_of(0), job.host_of(2)
        job.agents[other].process.send_signal(signal.SIGTERM)
        job.leave(other, 143)
        job.await_said(leader, "waiting for more nodes: the job has 2 nodes")
        job.kill(leader, silently=True)
        job.start("d", "e")
        job.await_training(1, 3)
        job.finish()
        job.check_training()


def test_state_that_differs_by_rank_keeps_the_job_at_its_size(tmp_path):
    with MultiNodeJob(tmp_path, "2:3", per_rank=True, flags=["--rdzv-conf=last_call_timeout=0"]) as job:
        job.start("a", "b")
        job.await_training(0, 2)
        job.start("c")
        job.await_said("a", "c stays a spare for now: the state loads only on this many ranks")
        job.agents["b"].process.send_signal(signal.SIGTERM)
        job.leave("b", 143)
        job.await_training(1, 2)
        job.finish()
        job.check_training()


def test_the_same_id_can_be_submitted_again_however_the_job_ended(tmp_path):
    with MultiNodeJob(tmp_path, 2, epochs=2, faults=[fault("exception", 1, 6, "forward", attempt=None)]) as job:
        job.start("a", "b")
        for result in job.finish(1).values():
            assert "the third time that step 6 has failed" in result.stderr
        job.config["faults"] = [fault("hang", 0, 9, "forward")]
        job.start("a", "b")
        job.await_note(step=9)
        job.kill("a")
        job.kill("b")
        for epochs, step in ((2, "resumed at step"), (3, "resumed at step 24")):
            job.config.update(faults=[], epochs=epochs)
            job.start("a", "b")
            assert all(step in result.stderr for result in job.finish().values())
    assert max(found["step"] for found in job.checkpoints().values()) == 36


def test_lightning_follows_the_number_of_nodes(tmp_path):
    """The script says four."""
    with MultiNodeJob(tmp_path, "1:2", script="lit_elastic.py", flags=["--rdzv-conf=last_call_timeout=0"]) as job:
        job.start("a")
        job.await_training(0, 1)
        job.start("b")
        job.await_training(1, 2)
        job.kill("a")
        job.await_training(2, 1)
        job.finish()
        job.check_training()


def test_a_run_directory_that_is_not_shared(tmp_path):
    """Both hosts have a folder at that path. Only a job that protects its state, or names the folder, needs one."""
    with MultiNodeJob(tmp_path, 2) as job:
        for name in ("run", "safelaunch-runs"):
            (tmp_path / name).mkdir()
            job.network.host("b").run(f"mount -t tmpfs none {tmp_path / name}")
        for run_dir in ("run", None):
            job.start("a", "b", run_dir=run_dir)
            for result in job.finish(2).values():
                assert "is not on storage that all nodes share" in result.stderr
        job.script = "unchanged_nodes.py"
        job.start("a", "b", run_dir=None)
        assert all("KeyError: 'on the last rank'" in result.stderr for result in job.finish(1).values())


def test_a_misconfigured_newcomer_does_not_disturb_the_job(tmp_path):
    with MultiNodeJob(tmp_path, "1:2", flags=["--rdzv-conf=last_call_timeout=0"]) as job:
        job.start("a")
        job.await_training(0, 1)
        job.start("b", flags=["--nnodes=1:3"])
        assert "the nodes disagree on --nnodes: b has 1:3, and a has 1:2" in job.leave("b", 2).stderr
        listening = job.network.host("a").run("ss -Hltn").split()[3::5]
        assert listening and all(place.startswith(f"{job.network.host('a').address}:") for place in listening)
        job.finish()
    assert {note["attempt"] for note in job.notes()} == {0}


def test_a_node_whose_mount_is_amiss_is_replaced_and_ends_no_job(tmp_path):
    with MultiNodeJob(tmp_path, "1:3", flags=["--rdzv-conf=last_call_timeout=0"]) as job:
        job.start("a")
        job.await_training(0, 1)
        job.network.host("missing").run(f"mount -t tmpfs none {job.run}")
        job.network.host("readonly").run(f"mount --bind {job.run} {job.run}; mount -o remount,ro,bind {job.run}")
        job.start("missing", "readonly")
        assert "is not on storage that all nodes share" in job.leave("missing", 75).stderr
        assert "Read-only file system" in job.leave("readonly", 75).stderr
        job.finish()
        # A leader that lacks the mount must not begin the run anew.
        job.flags = ["--nnodes=2", f"--master-addr={job.network.host('missing').address}"]
        for rank, name in enumerate(["missing", "a"]):
            job.start(name, flags=[f"--node-rank={rank}"])
        assert all("while the leader's is new" in result.stderr for result in job.finish(75).values())
    assert {note["attempt"] for note in job.notes()} == {0}


def test_a_replacement_that_comes_before_its_predecessor_has_gone_ends_no_job(tmp_path):
    with MultiNodeJob(tmp_path, 2, "static", ["--rdzv-endpoint=head:29500"]) as job:
        job.network.publish("head", "a")
        job.start("a", flags=["--node-rank=0"])
        job.start("b", flags=["--node-rank=1"])
        job.await_training(0, 2)
        job.start("c", flags=["--node-rank=1"])
        assert "b and c both have --node-rank 1" in job.leave("c", 75).stderr
        job.finish()
