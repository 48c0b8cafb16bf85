"""One rank's tensor stands in for another's only on proof, and a step number must be one iteration on all ranks."""

import pytest
from support.launching import fault, hold_until_saved, in_turn, manifest, train


@pytest.mark.slow
def test_tables_that_part_are_saved_apart_by_snapshots(tmp_path, undisturbed):
    # The shares are planned at step 3, when the tables are still equal.
    faults = in_turn(fault("exception", None, 8, "before_commit"), fault("kill", 1, 11, "start"))
    result = train(tmp_path, "unequal.py", flags=["--snapshot-every=3steps"], edits_from=5, faults=faults)
    assert result.succeeded().finals() == undisturbed("unequal.py", edits_from=5)
    assert all(result.report(attempt)["recovery"]["exact"] for attempt in range(2))
    assert [result.report(attempt)["recovery"]["resume_step"] for attempt in range(2)] == [3, 9]


@pytest.mark.slow
def test_under_join_only_a_step_that_is_one_iteration_is_saved(tmp_path, undisturbed):
    config = {"extra": 5, "epochs": 3}
    faults = [fault("kill", 0, 14, "start")]
    result = train(tmp_path, "unequal.py", flags=["--checkpoint-every=2steps"], faults=faults, **config)
    assert result.succeeded().finals() == undisturbed("unequal.py", **config)
    assert max(manifest(folder)["step"] for folder in result.checkpoints()) <= 6
    assert "under DDP's Join" in result.stderr


@pytest.mark.slow
def test_ranks_that_number_their_steps_differently_are_not_called_exact(tmp_path):
    faults = [hold_until_saved(7, 10, "start")]
    result = train(tmp_path, "unequal.py", flags=["--checkpoint-every=7steps"], skips=2, faults=faults).succeeded()
    (saved,) = (found for found in map(manifest, result.checkpoints()) if found["step"] == 7)
    assert "rank 1 had been in more collectives" in saved["inexact_because"][0]


@pytest.mark.slow
def test_sends_do_not_put_ranks_out_of_step(tmp_path):
    result = train(tmp_path, "unequal.py", 3, sends=True).succeeded()
    assert manifest(result.checkpoints()[-1])["exact"]
