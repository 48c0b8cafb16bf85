"""`safelaunch drill` follows a Trainer, also with LoRA or DeepSpeed, and a loop on Accelerate."""

import json

import pytest
from support.idioms import generate
from support.launching import ROOT, launch, write_script

pytestmark = pytest.mark.hf


def drill(directory, *arguments):
    flags = "--json", "--local-addr=127.0.0.1", "--steps=4", "--faults=exception", "--places=none"
    return json.loads(launch(directory, "drill", *flags, *arguments).succeeded().stdout)


def is_exact(found):
    verdicts = [row["verdict"] for row in (found["no_fault"], *found["faults"])]
    return found["baseline"] == "torchrun" and verdicts == ["exact"] * 2 and not found["unprotected"]


def test_the_trainer_example_is_exact(tmp_path):
    assert is_exact(found := drill(tmp_path, ROOT / "examples/trainer_train.py")), found


@pytest.mark.parametrize("idiom", ["accelerate", "lora", "zero-1"])
def test_a_librarys_wrappers_are_not_taken_for_unprotected_state(tmp_path, idiom):
    scripts = (generate(seed, hf=True) for seed in range(100))
    script = next(each for each in scripts if idiom in each.idioms and "for phase" not in each.text)
    assert is_exact(found := drill(tmp_path, write_script(tmp_path, script.text))), found
