"""`safelaunch report`, and the progress that a terminal shows."""

import html
import json
import os
import pty
import shutil
import subprocess
import sys
from html.parser import HTMLParser

import pytest
from harness import ROOT, Job, fault, in_turn, training_arguments
from lab import need

from safelaunch.launcher import cli, meter
from safelaunch.text import say

HOSTILE = '</pre><script>document.title="taken"</script><img src=x onerror="alert(1)">\x1b[2J'


def report(capsys, *arguments):
    assert cli.run(["report", *map(str, arguments)]) == 0
    return capsys.readouterr().out


@pytest.fixture
def run(tmp_path):
    """Three attempts. The second loses its leader, which is cut off and writes a story of its own."""
    logs = {
        "a": [
            (0, "attempt_started", 0, "launch", {"hosts": ["a", "b"], "ranks": [1, 1], "step": 0}),
            (10, "training", 0, "", {}),
            (112, "failure", 0, HOSTILE, {"age": 2}),
            (115, "checkpoint", 0, "failure", {"step": 80}),
            (116, "attempt_started", 1, "restart 1 of 3", {"hosts": ["a", "b"], "ranks": [1, 1], "step": 80}),
            (120, "resumed", 1, "", {}),
            (227, "failure", 1, "b is lost", {"age": 7}),
            (290, "checkpoint", 1, "failure", {"step": 180}),
        ],
        "b": [
            (228, "failure", 1, "a is lost", {"age": 8}),
            (229, "checkpoint", 1, "failure", {"step": 180}),
            (230, "attempt_started", 2, "going on without a", {"hosts": ["b"], "ranks": [1], "step": 180}),
            (231, "resumed", 2, "", {}),
            (300, "job_ended", 2, "", {"status": 0}),
            (86400, "waiting", 2, "for more nodes", {"begun": False}),
        ],
    }
    (tmp_path / "run/events").mkdir(parents=True)
    for host, events in logs.items():
        lines = [
            {"time": 1e9 + at, "event": name, "attempt": n, "reason": why, **more} for at, name, n, why, more in events
        ]
        (tmp_path / f"run/events/{host}.jsonl").write_text("\n".join(map(json.dumps, lines)) + '\n{"time": 1')
    root = {
        "rank": 1,
        "host": "b",
        "kind": "exception",
        "message": HOSTILE,
        "traceback": HOSTILE,
        "step": 101,
        "exit_code": 1,
    }
    recovery = {
        "finished_step": 100,
        "resume_step": 80,
        "steps_lost": 20,
        "checkpoint": "x",
        "exact": True,
        "notes": [],
    }
    fields = {
        "attempt": 0,
        "root_cause": root,
        "victims": [],
        "other_failures": [],
        "waiting": {},
        "recovery": recovery,
    }
    (tmp_path / "run/failures/attempt-0").mkdir(parents=True)
    (tmp_path / "run/failures/attempt-0/report.json").write_text(json.dumps(fields))
    return tmp_path / "run"


def test_the_time_adds_up(run, capsys):
    found = json.loads(report(capsys, run, "--json"))
    assert found["seconds"] == {
        "start-up": 10,
        "training": 249,
        "redone": 20,
        "detection": 10,
        "rescue": 4,
        "restart": 7,
    }
    assert (found["live"], found["status"], found["goodput"]) == (False, 0, 0.83)
    assert [attempt["ending"] for attempt in found["attempts"]] == ["failed", "failed", "finished"]
    assert found["remarks"] == ["The failure report of attempt 1 cannot be read."]


def test_a_wait_for_nodes_is_no_rescue(run, capsys):
    (run / "events/b.jsonl").unlink()
    last = [(291, "waiting", "waiting for more nodes", None), (890, "job_ended", "too few nodes", 75)]
    with open(run / "events/a.jsonl", "a") as log:
        for at, name, why, status in last:
            log.write(
                "\n" + json.dumps({"time": 1e9 + at, "event": name, "attempt": 1, "reason": why, "status": status})
            )
    found = json.loads(report(capsys, run, "--json"))
    assert (found["seconds"]["rescue"], found["seconds"]["restart"]) == (66, 605)
    assert "Its last error: too few nodes." in found["remarks"]


def test_a_traceback_stays_text_and_only_our_own_page_is_replaced(run, tmp_path, capsys):
    page, tags = tmp_path / "page.html", set()
    for _ in range(2):
        assert "\x1b" not in report(capsys, run, "--html", page)
    parser = HTMLParser()
    parser.handle_starttag = lambda tag, attributes: tags.update([tag, *dict(attributes)])
    parser.feed(page.read_text())
    assert not tags & {"script", "img", "link", "src", "onerror"} and html.escape(HOSTILE[:-4]) in page.read_text()
    page.write_text("mine")
    assert cli.run(["report", str(run), "--html", str(page)]) == 2 and page.read_text() == "mine"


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
    with Job(tmp_path, training_arguments(tmp_path, "epochs.py", faults=faults)) as job:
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


def test_a_run_directory_of_format_1(tmp_path, capsys):
    (source,) = {path.parent.parent.parent for path in (ROOT / "tests/fixtures/format-1").rglob("manifest.json")}
    found = json.loads(report(capsys, shutil.copytree(source, tmp_path / "run"), "--json"))
    assert found["checkpoints"] and all(row["state"] == "committed" for row in found["checkpoints"])


def test_a_long_save_shows_its_progress_on_a_terminal_and_a_message_replaces_it(monkeypatch):
    ours, theirs = pty.openpty()
    with open(theirs, "w") as terminal:
        monkeypatch.setattr(sys, "stderr", terminal)
        monkeypatch.setattr(meter, "QUIET_SECONDS", 0)
        seen = b""
        with meter.metered("saving step 7", 4 << 30, lambda: 1 << 30):
            while not seen.endswith(b" s\r"):
                seen += os.read(ours, 1)
            say("a word")
        while not seen.endswith(b"\n"):
            seen += os.read(ours, 1)
    os.close(ours)
    assert b"saving step 7: 1.0 GiB of 4.0 GiB" in seen and seen.endswith(b"\x1b[Ksafelaunch: a word\r\n")
