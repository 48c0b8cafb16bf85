"""A run directory of an earlier format still opens."""

import shutil

import pytest
from support.launching import FIXTURES, SCRIPTS, launch

from safelaunch import checkpoint

pytestmark = pytest.mark.filterwarnings("ignore:torch.distributed is")


def test_a_checkpoint_of_format_version_1_still_opens(tmp_path):
    shutil.copytree(FIXTURES / "format-1", tmp_path / "run")
    (folder,) = checkpoint.list_folders(tmp_path / "run/checkpoints")
    assert checkpoint.verify(folder.path).format_version == 1
    resumed = launch(tmp_path, "--nproc-per-node=2", "--run-dir=run", SCRIPTS / "fixture.py", 6).succeeded()
    fresh = launch(tmp_path, "--nproc-per-node=2", SCRIPTS / "fixture.py", 6).succeeded()
    assert "resumed at step 3" in resumed.stderr
    assert resumed.stdout == fresh.stdout != ""
