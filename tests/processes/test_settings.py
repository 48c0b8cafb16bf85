"""A relaunch with other settings says so once, and --take-new-settings applies them once."""

import contextlib
import json
import math
import shutil

import pytest
from support.launching import FIXTURES, SCRIPTS, RunningLauncher, free_port, launch, write_script

HEADING = "settings differ from those that step"
TAKE = "--take-new-settings"


def run(directory, *arguments, ranks=2, fail_in=""):
    flags = f"--nproc-per-node={ranks}", "--local-addr=127.0.0.1", "--run-dir=run"
    return launch(directory, *flags, *arguments, env={"FAIL_IN": fail_in})


def events(result, name):
    lines = [line for log in result.run_dir.glob("events/*.jsonl") for line in log.read_text().splitlines()]
    return [event for event in map(json.loads, lines) if event["event"] == name]


def assert_cosine(result, steps, length, peak):
    rows = [list(map(float, line.split())) for line in result.stdout.splitlines() if line[0].isdigit()]
    assert [int(row[0]) for row in rows] == list(steps), repr(result)
    for step, *rates in rows:
        assert rates == pytest.approx([peak * (1 + math.cos(math.pi * step / length)) / 2] * len(rates), abs=1e-6)


@pytest.mark.parametrize("zero", [(), pytest.param(("--zero",), marks=pytest.mark.slow)], ids=["DDP", "ZeRO"])
def test_an_extended_schedule_is_taken_once_through_restarts_and_a_requeue(tmp_path, zero):
    script = SCRIPTS / "retuned.py", *zero
    assert HEADING not in run(tmp_path, *script, "--steps=4", "--hub-token", "S3CRET1").succeeded().stderr
    new = TAKE, "--strict-resume", "--max-restarts=2", *script, "--steps=10", "--lr=0.2", "--hub-token", "S3CRET2"
    # The first failure comes before any checkpoint has the new settings, and the second after.
    second = run(tmp_path, *new, fail_in="5 7 9")
    assert second.status == 1 and second.stderr.count(HEADING) == 1 and "not exact" not in second.stderr
    assert "scheduler.T_max was 4 and is 10" in second.stderr and "is `... --steps=10 --lr=0.2 ...`" in second.stderr
    assert_cosine(second, range(4, 8), 10, 0.2)
    checks = [(found["exact"], found["check"]) for found in (second.report(n)["recovery"] for n in (1, 2))]
    assert checks == [(False, "the settings changed"), (True, "matched")]

    requeued = run(tmp_path, *new).succeeded()
    assert_cosine(requeued, range(8, 10), 10, 0.2)
    (event,) = events(requeued, "settings_changed")
    assert {"name": "scheduler.T_max", "old": "4", "new": "10", "verdict": "taken", "note": ""} in event["changes"]
    assert HEADING not in requeued.stderr and "--lr=0.2" in events(requeued, "attempt_started")[-1]["command"]
    stored = (path.read_bytes() for path in requeued.run_dir.rglob("*") if path.is_file())
    assert not any(b"S3CRET" in data for data in stored)


@pytest.mark.slow
def test_without_the_flag_the_old_schedule_stays_and_that_is_said_once(tmp_path):
    run(tmp_path, SCRIPTS / "retuned.py", "--steps=4").succeeded()
    second = run(tmp_path, SCRIPTS / "retuned.py", "--steps=10", fail_in="7").succeeded()
    assert second.stderr.count(f"warning: {HEADING}") == 1 == second.stderr.count("scheduler.T_max was 4 and is 10")
    assert_cosine(second, range(4, 10), 4, 0.1)


def test_a_fit_with_more_steps(tmp_path):
    script = SCRIPTS / "retuned_lit.py"
    run(tmp_path, script, 4, 0.1, 2, 3, ranks=1).succeeded()
    second = run(tmp_path, TAKE, "--strict-resume", script, 10, 0.2, 3, 5, ranks=1, fail_in="5 7").succeeded()
    assert_cosine(second, range(4, 10), 10, 0.2)
    assert second.stderr.count(HEADING) == 1 and second.stdout.endswith("patience 5\n")
    told = {c["name"]: (c["old"], c["new"], c["verdict"]) for c in events(second, "settings_changed")[0]["changes"]}
    assert told["schedulers.0.T_max"] == ("4", "10", "taken") and told["hparams.lr"] == ("0.1", "0.2", "script")
    assert told["trainer.max_steps"] == ("4", "10", "script")
    assert told["the number of batches in `data`"] == ("2", "3", "script")


def edited(directory, fixture, script, old, new):
    shutil.copytree(FIXTURES / fixture, directory / "run")
    text = (SCRIPTS / script).read_text()
    assert old in text
    return write_script(directory, text.replace(old, new))


@pytest.mark.slow
@pytest.mark.parametrize("flags", [(), (TAKE,)])
def test_a_stored_run_of_the_release(tmp_path, flags):
    script = edited(tmp_path, "format-1", "fixture.py", "StepLR(optimizer, 1, 0.5)", "StepLR(optimizer, 1, 0.25)")
    # By the rank that prints already: workers are unbuffered, so two ranks' `print` calls mix their pieces.
    script.write_text(script.read_text() + "if rank == 1:\n    print('rate', scheduler.get_last_lr()[0])\n")
    result = run(tmp_path, *flags, script, 5).succeeded()
    assert "scheduler.gamma was 0.5 and is 0.25" in result.stderr
    assert f"rate {(0.25 if flags else 0.5) ** 5}" in result.stdout


@pytest.mark.slow
def test_a_stored_fit_of_the_release(tmp_path):
    script = edited(tmp_path, "format-1-lightning", "fixture_lightning.py", "lr=1.0", "lr=0.0")
    first, second = (run(tmp_path, TAKE, script, stop, ranks=1) for stop in (5, -1))
    assert "optimizers.0.param_groups.0.lr was 1.0 and is 0.0" in first.stderr and HEADING in first.stderr
    # Three steps at the rate 1, with a momentum of 0.5, and none since.
    assert second.succeeded().stdout.startswith("[-7.0, -11.25]") and "param_groups" not in second.stderr


@pytest.mark.slow
def test_a_refusal_has_status_2_and_changes_nothing(tmp_path):
    script = edited(tmp_path, "format-1", "fixture.py", "momentum=0.5", "momentum=0.5, fused=True")
    result = run(tmp_path, TAKE, script, 5)
    assert result.status == 2 and "the new `fused` needs other state" in result.stderr
    assert len(result.checkpoints()) == 1 and "Traceback" not in result.stderr


@pytest.mark.slow
def test_a_fork_compares_with_what_its_checkpoint_was_trained_with(tmp_path):
    source = run(tmp_path / "a", SCRIPTS / "retuned.py", "--steps=4").succeeded().checkpoints()[-1]
    fork = run(tmp_path / "b", f"--resume-from={source}", TAKE, SCRIPTS / "retuned.py", "--steps=8", fail_in="5")
    assert fork.succeeded().stderr.count("scheduler.T_max was 4 and is 8") == 1
    assert_cosine(fork, range(4, 8), 8, 0.1)


@pytest.mark.slow
def test_on_two_nodes_each_is_told_once(tmp_path):
    def on_both(*arguments):
        flags = "--nnodes=2", "--local-addr=127.0.0.1", "--master-addr=127.0.0.1", f"--master-port={free_port()}"
        commands = ([*flags, f"--node-rank={node}", "--run-dir=run", *arguments] for node in (0, 1))
        with contextlib.ExitStack() as stack:
            jobs = [stack.enter_context(RunningLauncher(tmp_path, c, env={"FAIL_IN": "6"})) for c in commands]
            return [job.wait().succeeded() for job in jobs]

    on_both(SCRIPTS / "retuned.py", "--steps=4")
    results = on_both(TAKE, SCRIPTS / "retuned.py", "--steps=8", "--lr=0.3")
    assert [result.stderr.count("scheduler.T_max was 4 and is 8") for result in results] == [1, 1]
    assert_cosine(results[0], range(4, 8), 8, 0.3)
