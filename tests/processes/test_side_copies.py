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
