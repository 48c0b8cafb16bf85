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


def run(launcher, *arguments, flags=()):
    """Returns the launch time and the workload's stamps. The monotonic clock is the same in every process."""
    environment = dict(os.environ)
    if launcher == "ft_launcher":
        flags = [*flags, "--ignore-missing-fault-tol-cfg", "--standalone", "--monitor-interval=0.1"]
    if launcher != "safelaunch":
        environment["TORCH_DISABLE_SHARE_RDZV_TCP_STORE"] = "1"  # or its restarts fail
    with tempfile.TemporaryDirectory(dir=HERE, prefix=".scratch-") as directory:
        began = time.monotonic()
        done = subprocess.run(
            command(launcher, *arguments, flags=flags), cwd=directory, env=environment, capture_output=True, text=True
        )
    if done.returncode:
        sys.exit(f"{launcher} failed:\n{done.stderr}")
    return began, [json.loads(line[6:]) for line in done.stdout.splitlines() if line.startswith("stamp ")]


def stamp(event, **fields):
    os.write(1, f"\nstamp {json.dumps({'event': event, 'time': time.monotonic(), **fields})}\n".encode())


def stamp_events():
    """The agent's own, on the stamps' clock."""
    shift = time.monotonic() - time.time()
    for line in next(Path(os.environ["SAFELAUNCH_RUN_DIR"], "events").iterdir()).read_text().splitlines():
        event = json.loads(line)
        stamp(event["event"], attempt=event["attempt"], time=event["time"] + shift)


def verdict(met):
    return "met" if met else "MISSED"
