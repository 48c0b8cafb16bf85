"""Peer copies of snapshots that are slow or that fail, and nodes that are lost in the middle of them."""

import pytest

from safelaunch.launcher.node.node_attempt import NodeAttempt
from safelaunch.launcher.protocol.peer_copies import FetchShares
from safelaunch.launcher.saving.peer_copies import PeerCopies
from safelaunch.launcher.saving.schedule import Interval

from .job import Setup, play
from .test_races import has_said

SHARDED = Setup(3, 3, first=3, layout="sharded", steps=16, snapshot_every=Interval(steps=1))


class Copying:
    """Notes the steps of the snapshots that get all their copies, and can delay each fetch."""

    def __init__(self, monkeypatch):
        self.seconds, self.safe = 0.0, []
        answer, note_safe, vacate = NodeAttempt.answer, PeerCopies._note_safe, PeerCopies.vacate

        def slow_answer(attempt, request, reply):
            if not isinstance(request, FetchShares):
                answer(attempt, request, reply)
            else:
                attempt._clock.later(self.seconds, lambda: answer(attempt, request, reply))

        def noting(copies, copying, seconds):
            self.safe.append(copying.step)
            note_safe(copies, copying, seconds)

        def never_the_last(copies, side):
            assert copies.safe != [side]
            vacate(copies, side)

        monkeypatch.setattr(NodeAttempt, "answer", slow_answer)
        monkeypatch.setattr(PeerCopies, "_note_safe", noting)
        monkeypatch.setattr(PeerCopies, "vacate", never_the_last)


@pytest.fixture
def copying(monkeypatch):
    return Copying(monkeypatch)


def run(setup, seconds=0.0, plan=lambda job: None):
    job = play(0, setup, lambda job: job.faults.arm("start", lambda _: job.world.after(seconds, lambda: plan(job))))
    assert job.truth.broken is None, "\n".join(job.truth.log)
    return job


def resumes(job):
    return [job.truth.attempts[number].start.step or 0 for number in sorted(job.truth.attempts)[1:]]


def crash(job, *ranks):
    for machine in [job.truth.newest.ranks[rank].machine for rank in ranks]:
        job.faults.plant("crash", machine)


def test_a_brief_copy_leaves_no_snapshot_out(copying):
    copying.seconds = 0.3
    run(SHARDED.but(step_seconds=0.1, steps=8))
    assert copying.safe[:7] == [1, 2, 3, 4, 5, 6, 7]


@pytest.mark.parametrize("seconds", [8.0, 8.9, 9.8])
@pytest.mark.parametrize(("rank", "others"), [(0, {}), (1, {"checkpoint_every": Interval(steps=7)})])
def test_snapshots_that_outrun_their_copies_leave_one_that_survives(copying, seconds, rank, others):
    copying.seconds, before = 2.0, []
    job = run(SHARDED.but(**others), seconds, lambda job: (before.extend(copying.safe), crash(job, rank)))
    assert resumes(job)[0] >= before[-1] > 0 and len(copying.safe) >= 3
    assert has_said(job, "snapshots are left out while the one before is still being copied")


@pytest.mark.parametrize("kind", ["crash", "SIGKILL"])
def test_while_copies_fail_the_last_whole_one_is_kept_and_snapshots_go_on(copying, kind):
    def cut(job):
        machine = job.truth.newest.ranks[1].machine
        job.faults.plant("cut channel", machine, seconds=20)
        job.world.after(19, lambda: (before.extend(copying.safe), job.faults.plant(kind, machine, rank=1)))

    before = []
    job = run(SHARDED.but(steps=14, step_seconds=2.0, node_seconds=2.0), 5.5, cut)
    assert resumes(job)[0] == before[-1] if kind == "crash" else resumes(job)[0] >= before[-1] + 5
    assert has_said(job, "was not copied to other nodes: on host")


def test_two_nodes_can_go_at_once_if_neither_holds_the_copy_of_the_other(copying):
    before = []
    job = run(
        SHARDED.but(least=4, most=4, first=4, steps=8), 5.0, lambda j: (before.extend(copying.safe), crash(j, 0, 2))
    )
    assert resumes(job)[0] >= before[-1] > 0
