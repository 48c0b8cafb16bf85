"""`safelaunch drill`. Each test launches the script several times, so most are in the slow set."""

import json
import os

import pytest
from support.launching import ROOT, SCRIPTS, launch, write_script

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
    assert found["baseline"] == "torchrun" and found["no_fault"]["verdict"] == "exact" and found["weights_match"]
    assert [(row["place"], row["verdict"]) for row in found["places"]] == [("mid-step", "exact")]
    assert [missed["place"] for missed in found["not_reached"]] == ["epoch", "validation"]
    assert [name for name in os.listdir(tmp_path) if not name.startswith("stderr")] == []


@pytest.mark.parametrize(
    ("mistake", "said"),
    [
        (
            "scheduler",
            [
                "exception: after step 6, an unprotected StepLR differs on rank 0",
                "in mid-step: after step 5, an unprotected StepLR differs on rank 0",
                "not given a StepLR. The weights matched in every run.",
                "Not compared: notes.process.",
            ],
        ),
        ("decay", ["after step 6, `optimizer` differs on rank 0, first in optimizer.param_groups.0.lr"]),
        ("loader", ["after step 6, `model` differs", "needs a ResumableLoader"]),
        ("chance", ["is not deterministic", "cannot tell", "restored as they had been saved"]),
    ],
)
@slow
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
    assert "No fault fell" not in result.stdout and "a step past the first validation" in result.stdout


@slow
@pytest.mark.parametrize(
    ("mistake", "status", "said"), [("commit", 2, "must call protect() and commit()"), (None, 1, "IndexError")]
)
def test_a_script_that_cannot_be_drilled(tmp_path, mistake, status, said):
    result = drill(tmp_path, SCRIPTS / "forgetful.py", *filter(None, [mistake]))
    assert result.status == status and said in result.stderr


@slow
def test_a_script_that_goes_another_way_under_the_agent(tmp_path):
    result = drill(tmp_path, "--faults=exception", "--places=none", SCRIPTS / "advised.py", "launcher", ranks=1)
    assert result.status == 1 and "with no fault: after step 1, `optimizer` differs" in result.stdout
    assert "does NOT run as it does under torchrun. The weights did not match." in result.stdout
    assert "\n- " not in result.stdout  # a cold start does not help, and the script has protected everything


@slow
def test_a_mistake_that_only_a_fault_at_one_place_shows(tmp_path):
    result = drill(tmp_path, "--faults=exception", "--json", SCRIPTS / "advised.py", "validation", ranks=1)
    found = json.loads(result.stdout)
    verdicts = {row["where"]: row["verdict"] for row in found["faults"] + found["places"]}
    assert [where for where, verdict in verdicts.items() if verdict != "exact"] == ["at the first validation"]
    assert result.status == 1 and len(verdicts) == 6 and not found["not_reached"]


@slow
def test_a_mistake_in_a_later_call(tmp_path):
    script = """
        from safelaunch.handlers import protect

        for phase in range(2):
            state, forgotten = {"sum": 0}, 0
            guard = protect(state=state)
            for _ in range(guard.step, 6):
                forgotten += phase
                state["sum"] += 1 + forgotten
                guard.commit()
    """
    result = drill(tmp_path, "--faults=exception", write_script(tmp_path, script), ranks=1)
    assert result.status == 1 and "\nexception:" not in result.stdout
    assert "in a later protect() or fit: after step 3 of protect() or fit 2, `state` differs" in result.stdout


@slow
@pytest.mark.fresh
def test_torchrun_runs_the_script_with_its_own_arguments_path_and_sitecustomize(tmp_path):
    script = """
        import os, sys, sitecustomize
        from safelaunch.handlers import protect

        assert sys.argv[1:] == ["--log", "--", "x"] and sitecustomize.OURS and os.environ["PYTHONPATH"] == "site"
        guard = protect(state={"hash": hash("a")})
        for _ in range(guard.step, 4):
            guard.commit()
    """
    write_script(tmp_path, "OURS = True", "site/sitecustomize.py")
    flags = ["--faults=exception", "--json", "--keep-checkpoints", "2", "--local-addr=127.0.0.1"]
    result = launch(
        tmp_path, "drill", *flags, write_script(tmp_path, script), "--log", "--", "x", env={"PYTHONPATH": "site"}
    )
    found = json.loads(result.succeeded().stdout)
    assert found["baseline"] == "torchrun" and not found["ignored"]


@slow
def test_a_script_that_torchrun_cannot_run_is_compared_with_itself(tmp_path):
    script = """
        import os
        from safelaunch.handlers import protect
        from safelaunch.messages import AGENT_VARIABLE

        assert AGENT_VARIABLE in os.environ
        guard = protect(state={})
        for _ in range(guard.step, 4):
            guard.commit()
    """
    result = drill(tmp_path, "--faults=exception", write_script(tmp_path, script), ranks=1)
    assert "the baseline is a run under safelaunch" in result.succeeded().stdout
