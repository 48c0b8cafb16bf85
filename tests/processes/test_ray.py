"""The hand-added callback under Ray Train, where there is no agent. Run with `scripts/test -m ray`."""

import tempfile
from pathlib import Path

import pytest
import torch
from support.launching import SCRIPTS, launch

pytestmark = pytest.mark.ray

# No usage reports, no probing for a cloud's accelerators, and loopback only.
LOCAL = {
    "RAY_USAGE_STATS_ENABLED": "0",
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
    "RAY_DISABLE_IMPORT_WARNING": "1",
    "RAY_DEDUP_LOGS": "0",
}
# A network namespace of its own, with nothing but loopback, keeps Ray from reaching for anything else.
ISOLATED = ["unshare", "-rn", "sh", "-c", 'ip link set lo up && exec "$@"', "sh"]


def test_the_error_ends_the_run_instead_of_a_deadlock(tmp_path):
    with tempfile.TemporaryDirectory() as short:  # Ray's socket paths must be short
        result = launch(tmp_path, SCRIPTS / "ray_train.py", short, launcher="python", env=LOCAL, prefix=ISOLATED)
        # Ray passes these on to the driver only now and then, and not after its shutdown.
        logs = "".join(path.read_text() for path in Path(short).glob("session_latest/logs/worker-*"))
    assert "the real error" in result.succeeded().stdout.partition("fit raised:")[2]
    assert "safelaunch: rank 1 failed in step 7" in logs
    assert torch.load(tmp_path / "on_exception.ckpt")["global_step"] == 6
    assert [torch.load(path)["global_step"] for path in tmp_path.rglob("checkpoint.ckpt")] == [4]
