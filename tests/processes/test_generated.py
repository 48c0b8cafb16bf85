"""Generated scripts, each with a fault or two, equal their runs under torchrun or are told that they do not."""

import dataclasses
import subprocess
import sys

import pytest
from support.idioms import generate, trial
from support.idioms.launch import Run
from support.launching import ROOT

RUNNER = ROOT / "tests/generated.py"
SHORT_FORM = (*range(12), 15, 18, 22, 28)
PLACES = ("before forward", "before backward", "after commit")
POINTS = [[rank, 0, step, place] for rank in range(2) for step in range(9) for place in PLACES]
POINT = "rank 0, phase 0, step 3, before forward"
PLAN = trial.Plan({POINT: "raise"}, (), must_resume=True)
GOOD = Run(0, "safelaunch: resumed at step 3", {"weights": "[1.0]"}, POINTS, [POINT])
WARNING = GOOD.output + "\nsafelaunch: the resume is not exact: a reason"


def run(*arguments):
    return subprocess.run([sys.executable, RUNNER, *map(str, arguments)], capture_output=True, text=True)


@pytest.mark.slow
def test_generated_scripts_resume_exactly_or_say_so(tmp_path):
    result = run("--seeds", ",".join(map(str, SHORT_FORM)), "--keep", tmp_path)
    assert result.returncode == 0, f"{result.stdout}{result.stderr}the scripts and their outputs are in {tmp_path}"


def test_the_short_form_has_lightning_and_a_script_that_must_be_told():
    scripts = [generate(seed) for seed in SHORT_FORM]
    assert sum("lightning" in script.idioms for script in scripts) >= 4
    assert sum(script.unprotected for script in scripts) == 1


def test_a_seed_always_gives_the_same_script_and_it_compiles():
    scripts = [generate(seed) for seed in range(100)]
    for script in scripts:
        compile(script.text, f"seed {script.seed}", "exec")
        assert ("safelaunch" in script.text) != ("lightning" in script.idioms)
    assert len({script.idioms for script in scripts}) == len(scripts)
    # Another interpreter has another order of its sets.
    assert run("--seeds", "0-99", "--show").stdout == "\n\n".join(script.text for script in scripts)


def test_faults_are_planted_at_points_that_the_script_reaches_and_steps_apart():
    steps = {"rank {}, phase {}, step {}, {}".format(*point): point[2] for point in POINTS}
    planned = [[steps[point] for point in trial.plan_faults(generate(seed), POINTS).faults] for seed in range(40)]
    assert {len(faults) for faults in planned} == {1, 2}
    assert all(faults[1] - faults[0] >= 3 for faults in planned if len(faults) == 2)


@pytest.mark.parametrize(
    ("changes", "word", "false_alarm"),
    [
        ({}, trial.EQUAL, False),
        ({"output": WARNING}, trial.EQUAL, True),
        ({"seen": {"weights": "[2.0]"}, "output": WARNING}, trial.SAID_SO, False),
        ({"status": 2}, trial.SAID_SO, False),
        ({"seen": {"weights": "[2.0]"}}, trial.WRONG, False),
        ({"seen": {}}, trial.WRONG, False),
        ({"seen": {**GOOD.seen, "one batch more": "[0]"}}, trial.WRONG, False),
        ({"status": 1, "output": WARNING}, trial.WRONG, False),
        ({"status": None}, trial.WRONG, False),
        ({"output": "started again"}, trial.WRONG, False),
        ({"fired": []}, trial.INVALID, False),
    ],
)
def test_a_run_is_judged_against_its_baseline(changes, word, false_alarm):
    verdict = trial.judge(GOOD, dataclasses.replace(GOOD, **changes), PLAN)
    assert (verdict.word, verdict.false_alarm) == (word, false_alarm)


@pytest.mark.parametrize(
    ("others", "passes"),
    [([trial.SAID_SO] * 2, True), ([trial.SAID_SO] * 3, False), ([trial.WRONG], False), ([trial.INVALID], False)],
)
def test_nine_in_ten_must_be_equal_and_none_wrong(others, passes):
    assert trial.passes([trial.Verdict(word) for word in [trial.EQUAL] * 18 + others]) == passes
