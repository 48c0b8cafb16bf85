"""Nodes that come and go, on hosts in network namespaces. Run with `scripts/test -m nodes`."""

import signal

import pytest
from fleet import Fleet
from harness import fault

pytestmark = pytest.mark.nodes


def test_two_nodes_grow_to_three_shrink_to_one_and_grow_again(tmp_path):
    with Fleet(tmp_path, "1:3", flags=["--max-restarts=0"]) as fleet:

        def settles_at(nodes):
            """Nodes that are started together may be taken in one by one."""
            fleet.await_note(ranks=nodes, done=3, after=len(fleet.notes()))

        fleet.start("a", "b")
        settles_at(2)
        fleet.start("c")
        settles_at(3)
        for left in (2, 1):
            leader = next(note["host"] for note in reversed(fleet.notes()) if note["rank"] == 0)
            mark = len(fleet.notes())
            fleet.jobs[leader].process.send_signal(signal.SIGTERM)
            assert "no finished step lost" in fleet.leave(leader, 143).stderr
            fleet.await_note(ranks=left, done=3, after=mark)
        fleet.start("d", "e")
        settles_at(3)
        assert len(fleet.finish()) == 3
        fleet.check_training()
    assert all(found["exact"] for found in fleet.checkpoints().values())
    assert len({tuple(note["words"]) for note in fleet.notes() if "words" in note}) == 1


def test_a_spare_takes_over_from_a_node_that_keeps_failing(tmp_path):
    faults = [{**fault("exception", None, 3, "early", attempt=None), "host": "b"}]
    with Fleet(tmp_path, 2, faults=[fault("wait", None, 2, "forward"), *faults]) as fleet:
        fleet.start("a", "b")
        fleet.await_note(waiting=True)
        fleet.start("c")
        fleet.await_said("c", "waits as a spare")
        fleet.open_gate()
        assert "b was the root cause 3 times in a row, and leaves the job" in fleet.leave("b", 75).stderr
        fleet.await_training(3, 2, steps=5)
        assert fleet.finish().keys() == {"a", "c"}
        fleet.check_training()


def test_below_the_minimum_the_job_waits_and_its_leader_may_die_meanwhile(tmp_path):
    with Fleet(tmp_path, "3:4", ipv6=True, flags=["--rdzv-conf=last_call_timeout=0"]) as fleet:
        fleet.start("a", "b", "c")
        fleet.await_training(0, 3)
        leader, other = fleet.host_of(0), fleet.host_of(2)
        fleet.jobs[other].process.send_signal(signal.SIGTERM)
        fleet.leave(other, 143)
        fleet.await_said(leader, "waiting for more nodes: the job has 2 nodes")
        fleet.kill(leader, silently=True)
        fleet.start("d", "e")
        fleet.await_training(1, 3)
        fleet.finish()
        fleet.check_training()


def test_state_that_differs_by_rank_keeps_the_job_at_its_size(tmp_path):
    with Fleet(tmp_path, "2:3", per_rank=True, flags=["--rdzv-conf=last_call_timeout=0"]) as fleet:
        fleet.start("a", "b")
        fleet.await_training(0, 2)
        fleet.start("c")
        fleet.await_said("a", "c stays a spare for now: the state loads only on this many ranks")
        fleet.jobs["b"].process.send_signal(signal.SIGTERM)
        fleet.leave("b", 143)
        fleet.await_training(1, 2)
        fleet.finish()
        fleet.check_training()


def test_the_same_id_can_be_submitted_again_however_the_job_ended(tmp_path):
    with Fleet(tmp_path, 2, epochs=2, faults=[fault("exception", 1, 6, "forward", attempt=None)]) as fleet:
        fleet.start("a", "b")
        for result in fleet.finish(1).values():
            assert "the third time that step 6 has failed" in result.stderr
        fleet.config["faults"] = [fault("hang", 0, 9, "forward")]
        fleet.start("a", "b")
        fleet.await_note(step=9)
        fleet.kill("a")
        fleet.kill("b")
        for epochs, step in ((2, "resumed at step"), (3, "resumed at step 24")):
            fleet.config.update(faults=[], epochs=epochs)
            fleet.start("a", "b")
            assert all(step in result.stderr for result in fleet.finish().values())
    assert max(found["step"] for found in fleet.checkpoints().values()) == 36


def test_lightning_follows_the_number_of_nodes(tmp_path):
    """The script says four."""
    with Fleet(tmp_path, "1:2", script="lit_elastic.py", flags=["--rdzv-conf=last_call_timeout=0"]) as fleet:
        fleet.start("a")
        fleet.await_training(0, 1)
        fleet.start("b")
        fleet.await_training(1, 2)
        fleet.kill("a")
        fleet.await_training(2, 1)
        fleet.finish()
        fleet.check_training()


def test_a_run_directory_that_is_not_shared(tmp_path):
    """Both hosts have a folder at that path. Only a job that protects its state, or names the folder, needs one."""
    with Fleet(tmp_path, 2) as fleet:
        for name in ("run", "safelaunch-runs"):
            (tmp_path / name).mkdir()
            fleet.lab.host("b").run(f"mount -t tmpfs none {tmp_path / name}")
        for run_dir in ("run", None):
            fleet.start("a", "b", run_dir=run_dir)
            for result in fleet.finish(2).values():
                assert "is not on storage that all nodes share" in result.stderr
        fleet.script = "unchanged_nodes.py"
        fleet.start("a", "b", run_dir=None)
        assert all("KeyError: 'on the last rank'" in result.stderr for result in fleet.finish(1).values())


def test_a_misconfigured_newcomer_does_not_disturb_the_job(tmp_path):
    with Fleet(tmp_path, "1:2", flags=["--rdzv-conf=last_call_timeout=0"]) as fleet:
        fleet.start("a")
        fleet.await_training(0, 1)
        fleet.start("b", flags=["--nnodes=1:3"])
        assert "the nodes disagree on --nnodes: b has 1:3, and a has 1:2" in fleet.leave("b", 2).stderr
        listening = fleet.lab.host("a").run("ss -Hltn").split()[3::5]
        assert listening and all(place.startswith(f"{fleet.lab.host('a').address}:") for place in listening)
        fleet.finish()
    assert {note["attempt"] for note in fleet.notes()} == {0}
