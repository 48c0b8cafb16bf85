"""Rewind, --resume-from and forks, with a signal or a lost leader at each point of the turn."""

import shutil
import signal

import pytest

from safelaunch import messages as m
from safelaunch.checkpoint import list_folders
from safelaunch.launcher.saving.schedule import Interval
from safelaunch.launcher.storage.history import History

from .job import Setup, play, storms

ALONE = Setup(1, 1, ranks=2, steps=12, keep=3, checkpoint_every=Interval(steps=3))
NODES = ALONE.but(least=3, most=3, ranks=1)
TO_A_CHECKPOINT, TO_THE_START = m.Setback("rewind", 3, 7), m.Setback("rewind", 9, 7)
SETUPS = pytest.mark.parametrize("setup", [ALONE, NODES], ids=["alone", "nodes"])


def run(setup, plan, seed=0):
    """`Truth` checks each turn as it is made. Here: that one was made, and that the records show the right line."""

    def begin(job):
        truth, seal = job.truth, job.truth.seal

        def look():
            past, ours = History(truth.run_dir).read(), [a.number for a in truth.attempts.values() if a.skipped]
            truth.require("going back", truth.newest.skipped, "the job has ended without going back")
            loads = truth.attempts[min(ours)].loads if ours else None
            folders = [found for found in list_folders(truth.run_dir / "checkpoints") if not found.unpublished()]
            for folder in (found for found in folders if ours and found.attempt < min(ours) and found.name != loads):
                is_left = loads is None or loads in truth.forks or folder.step > truth.published[loads][1]
                holds = (past.passed_over_by(folder) is not None) == is_left
                truth.require("going back", holds, f"the records are wrong about {folder.name}")
            seal()

        truth.seal = look
        plan(job)

    job = play(seed, setup, begin)
    assert job.truth.broken is None, "\n".join(job.truth.log)
    return job


def strike(job, kind, moment):
    """The leader, or for "preemption" every node, when that moment next comes."""

    def act(_):
        job.struck = True
        for machine in [found for found in job.living() if found.leads or kind == "preemption"]:
            machine.crash(silently=False) if kind == "crash" else machine.signal(signal.SIGTERM, 60)

    job.faults.arm(moment, act)


@SETUPS
@pytest.mark.parametrize("rewind", [TO_A_CHECKPOINT, TO_THE_START], ids=["checkpoint", "start"])
@pytest.mark.parametrize("moment", ["Notice", "Release", "record"])
@pytest.mark.parametrize("kind", ["signal", pytest.param("preemption", marks=pytest.mark.slow)])
def test_a_signal_does_not_lose_a_rewind(setup, rewind, moment, kind):
    setup = setup.but(bad_batch=11, rewind=rewind, recurs=False)
    assert run(setup, lambda job: job.faults.arm("rewind", lambda _: strike(job, kind, moment))).struck


@pytest.mark.slow
@SETUPS
@pytest.mark.parametrize("rewind", [TO_A_CHECKPOINT, TO_THE_START], ids=["checkpoint", "start"])
@pytest.mark.parametrize("moment", ["Notice", "Release", "claim", "record", "start"])
def test_a_rewind_is_made_once_though_its_leader_is_lost(setup, rewind, moment):
    setup = setup.but(bad_batch=11, rewind=rewind)
    assert run(setup, lambda job: job.faults.arm("rewind", lambda _: strike(job, "crash", moment))).struck


@pytest.mark.parametrize("rewind", [TO_A_CHECKPOINT, TO_THE_START], ids=["checkpoint", "start"])
@pytest.mark.parametrize("moment", ["Notice", "Release", "claim", "record", "start"])
def test_the_ledger_that_a_survivor_came_with_does_not_undo_its_heirs_rewind(rewind, moment):
    """The script asks only once."""
    setup = NODES.but(bad_batch=11, rewind=rewind, recurs=False)
    assert run(setup, lambda job: job.faults.arm("rewind", lambda _: strike(job, "crash", moment))).struck


@SETUPS
@pytest.mark.parametrize("forks", [False, True], ids=["step", "fork"])
@pytest.mark.parametrize("moment", ["verify", "record", "start", "Assign"])
@pytest.mark.parametrize("kind", ["crash", pytest.param("signal", marks=pytest.mark.slow)])
def test_the_flag_is_obeyed_once(tmp_path, setup, forks, moment, kind):
    def plan(job):
        def stop():
            if not any(step == 9 for _, step, _, _ in job.truth.published.values()):
                return job.world.after(0.1, stop)
            (folder,) = (job.truth.run_dir / "checkpoints").glob("step-000000006-*")
            wanted = str(shutil.copytree(folder, tmp_path / "checkpoints" / folder.name)) if forks else 6
            job.setup = job.truth.setup = setup.but(resume_from=wanted)
            for machine in job.living():
                machine.crash(silently=False)
            job.world.after(0.5, lambda: strike(job, kind, moment))

        stop()

    assert run(setup, plan).struck


@pytest.mark.parametrize("seed", range(3))
def test_a_rewind_does_not_hide_the_error_of_another_rank(seed):
    def plan(job):
        job.faults.arm("rewind", lambda machine: job.faults.plant("SIGKILL", machine, rank=0))

    machine = run(ALONE.but(bad_batch=11, rewind=TO_A_CHECKPOINT), plan, seed).truth.machines[0]
    assert [failure.message for failure in machine.reports[-1].failures] == ["Rewind", "killed by SIGKILL"]
    assert any(line.startswith("rank 0 (host0) failed in step 11\n  killed by SIGKILL") for line in machine.lines)


@pytest.mark.slow
@pytest.mark.parametrize("seed", [*range(4), *range(5, 13), 239])
def test_a_rewind_in_a_storm(seed):
    """Milestones make sure that some checkpoint is old enough. Seed 4's storm ends the job before it gets that far."""
    rewind = m.Setback("rewind", (0, 3, 13)[seed % 3], 7)
    setup = Setup.draw(seed).but(steps=20, bad_batch=14, rewind=rewind, keep_every=Interval(steps=5))
    job = play(seed, setup, storms)
    assert job.truth.broken is None and job.truth.checks["going back"], "\n".join(job.truth.log)
