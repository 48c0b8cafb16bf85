"""A second fault at each stage of a rescue into memory, and failures while the storage is stalled."""

import signal

import pytest

from safelaunch.checkpoint import MANIFEST
from safelaunch.launcher.saving.schedule import Interval

from . import model
from .job import Setup, play
from .test_races import has_said, steps_lost

ALONE = Setup(1, 1, ranks=2, steps=6)
REPLICATED = Setup(3, 3, steps=6)
SHARDED = REPLICATED.but(layout="sharded")
BEFORE_THE_COPIES, AFTER_THE_COPIES = ("Write", "hold", "copy"), ("rescued", "restore", "store", "publish")
SEEDS = [0, *(pytest.param(seed, marks=pytest.mark.slow) for seed in (1, 2))]


def after_a_failure(meddle):
    """A plan in which the last rank raises in its third step or so, and `meddle` then gets the job and its leader."""

    def plan(job):
        def fail(leader):
            last = job.truth.newest.ranks[job.truth.newest.start.world_size - 1]
            job.faults.plant("exception", last.machine, rank=last.rank)
            meddle(job, leader)

        job.faults.arm("start", lambda leader: job.world.after(3, lambda: fail(leader)))

    return plan


def at(moment, kind, victim="leader", seconds=30):
    def meddle(job, leader):
        machine = leader if victim == "leader" else job.truth.newest.ranks[1].machine
        job.faults.arm(moment, lambda _: job.faults.plant(kind, machine, seconds))

    return after_a_failure(meddle)


def stall(job, seconds):
    for machine in job.living():
        job.faults.plant("storage stall", machine, seconds)


def signalled_while(trouble):
    """All nodes get SIGTERM as the ranks restore from memory."""

    def meddle(job, leader):
        for machine in job.living():
            job.faults.plant(trouble, machine, 20)
        job.faults.arm("restore", lambda _: [machine.signal(signal.SIGTERM, 60) for machine in job.living()])

    return after_a_failure(meddle)


def lost_with_its_copy_spoilt(job):
    def spoil_and_lose():
        source, holder = (job.truth.newest.ranks[rank].machine for rank in (1, 2))
        job.faults.plant("flip in a mirror", holder)
        job.faults.plant("crash", source)

    job.faults.arm("mirror", lambda _: job.world.after(1.5, spoil_and_lose))


def run(setup, plan, seed=0):
    job = play(seed, setup, plan)
    assert job.truth.broken is None, "\n".join(job.truth.log)
    return job


def struck(job, kind):
    return job.truth.faults[kind, True]


@pytest.mark.parametrize("seed", SEEDS)
@pytest.mark.parametrize(("kind", "victim"), [("silent loss", "leader"), ("crash", "other")])
@pytest.mark.parametrize("moment", [*BEFORE_THE_COPIES, *AFTER_THE_COPIES])
def test_a_node_is_lost(moment, kind, victim, seed):
    """Replicas outlive it at any stage, and shards from the moment that they are called rescued."""
    job = run(REPLICATED if moment in BEFORE_THE_COPIES else SHARDED, at(moment, kind, victim), seed)
    assert struck(job, kind) and steps_lost(job)[0] == 0
    assert all(attempt.start.step for number, attempt in job.truth.attempts.items() if number)


@pytest.mark.parametrize("seed", SEEDS)
@pytest.mark.parametrize("kind", ["cut channel", "flip in transit"])
@pytest.mark.parametrize("moment", ["hold", "copy", "restore"])
def test_the_channel_fails(moment, kind, seed):
    job = run(SHARDED, at(moment, kind), seed)
    assert struck(job, kind) and not any(steps_lost(job))
    assert has_said(job, "has no peer copy, so it is written first") == (moment != "restore")


@pytest.mark.parametrize("seed", SEEDS)
@pytest.mark.parametrize("moment", AFTER_THE_COPIES[:3])
def test_a_bit_flips_in_one_nodes_memory(moment, seed):
    job = run(SHARDED, at(moment, "flip in memory"), seed)
    assert struck(job, "flip in memory") and steps_lost(job) == [0]
    assert job.truth.attempts[1].loads in job.truth.published


@pytest.mark.parametrize(("setup", "moment"), [(ALONE, "hold"), (SHARDED, "rescued")])
def test_a_manifest_that_is_no_longer_text_reaches_no_storage(setup, moment):
    def meddle(job, leader):
        def spoil(_):
            memory, name = leader.host.held, next(reversed(job.truth.made))
            memory.replace(name, MANIFEST, b"\xff" + memory.storage.get(job.truth.run_dir / name / MANIFEST)[1:])
            job.truth.tiers.note_flip(name)
            job.faults.arm("restore", lambda _: setup.most > 1 and job.faults.plant("crash", job.living()[-1]))

        job.faults.arm(moment, spoil)

    job = run(setup, after_a_failure(meddle))
    assert job.truth.attempts[1].loads in job.truth.published


@pytest.mark.parametrize("setup", [ALONE, SHARDED], ids=["alone", "nodes"])
def test_three_failures_while_the_storage_is_stalled(setup):
    """It stalls for longer than a write is waited for, so the write behind is tried again."""

    def meddle(job, leader):
        def fail_again(_):
            if len(job.truth.attempts) < 4:
                job.world.after(3, lambda: job.faults.plant("exception"))
                job.faults.arm("Release", lambda _: job.faults.arm("start", fail_again))

        stall(job, 22)
        job.faults.arm("start", fail_again)

    job = run(setup.but(steps=24, rescue_timeout=10.0), after_a_failure(meddle))
    attempts, published = job.truth.attempts, job.truth.published
    assert steps_lost(job) == [0, 0, 0] and attempts[3].started_at < 22 and has_said(job, "is durable yet")
    assert list(published)[:3] == [attempts[number].loads for number in (1, 2, 3)]
    assert min(found[3] for found in published.values()) > 22


@pytest.mark.parametrize("setup", [ALONE, SHARDED], ids=["alone", "nodes"])
@pytest.mark.parametrize("trouble", ["storage stall", "slow storage"])
def test_a_signal_waits_for_the_write_behind(setup, trouble):
    job = run(setup, signalled_while(trouble))
    assert job.truth.machines[0].status == 143 and job.truth.newest.start.step >= job.truth.attempts[1].start.step > 0
    assert job.truth.published[job.truth.attempts[1].loads][2] in job.truth.attempts[0].machines


@pytest.mark.parametrize("setup", [ALONE, SHARDED], ids=["alone", "nodes"])
def test_with_too_little_memory_it_is_written_first(setup):
    job = run(setup.but(room=model.STATE_BYTES), after_a_failure(lambda *_: None))
    assert steps_lost(job) == [0] and not job.truth.tiers.files and has_said(job, "so a restart waits for the storage")


def test_the_copy_of_a_lost_nodes_snapshot_is_spoilt():
    job = run(SHARDED.but(snapshot_every=Interval(steps=3)), lost_with_its_copy_spoilt)
    assert has_said(job, "does not match its checksum") and job.truth.attempts[1].loads is None


def test_an_heirs_rescue_of_an_earlier_step_takes_the_place_of_one_that_went_with_the_leader():
    """The survivors have called the heir with ledgers that name the first, and those are not the newer ones."""

    def meddle(job, leader):
        job.faults.arm("hold", lambda _: job.faults.plant("cut channel", leader, 30))
        job.faults.arm("rescued", lambda _: job.faults.plant("crash", leader))

    job = run(SHARDED.but(snapshot_every=Interval(steps=3), step_seconds=0.5, steps=9), after_a_failure(meddle))
    first, second = list(job.truth.made)[:2]
    assert job.truth.made[first][1] > job.truth.made[second][1] and job.truth.attempts[1].loads == second


def test_a_periodic_checkpoint_that_ends_during_a_rescue_is_loaded_if_that_is_lost():
    def plan(job):
        def fail(leader):
            stall(job, 3)
            job.world.after(1.5, lambda: job.faults.plant("exception"))
            job.faults.arm("hold", lambda _: spoil(leader))

        def spoil(leader):
            leader.host.held.replace(name := next(reversed(job.truth.made)), "index.json", b"?")
            job.truth.tiers.note_flip(name)
            job.faults.plant("cut channel", leader, 30)  # so the rescue takes longer than the stall

        job.faults.arm("publish", lambda _: job.faults.arm("Assign", fail))

    job = run(SHARDED.but(checkpoint_every=Interval(steps=4), steps=12), plan)
    assert has_said(job, "was lost before it was saved") and job.truth.attempts[1].start.step == 8
