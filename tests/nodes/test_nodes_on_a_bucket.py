"""Nodes that share a bucket, and no disk."""

import shutil

import pytest
from support.buckets import BucketServer
from support.launching import fault
from support.multi_node_job import MultiNodeJob

pytestmark = pytest.mark.nodes


def weights(job):
    (found,) = {note["weights"] for note in job.notes() if "weights" in note}
    return found


def start(job, place, *names):
    """Each host has a working directory of its own, which is all the disk that it uses."""
    for name in names:
        job.start(name, run_dir=place.url, env=place.env, directory=job.directory / "disks" / name)


@pytest.mark.parametrize("sharded", [False, True], ids=["DDP", "FSDP2"])
def test_all_nodes_are_destroyed_with_their_disks_and_new_ones_finish(tmp_path, sharded):
    config = {"epochs": 2, "sharded": sharded, "frozen": True, "step_seconds": 0}
    with MultiNodeJob(tmp_path / "undisturbed", 2, **config) as undisturbed:
        undisturbed.start("a", "b")
        undisturbed.finish()

    faults = [{**fault("exception", None, 5, "forward"), "host": "b"}, fault("wait", None, 7, "forward", attempt=1)]
    with MultiNodeJob(tmp_path / "job", 2, faults=faults, **config) as job:
        place = job.enter_context(BucketServer(job.network.switch)).place()
        start(job, place, "a", "b")
        job.await_note(attempt=1, waiting=True)
        job.await_said("a", "saved step 4")
        for name in ("a", "b"):
            job.network.cut(name)
        for name in ("a", "b"):
            job.kill(name)
        shutil.rmtree(job.directory / "disks")
        start(job, place, "c", "d")
        results = job.finish()
    assert all(f"resumed at step 4, from {place.url}/checkpoints/" in result.stderr for result in results.values())
    assert weights(job) == weights(undisturbed)


def test_the_leader_is_lost_and_a_node_with_an_empty_disk_takes_its_place(tmp_path):
    with MultiNodeJob(tmp_path, 2, faults=[fault("wait", None, 6, "forward")], epochs=2) as job:
        place = job.enter_context(BucketServer(job.network.switch)).place()
        start(job, place, "a", "b")
        for rank in range(2):
            job.await_note(rank=rank, waiting=True)
        job.kill(job.host_of(0), silently=True)
        job.open_gate()
        start(job, place, "c")
        job.finish()
        job.check_training()
    assert {note["start"] for note in job.notes() if note["host"] == "c" and "start" in note} == {5}
