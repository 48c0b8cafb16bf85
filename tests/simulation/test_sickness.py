"""Sick nodes that hold the only copy of a rescue, and what the simulation says when the rules for them are broken."""

import pytest

from safelaunch.launcher.leader.triage import Triage

from .job import Setup, play

ALONE = Setup(1, 1, ranks=2, layout="sharded", checks_health=True)
THREE = Setup(3, 3, first=3, layout="sharded", peer_copies=0, checks_health=True)


def sicken(who, trouble=None, everywhere=False, seconds=100, of_space=False):
    """After a rescue. The storage's trouble is the sick node's own, or all nodes'."""

    def strike(job, leader):
        sick = {"leader": [leader], "follower": [m for m in job.living() if m is not leader][:1], "all": job.living()}
        for machine in sick[who]:
            machine.sickness, machine.lacks_space = "planted sickness", of_space
        for machine in (job.living() if everywhere else sick[who]) if trouble else ():
            machine.storage.trouble(trouble, seconds, lambda: None)

    def plan(job):
        job.world.after(12, lambda: job.faults.plant("exception"))
        job.faults.arm("rescued", lambda leader: strike(job, leader))

    return plan


def steps_lost(job):
    return job.truth.tiers.rescues[0].step - (job.truth.attempts[min(set(job.truth.attempts) - {0})].start.step or 0)


@pytest.mark.parametrize("everywhere", [False, True])
@pytest.mark.parametrize("trouble", [None, "storage error", "full disk", "storage stall"])
@pytest.mark.parametrize(("setup", "who"), [(ALONE, "leader"), (THREE, "leader"), (THREE, "follower"), (THREE, "all")])
def test_no_step_goes_with_a_sick_node(setup, who, trouble, everywhere):
    job = play(0, setup, sicken(who, trouble, everywhere))
    assert job.truth.broken is None and steps_lost(job) == 0, "\n".join(job.truth.log)
    assert {machine.status for machine in job.truth.machines if machine.sickness} == {75}


@pytest.mark.parametrize("who", ["leader", "follower"])
def test_a_sick_node_that_will_never_reach_the_storage_hands_over(who):
    job = play(0, THREE, sicken(who, "storage error", seconds=10_000))
    assert job.truth.broken is None and steps_lost(job) == 0, "\n".join(job.truth.log)


def test_without_the_handing_over_steps_are_lost(monkeypatch):
    monkeypatch.setattr(Triage, "_hand_over", lambda _: None)
    monkeypatch.setattr(Triage, "_is_handed_over", lambda _: True)
    assert steps_lost(play(0, THREE, sicken("follower", "storage error"))) > 0


def test_a_roster_that_is_not_cleared_breaks_a_promise(monkeypatch):
    monkeypatch.setattr(Triage, "_examine", lambda *_: True)
    assert play(0, THREE, sicken("follower")).truth.broken.promise == "health"


@pytest.mark.parametrize(("setup", "who"), [(ALONE, "leader"), (THREE, "leader"), (THREE, "all")])
@pytest.mark.parametrize("trouble", [None, "full disk"])
def test_a_full_folder_ends_no_node_while_a_rescue_cannot_be_written(setup, who, trouble):
    job = play(0, setup.but(steps=60), sicken(who, trouble, everywhere=True, seconds=30, of_space=True))
    assert job.truth.broken is None and steps_lost(job) == 0, "\n".join(job.truth.log)
    assert {machine.status for machine in job.truth.machines if machine.sickness} == {0 if trouble else 75}


def test_a_round_waits_for_the_storage_only_once(monkeypatch):
    monkeypatch.setattr(Triage, "_hand_over", lambda _: None)
    part, waits = Triage._part, []

    def timed(triage):
        began = triage._clock.now()
        part(triage)
        waits.append(triage._clock.now() - began)

    monkeypatch.setattr(Triage, "_part", timed)
    play(0, THREE, sicken("follower", "storage error", seconds=400))
    assert len(waits) > 1 and 120 <= sum(waits) < 2 * 120
