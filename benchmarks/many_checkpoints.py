"""Pruning, listing and launching with up to 10,000 checkpoints, as many attempts, and three events for each."""

import dataclasses
import json
import os
import shutil
import signal
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from statistics import median

from common import HERE, command, stamp, verdict

SIZES = tuple(map(int, os.environ.get("SIZES", "1000,10000").split(",")))
SLACK = 1.5  # on the time for each checkpoint, between the least size and the greatest
STEPS, EVERY, STEP_SECONDS = 300, 20, 0.01


def workload(steps, fails):
    import torch

    from safelaunch.handlers import protect

    state = {"weights": torch.zeros(100_000)}
    guard = protect(state=state)
    stamp("protected")
    for step in range(steps):
        with guard.updating():
            time.sleep(STEP_SECONDS)
            state["weights"] += 1
        guard.commit()
        stamp("step")
        if fails and step == EVERY + 1 and os.environ["TORCHELASTIC_RESTART_COUNT"] == "0":
            stamp("failed")
            raise RuntimeError("planted")


def launch(run_dir, keep, steps=STEPS, fails=False):
    flags = [f"--run-dir={run_dir}", f"--checkpoint-every={EVERY}steps", f"--keep-checkpoints={keep}"]
    arguments = command("safelaunch", 1, Path(__file__).name, "work", steps, int(fails), flags=flags)
    return subprocess.Popen(arguments, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL, text=True)


def stamps(job):
    return (json.loads(line[6:]) for line in job.stdout if line.startswith("stamp "))


def fill(run_dir, original, size):
    """Each attempt has saved one checkpoint. The last went back by half, so that half of them are abandoned."""
    from safelaunch import checkpoint as ckpt
    from safelaunch import codec
    from safelaunch.launcher.protocol.turns import Turn
    from safelaunch.launcher.storage.checkpoints import Checkpoint
    from safelaunch.launcher.storage.history import Beginning

    for name in ("checkpoints", "attempts", "events"):
        (run_dir / name).mkdir(parents=True)
    manifest, names, events = dataclasses.replace(ckpt.read_manifest(original), reason="periodic"), [None], []
    for attempt in range(size):
        back = names[size // 2] if attempt == size - 1 and size > 1 else None
        beginning = Beginning("launch", back or names[-1], turn=back and Turn("flag", attempt, back, 1, 1, 0))
        (run_dir / f"attempts/attempt-{attempt}.json").write_text(codec.dumps(beginning))
        (folder := ckpt.Folder.new(run_dir / "checkpoints", manifest.step, attempt, 1).path).mkdir()
        for name in manifest.files:
            os.link(original / name, folder / name)
        manifest = dataclasses.replace(manifest, attempt=attempt)
        (folder / ckpt.MANIFEST).write_text(ckpt.manifest_text(manifest))
        names.append(folder.name)
        for event in ("attempt_started", "checkpoint", "failure"):
            events.append(json.dumps({"format_version": 1, "time": 0, "event": event, "attempt": attempt}) + "\n")
    (run_dir / "events/earlier.jsonl").write_text("".join(events))
    os.sync()
    return Checkpoint(folder, manifest)


def timed(work):
    began = time.monotonic()
    work()
    return time.monotonic() - began


def storage_times(run_dir, newest, size):
    from safelaunch.launcher.storage.rundir import RunDirectory
    from safelaunch.launcher.tools import listing

    def opened():
        return RunDirectory(run_dir, print, job="benchmark")

    def find():
        run = opened()
        assert run.last_attempt()[0] == size - 1 and run.checkpoints.newest() == newest

    checkpoints = opened().checkpoints
    return {
        "finding the newest": timed(find),
        "listing": timed(lambda: listing.rows(checkpoints.directory, False)),
        "first pruning": timed(lambda: checkpoints.prune(newest, size)),
        "later pruning": timed(lambda: checkpoints.prune(newest, size)),
        "removing half": timed(lambda: checkpoints.prune(newest, 3)),
    }


def job_times(run_dir):
    """With all checkpoints kept, and a failure while the first pruning reads them. Then with half to be removed."""
    began = time.monotonic()
    with launch(run_dir, keep=10**6, fails=True) as job:
        found = list(stamps(job))
    ended = time.monotonic()
    assert job.returncode == 0
    started, resumed = (each["time"] for each in found if each["event"] == "protected")
    (failed,) = (each["time"] for each in found if each["event"] == "failed")
    steps = [each["time"] for each in found if each["event"] == "step" and each["time"] > resumed]
    times = {
        "launch": started - began,
        "restart": resumed - failed,
        "mean step": (steps[-1] - steps[0]) / (len(steps) - 1),
        "exit": ended - steps[-1],
    }
    with launch(run_dir, keep=3, steps=10**6) as job:
        for _ in zip(range(2 * EVERY), stamps(job), strict=False):
            pass
        job.send_signal(signal.SIGTERM)
        return {**times, "SIGTERM while removing": timed(job.communicate)}


def main():
    by_size = {}
    with tempfile.TemporaryDirectory(dir=HERE, prefix=".scratch-") as scratch:
        with launch(seed := Path(scratch, "seed"), keep=1, steps=1) as job:
            job.communicate()
        (original,) = seed.glob("checkpoints/*")
        run_dir = Path(scratch, "run")
        for size in (1, *SIZES):
            newest = fill(run_dir, original, size)
            by_size[size] = storage_times(run_dir, newest, size)
            shutil.rmtree(run_dir)
            runs = []
            for _ in range(int(os.environ.get("RUNS", "3"))):
                fill(run_dir, original, size)
                runs.append(job_times(run_dir))
                shutil.rmtree(run_dir)
            by_size[size] |= {name: median(run[name] for run in runs) for name in runs[0]}
    print(f"{'seconds, by checkpoints':26}" + "".join(f"{size:>10}" for size in by_size))
    least, most = min(SIZES), max(SIZES)
    for name in by_size[1]:
        growth = by_size[most][name] / by_size[least][name] / (most / least)
        judged = f"{growth:.2f} of linear: {verdict(growth <= SLACK)}"
        if name == "mean step":
            ratio = by_size[most][name] / by_size[1][name]
            judged = f"{ratio:.3f} of that with one: {verdict(ratio <= 1.05)}"
        print(f"{name:26}" + "".join(f"{times[name]:10.4f}" for times in by_size.values()) + f"   {judged}")


if __name__ == "__main__":
    workload(*map(int, sys.argv[2:])) if sys.argv[1:2] == ["work"] else main()
