"""The short form of `soak.py`."""

import pytest
from soak import MODES, soak
from support.overlapping_soak import BETWEEN_NODES, ON_ONE_NODE
from support.soaking import WEIGHTS

pytestmark = pytest.mark.nodes


@pytest.mark.parametrize("nodes", [1, 3])
@pytest.mark.parametrize("mode", MODES)
def test_random_faults_at_random_moments(tmp_path, mode, nodes):
    counts = soak(tmp_path, mode, nodes, 8, f"short/{mode}/{nodes}")
    assert counts["exact resumes"] and counts["check: matched"] and counts.keys() & WEIGHTS.keys()


@pytest.mark.parametrize(("mode", "nodes"), [("ddp", 1), ("fsdp2", 3)])
def test_faults_that_overlap(tmp_path, mode, nodes):
    counts = soak(tmp_path, mode, nodes, len(ON_ONE_NODE + BETWEEN_NODES), f"overlapping/{mode}", overlapping=True)
    assert counts["exact resumes"] and counts["check: matched"]
