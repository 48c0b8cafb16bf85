"""A script's own loop on Accelerate, through real failures, against Accelerate by itself under torchrun."""

import pytest
from support.launching import fault, in_turn, train

pytestmark = pytest.mark.hf

FAULTS = {
    "shuffled": in_turn(
        fault("exception", 1, 1, "in_window"),
        fault("kill", 0, 3, "epoch_end"),
        fault("kill", 1, 4, "last_batch"),  # after the step that the scaler skipped
        fault("exception", 0, 5, "last_batch"),  # in the epoch's short last window
        fault("exception", 1, 6, "epoch_start"),
    ),
    # Rank 0 reads it for both, and its windows go on across the epochs.
    "stream": in_turn(
        fault("kill", 0, 1, "in_window"), fault("exception", 1, 2, "last_batch"), fault("kill", 1, 4, "in_window")
    ),
}


@pytest.mark.parametrize("data", FAULTS)
def test_a_loop_goes_on_bit_for_bit_and_redoes_no_step(tmp_path, data):
    faults, stream = FAULTS[data], data == "stream"
    wanted = train(tmp_path / "wanted", "accelerated.py", launcher="torchrun", bare=True, stream=stream).succeeded()
    got = train(
        tmp_path / "got", "accelerated.py", flags=["--max-restarts=9"], faults=faults, stream=stream
    ).succeeded()
    assert got.stderr.count("resumed at step") == len(faults), got
    assert "not exact" not in got.stderr and "safelaunch: warning" not in got.stderr, got
    assert [step for step, _, _, skipped, _ in wanted.notes("step") if skipped] == [4]
    assert [got.notes("step", rank) for rank in range(2)] == [wanted.notes("step", rank) for rank in range(2)]
    assert got.finals() == wanted.finals()


@pytest.mark.parametrize("part", range(4))
def test_every_kind_of_prepared_loader_resumes_from_every_step(tmp_path, part):
    result = train(tmp_path, "prepared_loaders.py", launcher="torchrun", part=part, parts=4).succeeded()
    for rank in range(2):
        kinds = dict(result.notes("kind", rank))
        assert {kind: found for kind, found in kinds.items() if found["problems"] or found["steps"] < 6} == {}
        assert len(kinds) >= 6
