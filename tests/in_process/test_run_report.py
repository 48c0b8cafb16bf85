"""`safelaunch report`, and the progress that a terminal shows."""

import html
import json
import os
import pty
import shutil
import sys
from html.parser import HTMLParser

import pytest
from support.launching import ROOT
from support.sample_run import HOSTILE, report, write_run

from safelaunch.launcher import cli, meter
from safelaunch.text import say


@pytest.fixture
def run(tmp_path):
    return write_run(tmp_path)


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


def test_a_sick_node_is_shown_with_its_reason_as_text(run, tmp_path, capsys):
    event = {"time": 1e9 + 115, "event": "node_sick", "attempt": 0, "reason": f"fan\n{HOSTILE}", "hosts": ["c"]}
    (run / "events/c.jsonl").write_text(json.dumps(event))
    text = report(capsys, run, "--html", page := tmp_path / "page.html")
    said = f"c was left out as sick after attempt 0: fan\n{HOSTILE[:-4]}"
    assert said in text and "\x1b" not in text and html.escape(said) in page.read_text()
    (node,) = json.loads(report(capsys, run, "--json"))["sick_nodes"]
    assert node == {"host": "c", "time": event["time"], "after_attempt": 0, "reason": event["reason"]}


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
