"""Sick nodes, on hosts in network namespaces. A host is sick while there is a file `sick-HOST`, which is its check."""

import json

import pytest
from support.launching import fault, train
from support.multi_node_job import SAMPLES, SPARE, MultiNodeJob
from support.network import follow

pytestmark = pytest.mark.nodes

CHECK = "--health-check=if [ -e sick-$(hostname) ]; then . ./sick-$(hostname); fi"
FAILS = "echo the fan has stopped; exit 1"
FAULTS = [fault("wait", None, 5, "forward"), fault("exception", 1, 6, "forward")]
# With no copies, each node has the only one of its part of the rescue.
SHARDED = {"sharded": True, "epochs": 2}


@pytest.fixture(scope="module")
def weights(tmp_path_factory):
    train(directory := tmp_path_factory.mktemp("undisturbed"), "elastic.py", samples=SAMPLES, **SHARDED).succeeded()
    return {json.loads(line).get("weights") for line in (directory / "notes.jsonl").read_text().splitlines()}


def job_in(directory, *flags):
    return MultiNodeJob(directory, 2, flags=[CHECK, "--peer-copies=0", *flags], faults=FAULTS, **SHARDED)


def check_end(job, weights):
    job.check_training()
    assert {note.get("weights") for note in job.notes()} == weights


@pytest.mark.parametrize(
    ("rank", "check", "reason"),
    [
        (0, FAILS, "ended with status 1: the fan has stopped"),
        (1, FAILS, "ended with status 1: the fan has stopped"),
        # Longer than --node-timeout, so the node would be taken for lost if its heartbeats waited.
        (1, "sleep 999", "did not end within 10 s"),
    ],
    ids=["leader", "follower", "hung check"],
)
def test_a_spare_takes_the_place_of_a_sick_node(tmp_path, weights, rank, check, reason):
    with job_in(tmp_path, "--health-timeout=10") as job:
        job.start("a", "b")
        sick, well = job.host_of(rank), job.host_of(1 - rank)
        job.start("c")
        job.await_said("c", SPARE)
        (tmp_path / f"sick-{sick}").write_text(check)
        job.open_gate()
        assert f"error: this node has failed a health check: --health-check {reason}" in job.leave(sick, 75).stderr
        results = job.finish()
        check_end(job, weights)
    assert results.keys() == {well, "c"} and sick not in {note["host"] for note in job.notes() if note["attempt"]}
    assert all(f"{sick} is left out: --health-check {reason}" in result.stderr for result in results.values())


def test_a_sick_spare_is_never_taken_in(tmp_path, weights):
    """One is sick when it comes, and one by the time that it is needed."""
    with job_in(tmp_path) as job:
        job.start("a", "b")
        follower = job.host_of(1)
        (tmp_path / "sick-c").write_text(FAILS)
        (tmp_path / "sick-d").write_text(f"echo '{FAILS}' > sick-d; echo passed >> log; exit 0")
        job.start("c", "d")
        job.leave("c", 75)
        assert follow(tmp_path / "log", bool)
        (tmp_path / f"sick-{follower}").write_text(FAILS)
        job.open_gate()
        job.leave(follower, 75)
        job.leave("d", 75)
        job.start("e")
        job.finish()
        check_end(job, weights)
    assert {note["host"] for note in job.notes()} == {"a", "b", "e"}


def test_when_all_are_sick_they_save_first(tmp_path, weights):
    with job_in(tmp_path) as job:
        job.start("a", "b")
        job.await_note(waiting=True)
        for name in "ab":
            (tmp_path / f"sick-{name}").write_text(FAILS)
        assert all("to resume from step 5" in result.stderr for result in job.finish(75).values())
        job.config["faults"] = []
        job.start("c", "d")
        assert all("resumed at step 5" in result.stderr for result in job.finish().values())
    assert {note.get("weights") for note in job.notes()} == weights


def test_a_missing_command_is_bad_usage_only_if_every_node_lacks_it(tmp_path):
    with MultiNodeJob(
        tmp_path, 2, "static", ["--rdzv-endpoint=head:29500", "--health-check=./check-$(hostname)"]
    ) as job:
        job.network.publish("head", "a")
        for status in (2, 75):
            job.start("a", flags=["--node-rank=0"])
            job.start("b", flags=["--node-rank=1"])
            assert "check-a: not found" in job.leave("a", status).stderr
            if status == 2:
                job.leave("b", 2)
                (tmp_path / "check-b").symlink_to("/bin/true")
        job.await_said("b", "a is left out")
    assert not job.notes()


def test_the_others_are_told_that_no_spare_can_stand_in_for_the_host_of_the_store(tmp_path):
    flags = [CHECK, "--rdzv-endpoint=head:29400"]
    with MultiNodeJob(tmp_path, 2, "c10d", flags, faults=FAULTS) as job:
        job.network.publish("head", "a")
        job.start("a", "b")
        job.await_note(waiting=True)
        (tmp_path / "sick-a").write_text(FAILS)
        job.open_gate()
        job.leave("a", 75)
        job.await_said("b", "it serves the job's store, so a spare cannot take its place until a is back")
