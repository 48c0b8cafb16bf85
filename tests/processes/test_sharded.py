"""Sharded state: rescue by coverage, snapshots, other world sizes, and export."""

import shutil

import pytest
import torch
import torch.distributed.checkpoint as dcp
from planted import digest
from support.launching import fault, hold_until_saved, in_turn, launch, train

EVERY_3 = ["--snapshot-every=3steps"]


def resumes(result, attempts):
    return [result.report(attempt)["recovery"]["resume_step"] for attempt in range(attempts)]


@pytest.mark.filterwarnings("ignore:torch.distributed is")
@pytest.mark.parametrize(
    "layout", ["fsdp2", *(pytest.param(name, marks=pytest.mark.slow) for name in ("tp", "zero", "fsdp1"))]
)
def test_an_exception_loses_no_step_and_a_lost_shard_only_those_since_the_snapshot(tmp_path, undisturbed, layout):
    # Tensor parallelism has its last collective in the forward pass, and the others in the backward.
    faults = in_turn(
        fault("exception", 1, 3, "start" if layout == "tp" else "forward"),
        fault("exception", 0, 6, "before_commit"),
        fault("kill", 1, 9, "start" if layout == "tp" else "forward"),
    )
    result = train(tmp_path, "sharded.py", flags=EVERY_3, layout=layout, faults=faults).succeeded()
    assert result.finals() == undisturbed("sharded.py", layout=layout)
    assert resumes(result, 3) == [2, 3, 6]
    assert "rescued step 6 from a snapshot" in result.stderr and "2 finished steps lost" in result.stderr

    launch(tmp_path, "export", "run", "out.pt").succeeded()
    exported = torch.load(tmp_path / "out.pt", weights_only=True)
    assert (exported["step"], digest(exported["model"])) == (10, result.notes("weights")[-1])
    if layout != "fsdp1":
        assert digest([exported["model"], exported["optimizer"]["state"]]) == result.finals()[0]
        stock = {"model": {key: torch.empty_like(tensor) for key, tensor in exported["model"].items()}}
        dcp.load(stock, checkpoint_id=result.checkpoints()[-1], no_dist=True)
        assert digest(stock["model"]) == digest(exported["model"])


@pytest.mark.slow
def test_hsdp_loses_no_step_to_a_kill(tmp_path, undisturbed):
    faults = in_turn(fault("kill", 0, 3, "forward"), fault("kill", 3, 8, "forward"))
    result = train(tmp_path, "sharded.py", 4, layout="hsdp", faults=faults).succeeded()
    assert result.finals() == undisturbed("sharded.py", ranks=4, layout="hsdp")
    assert resumes(result, 2) == [2, 7]


def test_with_every_ddp_rank_dirty_the_snapshot_is_used(tmp_path, undisturbed):
    faults = [
        fault("exception", None, 9, "optimizer"),
        fault(True, None, 11, "poison", 1),
        fault("kill", 0, 12, attempt=1),
    ]
    result = train(tmp_path, flags=["--snapshot-every=1steps"], faults=faults).succeeded()
    assert result.finals() == undisturbed()
    # The newest snapshot has the NaN too. The one before it does not.
    assert resumes(result, 2) == [8, 10]


@pytest.mark.parametrize("layout", ["fsdp2", "zero"])
@pytest.mark.slow
def test_saved_on_four_ranks_and_loaded_on_three_and_one(tmp_path, layout):
    config = {"layout": layout, "samples": 59}
    first = train(tmp_path / "4", "sharded.py", 4, steps=2, **config).succeeded()
    head = [index for rank in range(4) for batch in first.notes("samples", rank) for index in batch]
    for ranks in (3, 1):
        shutil.copytree(first.run_dir, tmp_path / f"{ranks}/run")
        faults = [fault("exception", 0, 5, "forward")]  # the dealt epoch must itself resume
        result = train(
            tmp_path / str(ranks), "sharded.py", ranks, steps=99, epochs=1, faults=faults, **config
        ).succeeded()
        assert result.notes("restored")[0] == first.finals()[0]
        tail = [index for rank in range(ranks) for batch in result.notes("samples", rank) for index in batch]
        assert sorted(head + tail) == list(range(59))
        assert f"the global batch size of `loader` is now {2 * ranks}" in result.stderr


@pytest.mark.slow
def test_more_ranks_than_before_and_state_that_cannot_be_resharded(tmp_path):
    first = train(tmp_path / "ddp", "sharded.py", 1, layout="ddp", steps=3).succeeded().finals()
    grown = train(tmp_path / "ddp", "sharded.py", 2, layout="ddp", steps=6).succeeded()
    assert [grown.notes("restored", rank)[-1] for rank in range(2)] == first * 2

    train(tmp_path / "own", "steps.py", per_rank=True, steps=5).succeeded()
    refused = train(tmp_path / "own", "steps.py", 1, per_rank=True)
    assert refused.status == 2 and "state.table differed by rank, so it loads only on 2 ranks" in refused.stderr


@pytest.mark.parametrize("strategy", ["sharded", "zero"])
@pytest.mark.slow
def test_lightning(tmp_path, undisturbed, strategy):
    config = {strategy: True, "trainer": {"max_epochs": 3}}
    faults = in_turn(fault("exception", 1, 3), fault("exception", 0, 4, "validation"), fault("kill", 1, 11))
    faults.append(hold_until_saved(5, 7, attempt=2))
    flags = ["--snapshot-every=3steps", "--checkpoint-every=5steps"]
    result = train(tmp_path, "lit.py", flags=flags, faults=faults, **config).succeeded()
    assert result.finals() == undisturbed("lit.py", **config)
    assert resumes(result, 3) == [2, 4, 10]
