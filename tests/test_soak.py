"""The short form of `soak.py`."""

import pytest
from soak import MODES, WEIGHTS, soak

pytestmark = pytest.mark.nodes


@pytest.mark.parametrize("nodes", [1, 3])
@pytest.mark.parametrize("mode", MODES)
def test_random_faults_at_random_moments(tmp_path, mode, nodes):
    counts = soak(tmp_path, mode, nodes, 8, f"short/{mode}/{nodes}")
    assert counts["exact resumes"] and counts.keys() & WEIGHTS.keys()
