"""A run directory written by hand, for the tests of `safelaunch report`."""

import json

from safelaunch.launcher import cli

HOSTILE = '</pre><script>document.title="taken"</script><img src=x onerror="alert(1)">\x1b[2J'


def report(capsys, *arguments):
    assert cli.run(["report", *map(str, arguments)]) == 0
    return capsys.readouterr().out


def write_run(tmp_path):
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
