"""The driver of scripts/gpu-check. Its checks themselves run in CI by `scripts/gpu-check --cpu`."""

import json
import subprocess
import sys
import time
import zipfile

import pytest
from support.launching import ROOT, await_exit, inherited_environment, write_script

sys.path.append(str(ROOT / "benchmarks"))
from gpu_check import checks, driver, jobs, machine

FAR = 600  # seconds, which only a hang comes near


def launches_of(directory, command):
    """With a script in the place of the `safelaunch` command."""
    (directory / "out").mkdir()
    stand_in = machine.Machine((), {}, write_script(directory, command), inherited_environment())
    return jobs.Launches(stand_in, directory / "out")


def test_checks_that_fail_hang_or_miss_are_reported_and_the_rest_go_on(tmp_path, capsys):
    command = """
        import signal, sys
        if "hangs" in sys.argv:
            signal.pause()
        sys.exit("the reason" if "fails" in sys.argv else 0)
    """

    def launching(name, **options):
        return checks.Check(name, "", lambda trial: trial.launch("", name), **{"seconds": FAR, **options})

    planned = [
        launching("hangs", seconds=0.5),
        launching("fails"),
        checks.Check("finds", "", lambda trial: [trial.expect(False, "one"), trial.expect(False, "two")]),
        checks.Check("is broken", "", lambda trial: 1 / 0),
        launching("needs one", gpus=1),
        launching("passes"),
    ]
    timing = checks.Check("is slow", "", lambda trial: setattr(trial, "missed", True))
    driver.run_all(launches_of(tmp_path, command), planned, [timing], 1, time.monotonic() + FAR)

    results = json.loads((tmp_path / "out/results.json").read_text())
    found = {check["name"]: check for check in results["checks"]}
    assert results["complete"] and {name: check["status"] for name, check in found.items()} == {
        "hangs": "timed out",
        "fails": "failed",
        "finds": "failed",
        "is broken": "failed",
        "needs one": "does not apply",
        "passes": "passed",
        "is slow": "missed",
    }
    assert found["finds"]["problems"][:2] == ["one", "two"]
    assert "| the reason" in capsys.readouterr().out
    assert (tmp_path / "out/fails/output.txt").read_text() == "the reason\n"


def test_a_job_that_leaves_a_process_in_another_session_fails_and_that_is_ended(tmp_path):
    command = "import subprocess; print(subprocess.Popen(['sleep', '1000'], start_new_session=True).pid)"
    with pytest.raises(jobs.CheckError, match="left the processes"):
        launches_of(tmp_path, command).run("job", time.monotonic() + FAR, "")
    pid = int((tmp_path / "out/job/output.txt").read_text())
    began = time.monotonic()
    await_exit([pid], 60)
    assert time.monotonic() - began < 60


def test_with_no_time_left_a_check_is_not_run(tmp_path):
    (outcome,) = driver.run_all(launches_of(tmp_path, ""), checks.CHECKS[:1], [], 1, time.monotonic())
    assert outcome.status == "not run" and outcome.status not in driver.GOOD


@pytest.mark.slow
def test_the_temporary_installation_needs_nothing_from_site_packages(tmp_path):
    machine.install(site := tmp_path / "site")
    (tmp_path / "wheels").mkdir()
    with zipfile.ZipFile(tmp_path / "wheels/brought.whl", "w") as wheel:
        wheel.writestr("brought.py", "")
    machine.unpack(tmp_path / "wheels", site)
    code = """if True:
        import brought, importlib.metadata, importlib.util, safelaunch.launcher
        (entry,) = importlib.metadata.entry_points(group="lightning.pytorch.callbacks_factory")
        print(importlib.util.find_spec(entry.module).origin)
    """
    found = subprocess.run([sys.executable, "-S", "-c", code], cwd=site, capture_output=True, text=True)
    assert found.stdout == f"{site}/safelaunch/handlers/lightning_entry.py\n", found.stderr


@pytest.mark.slow
def test_without_a_gpu_it_says_so_and_fails(tmp_path):
    env = {**inherited_environment(), "CUDA_VISIBLE_DEVICES": ""}
    line = [sys.executable, ROOT / "scripts/gpu-check"]
    result = subprocess.run(line, cwd=tmp_path, env=env, capture_output=True, text=True)
    assert result.returncode == 2 and "sees no GPU, so nothing was checked" in result.stderr
    assert not result.stdout and not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    ("spoiled", "problem"),
    [
        ({}, None),
        ({"message": "killed by SIGABRT"}, "the root cause is rank 1: killed by SIGABRT"),
        ({"rank": 0}, "the root cause is rank 0"),
        ({"resume_step": 2}, "went back to 2"),
        ({"exact": False}, "not called exact"),
        ({"restored": "b"}, "begins from step 3, rank 0 differs from the undisturbed run in: weights"),
        ({"final": "b"}, "at the end, rank 0 differs"),
        ({"event": "not blocked"}, "was not blocked"),
    ],
)
def test_each_way_in_which_a_recovery_can_be_wrong_is_found(tmp_path, spoiled, problem):
    facts = {"message": "ValueError: planted", "rank": 1, "resume_step": 3, "exact": True, "notes": [], **spoiled}
    write_script(tmp_path, json.dumps({"root_cause": facts, "recovery": facts}), "run/failures/attempt-0/report.json")

    def job(*events):
        stamps = [
            {"event": event, "rank": rank, "attempt": 1, "step": 3, "state": {"weights": weights}}
            for event, weights in events
            for rank in range(2)
        ]
        return jobs.Job(tmp_path, "".join(f"stamp {json.dumps(stamp)}\n" for stamp in stamps))

    trial = checks.Trial("", launches_of(tmp_path, ""), 0)
    trial.undisturbed = lambda *_: job(("state", "a"), ("final", "a"))
    trial.launch = lambda *_, **__: job(
        *((at, facts.get(at, "a")) for at in ("restored", "final", facts.get("event", "done")))
    )
    checks.recovers(trial, [checks.fault("exception", 1, 4)])
    assert problem in trial.problems[0] if problem else not trial.problems
