"""An unchanged `Trainer` on streams and other ways to load, against undisturbed runs under torchrun."""

import pytest
from support.launching import RunningLauncher, fault, in_turn, train, training_arguments

pytestmark = pytest.mark.hf

OWN = {"accelerator_config": {"dispatch_batches": False}}
WORKERS = {"dataloader_num_workers": 1}
# Those of the evaluation draw a seed from torch only as they start.
PERSISTENT = {"dataloader_persistent_workers": True, "eval_strategy": "steps", "eval_steps": 3}


def fit(directory, cases, **config):
    return train(directory, "hf_streams.py", cases=cases, **config)


def assert_resumes_exactly(tmp_path, cases, faults, flags=()):
    """Returns the disturbed run and the undisturbed one."""
    arguments = training_arguments(tmp_path / "reference", "hf_streams.py", launcher="torchrun", cases=cases)
    with RunningLauncher(tmp_path / "reference", arguments, "torchrun") as undisturbed:
        result = fit(tmp_path / "faulty", cases, flags=["--max-restarts=20", *flags], faults=in_turn(*faults))
        reference = undisturbed.wait().succeeded()
    result.succeeded()
    assert result.finals() == reference.finals(), result
    assert "not exact" not in result.stderr and "safelaunch: warning" not in result.stderr, result
    assert max(result.notes("attempt")) == len(faults)
    return result, reference


def test_each_kind_of_data_goes_on_bit_for_bit(tmp_path):
    cases = [
        {"data": "datasets"},
        {"data": "stream", **WORKERS},
        {"data": "datasets", **OWN, **WORKERS, **PERSISTENT},
        {"data": "stream", **OWN},
        {"data": "lengths", "group_by_length": True, **WORKERS},
    ]
    faults = [
        fault("kill", 0, 4, "first_batch"),  # the epoch has no batch left, and the loop does not know yet
        fault("exception", 1, 6),
        fault("kill", 0, 106),
        fault("exception", None, 108, "epoch_end"),
        fault("kill", 1, 205),
        fault("exception", 0, 307, "first_batch"),
        fault("kill", 1, 407),
    ]
    result, reference = assert_resumes_exactly(tmp_path, cases, faults)
    assert result.notes("done") == reference.notes("done")


@pytest.mark.parametrize("case", [{"data": "datasets"}, {"data": "stream", **OWN}], ids=["dispatched", "sharded"])
def test_a_stream_goes_back_and_passes_over_batches(tmp_path, case):
    def batches(result, earlier=0):
        return [batch for _, _, batch in result.notes("samples")[earlier:]]

    flags = ["--keep-every=2steps"]
    whole = batches(fit(tmp_path, [case], flags=flags).succeeded())
    # Back to batch 4, past the epoch's end, and then past a window that the script refuses.
    result = fit(tmp_path, [case], flags=["--resume-from=2", "--skip-batches=4"], spike=whole[10]).succeeded()
    assert "passed over 4 batches of the training data, from epoch 0, index 4" in result.stderr
    assert "passed over 2 batches" in result.stderr and "not exact" not in result.stderr
    wanted = whole[8:10] + whole[12:]
    assert batches(result, len(whole))[: len(wanted)] == wanted
    assert result.notes("done")[-1] == [0, 9]
