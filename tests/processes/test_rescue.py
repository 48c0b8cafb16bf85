"""Faults in the worst places: inside an update, during the rescue, and during the restore."""

import os
import shutil
import subprocess

import pytest
import torch
import torch.distributed.checkpoint as dcp
from support.launching import RunningLauncher, fault, in_turn, manifest, train, training_arguments


def saved_weight(folder):
    state = {"model": {"0.weight": torch.empty(16, 8)}}
    dcp.load(state, checkpoint_id=folder, no_dist=True)
    return state["model"]["0.weight"]


@pytest.mark.filterwarnings("ignore:torch.distributed is")
@pytest.mark.parametrize(("kind", "where", "rank"), [("exception", "optimizer", 0), ("kill", "before_commit", 1)])
def test_a_dirty_rank_contributes_nothing(tmp_path, kind, where, rank):
    result = train(tmp_path / "faulty", epochs=2, faults=[fault(kind, rank, 4, where)]).succeeded()
    reference = train(tmp_path / "reference", epochs=1).succeeded()

    rescued, recovery = result.checkpoints()[0], result.report()["recovery"]
    assert torch.equal(saved_weight(rescued), saved_weight(reference.checkpoints()[-1]))
    assert not [name for name in manifest(rescued)["files"] if name.startswith(f"__{rank}_")]
    assert (recovery["resume_step"], recovery["steps_lost"], recovery["exact"]) == (4, 0, False)
    assert f"rank {rank} had not committed step 4" in recovery["notes"][0]
    assert manifest(rescued)["exact"] is False
    assert f"the resume is not exact: rank {rank} had not committed step 4" in result.stderr
    assert result.notes("updated", 1 - rank) == list(range(1, 9))


def test_with_every_rank_dirty_the_run_goes_back(tmp_path, undisturbed):
    faults = in_turn(
        fault("exception", None, 3, "optimizer"), fault("kill", 1, 4), fault("exception", None, 7, "before_commit")
    )
    result = train(tmp_path, faults=faults).succeeded()
    assert result.finals() == undisturbed()
    first, last = result.report(0)["recovery"], result.report(2)["recovery"]
    assert (first["resume_step"], first["steps_lost"]) == (0, 2)
    assert (last["resume_step"], last["steps_lost"]) == (3, 3)
    assert "ranks 0-1 were between the start of an update and commit()" in last["notes"][0]
    assert "3 finished steps lost, back to the checkpoint of step 3" in result.stderr


def test_weights_swapped_outside_the_optimizer_are_not_saved(tmp_path, undisturbed):
    faults = [fault("exception", 1, 3), fault(True, None, 6, "swap", 1), fault("exception", 1, 6, "after_commit", 1)]
    result = train(tmp_path, faults=faults).succeeded()
    assert result.finals() == undisturbed()
    assert "had changed model.0.weight since its last commit()" in result.report(1)["recovery"]["notes"][0]


def test_weights_that_are_not_finite_are_not_saved(tmp_path, undisturbed):
    faults = [fault("exception", 1, 3), fault(True, None, 6, "poison", 1), fault("exception", 1, 7, attempt=1)]
    result = train(tmp_path, faults=faults).succeeded()
    assert result.finals() == undisturbed()
    assert "step 6 could not be saved: model.0.weight is not finite" in result.stderr
    assert [manifest(folder)["step"] for folder in result.checkpoints()] == [2, 12]


@pytest.mark.slow
def test_state_that_differs_by_rank_is_never_taken_from_another(tmp_path, undisturbed):
    faults = in_turn(
        fault("exception", 1, 4, "forward"), fault("kill", 1, 7, "forward"), fault("exception", 0, 9, "update")
    )
    result = train(tmp_path, "steps.py", per_rank=True, faults=faults).succeeded()
    assert result.finals() == undisturbed("steps.py", per_rank=True)
    assert [result.report(attempt)["recovery"]["resume_step"] for attempt in range(3)] == [3, 3, 3]
    assert "no clean rank holds state.table of step 6: rank 1 was gone" in result.stderr


@pytest.mark.parametrize("kind", ["kill", "stall", "full"])
def test_another_rank_takes_over_from_a_writer(tmp_path, undisturbed, kind):
    result = train(tmp_path, faults=[fault("exception", 1, 6), fault(kind, 0, where="write")]).succeeded()
    assert result.finals() == undisturbed()
    assert "another rank takes its share" in result.stderr
    assert result.report()["root_cause"]["rank"] == 1
    assert result.report()["recovery"]["steps_lost"] == 0
    rescued = result.checkpoints()[0]
    assert {path.name for path in rescued.iterdir()} == {"manifest.json", *manifest(rescued)["files"]}


@pytest.mark.parametrize(
    ("kind", "said"),
    [("kill", "it died"), ("full", "No space left on device"), ("stall", "had not finished writing")],
)
def test_a_rescue_that_fails_falls_back_and_keeps_the_older_checkpoint(tmp_path, undisturbed, kind, said):
    faults = [fault("exception", 1, 3), fault("exception", 1, 8, attempt=1), fault(kind, None, None, "write", 1)]
    result = train(tmp_path, flags=["--rescue-timeout=4s"] * (kind == "stall"), faults=faults).succeeded()
    assert result.finals() == undisturbed()
    recovery = result.report(1)["recovery"]
    assert (recovery["finished_step"], recovery["resume_step"], recovery["steps_lost"]) == (7, 2, 5)
    assert said in recovery["notes"][0] and said in result.stderr
    assert sorted(path.name[:14] for path in (result.run_dir / "checkpoints").iterdir()) == [
        "step-000000002",
        "step-000000012",
    ]


def test_a_disk_that_really_fills_up(tmp_path):
    mount = "mount -t tmpfs -o size=1m none run"
    (tmp_path / "run").mkdir()
    if not shutil.which("unshare") or subprocess.run(["unshare", "-rm", "sh", "-c", mount], cwd=tmp_path).returncode:
        pytest.skip("this user cannot mount a tmpfs in a private namespace")
    # One checkpoint of this width takes two thirds of the disk.
    arguments = training_arguments(
        tmp_path, "epochs.py", width=2500, faults=in_turn(*(fault("kill", 1, s) for s in (3, 6)))
    )
    with RunningLauncher(
        tmp_path, arguments, prefix=["unshare", "-rm", "sh", "-c", f'{mount} && exec "$@"', "sh"]
    ) as job:
        result = job.wait().succeeded()
    assert "warning: nothing after step 2 is durable yet: No space left on device. Step 5 is held" in result.stderr
    assert "error: step 5 was rescued, but is not saved: No space left on device" in result.stderr
    assert "the run's last state is not saved" in result.stderr and "saved step 5" not in result.stderr
    assert "resumed at step 5" in result.stderr and "finished steps lost" not in result.stderr


def test_faults_during_the_restore(tmp_path, undisturbed):
    faults = in_turn(
        fault("exception", 1, 6), fault("kill", 0, where="restore"), fault("exception", 1, where="restore")
    )
    result = train(tmp_path, faults=faults).succeeded()
    assert result.finals() == undisturbed()
    for attempt, rank in [(1, 0), (2, 1)]:
        report = result.report(attempt)
        assert (report["root_cause"]["rank"], report["root_cause"]["step"]) == (rank, None)
        assert (report["recovery"]["resume_step"], report["recovery"]["steps_lost"]) == (5, 0)


def test_a_checkpoint_that_does_not_fit_is_refused_and_kept(tmp_path, undisturbed):
    first = train(tmp_path, epochs=1).succeeded()
    before = {path: path.read_bytes() for path in first.checkpoints()[0].iterdir()}

    wider = train(tmp_path, width=32)
    assert wider.status == 2
    assert wider.stderr.count("does not fit this script") == 1
    assert "model.0.weight is float32 [16, 8] in the checkpoint and float32 [32, 8] in the script" in wider.stderr
    assert "Traceback" not in wider.stderr
    assert {path: path.read_bytes() for path in first.checkpoints()[0].iterdir()} == before
    assert train(tmp_path).succeeded().finals() == undisturbed()


@pytest.mark.slow
def test_a_damaged_checkpoint_is_skipped_and_the_last_one_stops_the_job(tmp_path, undisturbed):
    older, newer = train(tmp_path, epochs=2, faults=[fault("exception", 0, 4)]).succeeded().checkpoints()
    os.truncate(newer / "small.distcp", 10)
    result = train(tmp_path).succeeded()
    assert f"skipping the checkpoint {newer.name}: small.distcp has 10 bytes" in result.stderr
    assert f"resumed at step 3, from {older}" in result.stderr
    assert result.finals() == undisturbed()

    for folder in (older, result.checkpoints()[-1]):
        (folder / "manifest.json").unlink()
    stopped = train(tmp_path)
    assert stopped.status == 1
    assert "will not start such a run from scratch" in stopped.stderr
