"""The short form of `soak.py --hf`. Like the other, it needs etcd and network namespaces."""

import pytest
from soak import HF_MODES, soak
from support.soaking import WEIGHTS

pytestmark = pytest.mark.hf


@pytest.mark.parametrize("mode", HF_MODES)
def test_random_faults_at_random_moments(tmp_path, mode):
    counts = soak(tmp_path, mode, 1, 5, f"short/{mode}")
    assert counts["exact resumes"] and counts["check: matched"] and counts.keys() & WEIGHTS.keys()
