"""Milestones and `safelaunch save`, through slow storage, failures and changes of the leader."""

import itertools
import random

import pytest

from safelaunch.checkpoint import list_folders, read_manifest
from safelaunch.errors import DamagedError
from safelaunch.folder_storage import FILE_SYSTEM
from safelaunch.launcher.saving.schedule import Interval
from safelaunch.launcher.storage.pins import Pins
from safelaunch.launcher.storage.requests import Requests, SaveAnswer, SaveRequest, new_name

from .job import Setup, play, storms

ONE_NODE = Setup(1, 1, ranks=2, steps=14, keep_every=Interval(steps=4))
THREE_NODES = Setup(3, 3, steps=14, keep_every=Interval(steps=4))


def run(setup, plan=lambda job: None, seed=0):
    """The job gets `kept`, the steps of its milestones and pinned checkpoints, and `said`."""

    def begin(job):
        seal, run_dir = job.truth.seal, job.truth.run_dir

        def is_milestone(folder):
            try:
                return read_manifest(folder.path).milestone
            except DamagedError:
                assert folder.name in job.truth.damaged
                return False

        def look():
            pinned, folders = Pins(run_dir, FILE_SYSTEM).read().pinned, list_folders(run_dir / "checkpoints")
            whole = [folder for folder in folders if not folder.unpublished()]
            job.kept = sorted(f.step for f in whole if f.name in pinned or is_milestone(f))
            job.said = "\n".join(line for machine in job.truth.machines for line in machine.lines)
            seal()

        job.truth.seal = look
        plan(job)

    job = play(seed, setup, begin)
    assert job.truth.broken is None, "\n".join(job.truth.log)
    return job


def stall(job, seconds):
    for machine in job.living():
        machine.storage.trouble("storage stall", seconds, lambda: None)


@pytest.mark.parametrize("room", [0, 1 << 30])
@pytest.mark.parametrize("every", [Interval(), Interval(steps=3), Interval(seconds=2.5)], ids=["off", "steps", "time"])
@pytest.mark.parametrize("setup", [ONE_NODE, THREE_NODES], ids=["alone", "nodes"])
def test_milestones_fall_on_the_multiples(setup, every, room):
    job = run(setup.but(checkpoint_every=every, room=room, snapshot_every=Interval(auto=True)))
    assert job.kept == [4, 8, 12] and "milestone" not in job.said


@pytest.mark.parametrize("setup", [ONE_NODE, THREE_NODES], ids=["alone", "nodes"])
def test_a_busy_disk_leaves_out_no_milestone(setup):
    setup = setup.but(keep_every=Interval(steps=2), checkpoint_every=Interval(steps=1), steps=8)
    job = run(setup, lambda job: job.faults.arm("Assign", lambda _: stall(job, 30)))
    assert job.kept == [2, 4, 6, 8] and "a periodic checkpoint was left out" in job.said


@pytest.mark.parametrize("ending", ["exception", None])
@pytest.mark.parametrize("setup", [ONE_NODE, THREE_NODES], ids=["alone", "nodes"])
def test_an_attempt_waits_for_the_milestone_that_is_being_written(setup, ending):
    def slow_down(job):
        """Only the write that has begun."""
        leader = next(machine for machine in job.living() if machine.leads)
        publish = leader.storage.publish

        def late(manifest, data):
            leader.agent.sleep(40 if "step-000000004" in str(manifest) else 0)
            publish(manifest, data)

        leader.storage.publish = late
        if ending:
            job.world.after(1.5, lambda: job.faults.plant(ending))

    job = run(setup.but(steps=7), lambda job: job.faults.arm("Assign", lambda _: slow_down(job)))
    assert job.kept == [4] and len(job.truth.attempts) == 1 + bool(ending)
    assert not ending or job.truth.attempts[1].start.step > 4


def test_a_write_that_wakes_from_its_last_sync_leaves_the_checkpoint_that_was_resumed():
    def slow_down(job):
        leader = next(machine for machine in job.living() if machine.leads)
        publish = leader.storage.publish

        def late(manifest, data):
            publish(manifest, data)
            leader.agent.sleep(15 if "step-000000004" in str(manifest) else 0)

        leader.storage.publish = late
        job.world.after(1.5, lambda: job.faults.plant("SIGKILL"))

    setup = Setup(1, 1, steps=30, checkpoint_every=Interval(steps=4), keep=99, rescue_timeout=5.0)
    job = run(setup, lambda job: job.faults.arm("Assign", lambda _: slow_down(job)))
    assert job.truth.attempts[1].start.step == 4 and "the storage took nothing" in job.said
    assert not any("removes step-000000004" in line for line in job.truth.log)


def test_a_milestone_whose_write_fails_is_made_up_for_and_says_so():
    def plan(job):
        job.faults.arm("Assign", lambda leader: job.faults.plant("full disk", leader, seconds=2))

    job = run(ONE_NODE.but(checkpoint_every=Interval(steps=7)), plan)
    assert job.kept == [7, 8, 12]
    assert "the milestone of step 4 is of step 7 instead: No space left on device" in job.said


def test_the_time_of_a_milestone_counts_on_across_restarts():
    def plan(job):
        def fail_soon(_):
            job.world.after(5, lambda: job.faults.plant("exception"))
            job.world.after(3, lambda: job.faults.arm("start", fail_soon))

        job.faults.arm("start", fail_soon)

    job = run(ONE_NODE.but(keep_every=Interval(seconds=12.0), steps=40), plan)
    starts = [attempt.start.step or 0 for attempt in job.truth.attempts.values()]
    assert max(b - a for a, b in itertools.pairwise(starts)) < 8
    assert len(job.kept) >= 2 and all(8 <= b - a <= 18 for a, b in itertools.pairwise([0, *job.kept]))


class Asker:
    """What `safelaunch save --keep` does, on the simulated clock."""

    def __init__(self, job, beats=10**6):
        self.answer, self.asked_at = None, max((step for _, step in job.truth.newest.randoms), default=0)
        self._job, self._requests, self._name = job, Requests(job.truth.run_dir, FILE_SYSTEM), new_name()
        self._beat(beats)

    def _beat(self, left):
        self._requests.put(self._name, SaveRequest(left, keep=True))
        if (answer := self._requests.get(self._name, SaveAnswer)) is not None:
            self.answer = answer
            self._requests.remove([self._name])
        elif left:
            self._job.world.after(0.25, lambda: self._beat(left - 1))


def asking(askers, then=lambda job, leader: None, **options):
    def plan(job):
        def ask(leader):
            askers.append(Asker(job, **options))
            then(job, leader)

        job.faults.arm("start", lambda leader: job.world.after(4, lambda: ask(leader)))

    return plan


REQUESTED = THREE_NODES.but(keep_every=Interval(), request_seconds=1.0, steps=20)


@pytest.mark.parametrize("fault", [None, "exception", "crash"])
@pytest.mark.parametrize("moment", ["Notice", "publish"])
def test_a_request_outlives_attempts_and_leaders(moment, fault):
    def then(job, leader):
        if fault is not None:
            job.faults.arm(moment, lambda _: job.faults.plant(fault, leader))

    job = run(REQUESTED, asking(askers := [], then))
    step = int(askers[0].answer.checkpoint.split("-")[1])
    assert step in job.kept and askers[0].asked_at <= step < 20 and len(job.truth.attempts) == 1 + bool(fault)


def test_a_request_whose_command_has_died_has_no_effect():
    assert run(REQUESTED, asking([], beats=0)).kept == []


@pytest.mark.parametrize("seed", [*range(3), *(pytest.param(seed, marks=pytest.mark.slow) for seed in range(3, 15))])
def test_storms_with_milestones_and_requests(seed):
    def plan(job):
        def ask():
            if job.truth.attempts:
                Asker(job, beats=200)

        storms(job)
        for _ in range(4):
            job.world.after(job.world.random.uniform(5, 100), ask)

    every = random.Random(seed).choice([Interval(steps=5), Interval(steps=9), Interval(seconds=11.0)])
    assert run(Setup.draw(seed).but(keep_every=every, request_seconds=1.0), plan, seed).kept
