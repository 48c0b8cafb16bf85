"""Runs a workload under a launcher, and reads the times that it stamps."""

import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

HERE = Path(__file__).parent


os.environ["GLOO_SOCKET_IFNAME"] = "lo"


def command(launcher, ranks, script, *arguments, flags=()):
    head = [Path(sys.executable).parent / launcher, f"--nproc-per-node={ranks}", "--local-addr=127.0.0.1", *flags]
    return [*head, HERE / script, *map(str, arguments)]


def run(launcher, ranks, *arguments, flags=(), prefix=(), until=None):
    """Returns the launch time and the workload's stamps. The monotonic clock is the same in every process.

    With `until`, safelaunch is killed once each rank has made that stamp. Its template then ends the workers.
    """
    environment = dict(os.environ)
    if launcher == "ft_launcher":
        flags = [*flags, "--ignore-missing-fault-tol-cfg", "--standalone", "--monitor-interval=0.1"]
    if launcher != "safelaunch":
        environment["TORCH_DISABLE_SHARE_RDZV_TCP_STORE"] = "1"  # or its restarts fail
    line, stamps, cut = [*prefix, *command(launcher, ranks, *arguments, flags=flags)], [], False
    with tempfile.TemporaryDirectory(dir=HERE, prefix=".scratch-") as directory, tempfile.TemporaryFile("w+") as errors:
        began = time.monotonic()
        with subprocess.Popen(line, cwd=directory, env=environment, stdout=subprocess.PIPE, stderr=errors) as job:
            for said in job.stdout:
                stamps += [json.loads(said[6:])] if said.startswith(b"stamp ") else []
                if until and launcher == "safelaunch" and sum(found["event"] == until for found in stamps) == ranks:
                    cut = True
                    job.kill()
        errors.seek(0)
        if job.returncode and not cut:
            sys.exit(f"{launcher} failed:\n{errors.read()}")
        if "--verbose" in sys.argv:
            print(errors.read(), *stamps, sep="\n", file=sys.stderr)
    return began, stamps


def stamp(event, **fields):
    os.write(1, f"\nstamp {json.dumps({'event': event, 'time': time.monotonic(), **fields})}\n".encode())


def _events():
    return next(Path(os.environ["SAFELAUNCH_RUN_DIR"], "events").iterdir()).read_text()


def events(name):
    return [event for event in map(json.loads, _events().split("\n")[:-1]) if event["event"] == name]


def await_checkpoints(count):
    """A rescue reaches the storage behind the restart."""
    while len(events("checkpoint")) < count:
        time.sleep(0.05)


def await_lesson():
    """A real job fails later than in its first minute, by when the template has learned what it imports."""
    deadline = time.monotonic() + 120
    while '"template_learned"' not in _events():
        assert time.monotonic() < deadline, "the template has learned nothing"
        time.sleep(0.5)


def stamp_events():
    """The agent's own, on the stamps' clock."""
    shift = time.monotonic() - time.time()
    for line in _events().splitlines():
        event = json.loads(line)
        stamp(event["event"], attempt=event["attempt"], time=event["time"] + shift)


def last(stamps, event, attempt):
    return max(found["time"] for found in stamps if (found["event"], found["attempt"]) == (event, attempt))


def verdict(met):
    return "met" if met else "MISSED"
