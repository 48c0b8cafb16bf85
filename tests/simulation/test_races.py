"""The leader's races, each set up on purpose. Every history is also checked against all promises."""

import itertools
import math

import pytest

from safelaunch.launcher.saving.schedule import Interval
from safelaunch.launcher.storage import retention

from .job import Setup, play
from .machine import SimulatedRun
from .rank import GROUP_TIMEOUT
from .storage import UnreliableStorage

ONE_NODE = Setup(1, 1, ranks=3, steps=10)
THREE_NODES = Setup(3, 3, steps=10)


@pytest.fixture(params=range(2))
def history(request):
    """Plays a job, in which `plan` gets the job and its first leader once that has trained for a few steps."""

    def run(setup, plan, **changes):
        def begin(job):
            job.faults.arm("start", lambda leader: job.world.after(3.5, lambda: plan(job, leader)))

        job = play(request.param, setup.but(**changes), begin)
        assert job.truth.broken is None, "\n".join(job.truth.log)
        return job

    return run


def during(moment, kind, first="exception", **details):
    """A rank fails, and the leader's node has another fault at that moment of the recovery."""

    def plan(job, leader):
        job.faults.plant(first, job.truth.newest.ranks[2].machine, rank=2)
        job.faults.arm(moment, lambda _: job.faults.plant(kind, leader, **details))

    return plan


def steps_lost(job):
    """By each restart."""
    attempts = [job.truth.attempts[number] for number in sorted(job.truth.attempts)]
    pairs = itertools.pairwise(attempts)
    return [
        max([last.start.step or 0, *(step for _, step in last.randoms)]) - (attempt.start.step or 0)
        for last, attempt in pairs
    ]


def root_causes(machine):
    return [line for line in machine.lines if line.startswith("rank ") and "\n" in line]


def has_said(job, words):
    return any(words in line for machine in job.truth.machines for line in machine.lines)


@pytest.mark.parametrize("moment", ["Notice", "Digest", "Write", "hold"])
def test_an_heir_finishes_the_rescue_of_a_leader_that_crashes(history, moment):
    job = history(THREE_NODES, during(moment, "crash"))
    assert steps_lost(job) == [0]
    for survivor in job.truth.attempts[0].machines[1:]:
        assert sum("ValueError" in line for line in root_causes(survivor)) == 1


@pytest.mark.parametrize("kind", ["dying writer", "failing writer", "stalled writer"])
def test_the_share_of_a_writer_goes_to_another(history, kind):
    def plan(job, leader):
        job.faults.plant("exception", rank=2)
        job.faults.arm("Write", lambda _: job.faults.plant(kind, rank=0, seconds=1000))

    job = history(ONE_NODE, plan)
    assert steps_lost(job) == [0] and has_said(job, "another rank takes its share")


def test_a_signal_during_a_rescue_lets_it_finish(history):
    job = history(ONE_NODE, during("Write", "signal", seconds=30))
    assert steps_lost(job) == [0] and job.truth.machines[0].status == 143


@pytest.mark.parametrize("moment", ["claim", "record"])
def test_a_leader_that_freezes_between_attempts_does_not_take_the_job_back(history, moment):
    def plan(job, leader):
        during(moment, "freeze", seconds=20)(job, leader)
        job.faults.arm(moment, lambda _: job.faults.plant("newcomer"))

    job = history(THREE_NODES, plan, steps=25)
    (finished,) = [attempt for attempt in job.truth.attempts.values() if attempt.finishers]
    assert job.truth.attempts[0].machines[0] not in finished.machines and len(finished.finishers) == 3


def test_a_shard_is_saved_from_a_checkpoint_that_was_being_written_when_its_rank_died(history):
    def plan(job, leader):
        job.faults.arm("publish", lambda _: job.faults.plant("storage stall", seconds=10))
        job.faults.arm("publish", lambda _: job.faults.plant("SIGKILL"))

    job = history(ONE_NODE, plan, layout="sharded", checkpoint_every=Interval(steps=6))
    assert job.truth.attempts[1].start.step == 6


def test_a_failure_during_the_save_for_a_newcomer_is_shown(history):
    def plan(job, leader):
        job.faults.plant("newcomer")
        job.faults.arm("Write", lambda _: job.faults.plant("SIGKILL", leader, rank=1))

    job = history(Setup(1, 2, first=1, ranks=3, steps=20), plan, kill_seconds=0.9)
    assert steps_lost(job) == [0] and has_said(job, "killed by SIGKILL")
    assert job.truth.attempts[1].start.world_size == 6


def test_a_death_during_the_last_save_is_shown_before_its_outcome(history):
    def plan(job, leader):
        job.faults.arm("Write", lambda _: job.faults.plant("SIGKILL", rank=0))

    job = history(ONE_NODE, plan, layout="sharded", kill_seconds=0.9)
    assert has_said(job, "killed by SIGKILL") and not has_said(job, "last state is not saved")


def test_a_victim_that_aborts_is_not_blamed_while_the_cause_is_still_exiting(history):
    job = history(ONE_NODE, lambda job, _: job.faults.plant("SIGKILL", rank=2), victims="abort", kill_seconds=1.0)
    assert job.truth.checks["victims"] and "SIGKILL" in root_causes(job.truth.machines[0])[0]


def test_a_hang_is_found_between_checkpoints_that_pause_the_ranks(history):
    job = history(ONE_NODE, lambda job, _: job.faults.plant("hang"), room=0, checkpoint_every=Interval(seconds=6.0))
    assert has_said(job, "is stuck") and steps_lost(job) == [0]


def test_a_leader_that_wakes_to_find_its_checkpoint_pruned_by_its_successor_gives_way(history, monkeypatch):
    monkeypatch.setattr(retention, "OTHERS", 0)  # so that the successor need not fail twice to push the rescue out

    def plan(job, leader):
        during("verify", "freeze", seconds=35)(job, leader)
        job.faults.arm("verify", lambda _: job.faults.plant("newcomer"))

    job = history(THREE_NODES, plan, steps=40, checkpoint_every=Interval(steps=8), room=0, tables=False)
    assert has_said(job, "is missing")
    assert {machine.status for machine in job.truth.machines} == {0}


def test_a_launch_that_another_has_superseded_is_not_handed_on_from_node_to_node(history):
    """One node of the first launch sleeps through all of the second, and then meets the nodes that replace that."""

    def plan(job, leader):
        (sleeper,) = [machine for machine in job.living() if machine is not leader]

        def end_the_second_launch(_):
            for machine in job.truth.newest.machines:
                job.faults.plant("crash", machine)
            sleeper.agent.resume()

        job.truth.note_trouble(sleeper, math.inf)
        sleeper.agent.pause()
        job.faults.plant("crash", leader)
        job.faults.plant("newcomer")
        job.faults.arm("Assign", end_the_second_launch)

    job = history(Setup(2, 2, steps=10), plan, checkpoint_every=Interval(steps=6))
    assert has_said(job, "another launch has taken over")


def test_no_attempt_starts_unfenced_because_the_storage_failed_before_anything_was_protected():
    def plan(job):
        job.faults.arm("claim", lambda leader: job.faults.plant("full disk", leader, seconds=1))

    job = play(0, THREE_NODES, plan)
    assert job.truth.broken is None and has_said(job, "cannot record the attempt")


def test_a_node_that_is_silent_for_a_moment_is_not_blamed_for_the_hang_of_another(history):
    def plan(job, leader):
        job.faults.plant("hang", leader)
        job.world.after(GROUP_TIMEOUT - 2.5, lambda: job.faults.plant("freeze", job.truth.newest.ranks[1].machine, 6))

    job = history(THREE_NODES, plan)
    assert has_said(job, "rank 0 is stuck")


def stall(job, rank, seconds):
    """As a worker does that is swapped out, or gets no processor."""
    (worker := job.truth.newest.ranks[rank]).pause()
    job.world.after(seconds, worker.resume)


@pytest.mark.parametrize("seconds", [1.2, 4])
def test_ranks_that_are_slow_to_answer_after_a_hang_lose_no_step(history, seconds):
    def plan(job, leader):
        job.faults.plant("hang", rank=2)
        job.faults.arm("Notice", lambda _: [stall(job, rank, seconds) for rank in range(3)])

    job = history(ONE_NODE, plan)
    assert has_said(job, "rank 2 is stuck") and steps_lost(job) == [0]


def test_a_rank_that_falls_silent_as_it_waits_is_not_blamed_for_the_hang_of_another(history):
    def plan(job, leader):
        job.faults.plant("hang", rank=2)
        job.world.after(18.5, lambda: stall(job, 0, 5.5))

    job = history(ONE_NODE, plan, hang_seconds=20.0, layout="sharded")
    assert has_said(job, "rank 2 is stuck; ranks 0-1 wait in all_reduce") and steps_lost(job) == [0]


def test_a_job_that_was_suspended_and_wakes_into_a_checkpoint_has_not_hung(history):
    def plan(job, leader):
        job.faults.plant("freeze", leader, seconds=40)

    setup = ONE_NODE.but(ranks=1, step_seconds=2.0, hang_seconds=20.0)
    job = history(setup, plan, room=0, checkpoint_every=Interval(seconds=6.0))
    assert len(job.truth.attempts) == 1


def test_an_heir_blames_no_rank_for_the_signal_with_which_its_leader_was_ending_them():
    """Nothing is protected yet, so the survivors of a lost node get SIGTERM."""

    def plan(job):
        def lose(leader):
            job.faults.plant("crash", next(machine for machine in reversed(job.living()) if machine is not leader))
            job.faults.arm("Signal", lambda _: job.faults.plant("crash", leader))

        job.faults.arm("start", lose)

    job = play(0, Setup(2, 4, first=4, steps=3), plan)
    assert job.truth.broken is None and has_said(job, "lost the leader")


@pytest.mark.parametrize("is_held", [False, True])
def test_an_heir_goes_on_from_a_rescue_when_the_only_stored_checkpoint_is_damaged(is_held):
    """The leader is lost with a rescue in memory, or else before there is one."""

    def strike(job, leader):
        (name,) = job.truth.published
        (job.truth.run_dir / "checkpoints" / name / "manifest.json").write_text("damaged")
        job.truth.note_damage(name)
        if is_held:
            job.faults.plant("exception", job.truth.newest.ranks[2].machine, rank=2)
            job.faults.arm("start", lambda _: job.faults.plant("crash", leader))
        else:
            job.faults.plant("crash", leader)

    def plan(job):
        job.faults.arm("start", lambda leader: job.world.after(9.5, lambda: strike(job, leader)))

    job = play(0, THREE_NODES.but(steps=13, checkpoint_every=Interval(steps=6)), plan)
    assert job.truth.broken is None and not any(steps_lost(job)), "\n".join(job.truth.log)
    assert len(job.truth.attempts) == 2 + is_held and not has_said(job, "from scratch")


def test_a_periodic_checkpoint_that_is_being_published_at_the_end_is_no_debris(monkeypatch):
    """Its manifest comes between the last sweep's look for one and the removal, if there is to be a removal."""
    publish, retract, removing = UnreliableStorage.publish, UnreliableStorage.retract, []

    def publish_late(storage, manifest, data):
        for _ in range(500 * ("step-000000008" in manifest.parent.name)):
            if not removing:
                storage._pause(0.01)
        publish(storage, manifest, data)

    def retract_slowly(storage, manifest):
        if "step-000000008" in manifest.parent.name:
            removing.append(manifest)
            storage._pause(0.05)
        retract(storage, manifest)

    monkeypatch.setattr(UnreliableStorage, "publish", publish_late)
    monkeypatch.setattr(UnreliableStorage, "retract", retract_slowly)
    monkeypatch.setattr(SimulatedRun, "is_idle", False)  # the agent stays for its last sweep
    job = play(0, ONE_NODE.but(checkpoint_every=Interval(steps=4)), lambda _: None)
    assert job.truth.broken is None and not removing and has_said(job, "saved step 10"), "\n".join(job.truth.log)
