"""The ranks find what is wrong with a checkpoint as they read it, and the nodes then find out why."""

import random

import pytest

from safelaunch.checkpoint import CATALOG, INDEX, SMALL_STATE
from safelaunch.launcher.saving import backlog
from safelaunch.launcher.saving.schedule import Interval

from .job import AMPLE, Setup
from .memory import flipped
from .test_verifying import recovery, rescue, resumed_from_the_rescue, said, statuses

THREE_NODES = Setup(
    3, 3, ranks=2, layout="sharded", steps=20, step_seconds=0.5, keep=3, checkpoint_every=Interval(steps=1)
)
ONE_NODE = THREE_NODES.but(least=1, most=1)
SETUPS = pytest.mark.parametrize("setup", [ONE_NODE, THREE_NODES], ids=["one node", "three nodes"])


def slow(*values):
    return [pytest.param(value, marks=pytest.mark.slow) for value in values]


def stored(meddle, setup=THREE_NODES):
    return recovery(meddle, setup, tables=True)


def damage(job, name, pattern="__*"):
    path = max((job.truth.run_dir / "checkpoints" / name).glob(pattern))
    path.write_bytes(flipped(path.read_bytes(), random.Random(0)))
    job.truth.note_damage(name)
    return path.name


def starts(job):
    """What each attempt after the first was to load."""
    return [attempt.loads for number, attempt in sorted(job.truth.attempts.items()) if number]


def only_the_failure_counted(job):
    reported = {report.attempt for machine in job.truth.machines for report in machine.reports}
    return said(job, "restart 1 of") and not said(job, "restart 2 of") and reported == {0}


@SETUPS
def test_no_node_reads_a_checkpoint_before_its_ranks_do(setup):
    job = stored(lambda job, *_: damage(job, rescue(job), INDEX), setup)
    assert resumed_from_the_rescue(job) and not any(machine.storage.verified for machine in job.truth.machines)


@SETUPS
@pytest.mark.parametrize("pattern", ["__*", *slow(SMALL_STATE, CATALOG)])
def test_all_ranks_go_back_at_no_cost_and_only_once(setup, pattern):
    files, names = [], []

    def meddle(job, *_):
        names.extend(list(job.truth.published)[:-4:-1])
        files.extend(damage(job, name, pattern) for name in names[:2])

    job = stored(meddle, setup)
    for name, file in zip(names, files, strict=False):
        assert said(job, f"skipping the checkpoint {name}: {file} does not match its checksum")
    assert starts(job) == [names[0], names[2]] and only_the_failure_counted(job) and set(statuses(job)) == {0}
    assert all(attempt != 1 for attempt, *_ in job.truth.published.values())


@pytest.mark.parametrize("moment", ["Release", *slow("verify", "claim", "start")])
def test_a_new_leader_does_not_try_the_damaged_one_again(moment):
    leaders = []

    def meddle(job, leader, _):
        leaders.append(leader)
        damage(job, rescue(job))
        job.faults.arm("restore", lambda _: job.faults.arm(moment, lambda _: job.faults.plant("crash", leader)))

    job = stored(meddle)
    assert [machine for machine in job.truth.machines if machine.status != 0] == leaders
    assert starts(job).count(rescue(job)) == 1 and said(job, f"skipping the checkpoint {rescue(job)}")


@pytest.mark.parametrize("victim", ["leader", "other"])
@pytest.mark.parametrize("agent_too", [False, *slow(True)])
def test_a_node_that_alone_reads_wrong_bytes_is_replaced_and_the_checkpoint_is_kept(victim, agent_too):
    def meddle(job, leader, others):
        storage = (leader if victim == "leader" else others[0]).storage
        storage.ranks_misread, storage.misreads = True, agent_too

    job = stored(meddle)
    assert [machine.status for machine in job.truth.machines if machine.storage.ranks_misread] == [75]
    assert sorted(statuses(job)) == [0, 0, 0, 75] and not said(job, "its node is lost")
    assert starts(job) == [rescue(job)] * (2 if agent_too else 3) and not said(job, "skipping")


def test_a_rescue_that_the_ranks_cannot_reach_is_written_and_nobody_is_blamed(monkeypatch):
    monkeypatch.setattr(backlog, "HEAD_START_SECONDS", 100)

    def meddle(job, *_):
        for machine in job.living():
            job.faults.plant("cut channel", machine, 100)

    job = recovery(meddle, THREE_NODES.but(checkpoint_every=Interval(), node_seconds=4), tables=True, room=AMPLE)
    assert starts(job) == [rescue(job)] * 2 and only_the_failure_counted(job) and set(statuses(job)) == {0}
