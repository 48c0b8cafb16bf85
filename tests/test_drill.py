"""`safelaunch drill`. Each test launches the script several times, so most are in the slow set."""

import json
import os

import pytest
from harness import ROOT, SCRIPTS, launch

slow = pytest.mark.slow


def drill(directory, *arguments, ranks=2):
    return launch(
        directory,
        "drill",
        f"--nproc-per-node={ranks}",
        "--local-addr=127.0.0.1",
        *arguments,
        env={"PET_SNAPSHOT_EVERY": None},
    )


@slow
def test_the_example_is_exact_after_every_fault_and_no_real_run_is_touched(tmp_path):
    result = drill(tmp_path, "--json", "--run-dir=real", "--steps=6", ROOT / "examples/train.py", "--steps=50")
    found = json.loads(result.succeeded().stdout)
    assert found["deterministic"] and not found["unprotected"]
    rows = [(row["fault"], row["verdict"], row["steps_lost"], row["seconds"] > 0) for row in found["faults"]]
    assert [row[:2] for row in rows] == [
        (name, "exact") for name in ("exception", "sigkill", "segfault", "hang", "sigterm")
    ]
    # A rank that is killed just after its commit may take its last gradients with it.
    assert all(lost <= (name in ("sigkill", "segfault")) and timed for name, _, lost, timed in rows)
    assert [name for name in os.listdir(tmp_path) if not name.startswith("stderr")] == []


@pytest.mark.parametrize(
    ("mistake", "said"),
    [
        (
            "scheduler",
            ["after step 6, an unprotected StepLR differs on rank 0", "not given a StepLR"],
        ),
        pytest.param(
            "decay", ["after step 6, `optimizer` differs on rank 0, first in optimizer.param_groups.0.lr"], marks=slow
        ),
        pytest.param("loader", ["after step 6, `model` differs", "needs a ResumableLoader"], marks=slow),
        pytest.param("chance", ["is not deterministic", "cannot tell", "restored as they had been saved"], marks=slow),
    ],
)
def test_it_tells_what_is_wrong_with_a_script(tmp_path, mistake, said):
    result = drill(tmp_path, "--faults=exception", SCRIPTS / "forgetful.py", mistake)
    assert result.status == 1 and all(text in result.stdout for text in said), result
    assert ("is NOT exact" in result.stdout) == (mistake != "chance")


@slow
def test_ddps_regrouping_is_not_taken_for_a_mistake_and_hides_none(tmp_path):
    result = drill(tmp_path, "--faults=exception", SCRIPTS / "forgetful.py", "none", ranks=3)
    assert "Every resume is exact but for rounding" in result.succeeded().stdout
    result = drill(tmp_path, "--faults=exception", SCRIPTS / "forgetful.py", "late", ranks=3)
    assert result.status == 1 and "after step 8, `optimizer` differs" in result.stdout


@slow
def test_an_unchanged_lightning_script(tmp_path):
    result = drill(tmp_path, "--faults=exception,sigkill", SCRIPTS / "lit.py", json.dumps({"out": str(tmp_path)}))
    assert "Every resume is exact." in result.succeeded().stdout


@slow
@pytest.mark.parametrize(
    ("mistake", "status", "said"), [("commit", 2, "must call protect() and commit()"), (None, 1, "IndexError")]
)
def test_a_script_that_cannot_be_drilled(tmp_path, mistake, status, said):
    result = drill(tmp_path, SCRIPTS / "forgetful.py", *filter(None, [mistake]))
    assert result.status == status and said in result.stderr
