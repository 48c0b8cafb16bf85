"""The nodes verify a checkpoint together, whatever becomes of some of them meanwhile.

It has no block checksums and is not held, so that they do so before the restart.
"""

import signal
from collections import Counter

import pytest

from safelaunch.checkpoint import FileEntry, read_manifest
from safelaunch.launcher.saving.schedule import Interval
from safelaunch.launcher.saving.verification import deal

from .job import Setup, play

THREE_NODES = Setup(3, 3, ranks=2, layout="sharded", steps=10, keep=3)


def recovery(meddle, setup=THREE_NODES, tables=False, room=0):
    """A rank fails. `meddle` gets the job, the leader and the other nodes once the rescue is saved."""

    def plan(job):
        def fail(leader):
            job.faults.plant("exception", leader)
            others = [machine for machine in job.living() if machine is not leader]
            job.faults.arm("Release", lambda _: meddle(job, leader, others))

        job.faults.arm("start", lambda leader: job.world.after(3.5, lambda: fail(leader)))

    job = play(0, setup.but(tables=tables, room=room), plan)
    assert job.truth.broken is None, "\n".join(job.truth.log)
    return job


def said(job, text):
    return any(text in line for line in job.truth.log)


def rescue(job):
    return next(name for name, (attempt, *_) in reversed(job.truth.published.items()) if attempt == 0)


def files_of(job):
    """The rescue's, the largest first."""
    files = read_manifest(job.truth.run_dir / "checkpoints" / rescue(job)).files
    return sorted(files, key=lambda name: -files[name].size)


def resumed_from_the_rescue(job):
    return job.truth.attempts[min(job.truth.attempts.keys() - {0})].loads == rescue(job) and not said(job, "skipping")


def statuses(job):
    return [machine.status for machine in job.truth.machines]


def test_each_file_is_read_once_and_each_node_reads_a_part():
    files = []
    job = recovery(lambda job, *_: files.extend(files_of(job)))
    shares = [[path.name for path in machine.storage.verified] for machine in job.truth.machines]
    assert Counter(name for share in shares for name in share) == dict.fromkeys(files, 1)
    assert all(0 < len(share) < len(files) / 2 for share in shares) and resumed_from_the_rescue(job)


def test_shares_are_even_in_bytes():
    files = {f"file-{number}": FileEntry((number % 7 + 1) << 30, "") for number in range(800)}
    loads = [sum(entry.size for entry in share.values()) for share in deal(files, [0] * 100)]
    assert sum(loads) == sum(entry.size for entry in files.values()) and max(loads) - min(loads) <= 1 << 30


@pytest.mark.parametrize("setup", [THREE_NODES, Setup(1, 1, ranks=12, layout="sharded", steps=10)])
def test_reads_that_keep_moving_are_never_too_long(setup):
    def slow_down(job, *_):
        for machine in job.living():
            machine.storage.block_seconds = 8

    job = recovery(slow_down, setup.but(rescue_timeout=10, ranks=12))
    attempt = job.truth.attempts[1]
    assert attempt.started_at - job.truth.published[rescue(job)][3] > 3 * job.setup.rescue_timeout
    assert resumed_from_the_rescue(job) and set(statuses(job)) == {0}


@pytest.mark.parametrize("victim", ["leader", "other"])
@pytest.mark.parametrize(
    ("kind", "seconds", "words"), [("read error", 25, "keeps failing"), ("storage stall", 45, "gave nothing")]
)
def test_the_share_of_a_node_in_trouble_goes_to_the_others(kind, seconds, words, victim):
    """The trouble outlasts the verification's patience, but not that of the node's ranks after it."""

    def meddle(job, leader, others):
        machine = leader if victim == "leader" else others[0]
        job.faults.arm("verify", lambda _: job.faults.plant(kind, machine, seconds))

    job = recovery(meddle, THREE_NODES.but(rescue_timeout=30))
    assert said(job, words) and said(job, "other nodes verify its share")
    assert resumed_from_the_rescue(job) and set(statuses(job)) == {0}


@pytest.mark.parametrize("kind", ["crash", "silent loss"])
def test_the_share_of_a_lost_node_goes_to_the_others(kind):
    files = []

    def meddle(job, leader, others):
        files.extend(files_of(job))
        others[0].storage.block_seconds = 1
        job.faults.arm("verify", lambda _: job.faults.plant(kind, others[0]))

    job = recovery(meddle)
    survivors = [machine for machine in job.truth.machines[:3] if machine.status == 0]
    first = [path for machine in survivors for path in machine.storage.verified if path.parent.name == rescue(job)]
    read = {path.name for path in first}
    assert len(survivors) == 2 and set(files) <= read and resumed_from_the_rescue(job)


def test_errors_on_all_nodes_end_the_leader_with_75_and_the_next_resumes_the_same_checkpoint():
    def meddle(job, *_):
        job.faults.arm("verify", lambda _: [job.faults.plant("read error", machine, 25) for machine in job.living()])

    job = recovery(meddle)
    assert said(job, "error: the storage keeps failing") and sorted(statuses(job)) == [0, 0, 0, 75]
    assert resumed_from_the_rescue(job)


@pytest.mark.parametrize("victim", ["leader", "other"])
def test_a_node_that_reads_wrong_bytes_is_replaced_and_the_checkpoint_is_kept(victim):
    def meddle(job, leader, others):
        (leader if victim == "leader" else others[0]).storage.misreads = True

    job = recovery(meddle)
    assert [machine.status for machine in job.truth.machines if machine.storage.misreads] == [75]
    assert said(job, "which another node finds whole") and resumed_from_the_rescue(job)


@pytest.mark.parametrize("setup", [THREE_NODES, Setup(1, 1, steps=10)])
def test_a_signal_ends_a_long_verification_at_once(setup):
    times = []

    def meddle(job, leader, others):
        for machine in job.living():
            machine.storage.block_seconds = 50
        job.world.after(5, lambda: leader.signal(signal.SIGTERM, 600))
        job.world.after(7, lambda: times.append(leader.status))

    assert resumed_from_the_rescue(recovery(meddle, setup)) and times == [143]


@pytest.mark.parametrize("number", range(6))
def test_damage_is_found_in_any_nodes_share(number):
    damaged = []

    def damage(job, *_):
        folder = job.truth.run_dir / "checkpoints" / rescue(job)
        damaged.append(path := folder / files_of(job)[number])
        path.write_bytes(path.read_bytes()[::-1])
        job.truth.spoilt.add(rescue(job))
        job.truth.note_storage_trouble(job.world.now)

    job = recovery(damage, THREE_NODES.but(checkpoint_every=Interval(steps=2)))
    assert said(job, f"skipping the checkpoint {rescue(job)}: {damaged[0].name} does not match its checksum")
    assert job.truth.attempts[1].start.step == 2
