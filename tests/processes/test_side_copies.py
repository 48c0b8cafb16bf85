"""A job on simulated GPUs resumes from a snapshot that was copied behind a step, and never from a torn one."""

import pytest
from support.launching import fault, train

SCRIPT, FLAGS = "on_simulated_gpu.py", ["--snapshot-every=2steps"]


@pytest.mark.slow
@pytest.mark.parametrize(("edit", "killed_in", "resumed"), [(None, 6, 4), (4, 6, 2), (4, 8, 6)])
def test_a_killed_rank_goes_back_to_the_last_whole_snapshot(tmp_path, undisturbed, edit, killed_in, resumed):
    result = train(tmp_path, SCRIPT, flags=FLAGS, edit=edit, faults=[fault("kill", 1, killed_in, "forward")])
    assert result.succeeded().finals() == undisturbed(SCRIPT)
    assert f"rescued step {resumed} from a snapshot" in result.stderr
    assert result.stderr.count("a snapshot was dropped, since state.table changed") == (edit is not None)
    assert [waited(result)[step] for step in range(2, killed_in, 2)] == [False, False, True][: killed_in // 2 - 1]


def waited(result):
    """By step, whether rank 0 waited for its copy in the first attempt."""
    return {step: thread == "MainThread" for attempt, step, thread in result.notes("copy") if not attempt}


@pytest.mark.slow
def test_training_waits_for_the_copy_of_a_checkpoint_at_a_named_step(tmp_path):
    found = waited(train(tmp_path, SCRIPT, flags=[*FLAGS, "--checkpoint-every=4steps"]).succeeded())
    assert (found[2], found[4]) == (False, True)
