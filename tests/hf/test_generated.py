"""Generated scripts for Trainer and Accelerate equal their runs under torchrun, or are told that they do not."""

import subprocess
import sys

import pytest
from support.idioms import generate
from support.launching import ROOT

pytestmark = pytest.mark.hf

SHORT_FORM = (9, 12, 13)


def test_a_seed_gives_a_script_that_compiles_and_only_accelerates_names_safelaunch():
    for script in (generate(seed, hf=True) for seed in range(100)):
        compile(script.text, f"seed {script.seed}", "exec")
        assert ("safelaunch" in script.text) == ("accelerate" in script.idioms) != ("trainer" in script.idioms)


def test_generated_scripts_resume_exactly_or_say_so(tmp_path):
    assert {"lora", "zero-1", "accelerate"} <= {idiom for seed in SHORT_FORM for idiom in generate(seed, True).idioms}
    arguments = "--hf", "--seeds", ",".join(map(str, SHORT_FORM)), "--keep", tmp_path
    result = subprocess.run([sys.executable, ROOT / "tests/generated.py", *arguments], capture_output=True, text=True)
    assert result.returncode == 0, f"{result.stdout}{result.stderr}the scripts and their outputs are in {tmp_path}"
