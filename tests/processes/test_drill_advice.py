"""Each piece of a drill's advice is given for a mistake, and the script that follows all of them is exact."""

import json
import re

import pytest
from support.launching import SCRIPTS, launch

pytestmark = pytest.mark.slow


def drill(directory, script, *mistakes, flags=("--places=none",)):
    flags = ["--local-addr=127.0.0.1", "--faults=exception", "--json", *flags]
    return launch(directory, "drill", *flags, SCRIPTS / script, *mistakes)


def advice(result):
    assert result.status == 1, result
    return "\n".join(json.loads(result.stdout)["advice"])


@pytest.mark.parametrize("script", ["advised.py", "advised_lit.py"])
def test_a_script_that_follows_it_is_exact(tmp_path, script):
    found = json.loads(drill(tmp_path, script, flags=()).succeeded().stdout)
    assert found["weights_match"] and not found["advice"]
    assert {"mid-step", "epoch"} <= {row["place"] for row in found["places"]}


@pytest.mark.parametrize(
    ("mistakes", "said"),
    [
        ("scheduler scaler loader state", ["the StepLR", "the GradScaler", "ResumableLoader", "keep it in a dict"]),
        ("workers", ["give ResumableLoader seed_batches=True"]),
        ("load", ["If `average` has a load_state_dict of its own"]),
        ("start", ["Start the loop from `guard.step`"]),
        ("seed", ["Seed each generator"]),
    ],
)
def test_for_a_plain_loop(tmp_path, mistakes, said):
    given = advice(drill(tmp_path, "advised.py", *mistakes.split()))
    assert all(text in given for text in said), given


def test_for_code_after_the_commit(tmp_path):
    result = drill(tmp_path, "advised.py", "validation", flags=["--places=none", "--fault-step=3"])
    assert "move it before commit()" in advice(result)


def test_for_a_script_that_reads_what_an_earlier_run_wrote(tmp_path):
    result = drill(tmp_path, "advised.py", "files")
    assert result.status == 2 and "keep those under $SAFELAUNCH_RUN_DIR" in result.stderr


def test_for_lightning(tmp_path):
    given = advice(drill(tmp_path, "advised_lit.py", "attribute", "workers"))
    assert "state_dict() of a callback" in given and "SafeLaunchCallback(seed_batches=True)" in given
    assert "protect()" not in given


def test_for_state_that_is_meant_to_differ(tmp_path):
    (key,) = re.findall(r"add --ignore (\S+)\.$", advice(drill(tmp_path, "advised.py", "timer")))
    result = drill(tmp_path, "advised.py", "timer", flags=["--places=none", "--ignore", key, "--ignore=notes.typo"])
    found = json.loads(result.succeeded().stdout)
    assert key == "notes.starts" and key in found["ignored"] and found["unknown_keys"] == ["notes.typo"]
