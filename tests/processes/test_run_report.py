"""`safelaunch report` on a real run, and its page in a real browser."""

import fcntl
import json
import subprocess

import pytest
from support.launching import RunningLauncher, fault, in_turn, training_arguments
from support.network import need
from support.sample_run import report, write_run


@pytest.fixture
def run(tmp_path):
    return write_run(tmp_path)


@pytest.mark.slow
def test_a_browser_shows_the_traceback_and_runs_nothing(run, tmp_path, capsys):
    need("chromium")
    report(capsys, run, "--html", tmp_path / "page.html")
    flags = [
        "--headless",
        "--disable-gpu",
        "--disable-quic",
        "--no-first-run",
        "--disable-background-networking",
        "--dump-dom",
    ]
    flags += ["--no-sandbox", f"--user-data-dir={tmp_path / 'profile'}"]  # it is root in a namespace with no network
    dom = subprocess.check_output(
        ["unshare", "-rn", "chromium", *flags, tmp_path / "page.html"], text=True, timeout=120
    )
    assert "<title>safelaunch: " in dom and "&lt;script&gt;" in dom and dom.count('class="lane"') == 2


def test_a_real_run_while_it_is_live_and_after(tmp_path, capsys):
    faults = in_turn(fault("exception", 1, 3), fault("exception", None, 6, "optimizer"), fault("hang", 1, 5))
    arguments = training_arguments(tmp_path, "epochs.py", faults=[*faults, fault("wait", None, 4, attempt=1)])
    with open(tmp_path / "gate", "w") as gate:
        fcntl.flock(gate, fcntl.LOCK_EX)
        with RunningLauncher(tmp_path, arguments) as job:
            job.await_event("resumed")  # or the second failure could be recorded first, with no time to redo steps in
            gate.close()
            job.await_output("hanging")
            job.await_event("resumed", times=2)
            live = json.loads(report(capsys, tmp_path / "run", "--json"))
            job.process.terminate()
            job.wait()
    assert live["live"] and [attempt["ending"] for attempt in live["attempts"]] == ["failed", "failed", "running"]
    assert [attempt["steps_lost"] for attempt in live["attempts"]] == [0, 3, 0] and all(live["seconds"].values())
    text = report(capsys, tmp_path / "run")
    assert "ended with status 143: 3 attempts, 2 failures, 3 steps lost" in text and "stopped: SIGTERM" in text
    assert "ValueError: planted at optimizer" in text and "step-000000004-a2" in text
