"""What the handlers leave for the interpreter's exit."""

import subprocess
import sys

import pytest


@pytest.mark.slow
def test_an_iterator_that_lives_until_the_exit_is_quiet():
    code = """
import torch
from safelaunch.handlers import ResumableLoader, protect
loader = ResumableLoader(torch.utils.data.DataLoader(range(4)))
guard, torch.batches = protect(loader=loader), iter(loader)
next(torch.batches), guard.commit()
"""
    assert subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, cwd="/").stderr == ""
